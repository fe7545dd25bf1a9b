package node

import (
	"context"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/amd"
	"github.com/gpulease/gpulease/internal/probe/nvidia"
)

// Vendor is what differs between makers, for this host. It needs no probe.
func (n *Node) Vendor() gpu.Vendor { return n.Prober().Vendor() }

func (n *Node) nvidiaProber() nvidia.Prober {
	return nvidia.Prober{Config: n.Config.Probe, Helper: n.Tree.Libexec("nvmlprobe"), StateDir: string(n.Config.StateDir)}
}

func (n *Node) amdProber() amd.Prober {
	return amd.Prober{Config: n.Config, Helper: n.Tree.Libexec("loadsensor")}
}

// chooseProber picks one maker for the host, since CUDA_VISIBLE_DEVICES speaks to the runtimes of both.
func (n *Node) chooseProber() probe.Prober {
	switch source := n.Config.Probe.Source; {
	case source == config.Simulate:
		return simulation{n.nvidiaProber()}
	case source == config.AMD, source == config.Auto && n.amdProber().Present() && !n.nvidiaProber().Present():
		return n.amdProber()
	}
	return n.nvidiaProber()
}

// OtherVendor names a maker whose cards this host has and does not give out, and the source that would. Both are empty for none.
func (n *Node) OtherVendor() (title string, source config.Source) {
	switch n.Prober().(type) {
	case nvidia.Prober:
		if other := n.amdProber(); other.HasCards() {
			return other.Vendor().Title, config.AMD
		}
	case amd.Prober:
		if other := n.nvidiaProber(); other.Present() {
			return other.Vendor().Title, config.Auto
		}
	}
	return "", ""
}

// simulation reads NVIDIA's cards from a file.
type simulation struct{ nvidia.Prober }

func (s simulation) Probe(ctx context.Context, _ probe.Depth) (gpu.Inventory, error) {
	inventory, err := probe.Simulate(ctx, s.Config)
	nvidia.AddUnifiedMemory(inventory.GPUs)
	return inventory, err
}

// GPUNodes is the device nodes that confinement governs.
func (n *Node) GPUNodes() confine.Nodes {
	return confine.Nodes{Major: n.Vendor().Nodes.Major, Minors: n.Prober().GPUMinors()}
}
