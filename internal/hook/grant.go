package hook

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// grant probes, chooses GPUs, and records them in a new lease. It returns the job's live lease if it has one.
func (h Hook) grant(ctx context.Context, job Job, state ledger.State) (l ledger.Lease, p node.Probe, err error) {
	if h.Broken != nil {
		return l, p, h.Broken
	}
	p, err = h.Probe(ctx, probe.Metered)
	if err != nil {
		return l, p, fmt.Errorf("the GPUs cannot be probed: %w", err)
	}
	facts, err := h.gather(ctx, p)
	if err != nil {
		return l, p, err
	}
	endings := h.findEndings(facts, job.Owner)

	var gates claim.Bound
	defer func() { gates.Close() }() // only once the ledger is saved
	var refusal error
	isNew := false
	err = h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		if have := stored.Find(job.Job, job.Run); have != nil {
			l = *have
			return nil
		}
		stored.Remember(p.GPUs)
		applyEndings(stored, endings, p)
		facts.Ledger = stored
		// A refusal is no reason to lose what was reclaimed, so it does not fail the update.
		l, gates, refusal = h.choose(job, facts)
		if refusal == nil {
			l.State, isNew = state, true
			startMeters(&l, p)
			stored.Leases = append(stored.Leases, l)
			refusal = l.WriteReceipt()
		}
		if refusal != nil && isNew {
			stored.Drop(l)
		}
		return nil
	})
	switch {
	case err != nil && isNew:
		l.RemoveReceipt()
	case isNew && refusal == nil:
		l.Logf(syslog.Info, "granted GPU %s (%s)", l.Assignment.Labels, l.Assignment.IDs)
	}
	return l, p, cmp.Or(err, refusal)
}

// gather is Gather, after rebuilding a ledger that is missing or damaged.
func (h Hook) gather(ctx context.Context, p node.Probe) (node.Facts, error) {
	facts, err := h.Gather(p.GPUs)
	if !facts.Ledger.Missing || h.Store.Receipts == "" {
		return facts, err
	}
	if _, err := h.ReadLedger(ctx); err != nil {
		return facts, err
	}
	return h.Gather(p.GPUs)
}

// ReadLedger rebuilds a ledger that is missing or damaged.
func (h Hook) ReadLedger(ctx context.Context) (ledger.Ledger, error) {
	if stored, err := h.Store.Read(); !stored.Missing {
		return stored, err
	}
	if err := h.Store.Update(ctx, func(*ledger.Ledger) error { return nil }); err != nil {
		return ledger.Ledger{}, err
	}
	return h.Store.Read()
}

// choose runs under the lock, and binds the gates of the lease that it returns.
func (h Hook) choose(job Job, facts node.Facts) (ledger.Lease, claim.Bound, error) {
	view := node.Judge(facts, h.Config)
	job.Request.Prefer = view.NamedCards(job.Name, h.Config)
	judge := func(correct func(claim.List)) (view node.View, err error) {
		facts.Gates, err = h.Gates.List()
		if err == nil {
			correct(facts.Gates)
			view = node.Judge(facts, h.Config)
		}
		return view, err
	}
	job.Request.OnlyShared = job.Request.ShareMiB > 0
	units, gates, view, err := node.Taking{Gates: h.Gates, Mode: claim.Grant, Request: job.Request,
		Share: job.share(), Judge: judge}.Take(view)
	if err != nil {
		return ledger.Lease{}, nil, err
	}
	return h.newLease(job, view, units), gates, nil
}

func (h Hook) newLease(job Job, view node.View, units []gpu.Device) ledger.Lease {
	numbering := h.Numbering(h.Config.Confine.Enabled)
	numbering.UUIDs = numbering.UUIDs || job.UUIDs
	l := ledger.Lease{Owner: job.Owner, State: ledger.Running, Started: time.Now(), Marks: job.Marks, Named: job.Request.Prefer}
	l.Counters = job.Request.Counters
	l.Assignment = view.Assign(units, job.share(), numbering)
	l.Assignment.Alias = job.Alias
	if len(units) == 0 {
		l.Assignment.Nice = h.Config.Job.CPUNice.Value
	}
	for _, d := range units {
		held := ledger.NewHeld(d, job.share())
		if h.Config.Job.ExclusiveMode && job.Request.ShareMiB == 0 && d.Slice == nil && d.ComputeMode != gpu.ModeExclusive {
			held.Restore = gpu.ModeDefault
		}
		l.GPUs = append(l.GPUs, held)
	}
	return l
}

// recordEmpty lists a job without GPUs, so that its login shells and tasks find that out.
// It needs no probe, and a ledger that cannot be written stops the job only if it must be confined.
func (h Hook) recordEmpty(ctx context.Context, job Job) (ledger.Lease, error) {
	job.Request.ShareMiB = 0
	l := h.newLease(job, nil, nil)
	err := h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		if have := stored.Find(job.Job, job.Run); have != nil {
			l = *have
			return nil
		}
		for earlier := stored.Find(job.Job, ""); earlier != nil; earlier = stored.Find(job.Job, "") {
			earlier.End(time.Now())
		}
		stored.Leases = append(stored.Leases, l)
		return nil
	})
	switch {
	case err == nil:
		job.Logf(syslog.Info, "asks for no GPU, and sees none")
	case h.Config.Confine.Enabled:
		job.Logf(syslog.Warn, "refused: %v", err)
		return l, err
	default:
		job.Logf(syslog.Warn, "not recorded: %v", err)
	}
	return l, nil
}

// amend changes a live lease: in the ledger, in its receipt, and the caller's copy.
func (h Hook) amend(ctx context.Context, l *ledger.Lease, change func(*ledger.Lease)) error {
	var changed ledger.Lease
	err := h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		live := stored.Find(l.Job, l.Run)
		if live == nil {
			return fmt.Errorf("job %s has no lease on this host", l.Job)
		}
		change(live)
		changed = *live
		return live.WriteReceipt()
	})
	if err == nil {
		*l = changed
	}
	return err
}
