package hook

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// Revoke releases the leases of a job by hand, and returns them.
// Unless forced, it refuses a job that still runs.
func (h Hook) Revoke(ctx context.Context, job string, force bool) ([]ledger.Lease, error) {
	p, _ := h.Probe(ctx, probe.Metered) // only for the usage record
	stored, err := h.ReadLedger(ctx)
	if err != nil {
		return nil, err
	}
	revoked := slices.DeleteFunc(stored.Leases, func(l ledger.Lease) bool { return !l.Is(job) || l.State == ledger.Released })
	for _, l := range revoked {
		if !force && !l.Over(time.Now()) {
			return nil, fmt.Errorf("job %s still runs, and another job would get its GPUs; delete it with qdel, or add --force", l.Job)
		}
	}
	for i, l := range revoked {
		if err := h.restoreModes(ctx, l); err != nil && !force {
			return nil, fmt.Errorf("%w; add --force to drop the lease all the same", err)
		}
		if removeCgroups(l) == nil {
			revoked[i].Cgroups = nil
		}
	}
	err = h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		for _, r := range revoked {
			if l := stored.Get(r); l != nil {
				applyEndings(stored, []ending{{Lease: *l, reset: true}}, p)
				l.State, l.Cgroups = ledger.Released, r.Cgroups
				l.Logf(syslog.Info, "GPU %s released by hand", l.Assignment.Labels)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	h.recordUsage(ctx)
	return revoked, nil
}
