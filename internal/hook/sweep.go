package hook

import (
	"context"
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/files"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/metrics"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/syslog"
)

// Sweep is a host's periodic round: it probes, reclaims the leases of dead jobs, and meters
// the others. It returns the cards that it found, and the host as it then stands.
func (h Hook) Sweep(ctx context.Context) ([]gpu.Device, node.View, error) {
	cards, probeErr := h.Cards(ctx, probe.Full)
	err := h.update(ctx, cards, func(ledger *lease.Ledger, settle func()) error {
		settle()
		meter(ledger, gpu.Units(cards), time.Now())
		return nil
	})
	if err != nil {
		// A full state directory does not change which GPUs are free.
		syslog.Warn(fmt.Sprintf("the ledger is not swept: %v", err))
	}
	if probeErr != nil {
		return nil, nil, probeErr
	}
	ledger, err := h.Store.Read()
	if err != nil {
		return nil, nil, err
	}
	view, err := h.Survey(cards, &ledger)
	if err == nil {
		h.writeMetrics(view)
	}
	return cards, view, err
}

// writeMetrics is skipped when a round fails, so that the file's age gives that away.
func (h Hook) writeMetrics(view node.View) {
	path := string(h.Config.Metrics.Textfile)
	if path == "" {
		return
	}
	if err := files.Replace(path, metrics.Render(status.Describe(h.Node, view))); err != nil {
		syslog.Warn(fmt.Sprintf("[metrics] textfile is not written: %v", err))
	}
}

func meter(ledger *lease.Ledger, devices []gpu.Device, now time.Time) {
	for _, d := range devices {
		if l := ledger.Holder(d.ID()); l != nil && l.Ended.IsZero() {
			for i := range l.GPUs {
				if l.GPUs[i].ID == d.ID() {
					l.GPUs[i].Meter.Observe(d, now)
				}
			}
		}
	}
}
