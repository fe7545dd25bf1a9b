package amd

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

// mi300ReserveMiB covers the 285 MiB that the driver keeps on an idle card of that class.
const mi300ReserveMiB = 288

// reading is what one probe knows of the whole host.
type reading struct {
	Host
	nodes      []node
	hidden     bool
	onBus      []busCard
	processes  processes
	screens    map[string]screen
	modelLists func() []string
}

// Read lists the host's cards. It can block in the driver.
func (h Host) Read() (gpu.Inventory, error) {
	for range 3 {
		generation := word(h.path(topologyDir, "generation_id"))
		inventory, err := h.readOnce()
		if word(h.path(topologyDir, "generation_id")) == generation {
			return inventory, err
		}
	}
	return gpu.Inventory{}, errors.New("the driver's list of GPUs keeps changing; wait until the partitions are set, or read the kernel log")
}

func (h Host) readOnce() (gpu.Inventory, error) {
	nodes, hidden, err := h.readNodes()
	if err != nil {
		return gpu.Inventory{}, err
	}
	r := reading{Host: h, nodes: nodes, hidden: hidden, onBus: h.busCards(), processes: h.readProcesses(), screens: h.screens()}
	r.modelLists = sync.OnceValue(func() (lists []string) {
		for _, path := range h.Models {
			lists = append(lists, word(path))
		}
		return lists
	})
	byCard := map[string][]node{}
	for _, n := range nodes {
		byCard[r.busID(n)] = append(byCard[r.busID(n)], n)
	}
	visible := slices.DeleteFunc(slices.Sorted(maps.Keys(byCard)), func(busID string) bool {
		return !slices.ContainsFunc(byCard[busID], func(n node) bool { return n.rank != nil })
	})
	inventory := gpu.Inventory{Driver: word(h.path("module/amdgpu/version")), GPUs: make([]gpu.Device, len(visible))}
	var all sync.WaitGroup
	for i, busID := range visible { // each card's firmware takes its time
		all.Go(func() { inventory.GPUs[i] = r.card(busID, byCard[busID]) })
	}
	all.Wait()
	r.addUnlisted(&inventory)
	return inventory, probe.Normalize(inventory.GPUs)
}

// busID takes the function bits for a partition's number, unless a card has that very address.
func (r reading) busID(n node) string {
	device, function := n.address()
	exact := device + "." + strconv.Itoa(function)
	if slices.ContainsFunc(r.onBus, func(c busCard) bool { return c.busID == exact && c.driver == driver }) {
		return exact
	}
	return device + ".0"
}

// busDevice describes a card by its PCI files alone. Its identity is its slot: unique_id can change with the driver.
func (r reading) busDevice(busID string, device uint64, target string) gpu.Device {
	dir, place := r.path(pciDir, busID), pci.Locate(r.path(pciDir), busID)
	s := readSensors(dir)
	return gpu.Device{
		Vendor: vendorName, Identity: busID, BusID: busID, Name: r.model(dir, device, target), BuiltIn: s.builtIn,
		MemoryTotalMiB: toMiB(number(dir + "/mem_info_vram_total")), MemoryUsedMiB: toMiB(number(dir + "/mem_info_vram_used")),
		Utilization: s.load, EnergyMJ: s.energyMJ, Health: s.health, Unreadable: s.health.Problem == noAnswer,
		Display: r.screens[busID].active, OtherMinors: r.screens[busID].minors,
		Links: gpu.Links{Bridges: place.Bridges, NUMANode: place.NUMANode, CPUs: place.CPUs},
	}
}

// card joins a card's nodes with its PCI files.
func (r reading) card(busID string, nodes []node) gpu.Device {
	first, dir := nodes[0], r.path(pciDir, busID)
	d := r.busDevice(busID, first.properties["device_id"], first.target())
	d.BuiltIn = (d.BuiltIn || first.builtIn()) && !first.isMI300()
	mode := word(dir + "/current_compute_partition")
	if !slices.Contains([]string{"DPX", "TPX", "QPX", "CPX"}, mode) {
		mode = ""
	}
	split := mode != "" || len(nodes) > 1 || first.partition() > 0 && strings.HasSuffix(busID, ".0")
	addMemory(&d, dir, nodes)
	r.addLinks(&d, first, split)
	if split {
		r.addPartitions(&d, nodes, mode)
		return d
	}
	var unreadable bool
	d.Processes, unreadable = r.processes.on(first)
	d.UUID, d.Rank, d.Minor = r.uuid(first), first.rank, new(first.minor())
	markUnreadable(&d, unreadable)
	return d
}

func markUnreadable(d *gpu.Device, unreadable bool) {
	if unreadable {
		d.Unreadable = true
		d.Problem = cmp.Or(d.Problem, "its processes cannot be read; see that all can read /sys/"+processDir)
	}
}

// addMemory corrects the figures of the PCI files. A GPU inside a processor computes in the host's memory, not in its small VRAM.
func addMemory(d *gpu.Device, dir string, nodes []node) {
	var sum int64
	for _, n := range nodes {
		sum += *cmp.Or(toMiB(n.bytes), new(int64))
	}
	vram := d.MemoryTotalMiB
	switch {
	case vram != nil && sum > *vram && (d.BuiltIn || *vram == 0):
		d.SystemMemory, d.MemoryTotalMiB, d.MemoryUsedMiB = true, &sum, toMiB(number(dir+"/mem_info_gtt_used"))
	case vram == nil && sum > 0:
		d.MemoryTotalMiB = &sum
	case nodes[0].isMI300() && d.MemoryUsedMiB != nil:
		d.MemoryReservedMiB, d.MemoryUsedMiB = mi300ReserveMiB, new(max(*d.MemoryUsedMiB-mi300ReserveMiB, 0))
	}
}

func (r reading) addLinks(d *gpu.Device, n node, split bool) {
	xgmi, processor := n.links(split)
	if d.NUMANode == nil && d.CPUs == "" { // there are no PCI files; KFD numbers its processors as the kernel does
		d.NUMANode = processor
	}
	for _, peer := range r.nodes {
		if count := xgmi[peer.number]; count > 0 {
			if d.NVLinks == nil {
				d.NVLinks = map[string]int{}
			}
			d.NVLinks[r.busID(peer)] = count
		}
	}
}

// addPartitions makes a slice of each node that the caller can open.
func (r reading) addPartitions(card *gpu.Device, nodes []node, mode string) {
	busy := slices.ContainsFunc(nodes, func(n node) bool { return len(r.processes.byGPU[n.gpuID]) > 0 })
	card.OtherMinors = nil // the card's node for graphics leads to the first partition
	place := -1
	for _, n := range nodes {
		place = max(place+1, n.partition())
		if n.rank == nil {
			continue
		}
		slice := gpu.Device{
			Identity: fmt.Sprintf("%s-p%d", card.BusID, place), Name: strings.TrimSpace(card.Name + " " + gpu.Partition + " " + mode),
			Place: place, Rank: n.rank, Minor: new(n.minor()), MemoryTotalMiB: toMiB(n.bytes), MemoryUsedMiB: card.MemoryUsedMiB,
		}
		if len(nodes) > 1 { // or else the others are hidden, and may have the same
			slice.UUID = r.uuid(n)
		}
		var unreadable bool
		slice.Processes, unreadable = r.processes.on(n)
		// Only the card has a figure for memory in use. While no process explains it, it may be on any partition.
		if slice.Processes != nil && (busy || r.hidden) {
			slice.MemoryUsedMiB = new(slice.MemoryOf(slice.Processes))
		}
		markUnreadable(card, unreadable)
		slice.Unreadable = card.Unreadable
		card.Slices = append(card.Slices, slice)
	}
}

// uuid is the name that ROCm accepts for a node, or "". ROCm rejects one that two nodes have.
func (r reading) uuid(n node) string {
	id := n.properties["unique_id"]
	shared := slices.ContainsFunc(r.nodes, func(other node) bool { return other.number != n.number && other.properties["unique_id"] == id })
	if id == 0 || shared {
		return ""
	}
	return fmt.Sprintf("GPU-%016x", id)
}

// addUnlisted reports the cards that are on the bus but not in KFD's list. One that should work is added
// as lost, so that the others keep their indices. One that is too old to compute, beside others, takes no index.
func (r reading) addUnlisted(inventory *gpu.Inventory) {
	for _, card := range r.onBus {
		listed := slices.ContainsFunc(r.nodes, func(n node) bool { return r.busID(n) == card.busID })
		twinWorks := slices.ContainsFunc(r.nodes, func(n node) bool { return n.properties["device_id"] == card.device })
		switch {
		case listed || r.hidden && card.driver == driver:
		case card.driver == driver && len(names(r.path(topologyDir))) == 0: // no ROCm can run, but Vulkan and Mesa can
			inventory.GPUs = append(inventory.GPUs, r.graphicsCard(card, len(inventory.GPUs)))
		case twinWorks && (card.driver == driver || card.driver == "") || len(r.nodes) == 0 && card.driver == driver:
			d := r.busDevice(card.busID, card.device, "")
			d.Lost = "it is on the PCI bus, but the compute driver does not list it"
			inventory.GPUs = append(inventory.GPUs, d)
		default:
			inventory.Unused = append(inventory.Unused, gpu.UnusedCard{BusID: card.busID, Driver: card.driver})
		}
	}
}

// graphicsCard describes a card under a kernel that has no compute driver.
func (r reading) graphicsCard(card busCard, rank int) gpu.Device {
	d := r.busDevice(card.busID, card.device, "")
	d.Rank = &rank
	for _, node := range r.drmNodes() {
		if node.device == card.busID && strings.HasPrefix(node.name, "renderD") {
			d.Minor = &node.minor
		}
	}
	return d
}
