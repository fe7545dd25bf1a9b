package hook

import (
	"context"
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/probe"
)

// Revoke drops the leases of a job by hand, and returns them.
// Unless forced, it refuses a job that still runs.
func (h Hook) Revoke(ctx context.Context, job string, force bool) ([]ledger.Lease, error) {
	cards, _ := h.Cards(ctx, probe.Metered) // only for the usage record
	var revoked []ledger.Lease
	err := h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		kept := []ledger.Lease{}
		for _, l := range stored.Leases {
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
		stored.Leases = kept
		return nil
	})
	if err != nil {
		return nil, err
	}
	h.closeOut(ctx, revoked, "released by hand")
	return revoked, nil
}
