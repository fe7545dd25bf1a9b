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

// Drain takes units of a host's view out of service. Jobs that hold them run on.
// A card whose units are all named is drained as a whole, so that the drain covers any slices that it gets later.
func (n *Node) Drain(ctx context.Context, view, named View, reason string) error {
	var drains []ledger.Drain
	for _, u := range named {
		onCard := func(other Unit) bool { return other.Card == u.Card }
		drains = append(drains, ledger.Drain{ID: u.ID(), Card: u.Card, Reason: reason, Time: time.Now()})
		if len(view.Where(onCard)) == len(named.Where(onCard)) {
			drains = append(drains, ledger.Drain{ID: u.Card, Card: u.Card, Reason: reason, Time: time.Now()})
		}
	}
	err := n.Store.ChangeDrains(ctx, view.Devices(), func(saved *ledger.Drains) { saved.Add(drains...) })
	for _, u := range named {
		if err == nil {
			syslog.Warn(fmt.Sprintf("GPU %s is out of service: %s", u.ID(), reason))
		}
	}
	return err
}

// Resume ends the drains and quarantines of units, accepts the errors that they have
// logged so far, and forgets those that have been taken out of the machine.
func (n *Node) Resume(ctx context.Context, view, named View) error {
	err := n.Store.ChangeDrains(ctx, view.Devices(), func(saved *ledger.Drains) {
		resume(saved, view.Devices(), named.Devices(), ledger.Resumption{Time: time.Now(), Boot: proc.BootID()})
	})
	if err != nil {
		return err
	}
	return n.Store.Update(ctx, func(stored *ledger.Ledger) error {
		for _, u := range named {
			if u.Lost != "" {
				stored.Forget(u.Device)
			}
			syslog.Info(fmt.Sprintf("GPU %s is resumed", u.ID()))
		}
		return nil
	})
}

// resume ends each drain that covers a named unit. The other units that such a drain covers get drains of their own.
func resume(saved *ledger.Drains, units, named []gpu.Device, now ledger.Resumption) {
	record := func(id string, eccErrors uint64) {
		now.ID, now.ECCErrors = id, eccErrors
		saved.Resumptions = append(slices.DeleteFunc(saved.Resumptions, func(r ledger.Resumption) bool { return r.ID == id }), now)
	}
	for _, drain := range slices.Clone(saved.Drains) {
		covers := func(d gpu.Device) bool { return gpu.Covers(drain.ID, drain.Card, d, units) }
		if !slices.ContainsFunc(named, covers) {
			continue
		}
		saved.Drains = slices.DeleteFunc(saved.Drains, func(d ledger.Drain) bool { return d.ID == drain.ID })
		record(drain.ID, 0)
		for _, d := range units {
			if covers(d) && !slices.Contains(gpu.IDs(named), d.ID()) {
				saved.Add(ledger.Drain{ID: d.ID(), Card: d.Card, Reason: drain.Reason, Time: now.Time, Quarantine: drain.Quarantine})
			}
		}
	}
	for _, d := range named {
		record(d.ID(), d.ECCErrors)
	}
}
