package nvidia

import (
	"bytes"
	"cmp"
	"encoding/xml"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

// smiReport is the output of nvidia-smi -q -x. Every value is text, since any of them may
// be "N/A" or the text of an error.
type smiReport struct {
	XMLName  xml.Name  `xml:"nvidia_smi_log"`
	Driver   string    `xml:"driver_version"`
	Attached string    `xml:"attached_gpus"`
	Cards    []smiCard `xml:"gpu"`
}

type smiCard struct {
	ID          string    `xml:"id,attr"`
	BusID       string    `xml:"pci>pci_bus_id"`
	Name        string    `xml:"product_name"`
	UUID        string    `xml:"uuid"`
	Minor       string    `xml:"minor_number"`
	Memory      smiMemory `xml:"fb_memory_usage"`
	OldMemory   smiMemory `xml:"memory_usage"` // before driver 331
	Addressing  string    `xml:"addressing_mode"`
	Utilization string    `xml:"utilization>gpu_util"`
	// display_mode and display_attached say yes on a headless A100 or H200.
	Display      string        `xml:"display_active"`
	Persistence  string        `xml:"persistence_mode"`
	ComputeMode  string        `xml:"compute_mode"`
	Processes    *smiProcesses `xml:"processes"`
	OldProcesses *smiProcesses `xml:"compute_processes"` // before driver 346
	MIG          string        `xml:"mig_mode>current_mig"`
	Slices       []smiSlice    `xml:"mig_devices>mig_device"`

	Recovery      string    `xml:"gpu_recovery_action"`
	Reset         string    `xml:"gpu_reset_status>reset_required"`
	DrainAndReset string    `xml:"gpu_reset_status>drain_and_reset_recommended"`
	ECC           smiECC    `xml:"ecc_errors>volatile"`
	RemapPending  string    `xml:"remapped_rows>remapped_row_pending"`
	RemapFailed   string    `xml:"remapped_rows>remapped_row_failure"`
	RetirePending string    `xml:"retired_pages>pending_retirement"`
	RetireOldName string    `xml:"retired_pages>pending_blacklist"`
	Fabric        smiFabric `xml:"fabric"`
}

type smiFabric struct {
	State          string `xml:"state"`
	Status         string `xml:"status"`
	Summary        string `xml:"health>summary"`
	RouteUnhealthy string `xml:"health>route_unhealthy"`
}

type smiMemory struct {
	Total    string `xml:"total"`
	Used     string `xml:"used"`
	Reserved string `xml:"reserved"`
}

// smiECC holds the uncorrected errors under the names of several generations of driver.
type smiECC struct {
	DoubleBit  string `xml:"double_bit>total"`
	DRAM       string `xml:"dram_uncorrectable"`
	SRAM       string `xml:"sram_uncorrectable"`
	SRAMParity string `xml:"sram_uncorrectable_parity"`
	SRAMSECDED string `xml:"sram_uncorrectable_secded"`
}

type smiInstance struct {
	GPU     string `xml:"gpu_instance_id"`
	Compute string `xml:"compute_instance_id"`
}

type smiSlice struct {
	smiInstance
	Index  string    `xml:"index"`
	Memory smiMemory `xml:"fb_memory_usage"`
}

type smiProcesses struct {
	Text string `xml:",chardata"`
	List []struct {
		smiInstance
		PID    string `xml:"pid"`
		Type   string `xml:"type"`
		Name   string `xml:"process_name"`
		Memory string `xml:"used_memory"`
	} `xml:"process_info"`
	Unknown []xml.Name `xml:",any"`
}

func parseReport(data []byte) (smiReport, error) {
	if bytes.Count(data, []byte("<gpu>"))+bytes.Count(data, []byte("<gpu ")) > probe.DeviceLimit {
		return smiReport{}, fmt.Errorf("it lists more than %d GPUs", probe.DeviceLimit)
	}
	var report smiReport
	err := xml.Unmarshal(escapeNames(data), &report)
	if attached := number(report.Attached); err == nil && len(report.Cards) == 0 && attached != nil && *attached > 0 {
		err = errors.New("it counts GPUs, but describes none in a known format")
	}
	return report, err
}

// escapeNames makes process names safe to parse. Users choose them, and a name with "&", "<"
// or a byte that XML forbids must not cost the host its inventory.
func escapeNames(data []byte) []byte {
	const start, end = "<process_name>", "</process_name>"
	var out bytes.Buffer
	for {
		before, rest, found := bytes.Cut(data, []byte(start))
		name, after, closed := bytes.Cut(rest, []byte(end))
		if !found || !closed {
			return append(out.Bytes(), data...)
		}
		out.Write(before)
		out.WriteString(start)
		plain := strings.NewReplacer("&amp;", "&", "&lt;", "<", "&gt;", ">").Replace(string(name))
		_ = xml.EscapeText(&out, []byte(plain))
		out.WriteString(end)
		data = after
	}
}

func (c smiCard) split() bool { return is(c.MIG, "Enabled") }

// device converts the card, with the UUIDs of its slices from list.
func (c smiCard) device(list []listed) gpu.Device {
	d := gpu.Device{
		UUID:         identity(c.UUID),
		BusID:        cmp.Or(pci.BusID(c.BusID), pci.BusID(c.ID)),
		Minor:        smallNumber(c.Minor),
		Name:         strings.TrimSpace(c.Name),
		SystemMemory: is(c.Addressing, "ATS"),
		Utilization:  smallNumber(c.Utilization),
		Processes:    cmp.Or(c.Processes, c.OldProcesses).on(nil),
		Display:      enabled(c.Display),
		Persistence:  enabled(c.Persistence),
		Health:       c.health(),
		MIG:          c.split(),
	}
	d.ComputeMode, _ = probe.ComputeMode(strings.TrimSpace(c.ComputeMode))
	cmp.Or(c.Memory, c.OldMemory).describe(&d)
	card := slices.IndexFunc(list, func(l listed) bool { return l.uuid == d.UUID })
	if !d.MIG || card < 0 {
		return d
	}
	for _, entry := range list[card].slices {
		slice := gpu.Device{UUID: entry.uuid, Name: d.Name + " MIG " + entry.profile}
		if i := slices.IndexFunc(c.Slices, func(s smiSlice) bool { return is(s.Index, entry.index) }); i >= 0 {
			s := c.Slices[i]
			s.Memory.describe(&slice)
			slice.Instance, slice.Processes = smallNumber(s.GPU), c.Processes.on(&s.smiInstance)
		}
		d.Slices = append(d.Slices, slice)
	}
	return d
}

// describe fills in a device's memory. nvidia-smi has words for a figure that a card does not tell.
// Any other text, or none, is of a format that we do not know, and may hide use.
func (m smiMemory) describe(d *gpu.Device) {
	d.MemoryTotalMiB, d.MemoryUsedMiB = mebibytes(m.Total), mebibytes(m.Used)
	d.MemoryReservedMiB = *cmp.Or(mebibytes(m.Reserved), new(int64))
	d.Unreadable = d.MemoryUsedMiB == nil && !is(m.Used, "N/A", "Not Supported", "Insufficient Permissions")
}

// fault is empty for a card without a fabric, and for one whose fabric only has less bandwidth than it should.
func (f smiFabric) fault() string {
	switch {
	case is(f.State, "Not Started", "In Progress"):
		return gpu.FabricNotReady
	case !is(f.State, "Completed"):
		return ""
	case !is(f.Status, "Success", "N/A", ""):
		return gpu.FabricFailed
	case is(f.Summary, "Unhealthy") || is(f.RouteUnhealthy, "True"):
		return gpu.FabricUnhealthy
	}
	return ""
}

func (c smiCard) health() gpu.Health {
	recovery := strings.ToLower(c.Recovery)
	h := gpu.Health{
		NeedsReset: is(c.Reset, "Yes") || is(c.DrainAndReset, "Yes") ||
			strings.Contains(recovery, "reset") || strings.Contains(recovery, "reboot"),
		RemapPending: is(c.RemapPending, "Yes") || is(c.RetirePending, "Yes") || is(c.RetireOldName, "Yes"),
		RemapFailed:  is(c.RemapFailed, "Yes"),
		Fabric:       c.Fabric.fault(),
	}
	for _, count := range []string{c.ECC.DoubleBit, c.ECC.DRAM, c.ECC.SRAM, c.ECC.SRAMParity, c.ECC.SRAMSECDED} {
		if n := number(count); n != nil {
			h.ECCErrors += uint64(*n)
		}
	}
	for _, value := range []string{c.UUID, c.Memory.Total, c.Memory.Used, c.ComputeMode, c.Utilization} {
		h.NeedsReset = h.NeedsReset || is(value, "GPU requires reset")
		if is(value, "GPU is lost") {
			h.Lost = "GPU is lost"
		}
	}
	if is(c.Memory.Total, "Unknown Error") {
		h.Lost = cmp.Or(h.Lost, "Unknown Error")
	}
	return h
}

// on lists the processes of one MIG instance, or all of them for nil. It returns nil where
// the card gives no list. A process in no named instance counts on every slice.
func (p *smiProcesses) on(instance *smiInstance) []gpu.Process {
	if p == nil || len(p.List) == 0 && (len(p.Unknown) > 0 || !is(p.Text, "", "None")) {
		return nil
	}
	found := []gpu.Process{}
	for _, entry := range p.List {
		if instance != nil && number(entry.GPU) != nil && entry.smiInstance != *instance {
			continue
		}
		process := gpu.Process{Type: probe.ProcessType(strings.TrimSpace(entry.Type)), Name: entry.Name, MemoryMiB: mebibytes(entry.Memory)}
		if pid := smallNumber(entry.PID); pid != nil {
			process.PID = *pid
		}
		found = append(found, process)
	}
	return found
}

func is(value string, words ...string) bool {
	value = strings.Trim(value, "[] \t\r\n")
	return slices.ContainsFunc(words, func(word string) bool { return strings.EqualFold(value, word) })
}

func enabled(value string) *bool {
	if !is(value, "Enabled", "Disabled") {
		return nil
	}
	return new(is(value, "Enabled"))
}

// mebibytes reads "42 MiB", and the "42 MB" by which older drivers mean the same. Anything else is unknown.
func mebibytes(value string) *int64 {
	if _, unit, _ := strings.Cut(strings.TrimSpace(value), " "); !is(unit, "MiB", "MB") {
		return nil
	}
	return number(value)
}

// identity is the UUID in value, or "" if value is "N/A" or an error.
func identity(value string) string {
	value = strings.TrimSpace(value)
	if !strings.HasPrefix(value, "GPU-") && !strings.HasPrefix(value, "MIG-") || strings.Contains(value, "?") {
		return ""
	}
	return value
}

// number reads "42", "42 MiB" or "42 %". Anything else is unknown.
func number(value string) *int64 {
	digits, _, _ := strings.Cut(strings.TrimSpace(value), " ")
	n, err := strconv.ParseUint(digits, 10, 48)
	if err != nil {
		return nil
	}
	return new(int64(n))
}

func smallNumber(value string) *int {
	if n := number(value); n != nil && *n < 1<<31 {
		return new(int(*n))
	}
	return nil
}
