package amd

import (
	"slices"

	"github.com/gpulease/gpulease/internal/gpu"
)

const (
	vendorName = "amd"
	drmMajor   = 226
	// rocrMinors is how many render nodes ROCm can open.
	rocrMinors = 256
	renderNode = "dri/renderD"
)

// Vendor implements probe.Prober.
func (p Prober) Vendor() gpu.Vendor {
	return gpu.Vendor{
		Title: "AMD",
		Filters: gpu.Filters{
			Outer: "ROCR_VISIBLE_DEVICES", UseOuter: p.Config.Job.ROCRFilter, Override: "HIP_VISIBLE_DEVICES", Copy: "GPU_DEVICE_ORDINAL",
		},
		Nodes: gpu.Nodes{Major: drmMajor, Prefix: renderNode, ForContainers: true, Shared: []gpu.SharedNode{{Name: "kfd"}}},
		Advice: gpu.Advice{
			NoGPU:       "see that the amdgpu driver is loaded, and that rocminfo lists them",
			Failed:      "see that the amdgpu driver is loaded, and that rocminfo answers",
			Slow:        slowFix,
			Hung:        "the driver hangs: read the kernel log, then reset the GPU or reboot",
			MissingNode: "load the amdgpu driver; a container must be given /dev/kfd and /dev/dri",
			ClosedNode:  "add every user to the group of PATH (usually render), or chmod 666 it in a udev rule; one closed node stops ROCm",
		},
	}
}

// GPUMinors implements probe.Prober. It leaves out only the nodes that are known to be another maker's,
// so a card that is being reset, or that a cgroup hides from the caller, is denied too.
func (p Prober) GPUMinors() (minors []int) {
	others := map[int]bool{}
	for _, node := range p.host().drmNodes() {
		others[node.minor] = node.vendor != "" && node.vendor != pciVendor
	}
	for minor := range rocrMinors {
		if _, listed := others[minor]; !listed {
			others[minor] = false
		}
	}
	for minor, other := range others {
		if !other {
			minors = append(minors, minor)
		}
	}
	slices.Sort(minors)
	return minors
}

// Present reports whether the compute driver lists a GPU, or amdgpu drives one. It does not call the firmware.
func (p Prober) Present() bool {
	h := p.host()
	computes := func(number int) bool {
		n, err := h.readNode(number)
		return err != nil || n.isGPU()
	}
	driven := func(name string) bool {
		_, isNode := drmMinor(name)
		return isNode && parseUevent(word(h.path(drmDir, name, "device/uevent"))).driver == driver
	}
	return slices.ContainsFunc(numbered(h.path(topologyDir, "nodes")), computes) || slices.ContainsFunc(names(h.path(drmDir)), driven)
}

// HasCards is Present, without a processor's built-in graphics.
func (p Prober) HasCards() bool {
	nodes, _, _ := p.host().readNodes()
	return slices.ContainsFunc(nodes, func(n node) bool { return !n.builtIn() })
}
