package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

func (d driver) setComputeMode(id string, mode gpu.ComputeMode) error {
	value, known := map[gpu.ComputeMode]nvml.ComputeMode{
		gpu.ModeDefault:    nvml.COMPUTEMODE_DEFAULT,
		gpu.ModeExclusive:  nvml.COMPUTEMODE_EXCLUSIVE_PROCESS,
		gpu.ModeProhibited: nvml.COMPUTEMODE_PROHIBITED,
	}[mode]
	if !known {
		return fmt.Errorf("%q is no compute mode; write default, exclusive_process or prohibited", mode)
	}
	if !d.has("nvmlDeviceSetComputeMode") {
		return errors.New("this driver cannot set a compute mode")
	}
	card, err := d.find(id)
	if err != nil {
		return err
	}
	if ret := card.handle.SetComputeMode(value); ret != nvml.SUCCESS {
		return ret
	}
	card.readModes()
	if card.ComputeMode != mode {
		return fmt.Errorf("the driver took the mode, but reports %s", cmp.Or(card.ComputeMode, "none"))
	}
	return nil
}

// limitMemory sets no soft limit, which would stay on the cgroup's ancestors once the cgroup is removed.
func (d driver) limitMemory(id, cgroup string, bytes uint64) error {
	if !d.has("nvmlDeviceSetMemoryLimits_v1") || !d.has("nvmlDeviceGetMemoryLimits_v1") {
		return errors.New("this driver has no memory limits for cgroups; they came with driver 615")
	}
	card, err := d.find(id)
	if err != nil {
		return err
	}
	if ret := card.handle.SetMemoryLimits_v1(cgroup, 0, bytes); ret != nvml.SUCCESS {
		return fmt.Errorf("the driver refuses a memory limit: %w", ret)
	}
	if limits, ret := card.handle.GetMemoryLimits_v1(cgroup); ret != nvml.SUCCESS || limits.HardLimit != bytes {
		return fmt.Errorf("the driver took a limit of %d bytes, but reports %d (%w)", bytes, limits.HardLimit, ret)
	}
	return nil
}

func (d driver) find(id string) (*device, error) {
	cards, err := d.cards()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(cards, func(c *device) bool {
		return strings.EqualFold(c.UUID, id) || c.BusID != "" && c.BusID == pci.BusID(id)
	})
	if i < 0 {
		return nil, fmt.Errorf("the driver reaches no whole GPU %s", id)
	}
	return cards[i], nil
}
