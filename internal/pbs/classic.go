package pbs

import (
	"cmp"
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
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const (
	alarmKeyword = "$prologalarm"
	defaultAlarm = 30 * time.Second
	torqueAlarm  = 300 * time.Second
	waitPause    = 2 * time.Second
)

// classic runs a prologue or an epilogue. args are the MoM's: the script, the job, its user, ...
func classic(ctx context.Context, args []string, script func(*mom, context.Context, []string) error) error {
	conf, err := ReadConf()
	h := home(conf.MoMHome)
	// TORQUE has no pbs.conf, so the script's own place comes first.
	if cwd, _ := os.Getwd(); filepath.Base(filepath.Dir(args[0])) == "mom_priv" {
		h = home(filepath.Dir(filepath.Dir(args[0])))
	} else if h == "" && filepath.Base(cwd) == "mom_priv" {
		h = home(filepath.Dir(cwd))
	} else if h == "" {
		return cmp.Or(err, errors.New("pbs.conf names no PBS_HOME"))
	}
	m, err := openMoM(conf, h)
	if err != nil {
		return err
	}
	m.Log = os.Stderr
	ctx, cancel := context.WithTimeout(ctx, max(m.scriptAlarm()-alarmMargin, time.Second))
	defer cancel()
	return script(m, ctx, args[1:])
}

// scriptAlarm is how long the MoM lets a prologue or an epilogue run.
func (m *mom) scriptAlarm() time.Duration {
	if m.conf.Exec == "" {
		return cmp.Or(parseAlarm(readText(m.priv("config"))), torqueAlarm)
	}
	return cmp.Or(parseAlarm(readText(m.priv("config"))), defaultAlarm)
}

func parseAlarm(momConfig string) (alarm time.Duration) {
	for line := range strings.Lines(momConfig) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == alarmKeyword {
			alarm = time.Duration(min(max(number(words[1]), 0), 1<<30)) * time.Second
		}
	}
	return alarm
}

// isOurs reports whether a script is a link to the prolog or epilog of any installed tree.
func isOurs(path string) bool {
	target, _ := os.Readlink(path)
	return strings.HasSuffix(filepath.Dir(target), install.Tree{Prefix: "/"}.Libexec(""))
}

func (m *mom) runKept(ctx context.Context, name string, args []string) error {
	if !isOurs(m.priv(name)) {
		return nil // the site's script has called us
	}
	if err := runSite(ctx, m.priv(name+keptSuffix), args, os.Stdout, os.Stderr); err != nil {
		return siteError{err}
	}
	return nil
}

func (m *mom) prologue(ctx context.Context, args []string) error {
	if err := m.runKept(ctx, "prologue", args); err != nil || m.hooks().find(hookName).values != nil {
		return err // with both ways installed, the hook has leased already
	}
	leader, err := starter()
	if err != nil {
		return err
	}
	facts, err := m.readJob(ctx, args)
	if err != nil {
		return err
	}
	job := hook.Job{Request: facts.request, Trail: trailOf(leader)}
	if job.Owner, err = m.owner(args[0], strconv.Itoa(leader.Session), facts.name, args[1]); err != nil {
		return err
	}
	if job.Witness.Process = leader.ID; exists(m.jobFile(job.Job, ".JB")) {
		job.Witness.File = m.jobFile(job.Job, ".JB")
	}
	l, err := m.acquireOrMakeWay(ctx, job, facts)
	if err != nil {
		return err
	}
	lowerPriority(l, leader.PID)
	if err = m.Admit(ctx, l, leader.PID, lease.Trail{}); err != nil {
		return errors.Join(err, m.Release(ctx, l.Job, l.Run))
	}
	return nil
}

// starter is the MoM's child that becomes the job. It is our parent, unless a site's script is between.
func starter() (proc.Process, error) {
	line := proc.Ancestors(os.Getppid())
	if len(line) == 0 {
		return proc.Process{}, errors.New("the prologue has no parent")
	}
	return line[max(slices.IndexFunc(line, func(p proc.Process) bool { return p.Name == "pbs_mom" }), 0)], nil
}

// acquireOrMakeWay prepares the server for a requeue if the job cannot have its GPUs. Where the
// server does not listen, or a requeue would end the job, it waits as long as the MoM allows.
func (m *mom) acquireOrMakeWay(ctx context.Context, job hook.Job, facts jobFacts) (l lease.Lease, err error) {
	if job.Request.Count > 0 {
		err = cmp.Or(m.broken, m.followCgroups(&job))
	}
	if err == nil {
		l, err = m.Acquire(ctx, job)
	}
	if err == nil || job.Request.Count == 0 {
		return l, err
	}
	if m.conf.Exec != "" && !facts.interactive {
		unheard := m.publish(ctx, m.afterRefusal(ctx, job.Request, err, facts.attempts.repeated()))
		if unheard == nil {
			unheard = m.forgive(ctx, job.Job, facts.attempts)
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

// forgive keeps a refusal from counting towards a hold. PBS lets nobody alter a subjob,
// but holds no job that an operator has requeued.
func (m *mom) forgive(ctx context.Context, id string, tries attempts) error {
	if !isSubjob(id) {
		_, err := m.conf.call(ctx, "qalter", "-W", "run_count="+strconv.Itoa(tries.forgiven()), id)
		return err
	}
	if tries.runCount <= safeRunCount {
		return nil
	}
	// The MoM must drop the job before we end, or it reports a failed start after all.
	// While the directory is open, the next run's cannot get its inode.
	tasks, err := os.Open(m.jobFile(id, ".TK"))
	if err != nil {
		return err
	}
	defer tasks.Close()
	if _, err := m.conf.call(ctx, "qrerun", "-W", "force", id); err != nil {
		return err
	}
	for ours, _ := tasks.Stat(); ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if now, err := os.Stat(tasks.Name()); err != nil || !os.SameFile(ours, now) {
			break
		}
	}
	return ctx.Err()
}

func (m *mom) classicEpilogue(ctx context.Context, args []string) error {
	siteErr := m.runKept(ctx, "epilogue", args)
	run := "" // the session tells this run from a rerun that has already started
	if len(args) > 4 && number(args[4]) > 0 {
		run = args[4]
	}
	return errors.Join(siteErr, m.Release(ctx, args[0], run))
}

// sense is the periodic round of a host without the hook. cron starts it.
func sense(ctx context.Context) error {
	conf, err := ReadConf()
	if err != nil {
		return err
	}
	m, err := openMoM(conf, home(conf.MoMHome))
	if err != nil || m.hooks().find(hookName).values != nil {
		return err
	}
	return m.publish(ctx, m.round(ctx))
}

// publish takes the rights of an operator, which set-up gives to root on each host.
func (m *mom) publish(ctx context.Context, o offer) error {
	send := func() error {
		var script strings.Builder
		for _, s := range m.settings(o) {
			fmt.Fprintf(&script, "set node %s resources_available.%s = \"%s\"\n", s.vnode, s.resource, s.value)
		}
		qmgr := m.conf.command("qmgr", "-a")
		qmgr.Stdin = []byte(script.String())
		_, err := qmgr.Output(ctx)
		return err
	}
	err := send()
	if long, _ := os.Hostname(); says(err, "Unknown node") && long != m.vnode {
		m.vnode = long
		err = send()
	}
	return err
}
