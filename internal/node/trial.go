package node

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/gpu"
)

// TryGrant tries, as root, what a hook must do to give a job these GPUs, and says what would fail.
// No job has a part in it, so no job can make a host look broken.
func (n *Node) TryGrant(inventory gpu.Inventory) error {
	if len(inventory.GPUs) == 0 {
		return nil
	}
	if err := n.Store.TryWriting(); err != nil {
		return err
	}
	vendor := n.Vendor()
	if n.Config.Job.ExclusiveMode && !vendor.ComputeModes {
		return fmt.Errorf("%s GPUs have no exclusive mode; turn exclusive_mode off under [job] for this host", vendor.Title)
	}
	if n.Config.Job.ExclusiveMode && (inventory.Fallback != "" || n.Config.Probe.Source == config.Simulate) {
		return errors.New("exclusive_mode needs NVML, which cannot be used here; see gpulease doctor, or turn it off under [job]")
	}
	if !n.Config.Confine.Enabled {
		return nil
	}
	err := confine.Try(n.GPUNodes())
	if !slices.ContainsFunc(gpu.Units(inventory.GPUs), func(d gpu.Device) bool { return d.Minor != nil }) {
		err = errors.New("the driver names no device nodes")
	}
	if err != nil {
		return fmt.Errorf("jobs cannot be confined; give root a writable cgroup hierarchy, or turn [confine] off: %w", err)
	}
	return nil
}
