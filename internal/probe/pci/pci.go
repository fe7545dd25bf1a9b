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
		n[i], err = strconv.ParseUint(fields[i], 16, bits)
		if err != nil {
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

// Locate finds a device in a directory laid out like /sys/bus/pci/devices.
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

// Card is a display or 3D controller.
type Card struct {
	BusID  string
	Model  string // the PCI device id
	Driver string // the kernel driver that has taken it, if any
}

// NVIDIACards lists NVIDIA's cards in a directory of devices. Virtual functions, which vGPU makes, are left out.
func NVIDIACards(devices string) (cards []Card) {
	entries, _ := os.ReadDir(devices)
	for _, entry := range entries {
		dir := filepath.Join(devices, entry.Name())
		if attribute(dir, "vendor") == "0x10de" && strings.HasPrefix(attribute(dir, "class"), "0x03") && link(dir, "physfn") == "" {
			cards = append(cards, Card{BusID: entry.Name(), Model: attribute(dir, "device"), Driver: link(dir, "driver")})
		}
	}
	return cards
}

// link is the name that a symbolic link points to, or "".
func link(dir, name string) string {
	target, _ := os.Readlink(filepath.Join(dir, name))
	return target[strings.LastIndex(target, "/")+1:]
}

func attribute(dir, name string) string {
	data, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(data))
}
