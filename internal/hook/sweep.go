package hook

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/metrics"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// receiptAge is how much of a job's usage a reboot can lose.
const receiptAge = time.Minute

// Swept is the host as a sweep leaves it. Its facts take the use of units that had a holder during the probe for that holder's.
type Swept struct {
	Facts  node.Facts
	View   node.View
	Report status.Report
}

// Sweep is a host's periodic round: it probes, reclaims the leases of dead jobs, and meters the others.
// After an error the host must offer nothing, though there may be a view of it.
func (h Hook) Sweep(ctx context.Context) (Swept, error) {
	before, _ := h.ReadLedger(ctx)
	if h.Store.Receipts != "" && !before.Missing {
		_ = h.Gates.MarkHooks()
	}
	p, probeErr := h.Probe(ctx, probe.Full)
	if before.Saved != nil || len(p.GPUs) > 0 {
		// The ledger's copy serves while data_dir fails. Without a copy, the facts cannot be gathered.
		err := h.Store.ChangeDrains(ctx, node.Facts{Cards: p.GPUs, Ledger: &before}.Units(), func(*ledger.Drains) {})
		if errors.Is(err, files.ErrNoAnswer) && before.Saved == nil {
			return Swept{}, err
		}
	}
	facts, err := h.gather(ctx, p)
	if err == nil {
		err = h.reclaim(ctx, facts, p)
	}
	h.recordUsage(ctx)
	problem := cmp.Or(h.Broken, probeErr, h.TryGrant(p.Inventory), err)
	if probeErr != nil {
		return Swept{}, problem
	}

	facts, err = h.Gather(p.GPUs)
	if err != nil {
		return Swept{}, cmp.Or(problem, err)
	}
	view := node.Judge(facts, h.Config)
	h.watchShares(ctx, facts.Ledger.Leases, view)
	h.watchIdle(ctx, facts.Ledger.Leases)
	if len(view) > 0 {
		h.recordRunning(ctx, facts.Ledger)
	}
	report := status.Describe(h.Node, view, facts)
	if problem == nil {
		h.writeMetrics(report)
	}
	facts.Explained, facts.Then = view.Held(), view
	for _, l := range before.Leases {
		for _, held := range l.GPUs {
			facts.Explained[held.ID] = facts.Explained[held.ID] || l.State != ledger.Released
		}
	}
	return Swept{Facts: facts, View: view, Report: report}, problem
}

func (h Hook) reclaim(ctx context.Context, facts node.Facts, p node.Probe) error {
	endings, suspended := h.findEndings(facts, ledger.Owner{}), findSuspended(facts.Ledger.Leases)
	view := node.Judge(facts, h.Config)
	var toReset []ending
	err := h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		stored.Remember(p.GPUs)
		applyEndings(stored, endings, p)
		for _, e := range endings {
			if e.Live() {
				e.Logf(syslog.Info, "found to be over")
			}
			if e.reset && e.left == "" && h.becomeWorker(stored, &e) {
				toReset = append(toReset, e)
			}
		}
		for i := range stored.Leases {
			if l := &stored.Leases[i]; l.HasStarted() && len(l.GPUs) > 0 {
				h.observe(l, view, p.Period, suspended[l.Key()])
			}
		}
		return nil
	})
	for _, e := range toReset {
		if err == nil {
			err = h.finish(ctx, e)
		}
	}
	return err
}

// findSuspended marks the jobs whose oldest process is stopped or frozen. No hook runs when a scheduler suspends a job.
func findSuspended(leases []ledger.Lease) map[string]bool {
	suspended := map[string]bool{}
	leases = slices.DeleteFunc(slices.Clone(leases), func(l ledger.Lease) bool { return !l.HasStarted() || len(l.GPUs) == 0 })
	if len(leases) == 0 {
		return suspended
	}
	all := slices.SortedFunc(slices.Values(proc.All()), byAge)
	for _, l := range leases {
		// Open Cluster Scheduler stops the command of a qrsh, but not the program that started it.
		oldest := slices.IndexFunc(all, func(p proc.Process) bool { return p.Name != "qrsh_starter" && l.Owns(p) })
		suspended[l.Key()] = oldest >= 0 && (all[oldest].Stopped || confine.IsFrozen(all[oldest].PID))
	}
	return suspended
}

func byAge(a, b proc.Process) int {
	return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID))
}

func (h Hook) observe(l *ledger.Lease, view node.View, probed ledger.Period, suspended bool) {
	l.State = ledger.Running
	if suspended {
		l.State = ledger.Suspended
	}
	view.Observe(l, probed, time.Now(), h.Config.Probe.Interval.Duration)
	if l.ReceiptAge() > receiptAge {
		_ = l.WriteReceipt()
	}
}

// writeMetrics is skipped when a round fails, so that the file's age gives that away.
func (h Hook) writeMetrics(report status.Report) {
	path := string(h.Config.Metrics.Textfile)
	if path == "" {
		return
	}
	if err := files.Replace(path, metrics.Render(report)); err != nil {
		syslog.Warn(fmt.Sprintf("[metrics] textfile is not written: %v", err))
	}
}

// Obey carries out the orders from a manager host. After a reboot, it rebuilds the ledger first.
func (h Hook) Obey(ctx context.Context, orders node.Orders) {
	if len(orders) == 0 {
		return
	}
	stored, _ := h.ReadLedger(ctx)
	if len(orders.After(stored.LastOrder().ID)) == 0 {
		return
	}
	if err := h.Node.Obey(ctx, orders); err != nil {
		syslog.Warn(fmt.Sprintf("an order to drain or resume is not carried out yet: %v", err))
	}
}
