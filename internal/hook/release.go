package hook

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/usage"
)

// A killed process needs a moment to give back its GPU memory: 156 ms for 40 GiB.
// The driver's figure for the load is up to a second old.
const (
	dyingPause = 150 * time.Millisecond
	dyingTime  = 2 * time.Second
)

// Release ends a job's lease. An empty run means any. It is harmless when nothing is held.
// GPUs on which something of the job is left stay withheld, and a later sweep frees them.
func (h Hook) Release(ctx context.Context, job, run string) error {
	_, err := h.ReleaseAndReport(ctx, job, run)
	return err
}

// ReleaseAndReport is Release, and returns what the job has used. That record has no GPUs if it held none, or never ran.
func (h Hook) ReleaseAndReport(ctx context.Context, job, run string) (used usage.Record, err error) {
	stored, err := h.ReadLedger(ctx)
	live := stored.Find(job, run)
	if err != nil || live == nil {
		return used, err
	}
	leaveCgroups(*live)
	e, p := h.awaitIdle(ctx, *live)
	tests := e.left == "" && len(e.GPUs) > 0 && e.HasStarted() && e.Assignment.Share.MiB == 0 && h.Config.Health.Check != ""
	first, working := e, false
	first.reset = e.reset || tests // either keeps the lease from being released yet
	err = h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		stored.Remember(p.GPUs)
		applyEndings(stored, []ending{first}, p)
		if l := stored.Get(e.Lease); l != nil {
			e.Lease = *l
		}
		working = first.reset && e.left == "" && h.becomeWorker(stored, &e)
		return nil
	})
	if err == nil && working {
		if tests {
			h.testAfter(ctx, e.Lease, p)
		}
		err = h.finish(ctx, e)
	}
	if len(e.GPUs) == 0 {
		return used, err
	}
	if e.left != "" {
		line := fmt.Sprintf("GPU %s stays withheld: %s", e.Assignment.Labels, e.left)
		e.Logf(syslog.Warn, "%s", line)
		h.tell(line)
	}
	h.recordUsage(ctx)
	if !e.Live() && !e.NeverRan {
		used = usage.NewRecord(h.Store.Host, e.Lease, time.Now())
	}
	if h.Config.Job.Summary {
		for _, line := range used.Summary() {
			h.tell(line)
		}
	}
	return used, err
}

// Cancel is Release for a job that could not start on its other hosts. It gets no usage record.
func (h Hook) Cancel(ctx context.Context, l ledger.Lease) error {
	if err := h.amend(ctx, &l, func(l *ledger.Lease) { l.State = ledger.Reserved }); err != nil {
		return err
	}
	return h.Release(ctx, l.Job, l.Run)
}

func (h Hook) testAfter(ctx context.Context, l ledger.Lease, p node.Probe) {
	check := h.newCheck(l.Owner)
	check.Run(ctx, byIdentity(l), node.After)
	if _, err := check.Conclude(ctx, p.GPUs); err != nil {
		l.Logf(syslog.Warn, "%v", err)
	}
}

// leaveCgroups frees the hook and its parents, which would otherwise see the job's GPUs only.
func leaveCgroups(l ledger.Lease) {
	for _, group := range l.Cgroups {
		var pids []int
		for _, p := range proc.Ancestors(os.Getpid()) {
			pids = append(pids, p.PID)
		}
		if err := confine.Group(group).Leave(pids...); err != nil {
			l.Logf(syslog.Warn, "%v", err)
		}
	}
}

// awaitIdle probes until nothing of the job is left, for a short time.
func (h Hook) awaitIdle(ctx context.Context, l ledger.Lease) (e ending, p node.Probe) {
	if len(l.GPUs) == 0 {
		return h.findEnding(l, nil, false), p
	}
	for deadline := time.Now().Add(dyingTime); ; time.Sleep(dyingPause) {
		last := time.Now().After(deadline)
		p, err := h.Probe(ctx, probe.Metered)
		if err != nil {
			return ending{Lease: l, left: fmt.Sprintf("the GPUs cannot be probed: %v", err)}, node.Probe{}
		}
		view := node.Judge(node.Facts{Cards: p.GPUs, Ledger: &ledger.Ledger{Leases: []ledger.Lease{l}}}, h.Config)
		e = h.findEnding(l, view, len(p.GPUs) > 0)
		if e.left == "" || last {
			return e, p
		}
	}
}
