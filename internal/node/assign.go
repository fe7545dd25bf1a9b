package node

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
)

// Numbering says how an assignment names its devices to programs. The zero value uses the host's numbers.
type Numbering struct {
	// FromZero is for a process that can open no other GPU.
	FromZero bool
	// UUIDs take the place of both kinds of number, where a device has one.
	UUIDs  bool
	Vendor gpu.Vendor
}

// Numbering is the one that the configuration calls for. An MPS server numbers its own GPUs from 0.
func (n *Node) Numbering(confined bool) Numbering {
	return Numbering{FromZero: confined, UUIDs: n.Config.Job.UUIDs || n.Config.GPUs.SharedMPS, Vendor: n.Vendor()}
}

// Assign writes devices in the forms that programs read.
func (v View) Assign(devices []gpu.Device, share gpu.Share, numbering Numbering) ledger.Assignment {
	// CUDA leaves out a lost card and counts split ones in its own way, so its numbers may differ from ours.
	unsure := slices.ContainsFunc(v, func(g Unit) bool { return g.Lost != "" || g.MIG || g.Slice != nil })
	a := ledger.Assignment{
		Share: share, Labels: gpu.Labels(devices), IDs: gpu.IDs(devices), CPUs: place.NearCPUs(devices),
		Filters: numbering.Vendor.Filters,
	}
	var uuids ledger.List
	for _, d := range devices {
		onHost := strconv.Itoa(v.number(d))
		visible, runtime := onHost, onHost
		if numbering.FromZero { // the runtime keeps its own order
			before := slices.DeleteFunc(slices.Clone(devices), func(other gpu.Device) bool { return v.number(other) >= v.number(d) })
			visible = strconv.Itoa(len(before))
		}
		if numbering.UUIDs || unsure && d.Rank == nil {
			visible = cmp.Or(d.UUID, visible)
		}
		if numbering.UUIDs || d.Rank == nil {
			runtime = cmp.Or(d.UUID, onHost)
		}
		a.Visible, a.Runtime, uuids = append(a.Visible, visible), append(a.Runtime, runtime), append(uuids, cmp.Or(d.UUID, d.ID()))
		if nodes := numbering.Vendor.Nodes; nodes.ForContainers && d.Minor != nil {
			a.Nodes = append(a.Nodes, "/dev/"+nodes.Prefix+strconv.Itoa(*d.Minor))
		}
	}
	if !slices.Equal(uuids, a.IDs) {
		a.UUIDs = uuids
	}
	if share.MiB > 0 && devices[0].MemoryTotalMiB != nil {
		a.CardMiB = *devices[0].MemoryTotalMiB
	}
	return a
}

// number is the runtime's for a device: the probe's word, or else its card's index among those that the driver can reach.
func (v View) number(d gpu.Device) int {
	if d.Rank != nil {
		return *d.Rank
	}
	index := d.Index
	for _, g := range v {
		if g.Lost != "" && g.Index < d.Index {
			index--
		}
	}
	return index
}
