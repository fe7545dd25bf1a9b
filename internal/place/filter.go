package place

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Fits reports whether the device passes Only and the filters, whatever its state.
func (r Request) Fits(d gpu.Device) bool { return r.whyNoFit(d) == "" }

// whyNoFit says why the device does not fit, or nothing if it does.
func (r Request) whyNoFit(d gpu.Device) string {
	if len(r.Only) > 0 && !slices.ContainsFunc(r.Only, d.Is) {
		return "not asked for"
	}
	// Several slices must each be named: "0,1" must not become two slices of card 0.
	namesSlice := func(name string) bool {
		return name == d.Label() || strings.EqualFold(name, d.UUID) || strings.EqualFold(name, d.ID())
	}
	if d.Slice != nil && r.Count > 1 && !slices.ContainsFunc(r.Only, namesSlice) {
		return "a " + gpu.SliceNoun(d.Name) + ", which cannot be combined with others"
	}
	free := d.FreeMiB()
	switch {
	case r.Failed[d.ID()] != "":
		return r.Failed[d.ID()]
	case r.Whole && d.Slice != nil:
		return "a " + gpu.SliceNoun(d.Name)
	case len(r.Kinds) > 0 && !slices.Contains(r.Kinds, d.Kind()),
		slices.ContainsFunc(r.Counters, func(c Counter) bool { return !c.Covers(d) }):
		return "model is " + cmp.Or(d.Model(), "unknown")
	case r.NoDisplay && d.DrivesDisplay():
		return "it drives a display"
	case r.Model != "" && d.Name == "":
		return "model unknown"
	case r.Model != "" && !d.IsModel(r.Model):
		return "model is " + d.Model()
	case r.MinCapability > 0 && d.Capability == 0:
		return "compute capability unknown"
	case d.Capability < r.MinCapability:
		return fmt.Sprintf("compute capability is %.1f", d.Capability)
	case max(r.MinMemoryMiB, r.MinFreeMemoryMiB, r.ShareMiB) > 0 && d.MemoryTotalMiB == nil:
		return "memory unknown"
	case max(r.MinMemoryMiB, r.MinFreeMemoryMiB) > d.NominalMiB():
		return fmt.Sprintf("has only %d MiB", *d.MemoryTotalMiB)
	case r.ShareMiB > d.UsableMiB():
		return fmt.Sprintf("has only %d MiB for shares", d.UsableMiB())
	case r.ShareMiB > 0 && d.ComputeMode == gpu.ModeExclusive:
		return "its exclusive compute mode forbids shares"
	case r.MinFreeMemoryMiB > 0 && free == nil:
		return "free memory unknown"
	case r.MinFreeMemoryMiB > 0 && *free < r.MinFreeMemoryMiB:
		return fmt.Sprintf("has only %d MiB free", *free)
	}
	return ""
}

// CouldFit reports whether the device might fit if it were free and healthy.
func (r Request) CouldFit(c gpu.Candidate) bool {
	if r.whyOtherPool(c) != "" {
		return false
	}
	if c.State != gpu.Free { // a holder may have set the compute mode
		c.MemoryUsedMiB, c.ComputeMode = new(int64(0)), ""
	}
	if c.State == gpu.Unavailable { // the driver may report nothing about it, so unknown values pass
		if c.Name == "" {
			r.Model = ""
		}
		if c.Capability == 0 {
			r.MinCapability = 0
		}
		if c.MemoryTotalMiB == nil {
			r.MinMemoryMiB, r.MinFreeMemoryMiB, r.ShareMiB, r.Kinds, r.Counters = 0, 0, 0, nil, nil
		}
	}
	return r.Fits(c.Device)
}

// HasRoom reports whether the candidate's holders leave room for the request.
func (r Request) HasRoom(c gpu.Candidate) bool {
	if r.ShareMiB > 0 {
		return r.ShareMiB <= c.RoomMiB
	}
	return c.State == gpu.Free
}

// whyOtherPool keeps the devices for shares apart from those that are given out whole.
func (r Request) whyOtherPool(c gpu.Candidate) string {
	switch {
	case c.Shared && r.ShareMiB == 0:
		return "set aside for shares"
	case !c.Shared && r.OnlyShared:
		return "not set aside for shares"
	}
	return ""
}

// whyRefused says why the candidate cannot be taken now, or nothing if it can.
// Of two reasons, it gives the one that will remain after waiting.
func (r Request) whyRefused(c gpu.Candidate) string {
	state := cmp.Or(c.Reason, string(c.State), "state unknown")
	shared := r.Share && !c.NoGuests && (c.State == gpu.Leased || c.State == gpu.Busy)
	switch {
	case r.whyOtherPool(c) != "":
		return r.whyOtherPool(c)
	case c.State != gpu.Free && !r.CouldFit(c):
		return r.whyNoFit(c.Device)
	case r.ShareMiB > 0 && r.HasRoom(c):
		return cmp.Or(r.whyNoFit(c.Device), r.Kept[c.ID()])
	case r.ShareMiB > 0 && c.State == gpu.Free:
		return cmp.Or(r.whyNoFit(c.Device), fmt.Sprintf("has room for only %d MiB", c.RoomMiB))
	case c.State != gpu.Free && !shared:
		return state
	case shared && c.ComputeMode == gpu.ModeExclusive:
		return state + ", and its exclusive compute mode forbids sharing"
	case c.MIG:
		return "in MIG mode with no slices"
	case c.State == gpu.Free && r.Fits(c.Device):
		return r.Kept[c.ID()]
	}
	return r.whyNoFit(c.Device)
}
