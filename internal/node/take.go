package node

import (
	"errors"
	"maps"
	"slices"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
)

// Taking says how a hook or a qwrap takes units.
type Taking struct {
	Gates   claim.Gates
	Mode    claim.Mode
	Request place.Request
	// Share is the one to take, if Request asks for one.
	Share gpu.Share
	// Judge judges the units to choose from, by the gates and the ledger of this moment.
	// It first passes the gates to correct, which takes out the caller's own.
	Judge func(correct func(claim.List)) (View, error)
}

// Take chooses units among those of a view, binds their gates, and then judges them once more.
// Of two that bind at the same time, at least one thus sees the other. The view that it returns is the last.
func (t Taking) Take(view View) ([]gpu.Device, claim.Bound, View, error) {
	if t.Share.MiB > 0 {
		defer t.Gates.AwaitAdmission().Close()
		var err error
		view, err = t.Judge(func(claim.List) {})
		if err != nil {
			return nil, nil, view, err
		}
	}
	taken := claim.List{} // also a gate that is in no list
	for {
		units, err := place.Choose(view.Candidates(), t.Request)
		if err != nil {
			return nil, nil, view, err
		}
		bound, failed, err := t.Gates.Hold(units, t.Mode, t.Share)
		if errors.Is(err, claim.ErrTaken) {
			taken[failed] = "unknown"
		} else if err != nil {
			return nil, nil, view, err
		}
		view, err = t.Judge(func(gates claim.List) {
			maps.Copy(gates, taken)
			maps.DeleteFunc(gates, func(name, _ string) bool { return bound[name] != nil })
		})
		chosen := view.Where(func(u Unit) bool { return slices.Contains(gpu.IDs(units), u.ID()) })
		if _, refusal := place.Choose(chosen.Candidates(), t.Request); bound != nil && err == nil && refusal == nil {
			return units, bound, view, nil
		}
		bound.Close()
		if err != nil {
			return nil, nil, view, err
		}
	}
}
