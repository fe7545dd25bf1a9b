package pbs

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

	"github.com/gpulease/gpulease/internal/lease"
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

func (s *Scheduler) env(name string) string {
	value, _ := proc.Lookup(s.Environ, name)
	return value
}

func (s *Scheduler) id() string { return s.env("PBS_JOBID") }

func leader() proc.Process {
	self, _ := proc.Stat(os.Getpid())
	p, _ := proc.Stat(self.Session)
	return p
}

// Job implements wrap.Scheduler.
func (s *Scheduler) Job() (wrap.Job, bool) {
	if !isJobID(s.id()) || s.env("PBS_ENVIRONMENT") == "" {
		return wrap.Job{}, false
	}
	first := leader()
	return wrap.Job{
		ID: s.id(), Name: s.env("PBS_JOBNAME"), Run: cmp.Or(s.ownRun(), strconv.Itoa(first.PID)), Scratch: s.env("TMPDIR"),
		Array: isSubjob(s.id()), Interactive: s.env("PBS_ENVIRONMENT") == "PBS_INTERACTIVE",
		Whole: s.env("PBS_TASKNUM") == "1" && (first.PID == os.Getpid() || s.isScript()),
	}, true
}

// isScript reports whether this process is the job's script, which has become qwrap by exec.
// PBS feeds the script's path to a login shell, which ends with that one command's status.
func (s *Scheduler) isScript() bool { return s.env(wholeVariable) == strconv.Itoa(os.Getpid()) }

// ownRun is the hook's count of runs, unless that merely came along with qsub -V.
func (s *Scheduler) ownRun() string {
	if !strings.HasSuffix(s.env(requeueVariable), "/"+s.id()+".requeue") {
		return ""
	}
	return s.env(runVariable)
}

// own returns the server's record of this job.
func (s *Scheduler) own(ctx context.Context) (Conf, record, error) {
	conf, err := ReadConf()
	if err != nil {
		return conf, record{}, err
	}
	jobs, err := conf.jobs(ctx, s.id())
	if err == nil && len(jobs) == 0 {
		err = fmt.Errorf("the server knows no job %s", s.id())
	}
	if err != nil {
		return conf, record{}, err
	}
	return conf, jobs[0], nil
}

// Details implements wrap.Scheduler.
func (s *Scheduler) Details(ctx context.Context) (wrap.Details, error) {
	granted := parseGPUFile(readText(s.env("PBS_GPUFILE")), install.Host())
	conf, job, err := s.own(ctx)
	if errors.Is(err, ErrAbsent) { // TORQUE, whose clients gpulease does not drive
		return wrap.Details{Name: s.env("PBS_JOBNAME"), Granted: granted}, nil
	}
	if err != nil {
		return wrap.Details{}, err
	}
	carried := s.env(triesVariable) // unless it came along with qsub -V
	if !strings.Contains(job.values["Submit_arguments"], triesVariable) {
		carried = ""
	}
	visible, set := proc.Lookup(s.Environ, lease.VisibleVariable)
	return wrap.Details{
		Name: job.values["Job_Name"], Given: s.given(conf, job), Harm: harm(job), Granted: granted,
		Tries:   number(carried) + max(number(s.ownRun())-1, 0),
		Carried: set && slices.Contains(parseVariables(job.values["Variable_List"]), lease.VisibleVariable+"="+visible),
	}, nil
}

func (s *Scheduler) script(conf Conf) string { return home(conf.MoMHome).jobFile(s.id(), ".SC") }

// given reports a name that tells of GPUs, and that the owner has written nowhere.
// A running job has no attribute in which qwrap could note that.
func (s *Scheduler) given(conf Conf, job record) bool {
	name := job.values["Job_Name"]
	indices, _ := place.SplitName(name)
	return len(indices) > 0 && !strings.Contains(job.values["Submit_arguments"]+job.values["Output_Path"]+readText(s.script(conf)), name)
}

func harm(job record) string {
	switch {
	case strings.Contains(job.values["depend"], "before"):
		return "other jobs depend on it"
	case job.values["block"] != "" && !strings.EqualFold(job.values["block"], "false"):
		return "its qsub waits for it"
	case job.values["stagein"]+job.values["stageout"] != "":
		return "it stages files"
	}
	return ""
}

// Neighbours implements wrap.Scheduler.
func (s *Scheduler) Neighbours(ctx context.Context, host string) ([]wrap.Neighbour, error) {
	conf, err := ReadConf()
	if err != nil || !conf.isMoM() {
		return nil, errors.ErrUnsupported
	}
	out, err := conf.call(ctx, "pbsnodes", host)
	if err != nil {
		return nil, err
	}
	array, _, _ := strings.Cut(s.id(), "[")
	var ids []string
	for _, r := range parseRecords(out) {
		for _, slot := range items(r.values["jobs"]) {
			if id, _, _ := strings.Cut(slot, "/"); id != s.id() && !strings.HasPrefix(id, array+"[") {
				ids = append(ids, id)
			}
		}
	}
	jobs, err := conf.jobs(ctx, with(ids)...)
	var neighbours []wrap.Neighbour
	for _, job := range jobs {
		neighbours = append(neighbours, wrap.Neighbour{ID: job.name, Name: job.values["Job_Name"], Owner: job.owner()})
	}
	return neighbours, err
}

// Rename implements wrap.Scheduler.
func (s *Scheduler) Rename(ctx context.Context, name string, _ bool) error {
	conf, err := ReadConf()
	if err != nil {
		return errors.ErrUnsupported
	}
	const longest, longestBefore13 = 230, 15
	if _, err = conf.call(ctx, "qalter", "-N", name[:min(len(name), longest)], s.id()); says(err, "illegal -N") {
		_, err = conf.call(ctx, "qalter", "-N", name[:min(len(name), longestBefore13)], s.id())
	}
	return err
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
	path := s.env(requeueVariable)
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(f.Close(), os.Chtimes(path, s.until, s.until))
}
