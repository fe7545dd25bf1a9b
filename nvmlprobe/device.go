package main

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

// device is a card or a MIG slice that is being read. What the driver does not tell stays unknown.
type device struct {
	gpu.Device
	driver driver
	handle nvml.Device
}

// can reports whether a function may be called. A lost card is asked nothing more.
func (d *device) can(names ...string) bool { return d.Lost == "" && d.driver.has(names...) }

// ok reports whether a call succeeded, and notes the two failures that speak of the card.
func (d *device) ok(ret nvml.Return) bool {
	switch ret {
	case nvml.ERROR_GPU_IS_LOST:
		d.Lost = ret.Error()
	case nvml.ERROR_RESET_REQUIRED:
		d.NeedsReset = true
	}
	return ret == nvml.SUCCESS
}

// ask calls get if the library has the C function behind it, and returns nil for no answer.
func ask[T any](d *device, get func(nvml.Device) (T, nvml.Return), names ...string) *T {
	if d.can(names...) {
		if value, ret := get(d.handle); d.ok(ret) {
			return &value
		}
	}
	return nil
}

func versions(name string) []string { return []string{name + "_v3", name + "_v2", name} }

func (d *device) readIdentity() {
	if uuid := ask(d, nvml.Device.GetUUID, "nvmlDeviceGetUUID"); uuid != nil {
		d.UUID = *uuid
	}
	if name := ask(d, nvml.Device.GetName, "nvmlDeviceGetName"); name != nil {
		d.Name = *name
	}
}

func (d *device) readAddress() {
	// The library keeps the address of a card that it has lost.
	if d.driver.has(versions("nvmlDeviceGetPciInfo")...) {
		if info, ret := d.handle.GetPciInfo(); d.ok(ret) {
			d.BusID = busID(info)
		}
	}
	d.Minor = ask(d, nvml.Device.GetMinorNumber, "nvmlDeviceGetMinorNumber")
}

// busID also reads the short field, the only one that calls before _v3 fill.
func busID(info nvml.PciInfo) string {
	for _, field := range [][]int8{info.BusId[:], info.BusIdLegacy[:]} {
		var text []byte
		for _, c := range field {
			text = append(text, byte(c))
		}
		address, _, _ := strings.Cut(string(text), "\x00")
		if id := pci.BusID(address); id != "" {
			return id
		}
	}
	return ""
}

func mib(bytes uint64) *int64 {
	if bytes == math.MaxUint64 { // NVML_VALUE_NOT_AVAILABLE
		return nil
	}
	return new(int64(bytes >> 20))
}

// readMemory prefers _v2: the older call counts the driver's reserve, 615 MiB on an H200, as used.
func (d *device) readMemory() {
	if memory := ask(d, nvml.Device.GetMemoryInfo_v2, "nvmlDeviceGetMemoryInfo_v2"); memory != nil {
		d.MemoryTotalMiB, d.MemoryUsedMiB = mib(memory.Total), mib(memory.Used)
		d.MemoryReservedMiB = *cmp.Or(mib(memory.Reserved), new(int64))
	} else if d.can("nvmlDeviceGetMemoryInfo") {
		if memory, ret := d.handle.GetMemoryInfo(); d.ok(ret) {
			d.MemoryTotalMiB, d.MemoryUsedMiB = mib(memory.Total), mib(memory.Used)
		} else if ret == nvml.ERROR_UNKNOWN { // how some drivers report a card that fell off the bus
			d.Lost = ret.Error()
		}
	}
}

// readProcesses leaves the list unknown unless the compute processes are known.
func (d *device) readProcesses() {
	computing := ask(d, nvml.Device.GetComputeRunningProcesses, versions("nvmlDeviceGetComputeRunningProcesses")...)
	if computing == nil {
		return
	}
	d.Processes = []gpu.Process{}
	d.addProcesses(*computing, gpu.Compute)
	clients := ask(d, nvml.Device.GetMPSComputeRunningProcesses, versions("nvmlDeviceGetMPSComputeRunningProcesses")...)
	if clients != nil {
		d.addProcesses(*clients, gpu.Compute)
	}
	if drawing := ask(d, nvml.Device.GetGraphicsRunningProcesses, versions("nvmlDeviceGetGraphicsRunningProcesses")...); drawing != nil {
		d.addProcesses(*drawing, gpu.Graphics)
	}
}

func (d *device) addProcesses(infos []nvml.ProcessInfo, kind gpu.ProcessType) {
	for _, info := range infos {
		process := gpu.Process{PID: int(info.Pid), Type: kind, MemoryMiB: mib(info.UsedGpuMemory)}
		if slices.ContainsFunc(d.Processes, func(p gpu.Process) bool { return p.PID == process.PID }) {
			continue
		}
		if d.can("nvmlSystemGetProcessName") {
			if name, ret := d.driver.SystemGetProcessName(process.PID); ret == nvml.SUCCESS {
				process.Name = name
			}
		}
		d.Processes = append(d.Processes, process)
	}
}

func enabled(state *nvml.EnableState) bool { return state != nil && *state == nvml.FEATURE_ENABLED }

func (d *device) readModes() {
	if mode := ask(d, nvml.Device.GetComputeMode, "nvmlDeviceGetComputeMode"); mode != nil {
		switch *mode {
		case nvml.COMPUTEMODE_DEFAULT:
			d.ComputeMode = gpu.ModeDefault
		case nvml.COMPUTEMODE_EXCLUSIVE_PROCESS, nvml.COMPUTEMODE_EXCLUSIVE_THREAD:
			d.ComputeMode = gpu.ModeExclusive
		case nvml.COMPUTEMODE_PROHIBITED:
			d.ComputeMode = gpu.ModeProhibited
		}
	}
	// GetDisplayMode would say yes on a headless A100 or H200.
	if active := ask(d, nvml.Device.GetDisplayActive, "nvmlDeviceGetDisplayActive"); active != nil {
		d.Display = new(enabled(active))
	}
	if mode := ask(d, nvml.Device.GetPersistenceMode, "nvmlDeviceGetPersistenceMode"); mode != nil {
		d.Persistence = new(enabled(mode))
	}
	if mode := ask(d, nvml.Device.GetAddressingMode, "nvmlDeviceGetAddressingMode"); mode != nil {
		d.SystemMemory = mode.Value == uint32(nvml.DEVICE_ADDRESSING_MODE_ATS)
	}
	if d.can("nvmlDeviceGetCudaComputeCapability") {
		if major, minor, ret := d.handle.GetCudaComputeCapability(); d.ok(ret) {
			d.Capability = float64(10*major+minor) / 10
		}
	}
}

func (d *device) readSlices() {
	if d.can("nvmlDeviceGetMigMode") {
		current, _, ret := d.handle.GetMigMode()
		d.MIG = d.ok(ret) && current == nvml.DEVICE_MIG_ENABLE
	}
	if !d.MIG {
		return
	}
	places := ask(d, nvml.Device.GetMaxMigDeviceCount, "nvmlDeviceGetMaxMigDeviceCount")
	for i := 0; places != nil && i < *places && d.can("nvmlDeviceGetMigDeviceHandleByIndex"); i++ {
		handle, ret := d.handle.GetMigDeviceHandleByIndex(i)
		if !d.ok(ret) {
			continue // an empty place
		}
		slice := device{driver: d.driver, handle: handle}
		slice.readIdentity()
		slice.Instance = ask(&slice, nvml.Device.GetGpuInstanceId, "nvmlDeviceGetGpuInstanceId")
		slice.readMemory()
		slice.readProcesses()
		if strings.HasPrefix(slice.UUID, "MIG-") && slice.Lost == "" {
			d.Slices = append(d.Slices, slice.Device)
		}
	}
}

func (d *device) readNVLinks(cards []*device) {
	for link := 0; link < nvml.NVLINK_MAX_LINKS && d.can("nvmlDeviceGetNvLinkState"); link++ {
		state, ret := d.handle.GetNvLinkState(link)
		if ret == nvml.ERROR_INVALID_ARGUMENT {
			return // past the card's last link
		}
		if !d.ok(ret) || !enabled(&state) {
			continue
		}
		if peer := d.peer(link, cards); peer != "" {
			if d.NVLinks == nil {
				d.NVLinks = map[string]int{}
			}
			d.NVLinks[peer]++
		}
	}
}

// peer names the far end of a link: a bus id, gpu.NVSwitch, or "" for anything else.
func (d *device) peer(link int, cards []*device) string {
	kind := nvml.NVLINK_DEVICE_TYPE_UNKNOWN
	if d.can("nvmlDeviceGetNvLinkRemoteDeviceType") {
		if answer, ret := d.handle.GetNvLinkRemoteDeviceType(link); d.ok(ret) {
			kind = answer
		}
	}
	if kind == nvml.NVLINK_DEVICE_TYPE_SWITCH {
		return gpu.NVSwitch
	}
	if kind == nvml.NVLINK_DEVICE_TYPE_IBMNPU || !d.can("nvmlDeviceGetNvLinkRemotePciInfo_v2", "nvmlDeviceGetNvLinkRemotePciInfo") {
		return ""
	}
	info, ret := d.handle.GetNvLinkRemotePciInfo(link)
	if !d.ok(ret) {
		return ""
	}
	id := busID(info)
	if kind == nvml.NVLINK_DEVICE_TYPE_GPU || slices.ContainsFunc(cards, func(c *device) bool { return c.BusID == id }) {
		return id
	}
	return gpu.NVSwitch // an older driver does not tell the kind, and this is none of the cards
}

func (d *device) readLoad() {
	if rates := ask(d, nvml.Device.GetUtilizationRates, "nvmlDeviceGetUtilizationRates"); rates != nil {
		d.Utilization = new(int(rates.Gpu))
	}
}
