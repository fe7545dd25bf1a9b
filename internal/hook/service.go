package hook

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/proc"
	"github.com/gpulease/gpulease/internal/syslog"
)

// Drain takes devices out of service. Jobs that hold them run on.
func (h Hook) Drain(ctx context.Context, drains []lease.Drain) error {
	return h.Store.Update(ctx, func(ledger *lease.Ledger) error {
		err := h.Store.ChangeDrains(func(stored *lease.Drains) {
			for _, drain := range drains {
				stored.Drains = append(slices.DeleteFunc(stored.Drains, func(d lease.Drain) bool { return d.ID == drain.ID }), drain)
			}
		})
		if err != nil && drains[0].Quarantine {
			// A full disk must neither fail the job nor leave a bad GPU in service.
			syslog.Warn(fmt.Sprintf("a quarantine will not outlast a reboot: %v", err))
			ledger.Drains, err = append(ledger.Drains, drains...), nil
		}
		for _, drain := range drains {
			if err == nil {
				syslog.Warn(fmt.Sprintf("GPU %s is out of service: %s", drain.ID, drain.Reason))
			}
		}
		return err
	})
}

// Resume ends the drains and quarantines of devices, pardons the errors that they have
// logged so far, and forgets those that have been taken out of the machine.
func (h Hook) Resume(ctx context.Context, devices node.View) error {
	return h.Store.Update(ctx, func(ledger *lease.Ledger) error {
		return h.Store.ChangeDrains(func(stored *lease.Drains) {
			for _, d := range devices {
				drained := func(drain lease.Drain) bool { return drain.ID == d.ID() }
				stored.Drains, ledger.Drains = slices.DeleteFunc(stored.Drains, drained), slices.DeleteFunc(ledger.Drains, drained)
				stored.Pardons = append(slices.DeleteFunc(stored.Pardons, func(p lease.Pardon) bool { return p.ID == d.ID() }),
					lease.Pardon{ID: d.ID(), Time: time.Now(), Boot: proc.BootID(), ECCErrors: d.ECCErrors})
				if d.Lost != "" {
					ledger.Seen = slices.DeleteFunc(ledger.Seen, func(seen gpu.Device) bool { return seen.SameCard(d.Device) })
				}
				syslog.Info(fmt.Sprintf("GPU %s is resumed", d.ID()))
			}
		})
	})
}

// Revoke drops the leases of a job by hand, and returns them.
// Unless forced, it refuses a job that still runs.
func (h Hook) Revoke(ctx context.Context, job string, force bool) ([]lease.Lease, error) {
	cards, _ := h.Cards(ctx, probe.Metered) // only for the usage record
	var revoked []lease.Lease
	err := h.Store.Update(ctx, func(ledger *lease.Ledger) error {
		kept := []lease.Lease{}
		for _, l := range ledger.Leases {
			if !l.Is(job) {
				kept = append(kept, l)
				continue
			}
			if !force && !l.Over(time.Now()) {
				return fmt.Errorf("job %s still runs, and another job would get its GPUs; delete it with qdel, or add --force", l.Job)
			}
			revoked = append(revoked, l)
		}
		for i := range revoked {
			l := &revoked[i]
			if err := h.restoreModes(ctx, l); err != nil && !force {
				return fmt.Errorf("%w; add --force to drop the lease all the same", err)
			}
			end(l, gpu.Units(cards), time.Now())
			if removeCgroups(l) != nil {
				// An empty lease stays until the processes in its cgroups end, so that these are removed.
				husk := *l
				husk.GPUs = nil
				kept = append(kept, husk)
			}
		}
		ledger.Leases = kept
		return nil
	})
	if err != nil {
		return nil, err
	}
	h.closeOut(ctx, revoked, "released by hand")
	return revoked, nil
}
