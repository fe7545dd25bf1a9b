// Package job is Grid Engine's prolog and epilog. It runs as root for each job.
package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// What a hook's status means to the shepherd. Any other value puts the queue into error.
const (
	statusOK    = 0
	statusRetry = 99
	statusNever = 100
	// statusSite is such a value. The launcher lets it through, and no other.
	statusSite = 101
)

// exitStatus is the one place that chooses a hook's status. Our own failures are retried
// in a prolog and ignored in an epilog, where a retry would run a finished job again.
func exitStatus(err error, ownFailure int) int {
	site, fromSite := errors.AsType[siteError](err)
	switch {
	case err == nil:
		return statusOK
	case errors.Is(err, errSystemd), errors.Is(err, errNever): // no offer keeps such a job away
		return statusNever
	case !fromSite:
		return ownFailure
	case site.Status == statusRetry || site.Status == statusNever:
		return site.Status
	}
	return statusSite
}

// jobHook is one run of the prolog or the epilog.
type jobHook struct {
	hook.Hook
	line     client.HookLine
	shepherd proc.Process
	spool    Spool
	record   jobfile.Job // the zero value if its format is unknown
}

// Prolog leases a job its GPUs and exports them, and returns the status to end with.
// log is the job's standard error.
func Prolog(ctx context.Context, args []string, log io.Writer) int {
	j, err := openJobHook(args, log)
	if err == nil {
		err = j.prolog(ctx)
	}
	if err != nil {
		j.refuse(ctx, err)
	}
	return exitStatus(err, statusRetry)
}

// Epilog releases whatever the job holds, and returns the status to end with.
func Epilog(ctx context.Context, args []string, log io.Writer) int {
	j, err := openJobHook(args, log)
	if err == nil {
		err = j.epilog(ctx)
	}
	if err != nil {
		syslog.Warn(fmt.Sprintf("the epilog of job %s: %v", j.spool.ID(), err))
	}
	return exitStatus(err, statusOK)
}

func openJobHook(args []string, log io.Writer) (j *jobHook, err error) {
	j = &jobHook{Hook: hook.Hook{Log: log}}
	j.shepherd, j.spool, err = findShepherd()
	if err != nil {
		return j, err
	}
	j.Log = jobLog{Writer: log, spool: j.spool}
	j.record, _ = jobfile.Read(j.spool.Execd(), j.spool.Job, j.spool.Task)
	j.line, err = client.ParseArguments(args)
	if err != nil {
		return j, err
	}
	h, err := OpenHook(j.spool.Execd())
	h.Log = j.Log
	j.Hook = h
	return j, err
}

// run tells this run of the job from a rerun: one shepherd spans prolog, job and epilog.
func (j *jobHook) run() string { return fmt.Sprintf("%d-%d", j.shepherd.PID, j.shepherd.Start) }

// client uses the shepherd's variables and programs, which are the execd's and not the job's.
func (j *jobHook) client() (client.Client, error) {
	program, _ := os.Readlink("/proc/" + strconv.Itoa(j.shepherd.PID) + "/exe")
	return client.Find(proc.Environ(j.shepherd.PID), filepath.Dir(program))
}

func (j *jobHook) booking(ctx context.Context) (client.Booking, error) {
	if j.record.Master {
		return client.Booking(j.record), nil
	}
	c, err := j.client()
	if err != nil {
		return client.Booking{}, err
	}
	return AskBooking(ctx, c, j.spool, j.Store.Host)
}

func (j *jobHook) prolog(ctx context.Context) error {
	job, b, err := j.read(ctx)
	if err != nil {
		syslog.Warn(fmt.Sprintf("job %s: refused: %v", j.spool.ID(), err))
		return err
	}
	if err := j.runChained(ctx, job.UID); err != nil {
		return err
	}
	// After a failure from here on, the epilog runs and releases.
	l, err := j.acquire(ctx, job, b)
	if err != nil {
		return err
	}
	if err := j.Admit(ctx, &l, j.shepherd.PID, ledger.Marks{}); err != nil {
		return err
	}
	if err := j.spool.export(Variables(j.Hook, l, b, j.line), j.record.Dialect); err != nil {
		return err
	}
	j.rename(ctx, l)
	return nil
}

func (j *jobHook) read(ctx context.Context) (hook.Job, client.Booking, error) {
	b, err := j.booking(ctx)
	if err != nil {
		return hook.Job{}, b, fmt.Errorf("its request cannot be read: %w", err)
	}
	job, err := DescribeJob(b, j.Hook, j.spool, j.run(), func() (client.Charge, error) {
		return CurrentDefault(ctx, j.spool.Execd(), j.line, j.Config.Resource, j.client)
	})
	if err == nil && job.Request.Count > 0 {
		err = j.Broken
	}
	job.Witness, job.Marks = ledger.Witness{Process: j.shepherd.ID}, MarksOf(j.spool.Dir, j.shepherd.ID)
	return job, b, cmp.Or(err, CheckConfinement(j.Config, j.spool.Dir))
}

func (j *jobHook) epilog(ctx context.Context) error {
	var siteErr error
	if len(j.line.Old) > 0 {
		var uid int
		uid, siteErr = j.ownerUID(ctx)
		if siteErr == nil {
			siteErr = j.runChained(ctx, uid)
		}
	}
	used, err := j.ReleaseAndReport(ctx, j.spool.ID(), j.run())
	if len(used.GPUs) > 0 && j.record.Dialect.IsOpenCluster() {
		err = errors.Join(err, j.spool.addUsage(used.Totals(string(j.Config.Resource))))
	}
	// The job's end frees its count. The scheduler must know by then which kinds have been taken meanwhile.
	if len(used.GPUs) > 0 && j.lastReport().Mixed {
		j.awaitReport(ctx, quickReports)
	}
	return errors.Join(siteErr, err)
}

func (j *jobHook) ownerUID(ctx context.Context) (int, error) {
	stored, _ := j.Store.Read()
	if l := stored.Find(j.spool.ID(), j.run()); l != nil {
		return l.UID, nil
	}
	b, err := j.booking(ctx)
	return b.UID, err
}
