package node

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
)

// Unit is a judged device.
type Unit struct {
	gpu.Candidate
	Lease *ledger.Lease // from the ledger, if any
	// Booked is set while the lease's job lives, so that the scheduler counts the device too.
	Booked bool
	Gated  bool
	// Fault says why the device is out of service, even while a job still holds it.
	Fault string
	// Excluded is set for a device that is no part of the pool.
	Excluded bool
	Drained  bool // or quarantined
}

// View is every device of a host, in order.
type View []Unit

// Counts is what a scheduler is told.
type Counts struct {
	Total  int // all that are not excluded
	Free   int
	Booked int // held by live scheduler jobs
	Faulty int // out of service, held or not
}

// Count sums up the pool.
func (v View) Count() Counts {
	var c Counts
	for _, g := range v {
		if g.Excluded {
			continue
		}
		c.Total++
		if g.State == gpu.Free {
			c.Free++
		}
		if g.Booked {
			c.Booked++
		}
		if g.Fault != "" {
			c.Faulty++
		}
	}
	return c
}

// Candidates is the input of place.Choose.
func (v View) Candidates() []gpu.Candidate {
	candidates := make([]gpu.Candidate, len(v))
	for i, g := range v {
		candidates[i] = g.Candidate
		if g.Fault != "" {
			candidates[i].State = gpu.Unavailable // not even to be shared
		}
	}
	return candidates
}

// Named returns the devices that a label, UUID or bus id names: one, or all slices of a card.
func (v View) Named(name string) (View, error) {
	found := slices.DeleteFunc(slices.Clone(v), func(g Unit) bool { return !g.Is(name) })
	if len(found) == 0 {
		return nil, fmt.Errorf("this host has no GPU %q; gpulease status lists them", name)
	}
	return found, nil
}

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
func (v View) Assign(devices []gpu.Device, numbering Numbering) ledger.Assignment {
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
	return ledger.Assignment{
		Visible: visible,
		Runtime: runtime,
		Labels:  gpu.Labels(devices),
		IDs:     gpu.IDs(devices),
		CPUs:    place.NearCPUs(devices),
	}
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

// Best is what a host can offer to a job that asks for a kind of GPU.
type Best struct {
	MemoryMiB  int64
	Capability float64
	Models     []string
}

// Best describes the free devices or, when there are none, those that jobs will give back.
func (v View) Best() Best {
	var best Best
	anyFree := v.Count().Free > 0
	for _, g := range v {
		if g.State != gpu.Free && (anyFree || !g.Booked || g.Fault != "") {
			continue
		}
		best.MemoryMiB = max(best.MemoryMiB, g.NominalMiB())
		best.Capability = max(best.Capability, g.Capability)
		if model := g.Model(); model != "" && !slices.Contains(best.Models, model) {
			best.Models = append(best.Models, model)
		}
	}
	return best
}
