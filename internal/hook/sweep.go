package hook

import (
	"context"
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/metrics"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// Swept is the cards that a sweep found, and the host as it then stands.
type Swept struct {
	Cards  []gpu.Device
	View   node.View
	Report status.Report
}

// Sweep is a host's periodic round: it probes, reclaims the leases of dead jobs, and meters the others.
func (h Hook) Sweep(ctx context.Context) (Swept, error) {
	cards, probeErr := h.Cards(ctx, probe.Full)
	err := h.update(ctx, cards, func(ledger *ledger.Ledger, settle func()) error {
		settle()
		meter(ledger, gpu.Units(cards), time.Now())
		return nil
	})
	if err != nil {
		// A full state directory does not change which GPUs are free.
		syslog.Warn(fmt.Sprintf("the ledger is not swept: %v", err))
	}
	if probeErr != nil {
		return Swept{}, probeErr
	}
	ledger, err := h.Store.Read()
	if err != nil {
		return Swept{}, err
	}
	view, err := h.Survey(cards, &ledger)
	if err != nil {
		return Swept{}, err
	}
	report := status.Describe(h.Node, view)
	h.writeMetrics(report)
	return Swept{Cards: cards, View: view, Report: report}, nil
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

func meter(ledger *ledger.Ledger, devices []gpu.Device, now time.Time) {
	for _, d := range devices {
		if l := ledger.Holder(d.ID()); l != nil && l.Ended.IsZero() {
			l.Held(d.ID()).Meter.Observe(d, now)
		}
	}
}
