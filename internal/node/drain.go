package node

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// Drain takes devices out of service. Jobs that hold them run on.
func (n *Node) Drain(ctx context.Context, drains []ledger.Drain) error {
	return n.Store.Update(ctx, func(stored *ledger.Ledger) error {
		err := n.Store.ChangeDrains(func(saved *ledger.Drains) {
			for _, drain := range drains {
				saved.Drains = append(slices.DeleteFunc(saved.Drains, func(d ledger.Drain) bool { return d.ID == drain.ID }), drain)
			}
		})
		if err != nil && drains[0].Quarantine {
			// A full disk must neither fail the job nor leave a bad GPU in service.
			syslog.Warn(fmt.Sprintf("a quarantine will not outlast a reboot: %v", err))
			stored.Drains, err = append(stored.Drains, drains...), nil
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
	return n.Store.Update(ctx, func(stored *ledger.Ledger) error {
		return n.Store.ChangeDrains(func(saved *ledger.Drains) {
			for _, d := range devices {
				drained := func(drain ledger.Drain) bool { return drain.ID == d.ID() }
				saved.Drains, stored.Drains = slices.DeleteFunc(saved.Drains, drained), slices.DeleteFunc(stored.Drains, drained)
				saved.Resumptions = append(slices.DeleteFunc(saved.Resumptions, func(p ledger.Resumption) bool { return p.ID == d.ID() }),
					ledger.Resumption{ID: d.ID(), Time: time.Now(), Boot: proc.BootID(), ECCErrors: d.ECCErrors})
				if d.Lost != "" {
					stored.Seen = slices.DeleteFunc(stored.Seen, func(seen gpu.Device) bool { return seen.SameCard(d.Device) })
				}
				syslog.Info(fmt.Sprintf("GPU %s is resumed", d.ID()))
			}
		})
	})
}
