// Package nvidia lists a host's NVIDIA GPUs, through NVML or nvidia-smi.
//
// A call into the driver can hang or kill its process, so only children make such calls.
package nvidia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/pci"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// Prober probes one host. It may be used from several goroutines at once.
type Prober struct {
	Config   config.Probe
	Helper   string // the path of nvmlprobe
	StateDir string // where stuck probes are recorded
}

// The exit statuses that mean "no driver here".
const (
	helperNoDriver = 3
	smiNoDriver    = 9
)

// Probe returns the host's cards, with their MIG slices inside them, within Config.Timeout.
func (p Prober) Probe(ctx context.Context, depth probe.Depth) (gpu.Inventory, error) {
	ctx, cancel := context.WithTimeout(ctx, p.Config.Timeout.Duration)
	defer cancel()
	inventory, err := p.probeHost(ctx, depth)
	if probe.TimedOut(err) {
		err = fmt.Errorf("%w; %s", err, slowDriverFix)
	}
	AddUnifiedMemory(inventory.GPUs)
	return inventory, err
}

// slowDriverFix is the usual cure for a probe that takes long.
const slowDriverFix = "turn persistence mode on (systemctl enable --now nvidia-persistenced), or raise timeout under [probe]"

// probeHost adds what the kernel knows to the driver's answer.
func (p Prober) probeHost(ctx context.Context, depth probe.Depth) (gpu.Inventory, error) {
	if err := p.refuseBehindStuck(); err != nil {
		return gpu.Inventory{}, err
	}
	logged := make(chan xidsByCard, 1)
	go func() { logged <- readXids(ctx) }()
	onBus := make(chan []pci.Card, 1)
	go func() { onBus <- pci.NVIDIACards(p.pciDevices()) }()
	inventory, err := p.askDriver(ctx, depth)
	if err != nil {
		return gpu.Inventory{}, err
	}
	addUnlisted(&inventory, <-onBus, isHidden)
	xids := <-logged
	for i := range inventory.GPUs {
		card := &inventory.GPUs[i]
		markUnreadable(card, hasSystemMemory(*card))
		if card.BusID != "" {
			place := pci.Locate(p.pciDevices(), card.BusID)
			card.Bridges, card.NUMANode, card.CPUs = place.Bridges, place.NUMANode, place.CPUs
			card.Xids = xids.of(card.BusID)
		}
	}
	return inventory, nil
}

// markUnreadable marks a device that has no process list, and no memory figure that would show use.
func markUnreadable(d *gpu.Device, systemMemory bool) {
	noSign := d.Processes == nil && (d.MemoryUsedMiB == nil || systemMemory)
	d.Unreadable = d.Lost == "" && !d.MIG && (d.Unreadable || noSign)
	for i := range d.Slices {
		markUnreadable(&d.Slices[i], systemMemory)
	}
}

func (p Prober) pciDevices() string { return filepath.Join(string(p.Config.Sysfs), "bus/pci/devices") }

// askDriver tries the sources that the configuration allows, NVML first.
func (p Prober) askDriver(ctx context.Context, depth probe.Depth) (inventory gpu.Inventory, err error) {
	var nvmlErr, smiErr error
	if p.Config.Source != config.NvidiaSMI {
		// After a timeout, nvidia-smi would only hang in the same driver.
		inventory, nvmlErr = p.askNVML(ctx, depth)
		if nvmlErr == nil || probe.TimedOut(nvmlErr) {
			return inventory, nvmlErr
		}
	}
	if p.Config.Source != config.NVML {
		inventory, smiErr = p.askSMI(ctx)
		if smiErr == nil {
			if nvmlErr != nil {
				inventory.Fallback = nvmlErr.Error()
			}
			return inventory, nil
		}
	}
	err = cmp.Or(nvmlErr, smiErr)
	if nvmlErr != nil && smiErr != nil {
		err = fmt.Errorf("%w; %w", nvmlErr, smiErr)
	}
	// A library or program that is there and fails in some other way is a fault on any host.
	noNVML := nvmlErr == nil || exitStatus(nvmlErr) == helperNoDriver || !exists(string(p.Config.NVML))
	noSMI := smiErr == nil || exitStatus(smiErr) == smiNoDriver ||
		errors.Is(smiErr, exec.ErrNotFound) || errors.Is(smiErr, fs.ErrNotExist)
	if noNVML && noSMI && !p.Present() {
		err = fmt.Errorf("%w (%w)", probe.ErrNoDriver, err)
	}
	return gpu.Inventory{}, err
}

func (p Prober) askNVML(ctx context.Context, depth probe.Depth) (gpu.Inventory, error) {
	args := []string{"--library", string(p.Config.NVML)}
	switch depth {
	case probe.Metered:
		args = append(args, "--energy")
	case probe.Full:
		args = append(args, "--full")
	}
	out, err := p.output(ctx, p.Helper, args...)
	if err != nil {
		return gpu.Inventory{}, err
	}
	inventory, err := probe.Decode(out)
	if err != nil {
		return gpu.Inventory{}, fmt.Errorf("output of nvmlprobe: %w", err)
	}
	inventory.Source = string(config.NVML)
	return inventory, nil
}

// SetComputeMode sets the mode of the card whose gpu.Device.ID is id, and reads it back.
func (p Prober) SetComputeMode(ctx context.Context, id string, mode gpu.ComputeMode) error {
	if err := p.change(ctx, id, "--compute-mode", string(mode)); err != nil {
		return fmt.Errorf("set compute mode %s on %s: %w", mode, id, err)
	}
	return nil
}

// LimitMemory limits what a cgroup can allocate on a card, and reads that back. The limit ends with the cgroup.
func (p Prober) LimitMemory(ctx context.Context, id, cgroup string, mib int64) error {
	return p.change(ctx, id, "--cgroup", cgroup, "--limit-mib", strconv.FormatInt(mib, 10))
}

// change needs root and NVML.
func (p Prober) change(ctx context.Context, id string, args ...string) error {
	switch {
	case id == "":
		return errors.New("no GPU is named")
	case p.Config.Source == config.Simulate:
		return errors.New("simulated GPUs have no driver")
	}
	if err := p.refuseBehindStuck(); err != nil {
		return err
	}
	_, err := p.output(ctx, p.Helper, append([]string{"--library", string(p.Config.NVML), "--gpu", id}, args...)...)
	return err
}

// exitStatus is the status of the child that err reports, and 0 for any other error.
func exitStatus(err error) int {
	if exit, ok := errors.AsType[*run.ExitError](err); ok {
		return exit.Status
	}
	return 0
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
