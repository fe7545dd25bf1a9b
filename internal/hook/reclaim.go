package hook

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/usage"
)

// update changes the ledger. change calls settle at the point where the leases of ended
// jobs are to go. cards is the latest probe; without one, no GPU is taken for idle.
func (h Hook) update(ctx context.Context, cards []gpu.Device, change func(ledger *ledger.Ledger, settle func()) error) error {
	var gone []ledger.Lease
	err := h.Store.Update(ctx, func(ledger *ledger.Ledger) error {
		ledger.Remember(cards)
		return change(ledger, func() { gone = h.settle(ctx, ledger, cards) })
	})
	if err == nil {
		h.closeOut(ctx, gone, "released")
	}
	return err
}

// settle removes and returns the leases whose jobs are over and have left nothing behind.
func (h Hook) settle(ctx context.Context, stored *ledger.Ledger, cards []gpu.Device) (gone []ledger.Lease) {
	now, devices := time.Now(), gpu.Units(cards)
	kept := []ledger.Lease{}
	for _, l := range stored.Leases {
		if l.Ended.IsZero() && l.Over(now) {
			syslog.Info(fmt.Sprintf("job %s of %s: found to be over", l.Job, l.User))
			end(&l, devices, now)
		}
		idle := !l.Ended.IsZero() && (len(l.GPUs) == 0 || len(cards) > 0 && h.remains(l, devices) == "")
		if idle && h.tidy(ctx, &l, devices) {
			gone = append(gone, l)
		} else {
			kept = append(kept, l)
		}
	}
	stored.Leases = kept
	return gone
}

// remains names what an ended job has left, on its GPUs or elsewhere.
// Where the site wants that, it also ends the job's processes that are on its GPUs.
func (h Hook) remains(l ledger.Lease, devices []gpu.Device) (left string) {
	for _, d := range devices {
		if use := node.OutsideUse(d, h.Config.GPUs); use != "" && l.Holds(d.ID()) {
			left = fmt.Sprintf("%s, on GPU %s", use, d.Label())
			if h.Config.Job.KillLeftovers {
				killLeftovers(l, d)
			}
		}
	}
	if left == "" {
		if survivors := l.Survivors(); len(survivors) > 0 {
			left = fmt.Sprintf("process %d (%s) of the job still runs", survivors[0].PID, survivors[0].Name)
		}
	}
	return left
}

func killLeftovers(l ledger.Lease, d gpu.Device) {
	for _, onGPU := range d.Computing() {
		if p, err := proc.Stat(onGPU.PID); err == nil && l.Owns(p) && p.Kill() == nil {
			syslog.Warn(fmt.Sprintf("job %s of %s: killed process %d (%s), left on GPU %s", l.Job, l.User, p.PID, p.Name, d.Label()))
		}
	}
}

// tidy undoes what was done to the host for a lease, and reports whether all is undone.
func (h Hook) tidy(ctx context.Context, l *ledger.Lease, devices []gpu.Device) bool {
	err := h.restoreModes(ctx, l)
	// A mode that cannot be set keeps the lease only while it is seen to be wrong. It never was
	// changed where NVML cannot run, and the reset that brings a lost card back restores it.
	if !slices.ContainsFunc(devices, func(d gpu.Device) bool { return l.Holds(d.ID()) && d.ComputeMode == gpu.ModeExclusive }) {
		err = nil
	}
	err = errors.Join(err, removeCgroups(l))
	if err != nil && !errors.Is(err, confine.ErrBusy) {
		syslog.Warn(fmt.Sprintf("job %s of %s: the lease is kept: %v", l.Job, l.User, err))
	}
	return err == nil
}

func (h Hook) restoreModes(ctx context.Context, l *ledger.Lease) (failures error) {
	for i, held := range l.GPUs {
		if held.Restore == "" {
			continue
		}
		if err := h.Prober.SetComputeMode(ctx, held.ID, held.Restore); err != nil {
			failures = errors.Join(failures, fmt.Errorf("the compute mode of GPU %s cannot be restored: %w", held.Label, err))
		} else {
			l.GPUs[i].Restore = ""
		}
	}
	return failures
}

func removeCgroups(l *ledger.Lease) error {
	for len(l.Cgroups) > 0 {
		if err := l.Cgroups[0].Remove(); err != nil {
			return err
		}
		l.Cgroups = l.Cgroups[1:]
	}
	return nil
}

// closeOut follows the commit that dropped leases, so that none is accounted twice.
func (h Hook) closeOut(ctx context.Context, gone []ledger.Lease, how string) {
	for _, l := range gone {
		l.RemoveReceipt()
		if len(l.GPUs) == 0 {
			continue
		}
		syslog.Info(fmt.Sprintf("job %s of %s: GPU %s %s", l.Job, l.User, l.Assignment.Labels, how))
		err := h.Store.Locked(ctx, func() error {
			return usage.Append(h.Store.DataDir, h.Config.Usage.MaxSize.Bytes, h.record(l))
		})
		if err != nil {
			syslog.Warn(fmt.Sprintf("job %s of %s: its usage is not recorded: %v", l.Job, l.User, err))
		}
	}
}

func (h Hook) record(l ledger.Lease) usage.Record {
	r := usage.Record{
		Host: h.Store.Host, Job: l.Job, Name: l.Name, User: l.User,
		Submitted: l.Submitted, Started: l.Started, Ended: l.Ended,
	}
	for _, held := range l.GPUs {
		r.GPUs = append(r.GPUs, held.Meter.Result(held.Label, held.ID, held.Name))
	}
	return r
}
