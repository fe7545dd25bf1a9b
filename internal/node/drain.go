package node

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// Drain takes devices out of service. Jobs that hold them run on.
func (n *Node) Drain(ctx context.Context, drains []lease.Drain) error {
	return n.Store.Update(ctx, func(ledger *lease.Ledger) error {
		err := n.Store.ChangeDrains(func(stored *lease.Drains) {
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
func (n *Node) Resume(ctx context.Context, devices View) error {
	return n.Store.Update(ctx, func(ledger *lease.Ledger) error {
		return n.Store.ChangeDrains(func(stored *lease.Drains) {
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
