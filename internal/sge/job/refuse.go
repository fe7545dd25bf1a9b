package job

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sge/verify"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// refuse says why a job is not started: in its log, in the qmaster's, and in qstat -j.
// The qmaster shows the spool's "error" file there only for a job in error, not for one that is
// tried again. So the reason also goes into the job's context, where this host may change that.
func (j *jobHook) refuse(ctx context.Context, cause error) {
	now := time.Now().Format(time.DateTime)
	line := text.Plain(fmt.Sprintf("job %s is not started on %s at %s: %v", j.spool.ID(), install.Host(), now, cause))
	fmt.Fprintln(j.Log, "gpulease:", line)
	if j.spool.Dir == "" {
		return
	}
	_ = j.spool.append("error", "gpulease: "+line+"\n")
	c, err := j.client()
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, alterTimeout)
	defer cancel()
	_, _ = c.Run(ctx, "qalter", "-ac", "gpulease="+contextValue(line), strconv.FormatInt(j.spool.Job, 10))
}

// alterTimeout bounds the calls to qalter, which a job can do without.
const alterTimeout = 5 * time.Second

// contextValue leaves out what qalter would take for the end of a value, or refuse.
func contextValue(line string) string {
	return strings.Map(func(r rune) rune {
		if r > '~' || strings.ContainsRune(`"'=\`, r) {
			return ' '
		}
		return r
	}, strings.NewReplacer(", ", "; ", ",", "+").Replace(text.Cut(line, 1500)))
}

const (
	// quickReports and slowReports are the longest times between load reports for which a hook waits:
	// always, and for a job that this host has refused before.
	quickReports, slowReports = 3 * time.Second, 2 * time.Minute
)

var errNever = errors.New("the job is held; delete it and submit it with another request, " +
	"or change that with qalter -l and clear it with qmod -cj")

// acquire is Acquire, and sees to it that a refused job does not come straight back.
// After a shortage, the job keeps its booking until the scheduler has heard what is free, and then tries once more.
func (j *jobHook) acquire(ctx context.Context, job hook.Job, b client.Booking) (ledger.Lease, error) {
	mixed := j.lastReport().Mixed
	if mixed && job.Request.Count > 0 {
		job.Request.Others = j.otherRequests()
	}
	l, err := j.Acquire(ctx, job)
	if err == nil {
		return l, nil
	}
	refusal, refused := errors.AsType[*place.Refusal](err)
	if refused && refusal.Lasting() {
		return l, j.sendElsewhere(ctx, job, b, err)
	}
	again := j.RefusedBefore(job.Job, hook.Shortage)
	reported := false
	if again {
		reported = j.awaitReport(ctx, slowReports)
	} else if mixed {
		reported = j.awaitReport(ctx, quickReports)
	}
	if !reported || !refused {
		return l, err
	}
	job.Request.Others = nil
	return j.Acquire(ctx, job)
}

// sendElsewhere is for a job that this host could never serve, and that has not been through the JSV.
// It does the JSV's work. The job is held if no host can serve it, or if it comes back all the same.
func (j *jobHook) sendElsewhere(ctx context.Context, job hook.Job, b client.Booking, cause error) error {
	ctx, cancel := context.WithTimeout(ctx, 2*alterTimeout)
	defer cancel()
	var verdict verify.Verdict
	c, err := j.client()
	if err == nil && !slices.ContainsFunc(b.Requests, func(r jobfile.Request) bool { return r.Scope != jobfile.AllTasks }) {
		asked := verify.Job{Lasting: true, NoCounters: true, Implied: true}
		for _, r := range b.Requests {
			asked.Hard = asked.Hard.With(r.Name, r.Text)
		}
		cluster := verify.Cluster{Names: client.ComplexNames(j.Config.Resource)}
		cluster.Complexes, _ = c.Complexes(ctx)
		asked.Slots = job.Request.Count
		if amount, _ := b.Find(cluster.Names.GPU, jobfile.AllTasks); amount.Amount > 0 {
			asked.Slots = int(float64(job.Request.Count) / amount.Amount)
		}
		verdict, _ = cluster.Ask(ctx, c, asked, "")
	}
	if verdict.Hard != nil {
		_, _ = c.Run(ctx, "qalter", "-l", verdict.Hard.SortedPairs(), strconv.FormatInt(j.spool.Job, 10))
	}
	// qrsh hangs for ever on a job in error.
	_, interactive := proc.Lookup(j.spool.config(), "qrsh_control_port")
	switch again := j.RefusedBefore(job.Job, hook.Unfit); {
	case interactive:
		return cause
	case verdict.Refusal != "":
		return fmt.Errorf("%s. So %w", verdict.Refusal, errNever)
	case again:
		return fmt.Errorf("%w. So %w", cause, errNever)
	}
	return cause
}

// otherRequests reads the jobs that have reached this host and have no lease yet.
func (j *jobHook) otherRequests() (others []place.Request) {
	const most = 16
	stored, _ := j.Store.Read()
	for _, id := range jobfile.List(j.spool.Execd()) {
		s, err := ParseSpool(filepath.Join(j.spool.Execd(), client.ActiveJobs, id))
		_, running := os.Stat(filepath.Join(s.Dir, "job_pid"))
		if err != nil || id == j.spool.ID() || running == nil || stored.Find(id, "") != nil || len(others) == most {
			continue
		}
		record, err := jobfile.Read(s.Execd(), s.Job, s.Task)
		request, _ := client.Booking(record).Request(j.Config, func() (client.Charge, error) { return j.line.ByDefault, nil })
		request.OnlyShared = request.ShareMiB > 0
		if err == nil && request.Count > 0 {
			others = append(others, request)
		}
	}
	return others
}
