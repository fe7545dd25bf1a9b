package nvidia

import (
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

// Vendor implements probe.Prober.
func (Prober) Vendor() gpu.Vendor {
	return gpu.Vendor{
		Title: "NVIDIA", ComputeModes: true, Toolkit: true,
		Nodes: gpu.Nodes{Major: 195, Prefix: "nvidia", Shared: []gpu.SharedNode{
			{Name: "nvidiactl"},
			{
				Name: "nvidia-uvm", OnDemand: "CUDA needs it, and creates it only where nvidia-modprobe is setuid",
				Fix: "run nvidia-modprobe -u -c 0 at boot",
			},
		}},
		Advice: gpu.Advice{
			NoGPU: "see that nvidia-smi -L lists them",
			Failed: "see that the NVIDIA driver is loaded and nvidia-smi -L answers; " +
				"name it or its library under [probe] if it lies in an unusual place",
			Slow:        slowDriverFix,
			Hung:        "if persistence mode is on already, the driver hangs: read the kernel log, then reboot",
			MissingNode: "run nvidia-smi as root at boot, or enable nvidia-persistenced",
			ClosedNode:  "chmod 666 PATH, unless every user is in that group",
		},
	}
}

// GPUMinors implements probe.Prober. Minors 254 (nvidia-modeset) and 255 (nvidiactl) belong to no card.
func (Prober) GPUMinors() []int {
	minors := make([]int, 254)
	for i := range minors {
		minors[i] = i
	}
	return minors
}

// Present reports whether the host has NVIDIA's driver or one of its cards. It does not call the driver.
func (p Prober) Present() bool {
	return exists("/proc/driver/nvidia/version") || len(pci.NVIDIACards(p.pciDevices())) > 0
}
