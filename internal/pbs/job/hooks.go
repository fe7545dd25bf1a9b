// Package job answers the events of the MoM hook. It runs as root for each job.
package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// Option is the argument with which hook.py calls the prolog.
	Option = "--pbs-hook"

	// joinGrace covers a sister's other begin hooks: its MoM makes the job's files after them.
	joinGrace = time.Minute

	leastMemoryMiB = 256
	leastFileMiB   = 64
)

// Answer serves one event of the MoM hook. At launch, log is the job's standard error.
func Answer(ctx context.Context, in io.Reader, out, log io.Writer) error {
	e, err := readEvent(in)
	if err != nil {
		return err
	}
	conf, err := client.ReadConf()
	if err != nil {
		return err
	}
	m, err := mom.Open(conf)
	if err != nil {
		return err
	}
	m.Vnode = e["node"]
	if m.Names.Count() != e["resource"] {
		const mismatch = "the hook serves the resource %s, but the configuration names %s; run gpulease setup pbs --apply"
		m.Broken = cmp.Or(m.Broken, fmt.Errorf(mismatch, e["resource"], m.Names))
		m.Names = place.Resources(e["resource"])
	}
	ctx, cancel := context.WithTimeout(ctx, max(m.Hooks().Find(client.HookName).Alarm()-mom.AlarmMargin, time.Second))
	defer cancel()

	var a answer
	switch e["event"] {
	case "begin":
		begin(ctx, m, e, &a)
	case "launch":
		m.Log = log
		launch(ctx, m, e, &a)
	case "attach":
		if _, _, err := admit(ctx, m, e); err != nil {
			a.add("reject", err.Error())
		}
	case "abort":
		abort(ctx, m, e)
	case "epilogue":
		epilogue(ctx, m, e, &a)
	case "periodic":
		a.publish(sensor.Settings(m, sensor.Round(ctx, m)))
	case "trial":
		a.publish([]sensor.Setting{sensor.Trial(ctx, m)})
	}
	_, err = io.WriteString(out, a.String())
	return err
}

// readJob reads this host's part of the event's job.
func readJob(m *mom.Host, e event) (job hook.Job, err error) {
	var names []string
	if !e.primary() {
		names = []string{m.Vnode, install.ShortHost(m.Vnode), install.Host()}
		for _, v := range sensor.GPUVnodes(m) {
			names = append(names, v.Name)
		}
	}
	job.Request, _, err = e.booking().OnHost(m.Names, names)
	if err == nil {
		job.Owner, err = m.Owner(e["id"], e.run(), e["Job_Name"], e["euser"])
	}
	if err != nil {
		return job, fmt.Errorf("%w: %w", mom.ErrRequest, err)
	}
	job.Accounting, job.SpansHosts = mom.AccountingOf(e), mom.SpansHosts(e["exec_host2"])
	job.Witness.File = m.JobFile(job.Job, ".TK")
	if !client.Exists(job.Witness.File) {
		job.Witness.Until = time.Now().Add(joinGrace)
	}
	if job.Request.Count > 0 && m.Broken != nil {
		return job, m.Broken
	}
	return job, m.FollowCgroups(&job)
}

// begin runs while the whole MoM waits. So the first host tests its GPUs, and asks the server, only at launch.
// A sister has no such later moment.
func begin(ctx context.Context, m *mom.Host, e event, a *answer) {
	job, err := readJob(m, e)
	if job.Request.Count > 0 {
		m.CatchUp(ctx)
	}
	mixed := job.Request.Count > 0 && m.IsMixed()
	if err == nil && mixed && job.Request.ShareMiB == 0 {
		job.Request.Others = m.OtherRequests(ctx, job.Request)
	}
	if err == nil && job.Request.Count > 0 && e["project"] == "" { // the hook file is of an earlier release
		job.Project = m.AskProject(ctx, job.Job)
	}
	switch {
	case err != nil:
		e.logf("refused: %v", err)
	case e.primary():
		_, err = m.Reserve(ctx, job)
	default:
		m.AddSubmitted(ctx, &job)
		_, err = m.Acquire(ctx, job)
	}
	waitsAtLaunch := e.primary() && e.cannotBeSentAway() && job.Request.Count > 0
	switch {
	case err != nil && !waitsAtLaunch:
		refuse(ctx, m, e, job, err, a)
		return
	case err != nil:
		a.explain(m, err)
	case mixed:
		a.publish(sensor.Settings(m, sensor.Current(ctx, m)))
	}
	// The MoM sets a job's limits before it starts the launch hook. Under tight ones Python
	// dies, or the MoM's child spins for ever on SIGXFSZ as it writes the hook's input.
	if mib, err := client.ParseSize(e.resource("pvmem")); err == nil && mib > 0 && mib < leastMemoryMiB { // 0 is no limit
		a.add("limit", "pvmem", fmt.Sprintf("%dmb", leastMemoryMiB))
	}
	if mib, err := client.ParseSize(e.resource("file")); err == nil && mib < leastFileMiB {
		a.add("limit", "file", fmt.Sprintf("%dmb", leastFileMiB))
	}
}

// finalError marks a refusal that no further try would change.
type finalError struct{ error }

func launch(ctx context.Context, m *mom.Host, e event, a *answer) {
	job, l, err := admit(ctx, m, e)
	if err != nil {
		fmt.Fprintln(m.Log, "gpulease: not started:", text.Plain(err.Error()))
		if _, final := errors.AsType[finalError](err); final {
			e.logf("ended: %v", err)
			a.explain(m, err)
			a.add("reject", err.Error()) // which deletes the job
		} else {
			refuse(ctx, m, e, job, err, a)
		}
		return
	}
	if tries := e.attempts(); e.primary() && tries.RunVersion > tries.RunCount && e.hasGPUs() {
		a.add("reason", "gpulease: started on "+m.Vnode) // PBS cannot clear that of an earlier try
	}
	variables := l.Variables(m.Tree, client.RequeueVariable+"="+m.RequeueFile(l.Job), client.RunVariable+"="+l.Run)
	variables = variables.For(strings.Split(e["settings"], "\n"))
	for _, name := range variables.Remove {
		a.add("unset", name)
	}
	for _, variable := range variables.Set {
		name, value, _ := strings.Cut(variable, "=")
		a.add("env", name, value)
	}
}

// admit takes a process into the job's lease.
func admit(ctx context.Context, m *mom.Host, e event) (job hook.Job, l ledger.Lease, err error) {
	p, err := proc.Stat(client.Number(e["pid"]))
	if err != nil {
		return job, l, err
	}
	job, unfit := readJob(m, e)
	stored, _ := m.ReadLedger(ctx)
	found := stored.Find(e["id"], e.run())
	isScript := e.primary() && e["event"] == "launch" && (found == nil || len(found.Marks.Sessions) == 0)
	if isScript && !e.hasGPUs() {
		if err := m.CheckUnbooked(ctx, e["id"], e.resource("place")); err != nil {
			return job, l, finalError{err}
		}
	}
	switch {
	case found != nil && found.HasStarted():
		l = *found
		if isScript {
			m.TellIfUncounted(job)
		}
	case found == nil && unfit != nil:
		err = unfit
	default:
		m.AddSubmitted(ctx, &job)
		l, err = m.Acquire(ctx, job)
		if err != nil && isScript && e.cannotBeSentAway() {
			l, err = m.AwaitGPUs(ctx, job, err, time.Now().Add(mom.RetryDelay))
		}
	}
	if err != nil {
		return job, l, err
	}
	if isScript {
		m.Rename(ctx, l)
	}
	proc.LowerPriority(p.PID, l.Assignment.Nice)
	err = m.Admit(ctx, &l, p.PID, mom.MarksOf(p))
	return job, l, err
}
