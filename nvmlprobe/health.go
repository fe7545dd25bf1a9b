package main

import (
	"encoding/binary"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpulease/gpulease/internal/gpu"
)

func (d *device) readHealth() {
	if d.can("nvmlDeviceGetTotalEccErrors") {
		if count, ret := d.handle.GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC); d.ok(ret) {
			d.ECCErrors = count
		}
	}
	// A card remaps rows (from Ampere on) or retires pages, never both.
	remaps := false
	if d.can("nvmlDeviceGetRemappedRows") {
		_, _, pending, failed, ret := d.handle.GetRemappedRows()
		remaps = d.ok(ret)
		d.RemapPending, d.RemapFailed = remaps && pending, remaps && failed
	}
	if !remaps {
		d.RemapPending = enabled(ask(d, nvml.Device.GetRetiredPagesPendingStatus, "nvmlDeviceGetRetiredPagesPendingStatus"))
	}
	if d.can("nvmlDeviceGetFieldValues") {
		d.readRecovery()
	}
	d.Fabric = fabricFault(d.fabricInfo())
}

// readRecovery asks for the recovery action, and for the two fields that older drivers have instead.
func (d *device) readRecovery() {
	action, answered := d.field(nvml.FI_DEV_GET_GPU_RECOVERY_ACTION)
	if !answered {
		reset, _ := d.field(nvml.FI_DEV_RESET_STATUS)
		drain, _ := d.field(nvml.FI_DEV_DRAIN_AND_RESET_STATUS)
		d.NeedsReset = d.NeedsReset || reset != 0 || drain != 0
	}
	switch nvml.DeviceGpuRecoveryAction(action) {
	case nvml.GPU_RECOVERY_ACTION_GPU_RESET, nvml.GPU_RECOVERY_ACTION_DRAIN_AND_RESET, nvml.GPU_RECOVERY_ACTION_BUS_RESET,
		nvml.GPU_RECOVERY_ACTION_NODE_REBOOT, nvml.GPU_RECOVERY_ACTION_SYSTEM_REBOOT:
		d.NeedsReset = true
	}
}

func (d *device) field(id uint32) (value uint32, answered bool) {
	values := []nvml.FieldValue{{FieldId: id}}
	if !d.ok(d.handle.GetFieldValues(values)) || !d.ok(nvml.Return(values[0].NvmlReturn)) {
		return 0, false
	}
	return binary.NativeEndian.Uint32(values[0].Value[:]), true
}

// fabricInfo asks in the newest form that the driver knows. Older forms lack the later fields.
func (d *device) fabricInfo() nvml.GpuFabricInfo_v3 {
	if d.can("nvmlDeviceGetGpuFabricInfoV") {
		if info, ret := d.handle.GetGpuFabricInfoV().V3(); d.ok(ret) {
			return info
		}
		if info, ret := d.handle.GetGpuFabricInfoV().V2(); d.ok(ret) {
			return nvml.GpuFabricInfo_v3{State: info.State, Status: info.Status, HealthMask: info.HealthMask}
		}
	}
	if info := ask(d, nvml.Device.GetGpuFabricInfo, "nvmlDeviceGetGpuFabricInfo"); info != nil {
		return nvml.GpuFabricInfo_v3{State: info.State, Status: info.Status}
	}
	return nvml.GpuFabricInfo_v3{State: nvml.GPU_FABRIC_STATE_NOT_SUPPORTED}
}

func fabricFault(info nvml.GpuFabricInfo_v3) string {
	route := info.HealthMask >> nvml.GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY & nvml.GPU_FABRIC_HEALTH_MASK_WIDTH_ROUTE_UNHEALTHY
	switch {
	case info.State == nvml.GPU_FABRIC_STATE_NOT_SUPPORTED:
		return ""
	case info.State != nvml.GPU_FABRIC_STATE_COMPLETED:
		return gpu.FabricNotReady
	case nvml.Return(info.Status) != nvml.SUCCESS:
		return gpu.FabricFailed
	case info.HealthSummary == nvml.GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY || route == nvml.GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE:
		return gpu.FabricUnhealthy
	}
	return ""
}
