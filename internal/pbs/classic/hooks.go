// Package classic is the prologue and the epilogue of a MoM that has no hook. It runs as root for each job.
package classic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const waitPause = 2 * time.Second

// runScript runs a prologue or an epilogue. args are the MoM's: the script, the job, its user, ...
func runScript(ctx context.Context, args []string, script func(context.Context, *mom.Host, []string) error) error {
	conf, err := client.ReadConf()
	h := client.Home(conf.MoMHome)
	// TORQUE has no pbs.conf, so the script's own place comes first.
	if cwd, _ := os.Getwd(); filepath.Base(filepath.Dir(args[0])) == "mom_priv" {
		h = client.Home(filepath.Dir(filepath.Dir(args[0])))
	} else if h == "" && filepath.Base(cwd) == "mom_priv" {
		h = client.Home(filepath.Dir(cwd))
	} else if h == "" {
		return cmp.Or(err, errors.New("pbs.conf names no PBS_HOME"))
	}
	m, err := mom.Open(conf, h)
	if err != nil {
		return err
	}
	m.Log = os.Stderr
	ctx, cancel := context.WithTimeout(ctx, max(m.ScriptAlarm()-mom.AlarmMargin, time.Second))
	defer cancel()
	return script(ctx, m, args[1:])
}

func runSiteScript(ctx context.Context, m *mom.Host, name string, args []string) error {
	if !mom.IsOurs(m.Priv(name)) {
		return nil // the site's script has called us
	}
	if err := mom.RunSite(ctx, m.Priv(name+mom.KeptSuffix), args, os.Stdout, os.Stderr); err != nil {
		return siteError{err}
	}
	return nil
}

func prologue(ctx context.Context, m *mom.Host, args []string) error {
	if err := runSiteScript(ctx, m, "prologue", args); err != nil || m.Hooks().Find(client.HookName).Values != nil {
		return err // with both ways installed, the hook has leased already
	}
	leader, err := jobLeader()
	if err != nil {
		return err
	}
	facts, err := readJob(ctx, m, args)
	if err != nil {
		return err
	}
	job := hook.Job{Request: facts.request, Marks: mom.MarksOf(leader)}
	if job.Owner, err = m.Owner(args[0], strconv.Itoa(leader.Session), facts.name, args[1]); err != nil {
		return err
	}
	if job.Witness.Process = leader.ID; client.Exists(m.JobFile(job.Job, ".JB")) {
		job.Witness.File = m.JobFile(job.Job, ".JB")
	}
	l, err := acquireOrRequeue(ctx, m, job, facts)
	if err != nil {
		return err
	}
	proc.LowerPriority(leader.PID, l.Assignment.Nice)
	if err = m.Admit(ctx, l, leader.PID, ledger.Marks{}); err != nil {
		return errors.Join(err, m.Release(ctx, l.Job, l.Run))
	}
	return nil
}

// jobLeader is the MoM's child that becomes the job. It is our parent, unless a site's script is between.
func jobLeader() (proc.Process, error) {
	line := proc.Ancestors(os.Getppid())
	if len(line) == 0 {
		return proc.Process{}, errors.New("the prologue has no parent")
	}
	return line[max(slices.IndexFunc(line, func(p proc.Process) bool { return p.Name == "pbs_mom" }), 0)], nil
}

// acquireOrRequeue prepares the server for a requeue if the job cannot have its GPUs. Where the
// server does not listen, or a requeue would end the job, it waits as long as the MoM allows.
func acquireOrRequeue(ctx context.Context, m *mom.Host, job hook.Job, facts jobFacts) (l ledger.Lease, err error) {
	if job.Request.Count > 0 {
		err = cmp.Or(m.Broken, m.FollowCgroups(&job))
	}
	if err == nil {
		l, err = m.Acquire(ctx, job)
	}
	if err == nil || job.Request.Count == 0 {
		return l, err
	}
	if m.Conf.Exec != "" && !facts.interactive {
		unheard := sensor.Publish(ctx, m, sensor.AfterRefusal(ctx, m, job.Request, err, facts.attempts.Repeated()))
		if unheard == nil {
			unheard = resetRunCount(ctx, m, job.Job, facts.attempts)
		}
		if unheard == nil {
			return l, err
		}
		syslog.Warn(fmt.Sprintf("job %s of %s: it may end up held, since the server was not told: %v", job.Job, job.User, unheard))
	}
	for deadline, _ := ctx.Deadline(); time.Until(deadline) > 2*waitPause; {
		if _, shortage := errors.AsType[*place.Refusal](err); !shortage {
			break
		}
		time.Sleep(waitPause)
		l, err = m.Acquire(ctx, job)
	}
	return l, err
}

// resetRunCount keeps a refusal from counting towards a hold. PBS lets nobody alter a subjob,
// but holds no job that an operator has requeued.
func resetRunCount(ctx context.Context, m *mom.Host, id string, tries mom.Attempts) error {
	if !client.IsSubjob(id) {
		_, err := m.Conf.Call(ctx, "qalter", "-W", "run_count="+strconv.Itoa(tries.RunCountWithoutThis()), id)
		return err
	}
	if tries.RunCount <= mom.SafeRunCount {
		return nil
	}
	// The MoM must drop the job before we end, or it reports a failed start after all.
	// While the directory is open, the next run's cannot get its inode.
	tasks, err := os.Open(m.JobFile(id, ".TK"))
	if err != nil {
		return err
	}
	defer tasks.Close()
	if _, err := m.Conf.Call(ctx, "qrerun", "-W", "force", id); err != nil {
		return err
	}
	for ours, _ := tasks.Stat(); ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if now, err := os.Stat(tasks.Name()); err != nil || !os.SameFile(ours, now) {
			break
		}
	}
	return ctx.Err()
}

func epilogue(ctx context.Context, m *mom.Host, args []string) error {
	siteErr := runSiteScript(ctx, m, "epilogue", args)
	run := "" // the session tells this run from a rerun that has already started
	if len(args) > 4 && client.Number(args[4]) > 0 {
		run = args[4]
	}
	return errors.Join(siteErr, m.Release(ctx, args[0], run))
}
