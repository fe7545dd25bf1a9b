package hook

import (
	"context"
	"slices"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
)

// NewName is the name that a scheduler is to show for a job that has started, or empty if its own will do.
// A name never tells of a card that the job does not have.
func (h Hook) NewName(l ledger.Lease) string {
	if !h.Config.Job.NameConvention || len(l.GPUs) == 0 && h.Config.Qwrap.AllowUnbooked { // its qwrap may get that card
		return ""
	}
	if _, rest := place.SplitName(l.Name); rest == l.Name && !h.Config.Job.NameAfterGPUs {
		return "" // most jobs
	}
	stored, _ := h.Store.Read()
	view := node.Judge(node.Facts{Ledger: &stored}, h.Config) // the cards that it has seen
	named, cards := view.NamedCards(l.Name, h.Config), l.Cards()
	wrong := slices.ContainsFunc(named, func(index int) bool { return !slices.Contains(cards, index) })
	if !wrong && !h.Config.Job.NameAfterGPUs {
		return ""
	}
	if name, _ := view.TrueName(l.Name, wrong, cards, h.Config); name != l.Name {
		return name
	}
	return ""
}

// RecordName gives a lease the name that its job now has.
func (h Hook) RecordName(ctx context.Context, l ledger.Lease, name string) error {
	return h.amend(ctx, &l, func(l *ledger.Lease) { l.Name = name })
}
