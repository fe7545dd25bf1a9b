package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpulease/gpulease/internal/gpu"
)

var errNoDriver = errors.New("no NVIDIA driver")

// driver is an initialised NVML. It is never shut down: the end of the process does that sooner.
type driver struct {
	nvml.Interface
	library *dl.DynamicLibrary
}

// load opens the library before go-nvml does, which would drop the reason for a failure.
func load(path string) (driver, error) {
	path = cmp.Or(path, "libnvidia-ml.so.1")
	d := driver{nvml.New(nvml.WithLibraryPath(path)), dl.New(path, dl.RTLD_LAZY|dl.RTLD_GLOBAL)}
	if err := d.library.Open(); err != nil {
		if strings.Contains(err.Error(), "No such file") {
			err = fmt.Errorf("%w: %w", errNoDriver, err)
		}
		return driver{}, err
	}
	for _, name := range []string{"nvmlErrorString", "nvmlInit_v2", "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2"} {
		if !d.has(name) && !d.has(strings.TrimSuffix(name, "_v2")) {
			return driver{}, fmt.Errorf("%s is not NVML: it lacks %s", path, name)
		}
	}
	switch ret := d.Init(); ret {
	case nvml.SUCCESS:
		return d, nil
	case nvml.ERROR_DRIVER_NOT_LOADED:
		return driver{}, fmt.Errorf("%w: %w", errNoDriver, ret)
	default:
		return driver{}, fmt.Errorf("initialise NVML: %w", ret)
	}
}

// has reports whether the library has a function of one of these exact C names. Calling one
// that it lacks ends the process in the dynamic loader. Several names are given only where
// go-nvml itself chooses among versions.
func (d driver) has(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return d.library.Lookup(name) == nil })
}

// cards lists the cards in NVML's order, which is bus order, with their identity alone.
func (d driver) cards() ([]*device, error) {
	count, ret := d.DeviceGetCount()
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("count the GPUs: %w", ret)
	}
	cards := make([]*device, count)
	for i := range cards {
		handle, ret := d.DeviceGetHandleByIndex(i)
		cards[i] = &device{driver: d, handle: handle}
		if ret == nvml.SUCCESS {
			cards[i].readIdentity()
			cards[i].readAddress()
		} else {
			cards[i].Lost = ret.Error()
		}
	}
	return cards, nil
}

func (d driver) inventory(energy, full bool) (gpu.Inventory, error) {
	cards, err := d.cards()
	if err != nil {
		return gpu.Inventory{}, err
	}
	inventory := gpu.Inventory{GPUs: []gpu.Device{}}
	if full && d.has("nvmlSystemGetDriverVersion") {
		if version, ret := d.SystemGetDriverVersion(); ret == nvml.SUCCESS {
			inventory.Driver = version
		}
	}
	for _, card := range cards {
		card.readMemory()
		card.readProcesses()
		card.readModes()
		card.readHealth()
		card.readSlices()
		if len(cards) > 2 { // of two cards there is only one pair to choose
			card.readNVLinks(cards)
		}
		if energy {
			card.EnergyMJ = ask(card, nvml.Device.GetTotalEnergyConsumption, "nvmlDeviceGetTotalEnergyConsumption")
		}
		card.readLoad()
		inventory.GPUs = append(inventory.GPUs, card.Device)
	}
	identify(inventory.GPUs, "/proc/driver/nvidia/gpus")
	return inventory, nil
}
