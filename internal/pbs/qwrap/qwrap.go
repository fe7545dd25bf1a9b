// Package qwrap is PBS as qwrap sees it.
package qwrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/wrap"
)

// triesVariable carries the count of tries into a copy.
// The copy's own runs are added to it.
const triesVariable = "GPULEASE_PBS_TRIES"

// Scheduler is PBS as qwrap sees it.
type Scheduler struct {
	Environ []string

	tries int // as Postpone was told
	until time.Time
}

func (s *Scheduler) env(name string) string { return proc.Getenv(s.Environ, name) }

func (s *Scheduler) id() string { return s.env("PBS_JOBID") }

func leader() proc.Process {
	self, _ := proc.Stat(os.Getpid())
	p, _ := proc.Stat(self.Session)
	return p
}

// Job implements wrap.Scheduler.
func (s *Scheduler) Job() (wrap.Job, bool) {
	if !client.IsJobID(s.id()) || s.env("PBS_ENVIRONMENT") == "" {
		return wrap.Job{}, false
	}
	first := leader()
	request := ""
	if conf, err := client.ReadConf(); err == nil && conf.Dialect == client.TORQUE {
		request = conf.GPURequest("", 1)
	}
	return wrap.Job{
		GPURequest: request,
		ID:         s.id(), Name: s.env("PBS_JOBNAME"), Run: cmp.Or(s.ownRun(), strconv.Itoa(first.PID)), Scratch: s.env("TMPDIR"),
		Array: client.IsSubjob(s.id()), Interactive: s.env("PBS_ENVIRONMENT") == "PBS_INTERACTIVE",
		Whole: s.env("PBS_TASKNUM") == "1" && (first.PID == os.Getpid() || s.isScript()),
	}, true
}

// isScript reports whether this process is the job's script, which has become qwrap by exec.
// PBS feeds the script's path to a login shell, which ends with that one command's status.
func (s *Scheduler) isScript() bool { return s.env(wholeVariable) == strconv.Itoa(os.Getpid()) }

// ownRun is the hook's count of runs, unless that merely came along with qsub -V.
func (s *Scheduler) ownRun() string {
	if !strings.HasSuffix(s.env(client.RequeueVariable), "/"+s.id()+".requeue") {
		return ""
	}
	return s.env(client.RunVariable)
}

// readPBSConf fails with errors.ErrUnsupported under TORQUE, where qwrap neither changes nor copies a job.
func readPBSConf() (client.Conf, error) {
	conf, err := client.ReadConf()
	if errors.Is(err, client.ErrAbsent) || conf.Dialect == client.TORQUE {
		err = errors.ErrUnsupported
	}
	return conf, err
}

// own returns the server's record of this job.
func (s *Scheduler) own(ctx context.Context) (client.Conf, client.Record, error) {
	conf, err := readPBSConf()
	if err != nil {
		return conf, client.Record{}, err
	}
	jobs, err := conf.Jobs(ctx, s.id())
	if err == nil && len(jobs) == 0 {
		err = fmt.Errorf("the server knows no job %s", s.id())
	}
	if err != nil {
		return conf, client.Record{}, err
	}
	return conf, jobs[0], nil
}

// Details implements wrap.Scheduler.
func (s *Scheduler) Details(ctx context.Context) (wrap.Details, error) {
	node := cmp.Or(client.NodeAt(client.ReadText(s.env("PBS_NODEFILE")), client.Number(s.env("PBS_NODENUM"))), install.Host())
	granted := client.GrantedOn(client.ParseGrants(client.ReadText(s.env("PBS_GPUFILE"))), node)
	conf, job, err := s.own(ctx)
	if errors.Is(err, errors.ErrUnsupported) {
		return wrap.Details{Name: s.env("PBS_JOBNAME"), Granted: granted}, nil
	}
	if err != nil {
		return wrap.Details{}, err
	}
	carried := s.env(triesVariable) // unless it came along with qsub -V
	if !strings.Contains(job.Values["Submit_arguments"], triesVariable) {
		carried = ""
	}
	visible, set := proc.Lookup(s.Environ, ledger.VisibleVariable)
	return wrap.Details{
		Name: job.Values["Job_Name"], Given: s.given(conf, job), Harm: harm(job), Granted: granted,
		Tries:   client.Number(carried) + max(client.Number(s.ownRun())-1, 0),
		Carried: set && slices.Contains(parseVariables(job.Values["Variable_List"]), ledger.VisibleVariable+"="+visible),
	}, nil
}

func (s *Scheduler) script(conf client.Conf) string {
	return conf.MoMHome.JobFile(s.id(), ".SC")
}

// given reports a name that tells of GPUs, and that the owner has written nowhere.
// A running job has no attribute in which qwrap could note that.
func (s *Scheduler) given(conf client.Conf, job client.Record) bool {
	name := job.Values["Job_Name"]
	indices, _ := place.SplitName(name)
	written := job.Values["Submit_arguments"] + job.Values["Output_Path"] + client.ReadText(s.script(conf))
	return len(indices) > 0 && !strings.Contains(written, name)
}

func harm(job client.Record) string {
	switch {
	case strings.Contains(job.Values["depend"], "before"):
		return "other jobs depend on it"
	case job.Values["block"] != "" && !strings.EqualFold(job.Values["block"], "false"):
		return "its qsub waits for it"
	case job.Values["stagein"]+job.Values["stageout"] != "":
		return "it stages files"
	}
	return ""
}

// Neighbours implements wrap.Scheduler.
func (s *Scheduler) Neighbours(ctx context.Context, host string) ([]wrap.Neighbour, error) {
	conf, err := readPBSConf()
	if err != nil || !conf.IsMoM() {
		return nil, errors.ErrUnsupported
	}
	out, err := conf.Call(ctx, "pbsnodes", host)
	if err != nil {
		return nil, err
	}
	array, _, _ := strings.Cut(s.id(), "[")
	var ids []string
	for _, r := range client.ParseRecords(out) {
		for _, slot := range client.Items(r.Values["jobs"]) {
			if id, _, _ := strings.Cut(slot, "/"); id != s.id() && !strings.HasPrefix(id, array+"[") {
				ids = append(ids, id)
			}
		}
	}
	jobs, err := conf.Jobs(ctx, client.SortedSet(ids)...)
	var neighbours []wrap.Neighbour
	for _, job := range jobs {
		neighbours = append(neighbours, wrap.Neighbour{ID: job.Name, Name: job.Values["Job_Name"], Owner: job.Owner()})
	}
	return neighbours, err
}

// Rename implements wrap.Scheduler.
func (s *Scheduler) Rename(ctx context.Context, name string, _ bool) error {
	conf, err := readPBSConf()
	if err != nil {
		return errors.ErrUnsupported
	}
	return conf.Rename(ctx, s.id(), name, nil)
}

// Postpone implements wrap.Scheduler. Resubmit and Requeue pass it on.
func (s *Scheduler) Postpone(_ context.Context, tries int, until time.Time) error {
	s.tries, s.until = tries, until
	return nil
}

// Requeue implements wrap.Scheduler. PBS lets no user rerun a job, so qwrap asks the hook.
func (s *Scheduler) Requeue(context.Context) error {
	if s.ownRun() == "" {
		return errors.New("PBS requeues a job only through the hook that gpulease setup pbs installs")
	}
	path := s.env(client.RequeueVariable)
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(f.Close(), os.Chtimes(path, s.until, s.until))
}
