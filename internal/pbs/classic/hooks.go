// Package classic is the prologue and the epilogue of a MoM that has no hook. It runs as root for each job.
package classic

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// joinGrace covers the time until a sister's MoM has written the job's file.
const joinGrace = time.Minute

// script is one run of a prologue or an epilogue.
type script struct {
	*mom.Host
	args   []string // the MoM's: the job, its user, ...
	sister bool     // on another host than the job's first, where only TORQUE runs one
}

// runScript takes the arguments with the script's own path.
func runScript(ctx context.Context, args []string, run func(script, context.Context) error) error {
	if len(args) < 3 {
		return errors.New("only the MoM calls this program, with a job and its user")
	}
	cwd, _ := os.Getwd()
	var home client.Home // TORQUE has no pbs.conf to name it
	for _, dir := range []string{cwd, filepath.Dir(args[0])} {
		if filepath.Base(dir) == "mom_priv" {
			home = client.Home(filepath.Dir(dir))
		}
	}
	conf, err := client.ReadConfOf(home)
	if err != nil {
		return err
	}
	if conf.MoMHome == "" {
		return errors.New("pbs.conf names no PBS_HOME; add that line")
	}
	m, err := mom.Open(conf)
	if err != nil {
		return err
	}
	m.Log = os.Stderr
	ctx, cancel := context.WithTimeout(ctx, max(mom.ScriptAlarm(conf)-mom.AlarmMargin, time.Second))
	defer cancel()
	sister := strings.HasSuffix(args[0], mom.SisterSuffix) || client.Number(os.Getenv("PBS_NODENUM")) > 0
	return run(script{m, args[1:], sister && conf.Dialect == client.TORQUE}, ctx)
}

func (s script) runSite(ctx context.Context, name string) error {
	if s.sister {
		name += mom.SisterSuffix
	}
	if !mom.IsOurs(s.Priv(name)) {
		return nil // the site's script has called us
	}
	if err := mom.RunSite(ctx, s.Priv(name+mom.KeptSuffix), s.args, os.Stdout, os.Stderr); err != nil {
		return siteError{err}
	}
	return nil
}

func (s script) prologue(ctx context.Context) error {
	if err := s.runSite(ctx, "prologue"); err != nil || s.Hooks().Find(client.HookName).Values != nil {
		return err // with both ways installed, the hook has leased already
	}
	err := s.start(ctx)
	if err != nil {
		s.explain(err)
	}
	return err
}

func (s script) start(ctx context.Context) error {
	leader, err := jobLeader()
	if err != nil {
		return err
	}
	facts, err := s.readJob(ctx)
	if err != nil {
		return err
	}
	job, err := s.describe(facts, leader)
	if err != nil {
		return err
	}
	s.AddSubmitted(ctx, &job)
	l, err := s.acquire(ctx, job, facts)
	if err != nil || s.sister { // there our parent is the MoM itself
		return err
	}
	s.Rename(ctx, l)
	proc.LowerPriority(leader.PID, l.Assignment.Nice)
	if err := s.Admit(ctx, &l, leader.PID, ledger.Marks{}); err != nil {
		return errors.Join(err, s.Cancel(ctx, l))
	}
	return nil
}

// describe names the job's run, and what shows it to be alive.
func (s script) describe(facts jobFacts, leader proc.Process) (job hook.Job, err error) {
	id, run := s.args[0], leader.Session
	if s.sister {
		run = os.Getpid()
	}
	job.Request = facts.request
	job.Owner, err = s.Owner(id, strconv.Itoa(run), facts.name, s.args[1])
	job.Accounting, job.SpansHosts = facts.accounting, facts.spansHosts
	if len(s.args) > 2 {
		job.Group = s.args[2]
	}
	file := s.JobFile(id, ".JB")
	if s.Conf.Dialect == client.TORQUE { // it writes the file later, and that of 33[3].server as 33-3.server
		job.Witness.File = s.JobFile(strings.NewReplacer("[", "-", "]", "").Replace(id), ".JB")
	} else if client.Exists(file) {
		job.Witness.File = file
	}
	if s.sister {
		job.Witness.Until = time.Now().Add(joinGrace)
	} else {
		job.Witness.Process, job.Marks = leader.ID, mom.MarksOf(leader)
	}
	return job, err
}

// jobLeader is the MoM's child that becomes the job. It is our parent, unless a site's script is between.
func jobLeader() (proc.Process, error) {
	line := proc.Ancestors(os.Getppid())
	if len(line) == 0 {
		return proc.Process{}, errors.New("the prologue has no parent")
	}
	return line[max(slices.IndexFunc(line, func(p proc.Process) bool { return p.Name == "pbs_mom" }), 0)], nil
}

func (s script) acquire(ctx context.Context, job hook.Job, facts jobFacts) (l ledger.Lease, err error) {
	if job.Request.Count > 0 {
		err = cmp.Or(s.Broken, s.FollowCgroups(&job))
	}
	if err == nil {
		l, err = s.Acquire(ctx, job)
	}
	switch {
	case err == nil || job.Request.Count == 0:
		return l, err
	case s.Conf.Dialect == client.TORQUE:
		return s.awaitTorque(ctx, job, err)
	}
	return s.requeueOrWait(ctx, job, facts, err)
}

// requeueOrWait follows a refusal, and prepares the server for a requeue. Where the server
// does not listen, or a requeue would end the job, it waits as long as the MoM allows.
func (s script) requeueOrWait(ctx context.Context, job hook.Job, facts jobFacts, refusal error) (ledger.Lease, error) {
	if client.IsReservation(facts.accounting.Queue) && facts.attempts.Repeated() { // which ignores a lowered count
		l, err := s.AwaitGPUs(ctx, job, refusal, time.Now().Add(mom.RetryDelay))
		if err == nil {
			return l, nil
		}
	}
	if !facts.interactive {
		err := sensor.Publish(ctx, s.Host, sensor.AfterRefusal(ctx, s.Host, job.Request, refusal, facts.attempts.Repeated()))
		if err == nil {
			err = resetRunCount(ctx, s.Host, job.Job, facts.attempts)
		}
		if err == nil {
			return ledger.Lease{}, refusal
		}
		job.Logf(syslog.Warn, "it may end up held, since the server was not told: %v", err)
	}
	return s.AwaitGPUs(ctx, job, refusal, time.Now().Add(mom.ScriptAlarm(s.Conf)))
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

func (s script) epilogue(ctx context.Context) error {
	siteErr := s.runSite(ctx, "epilogue")
	run := "" // the session tells this run from a rerun that has already started; a sister has none
	if len(s.args) > 4 && client.Number(s.args[4]) > 0 && !s.sister {
		run = s.args[4]
	}
	return errors.Join(siteErr, s.Release(ctx, s.args[0], run))
}
