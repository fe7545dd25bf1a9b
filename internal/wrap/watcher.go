package wrap

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/idle"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/usage"
)

// dutiesVariable tells a keeper its duties.
const dutiesVariable = "GPULEASE_QWRAP_DUTIES"

const (
	// firstSample comes before a program has started CUDA, and spares a very short command a probe.
	firstSample = time.Second
	// restFactor keeps many keepers from loading a slow driver: between probes, one rests this many times as long as a probe takes.
	restFactor = 50
	// A record is written at the start and at ever longer intervals, so that a reboot or a killed keeper loses only the rest.
	firstRecord, longestUnrecorded = time.Minute, time.Hour
	recordTimeout                  = 10 * time.Second
)

// duties is what a keeper does beside holding the gates.
type duties struct {
	Ticket claim.Ticket  `json:"ticket"`
	Note   string        `json:"note"`
	Limit  time.Duration `json:"limit"`
	// Lease has no GPUs for a command inside an allocation, whose owner meters them.
	Lease ledger.Lease `json:"lease"`
}

func (w Wrapper) duties(grant Grant) duties {
	d := duties{Ticket: grant.claim.Ticket, Note: w.Note, Limit: grant.limit}
	d.Lease = ledger.Lease{State: ledger.Running, Started: time.Now(), Assignment: grant.Assignment}
	d.Lease.Job, d.Lease.Submitted = cmp.Or(w.job().id(), fmt.Sprint("pid-", os.Getpid())), grant.arrived
	// Records are open to all and last long, and a command's arguments may hold secrets.
	d.Lease.Name = cmp.Or(w.Note, filepath.Base(w.Command[0]))
	for _, unit := range grant.Devices {
		if len(grant.within) == 0 {
			d.Lease.GPUs = append(d.Lease.GPUs, ledger.NewHeld(unit, grant.Assignment.Share))
		}
	}
	return d
}

// watcher is the part of a keeper that limits, meters and records its command.
type watcher struct {
	Wrapper
	mu sync.Mutex // guards the lease
	duties
	inode string // of the claim's gate

	stop    context.CancelFunc
	stopped chan struct{}
	dir     string          // for the records
	told    map[string]bool // what the command is told only once
}

func (k *watcher) start(ctx context.Context, inode string) {
	k.inode, k.stopped, k.told = inode, make(chan struct{}), map[string]bool{}
	ctx, k.stop = context.WithCancel(ctx)
	if k.Limit > 0 {
		go k.enforceLimit(ctx)
	}
	go func() {
		defer close(k.stopped)
		if len(k.Lease.GPUs) > 0 {
			k.watch(ctx)
		}
	}()
}

func sleep(ctx context.Context, d time.Duration) (slept bool) {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func (k *watcher) lease() ledger.Lease {
	k.mu.Lock()
	defer k.mu.Unlock()
	l := k.Lease
	l.GPUs = slices.Clone(l.GPUs)
	return l
}

func (k *watcher) change(do func(l *ledger.Lease)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	do(&k.Lease)
}

func (k *watcher) details() claim.Details {
	l := k.lease()
	d := claim.Details{Note: k.Note, Idle: l.IdleTimes()}
	if k.Limit > 0 {
		d.Until = l.Started.Add(k.Limit + grace(k.Limit))
	}
	if len(l.GPUs) > 0 {
		d.Usage, _ = usage.NewRecord(install.Host(), l, time.Now()).Line()
	}
	return d
}

func (k *watcher) enforceLimit(ctx context.Context) {
	notice := min(k.Limit/2, max(k.Limit/10, time.Minute), 10*time.Minute)
	if !sleep(ctx, k.Limit-notice) {
		return
	}
	k.warn("the command's time of %s is over in %s; it then gets SIGTERM, and %s later SIGKILL",
		text.Age(k.Limit), text.Age(notice), text.Age(grace(k.Limit)))
	if sleep(ctx, notice) {
		k.warn("the command's time of %s is over, so it is ended", text.Age(k.Limit))
		claim.End(k.Ticket, k.inode, os.Geteuid(), grace(k.Limit))
	}
}

// watch samples the GPUs until the command ends, and follows changes to the configuration.
func (k *watcher) watch(ctx context.Context) {
	var err error
	k.Node, err = node.Open()
	if err != nil {
		return
	}
	group, _, _ := proc.FindGroup(strconv.Itoa(os.Getegid()))
	user := proc.UserName(os.Geteuid())
	k.change(func(l *ledger.Lease) { l.User, l.UID, l.Group = user, os.Geteuid(), group })
	k.record()
	recorded := time.Now()
	for pause := min(firstSample, k.Config.Probe.Interval.Duration); sleep(ctx, pause); {
		if n, err := node.Open(); err == nil {
			k.Node = n
		}
		p, err := k.Probe(ctx, probe.Metered)
		if err == nil {
			k.observe(ctx, p, max(pause, k.Config.Probe.Interval.Duration))
		}
		pause = max(k.Config.Probe.Interval.Duration, min(restFactor*(p.Ended-p.Began), 5*time.Minute))
		if time.Since(recorded) > min(max(recorded.Sub(k.lease().Started), firstRecord), longestUnrecorded) {
			k.record()
			recorded = time.Now()
		}
	}
}

func (k *watcher) observe(ctx context.Context, p node.Probe, interval time.Duration) {
	facts, err := k.Gather(p.GPUs)
	if err != nil || ctx.Err() != nil {
		return
	}
	facts.User = new(proc.Self())
	view, cfg, l := node.Judge(facts, k.Config), k.Config.Idle, k.lease()
	l.State = ledger.Running
	if slices.ContainsFunc(view, func(u node.Unit) bool { return l.Held(u.ID()) != nil && u.Utilization != nil && *u.Utilization == 0 }) &&
		slices.ContainsFunc(claim.Processes(k.Ticket, k.inode, l.UID), func(p proc.Process) bool { return p.Stopped }) {
		l.State = ledger.Suspended
	}
	view.Observe(&l, p.Period, time.Now(), interval)
	notice := idle.Decide(&l, cfg, "command", func() bool { return !idle.IsExempt(l.Owner, cfg, facts.User.InGroup) }, time.Now())
	k.change(func(stored *ledger.Lease) { stored.GPUs = l.GPUs })
	if notice.Event != idle.None {
		k.warn("%s", notice.Line)
		notice.Report(ctx, l.Owner, cfg, k.Store.Host)
	}
	if notice.Event == idle.End {
		claim.End(k.Ticket, k.inode, l.UID, grace(cfg.EndAfter.Duration))
	}
	for _, e := range view.ExcessesFor(l.Assignment.Share, k.Config.Job.KillOverShare) {
		k.tellOnce(e.Share, e.Line)
		e.Enforce()
	}
	for _, u := range view {
		if l.Held(u.ID()) != nil && u.Has(node.Reserved) {
			k.tellOnce(u.Reservation.ID, fmt.Sprintf("GPU %s is now %s; please end this command", u.Label(), u.Reservation.Describe(time.Now())))
		}
	}
}

func (k *watcher) tellOnce(key, line string) {
	if !k.told[key] {
		k.warn("%s", line)
	}
	k.told[key] = true
}

// end notes that the command has let go of its GPUs.
func (k *watcher) end() {
	k.change(func(l *ledger.Lease) { l.End(time.Now()) })
	if k.stop != nil {
		k.stop()
	}
}

// finish writes the last record. The next command may have the GPUs by now, so only the energy counter is read.
func (k *watcher) finish(ctx context.Context) {
	if k.stop == nil {
		return
	}
	<-k.stopped
	if k.Node == nil || k.dir == "" {
		return
	}
	if slices.ContainsFunc(k.lease().GPUs, func(h ledger.Held) bool { return h.Meter.CounterMJ != nil }) {
		p, _ := k.Probe(ctx, probe.Metered)
		k.change(func(l *ledger.Lease) { l.ReadCounters(p.GPUs, p.Period) })
	}
	k.record()
}

func (k *watcher) record() {
	r := usage.NewRecord(k.Store.Host, k.lease(), time.Now())
	r.Running = false // its keeper tells while it does
	n, known := k.Node, k.dir
	dir, err := files.Within(recordTimeout, n.Store.DataDir, func() (dir string, err error) {
		switch dir = known; {
		case dir != "" || n.Config.Usage.MaxSize.Bytes == 0:
		case files.IsShared(usage.UsersDir(n.Store.DataDir)):
			dir = usage.UsersDir(n.Store.DataDir)
		case os.Geteuid() == 0:
			dir, err = n.Store.DataDir, files.MakeDir(n.Store.DataDir)
		default:
			dir, err = n.MakeUserDir(k.Environ)
		}
		return dir, cmp.Or(err, usage.AppendOwn(dir, n.Config.Usage.MaxSize.Bytes, r))
	})
	k.dir = cmp.Or(k.dir, dir)
	if err != nil {
		k.lease().Logf(syslog.Warn, "its usage is not recorded: %v", err)
	}
}
