package pbs

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// retryDelay keeps a job that is refused again and again from spinning.
	retryDelay = 30 * time.Second
	// joinGrace covers a sister's other begin hooks: its MoM makes the job's files after them.
	joinGrace = time.Minute
	// alarmMargin is left for answering before PBS kills a hook or script.
	alarmMargin = 3 * time.Second

	leastMemoryMiB = 256
	leastFileMiB   = 64
)

// answerHook serves one event of the MoM hook. At launch, log is the job's standard error.
func answerHook(ctx context.Context, in io.Reader, out, log io.Writer) error {
	e, err := readEvent(in)
	if err != nil {
		return err
	}
	conf, err := ReadConf()
	if err != nil {
		return err
	}
	m, err := openMoM(conf, home(conf.MoMHome))
	if err != nil {
		return err
	}
	if m.vnode = e["node"]; m.names.count() != e["resource"] {
		m.broken = cmp.Or(m.broken, fmt.Errorf("the hook serves the resource %s, but the configuration names %s; run gpulease setup pbs --apply", e["resource"], m.names))
		m.names = resources(e["resource"])
	}
	ctx, cancel := context.WithTimeout(ctx, max(m.hooks().find(hookName).alarm()-alarmMargin, time.Second))
	defer cancel()

	var a answer
	switch e["event"] {
	case "begin":
		m.begin(ctx, e, &a)
	case "launch":
		m.Log = log
		m.launch(ctx, e, &a)
	case "attach":
		if _, _, err := m.admit(ctx, e); err != nil {
			a.add("reject", err.Error())
		}
	case "epilogue":
		m.epilogue(ctx, e, &a)
	case "periodic":
		a.publish(m.settings(m.round(ctx)))
	}
	_, err = io.WriteString(out, a.String())
	return err
}

// job reads this host's share of the event's job.
func (m *mom) job(e event) (job hook.Job, err error) {
	var names []string
	if !e.primary() {
		names = []string{m.vnode, install.ShortHost(m.vnode), install.Host()}
		for _, v := range m.gpuVnodes() {
			names = append(names, v.name)
		}
	}
	if job.Request, _, err = (booking{e["exec_vnode"], e["exec_host2"], e["schedselect"]}).share(m.names, names); err != nil {
		return job, fmt.Errorf("%w: %w", errRequest, err)
	}
	if job.Owner, err = m.owner(e["id"], e.run(), e["Job_Name"], e["euser"]); err != nil {
		return job, fmt.Errorf("%w: %w", errRequest, err)
	}
	if job.Witness.File = m.jobFile(job.Job, ".TK"); !exists(job.Witness.File) {
		job.Witness.Until = time.Now().Add(joinGrace)
	}
	if job.Request.Count > 0 && m.broken != nil {
		return job, m.broken
	}
	return job, m.followCgroups(&job)
}

// begin runs while the whole MoM waits. So the first host tests its GPUs only at launch.
// A sister has no such later moment.
func (m *mom) begin(ctx context.Context, e event, a *answer) {
	job, err := m.job(e)
	switch {
	case err != nil:
		syslog.Warn(fmt.Sprintf("job %s of %s: refused: %v", e["id"], e["euser"], err))
	case e.primary():
		_, err = m.Reserve(ctx, job)
	default:
		_, err = m.Acquire(ctx, job)
	}
	if err != nil {
		m.refuse(ctx, e, job, err, a)
		return
	}
	// The MoM sets a job's limits before it starts the launch hook. Under tight ones Python
	// dies, or the MoM's child spins for ever on SIGXFSZ as it writes the hook's input.
	limits := split(e["Resource_List"], ',')
	if mib, err := parseSize(valueOf(limits, "pvmem")); err == nil && mib > 0 && mib < leastMemoryMiB { // 0 is no limit
		a.add("limit", "pvmem", fmt.Sprintf("%dmb", leastMemoryMiB))
	}
	if mib, err := parseSize(valueOf(limits, "file")); err == nil && mib < leastFileMiB {
		a.add("limit", "file", fmt.Sprintf("%dmb", leastFileMiB))
	}
}

// refuse sends a job back so that it is neither held nor tried here again at once.
func (m *mom) refuse(ctx context.Context, e event, job hook.Job, cause error, a *answer) {
	tries, subjob, gpus := e.attempts(), isSubjob(e["id"]), job.Request.Count > 0
	if gpus {
		a.publish(m.settings(m.afterRefusal(ctx, job.Request, cause, subjob && tries.repeated())))
	}
	// A subjob is never delayed: OpenPBS 23 would then end its array with no subjob run.
	if !subjob && tries.repeated() {
		a.add("delay", strconv.Itoa(int(retryDelay.Seconds())))
	}
	if gpus || !subjob { // else nothing but the hold would stop it
		a.add("run_count", strconv.Itoa(tries.forgiven()))
	}
	if e["event"] == "launch" {
		a.add("rerun") // a bare rejection would delete the job
	}
	a.add("reject", cause.Error())
}

func (m *mom) launch(ctx context.Context, e event, a *answer) {
	job, l, err := m.admit(ctx, e)
	if err != nil {
		fmt.Fprintln(m.Log, "gpulease: not started:", text.Plain(err.Error()))
		m.refuse(ctx, e, job, err, a)
		return
	}
	variables := l.Variables(m.Tree, requeueVariable+"="+m.requeueFile(l.Job), runVariable+"="+l.Run)
	for _, name := range variables.Remove {
		a.add("unset", name) // an earlier release's hook file passes over this
	}
	for _, variable := range variables.Set {
		name, value, _ := strings.Cut(variable, "=")
		a.add("env", name, value)
	}
}

// admit takes a process into the job's lease.
func (m *mom) admit(ctx context.Context, e event) (job hook.Job, l lease.Lease, err error) {
	p, err := proc.Stat(number(e["pid"]))
	if err != nil {
		return job, l, err
	}
	job, unfit := m.job(e)
	ledger, _ := m.Store.Read() // Acquire rebuilds a corrupt one
	switch found := ledger.Find(e["id"], e.run()); {
	case found == nil && unfit != nil:
		err = unfit
	case found == nil:
		l, err = m.Acquire(ctx, job)
	case e.primary() && len(found.Trail.Sessions) == 0 && unfit == nil:
		l, err = m.Confirm(ctx, job, *found)
	default:
		l = *found
	}
	if err != nil {
		return job, l, err
	}
	lowerPriority(l, p.PID)
	return job, l, m.Admit(ctx, l, p.PID, trailOf(p))
}
