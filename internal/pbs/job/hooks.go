// Package job answers the events of the MoM hook. It runs as root for each job.
package job

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// Option is the argument with which hook.py calls the prolog.
	Option = "--pbs-hook"

	// retryDelay keeps a job that is refused again and again from spinning.
	retryDelay = 30 * time.Second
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
	m, err := mom.Open(conf, client.Home(conf.MoMHome))
	if err != nil {
		return err
	}
	m.Vnode = e["node"]
	if m.Names.Count() != e["resource"] {
		m.Broken = cmp.Or(m.Broken, fmt.Errorf("the hook serves the resource %s, but the configuration names %s; run gpulease setup pbs --apply", e["resource"], m.Names))
		m.Names = client.Resources(e["resource"])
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
	case "epilogue":
		epilogue(ctx, m, e, &a)
	case "periodic":
		a.publish(sensor.Settings(m, sensor.Round(ctx, m)))
	}
	_, err = io.WriteString(out, a.String())
	return err
}

// readJob reads this host's share of the event's job.
func readJob(m *mom.Host, e event) (job hook.Job, err error) {
	var names []string
	if !e.primary() {
		names = []string{m.Vnode, install.ShortHost(m.Vnode), install.Host()}
		for _, v := range sensor.GPUVnodes(m) {
			names = append(names, v.Name)
		}
	}
	booking := client.Booking{Vnodes: e["exec_vnode"], Hosts: e["exec_host2"], Chunks: e["schedselect"]}
	if job.Request, _, err = booking.OnHost(m.Names, names); err != nil {
		return job, fmt.Errorf("%w: %w", mom.ErrRequest, err)
	}
	if job.Owner, err = m.Owner(e["id"], e.run(), e["Job_Name"], e["euser"]); err != nil {
		return job, fmt.Errorf("%w: %w", mom.ErrRequest, err)
	}
	job.Witness.File = m.JobFile(job.Job, ".TK")
	if !client.Exists(job.Witness.File) {
		job.Witness.Until = time.Now().Add(joinGrace)
	}
	if job.Request.Count > 0 && m.Broken != nil {
		return job, m.Broken
	}
	return job, m.FollowCgroups(&job)
}

// begin runs while the whole MoM waits. So the first host tests its GPUs only at launch.
// A sister has no such later moment.
func begin(ctx context.Context, m *mom.Host, e event, a *answer) {
	job, err := readJob(m, e)
	switch {
	case err != nil:
		syslog.Warn(fmt.Sprintf("job %s of %s: refused: %v", e["id"], e["euser"], err))
	case e.primary():
		_, err = m.Reserve(ctx, job)
	default:
		_, err = m.Acquire(ctx, job)
	}
	if err != nil {
		refuse(ctx, m, e, job, err, a)
		return
	}
	// The MoM sets a job's limits before it starts the launch hook. Under tight ones Python
	// dies, or the MoM's child spins for ever on SIGXFSZ as it writes the hook's input.
	limits := client.Split(e["Resource_List"], ',')
	if mib, err := client.ParseSize(client.ValueOf(limits, "pvmem")); err == nil && mib > 0 && mib < leastMemoryMiB { // 0 is no limit
		a.add("limit", "pvmem", fmt.Sprintf("%dmb", leastMemoryMiB))
	}
	if mib, err := client.ParseSize(client.ValueOf(limits, "file")); err == nil && mib < leastFileMiB {
		a.add("limit", "file", fmt.Sprintf("%dmb", leastFileMiB))
	}
}

// refuse sends a job back so that it is neither held nor tried here again at once.
func refuse(ctx context.Context, m *mom.Host, e event, job hook.Job, cause error, a *answer) {
	tries, subjob, gpus := e.attempts(), client.IsSubjob(e["id"]), job.Request.Count > 0
	if gpus {
		a.publish(sensor.Settings(m, sensor.AfterRefusal(ctx, m, job.Request, cause, subjob && tries.Repeated())))
	}
	// A subjob is never delayed: OpenPBS 23 would then end its array with no subjob run.
	if !subjob && tries.Repeated() {
		a.add("delay", strconv.Itoa(int(retryDelay.Seconds())))
	}
	if gpus || !subjob { // else nothing but the hold would stop it
		a.add("run_count", strconv.Itoa(tries.RunCountWithoutThis()))
	}
	if e["event"] == "launch" {
		a.add("rerun") // a bare rejection would delete the job
	}
	a.add("reject", cause.Error())
}

func launch(ctx context.Context, m *mom.Host, e event, a *answer) {
	job, l, err := admit(ctx, m, e)
	if err != nil {
		fmt.Fprintln(m.Log, "gpulease: not started:", text.Plain(err.Error()))
		refuse(ctx, m, e, job, err, a)
		return
	}
	variables := l.Variables(m.Tree, client.RequeueVariable+"="+m.RequeueFile(l.Job), client.RunVariable+"="+l.Run)
	for _, name := range variables.Remove {
		a.add("unset", name) // an earlier release's hook file passes over this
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
	switch found := stored.Find(e["id"], e.run()); {
	case found != nil && found.HasStarted():
		l = *found
	case found == nil && unfit != nil:
		err = unfit
	default:
		l, err = m.Acquire(ctx, job)
	}
	if err != nil {
		return job, l, err
	}
	proc.LowerPriority(p.PID, l.Assignment.Nice)
	return job, l, m.Admit(ctx, l, p.PID, mom.MarksOf(p))
}
