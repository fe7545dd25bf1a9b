// Package pci names PCI devices and reads their place in the host from sysfs.
// Nothing here calls the NVIDIA driver, so nothing here can hang in it.
package pci

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Devices is the directory in which the kernel lists PCI devices.
const Devices = "/sys/bus/pci/devices"

// BusID rewrites a bus id as sysfs does, 0000:03:00.0, or returns "" if s is none.
// NVML pads the domain to eight digits, lspci drops it, and Xid messages drop the function.
func BusID(s string) string {
	address, function, _ := strings.Cut(strings.TrimSpace(s), ".")
	fields := append(strings.SplitN(address, ":", 4), cmp.Or(function, "0"))
	if len(fields) == 3 {
		fields = slices.Insert(fields, 0, "0")
	}
	if len(fields) != 4 {
		return ""
	}
	var n [4]uint64
	for i, bits := range []int{32, 8, 8, 3} {
		var err error
		if n[i], err = strconv.ParseUint(fields[i], 16, bits); err != nil {
			return ""
		}
	}
	return fmt.Sprintf("%04x:%02x:%02x.%x", n[0], n[1], n[2], n[3])
}

// After makes up a bus id for a card that the driver counts but cannot name. It sorts right
// behind the card before it, so that the other cards keep their indices.
func After(previous string) string { return previous + "+" }

// Place is where a device sits. A zero field is unknown.
type Place struct {
	Bridges  []string // from the PCI root down, the device left out
	NUMANode *int
	CPUs     string
}

// Locate finds a device in a directory laid out like Devices.
func Locate(devices, busID string) Place {
	dir := filepath.Join(devices, busID)
	place := Place{CPUs: attribute(dir, "local_cpulist")}
	if node, err := strconv.Atoi(attribute(dir, "numa_node")); err == nil && node >= 0 {
		place.NUMANode = &node
	}
	target, _ := os.Readlink(dir) // ../../../devices/pci0000:00/0000:00:01.0/0000:03:00.0
	for step := range strings.SplitSeq(filepath.Dir(target), "/") {
		if BusID(strings.TrimPrefix(step, "pci")) != "" {
			place.Bridges = append(place.Bridges, step)
		}
	}
	return place
}

// HasNVIDIACard reports whether the directory lists a display or 3D controller of NVIDIA's.
func HasNVIDIACard(devices string) bool {
	entries, _ := os.ReadDir(devices)
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		dir := filepath.Join(devices, entry.Name())
		return attribute(dir, "vendor") == "0x10de" && strings.HasPrefix(attribute(dir, "class"), "0x03")
	})
}

func attribute(dir, name string) string {
	data, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(data))
}
