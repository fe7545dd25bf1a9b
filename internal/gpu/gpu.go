// Package gpu holds the plain values that describe a host's GPUs.
//
// The JSON form of Inventory is what a probe's helper prints and what a simulation file holds.
// A nil pointer or slice means "unknown", which is never the same as zero or none.
package gpu

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Inventory is the result of one probe.
type Inventory struct {
	Driver string `json:"driver,omitempty"`
	// Source is "nvml", "nvidia-smi", "sysfs" or "simulate".
	Source string `json:"-"`
	// Fallback says why NVML was not used, when nvidia-smi stood in for it.
	Fallback string       `json:"-"`
	GPUs     []Device     `json:"gpus"`
	Unused   []UnusedCard `json:"unused,omitempty"`
}

// UnusedCard is a card on the PCI bus that another driver has taken, or none, or that its driver cannot compute on.
type UnusedCard struct {
	BusID  string `json:"bus_id"`
	Driver string `json:"driver,omitempty"`
}

// Device is a card, or a slice of one: a MIG slice or a partition.
type Device struct {
	// Index is the card's place in bus order. Slice counts a card's slices from 0
	// and is nil for a whole card.
	Index int  `json:"-"`
	Slice *int `json:"-"`
	// Card is the identity of the card that a unit is, or is part of.
	Card string `json:"-"`
	// CardMiB is the size under which the card of a slice is sold, or 0.
	CardMiB int64 `json:"-"`

	// Vendor is empty for NVIDIA.
	Vendor string `json:"vendor,omitempty"`
	// Identity is set where the UUID is not sure to stay the same.
	Identity string `json:"identity,omitempty"`
	// Rank is the number by which the runtime knows the device, where that is not its place in bus order.
	Rank *int `json:"rank,omitempty"`
	// BuiltIn is set for the graphics of a desktop or laptop processor.
	BuiltIn bool `json:"built_in,omitempty"`
	// OtherMinors names the device's further nodes, beside Minor.
	OtherMinors []int `json:"other_minors,omitempty"`

	UUID       string  `json:"uuid,omitempty"`
	BusID      string  `json:"bus_id,omitempty"` // as in sysfs: 0000:03:00.0
	Minor      *int    `json:"minor,omitempty"`  // of its device node; see Nodes
	Name       string  `json:"name,omitempty"`
	Capability float64 `json:"compute_capability,omitempty"` // 8.6; 0 when unknown

	MemoryTotalMiB *int64 `json:"memory_total_mib,omitempty"`
	MemoryUsedMiB  *int64 `json:"memory_used_mib,omitempty"` // without the driver's reserve
	// MemoryReservedMiB is the driver's own part of the total.
	MemoryReservedMiB int64 `json:"memory_reserved_mib,omitempty"`
	// SystemMemory is set where the operating system manages the GPU's memory, as on Grace
	// and GB10. What is in use then includes caches, and says nothing of programs on the GPU.
	SystemMemory bool `json:"system_memory,omitempty"`

	Utilization *int      `json:"utilization_percent,omitempty"`
	EnergyMJ    *uint64   `json:"energy_mj,omitempty"` // millijoules since the driver loaded
	Processes   []Process `json:"processes,omitzero"`

	// Unreadable is set when the driver's answer does not show whether the device is in use.
	Unreadable bool `json:"unreadable,omitempty"`

	Display     *bool       `json:"display,omitempty"`
	Persistence *bool       `json:"persistence,omitempty"`
	ComputeMode ComputeMode `json:"compute_mode,omitempty"`

	Health
	Links

	// MIG is set on a card that is split. Only its Slices can be leased.
	MIG    bool     `json:"mig,omitempty"`
	Slices []Device `json:"slices,omitempty"`
	// Place is a slice's number on its card, where slices before it may be hidden.
	Place int `json:"place,omitempty"`
	// Instance is the GPU instance that a slice is part of.
	Instance *int `json:"gpu_instance,omitempty"`
}

// Health is what the driver says is wrong with a card. The zero value is a healthy card.
type Health struct {
	// Lost is the driver's error for a card that it cannot reach.
	Lost       string `json:"lost,omitempty"`
	NeedsReset bool   `json:"needs_reset,omitempty"`
	// ECCErrors counts uncorrected errors since the driver loaded, not over the card's life.
	ECCErrors    uint64 `json:"ecc_errors,omitempty"`
	RemapPending bool   `json:"remap_pending,omitempty"`
	RemapFailed  bool   `json:"remap_failed,omitempty"`
	Xids         []Xid  `json:"xids,omitempty"`
	// Fabric says what is wrong with the card's NVSwitch fabric.
	Fabric string `json:"fabric,omitempty"`
	// Problem is a fault in the probe's own words, with what to do.
	Problem string `json:"problem,omitempty"`
	// RetiredPages counts the pages of memory that are out of use. They are no fault.
	RetiredPages int `json:"retired_pages,omitempty"`
}

// The values of Health.Fabric. CUDA cannot start on such a card.
const (
	FabricNotReady  = "not ready"
	FabricFailed    = "not set up, after an error"
	FabricUnhealthy = "unhealthy"
)

// Xid is an error that the driver wrote to the kernel log.
type Xid struct {
	Code int       `json:"code"`
	Time time.Time `json:"time,omitzero"`
	// Instance is set for an error of one MIG GPU instance.
	Instance *int `json:"gpu_instance,omitempty"`
}

// Links says how a card is wired to the rest of the host.
type Links struct {
	// NVLinks counts active NVLinks or XGMI links by the bus id of the peer. Links to a switch
	// are counted under NVSwitch.
	NVLinks map[string]int `json:"nvlinks,omitempty"`
	// Bridges is the path from the PCI root down to the card, the card left out.
	Bridges  []string `json:"bridges,omitempty"`
	NUMANode *int     `json:"numa_node,omitempty"`
	CPUs     string   `json:"cpus,omitempty"` // a kernel CPU list: 0-7,16-23
}

// NVSwitch is the key of Links.NVLinks for links that end at a switch.
const NVSwitch = "switch"

// ComputeMode says who may create a context on a card. It is empty when unknown.
type ComputeMode string

// The compute modes.
const (
	ModeDefault    ComputeMode = "default"
	ModeExclusive  ComputeMode = "exclusive_process"
	ModeProhibited ComputeMode = "prohibited"
)

// Process is a process that has a context on a device.
type Process struct {
	PID       int         `json:"pid"`
	Type      ProcessType `json:"type"`
	Name      string      `json:"name,omitempty"`
	MemoryMiB *int64      `json:"memory_mib,omitempty"`
}

// ProcessType tells a display server from a process that computes.
type ProcessType string

// The process types. A process that both draws and computes is Compute.
const (
	Compute  ProcessType = "compute"
	Graphics ProcessType = "graphics"
)

// ShortestUUID is the fewest characters that may stand for a UUID.
const ShortestUUID = 4

// ID is the device's identity: the one that the probe gave it, or else its UUID, or else its bus id.
func (d Device) ID() string { return cmp.Or(d.Identity, d.UUID, d.BusID) }

// Label is the short name that people use: "1" for a card, "1:0" for its first slice.
func (d Device) Label() string {
	if d.Slice != nil {
		return strconv.Itoa(d.Index) + ":" + strconv.Itoa(*d.Slice)
	}
	return strconv.Itoa(d.Index)
}

// Is reports whether name is the device's label, identity, UUID or bus id, in any letter case.
// A card's label, UUID and bus id also name its slices.
func (d Device) Is(name string) bool {
	return name != "" && (name == d.Label() || name == strconv.Itoa(d.Index) || strings.EqualFold(name, d.Identity) ||
		strings.EqualFold(name, d.UUID) || strings.EqualFold(name, d.Card) || strings.EqualFold(name, d.BusID))
}

// IsVisibleAs is Is for an entry of CUDA_VISIBLE_DEVICES, where a number is the runtime's, and the start of a UUID will do.
func (d Device) IsVisibleAs(name string) bool {
	if len(name) > len("GPU-") && strings.HasPrefix(strings.ToLower(d.UUID), strings.ToLower(name)) {
		return true
	}
	if d.Rank != nil {
		return name == strconv.Itoa(*d.Rank)
	}
	return d.Is(name)
}

// Computing lists the processes that compute on the device.
func (d Device) Computing() []Process {
	var found []Process
	for _, p := range d.Processes {
		if p.Type != Graphics {
			found = append(found, p)
		}
	}
	return found
}

// DrivesDisplay reports whether the card has an active screen. Where the driver does not say,
// it goes by graphics memory: a display server keeps a few MiB even on a card without a screen.
func (d Device) DrivesDisplay() bool {
	if d.Display != nil {
		return *d.Display
	}
	graphics := slices.DeleteFunc(slices.Clone(d.Processes), func(p Process) bool { return p.Type != Graphics })
	return d.MemoryOf(graphics) > ScreenMiB
}

// Labels lists the devices' labels.
func Labels(devices []Device) []string {
	labels := make([]string, len(devices))
	for i, d := range devices {
		labels[i] = d.Label()
	}
	return labels
}

// IDs lists the devices' identities.
func IDs(devices []Device) []string {
	ids := make([]string, len(devices))
	for i, d := range devices {
		ids[i] = d.ID()
	}
	return ids
}

// SameCard reports whether two devices have one identity or sit in one slot.
func (d Device) SameCard(other Device) bool {
	return d.ID() == other.ID() || d.BusID != "" && d.BusID == other.BusID
}
