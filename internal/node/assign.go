package node

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
)

// Numbering says how an assignment names its devices to CUDA.
type Numbering int

// The numberings. UUIDs take the place of both kinds of index when those are unsafe.
const (
	HostIndices Numbering = iota
	FromZero              // for a process that can open no other GPU
	UUIDs
)

// NumberingFor is the numbering that a configuration calls for. An MPS server numbers its own GPUs from 0.
func NumberingFor(cfg config.Config, confined bool) Numbering {
	switch {
	case cfg.Job.UUIDs || cfg.GPUs.SharedMPS:
		return UUIDs
	case confined:
		return FromZero
	}
	return HostIndices
}

// Assign writes devices in the forms that programs read.
func (v View) Assign(devices []gpu.Device, share gpu.Share, numbering Numbering) ledger.Assignment {
	// CUDA leaves out a lost card and counts split ones in its own way, so its indices may differ from ours.
	if slices.ContainsFunc(v, func(g Unit) bool { return g.Lost != "" || g.MIG || g.Slice != nil }) {
		numbering = UUIDs
	}
	var visible, runtime []string
	for i, d := range devices {
		index := strconv.Itoa(v.reachableBefore(d))
		runtime = append(runtime, cmp.Or(d.UUID, index))
		switch numbering {
		case HostIndices:
			visible = append(visible, index)
		case FromZero:
			visible = append(visible, strconv.Itoa(i))
		case UUIDs:
			visible = append(visible, cmp.Or(d.UUID, index))
		}
	}
	a := ledger.Assignment{
		Share:   share,
		Visible: visible,
		Runtime: runtime,
		Labels:  gpu.Labels(devices),
		IDs:     gpu.IDs(devices),
		CPUs:    place.NearCPUs(devices),
	}
	if share.MiB > 0 && devices[0].MemoryTotalMiB != nil {
		a.CardMiB = *devices[0].MemoryTotalMiB
	}
	return a
}

// reachableBefore is a card's index among those that the driver can reach.
func (v View) reachableBefore(d gpu.Device) int {
	index := d.Index
	for _, g := range v {
		if g.Lost != "" && g.Index < d.Index {
			index--
		}
	}
	return index
}
