package nvidia

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

// addUnlisted reports the cards that are on the bus but not in the driver's list. One that should
// work is added as lost, so that the others keep their indices. One that the driver was never
// meant to have, such as an old display card or one for a virtual machine, takes no index.
func addUnlisted(inventory *gpu.Inventory, onBus []pci.Card, hidden func(busID string) bool) {
	if slices.ContainsFunc(inventory.GPUs, func(d gpu.Device) bool { return pci.BusID(d.BusID) == "" }) {
		return // a card without an address may be any of them
	}
	listed := func(c pci.Card) bool {
		return slices.ContainsFunc(inventory.GPUs, func(d gpu.Device) bool { return d.BusID == c.BusID })
	}
	var lost []gpu.Device
	for _, card := range onBus {
		twinWorks := slices.ContainsFunc(onBus, func(c pci.Card) bool { return c.Model == card.Model && listed(c) })
		switch {
		case listed(card) || card.Driver == "nvidia" && hidden(card.BusID):
		case card.Driver == "nvidia" || card.Driver == "" && twinWorks:
			lost = append(lost,
				gpu.Device{BusID: card.BusID, Health: gpu.Health{Lost: "it is on the PCI bus, but the driver does not list it"}})
		default:
			inventory.Unused = append(inventory.Unused, gpu.UnusedCard{BusID: card.BusID, Driver: card.Driver})
		}
	}
	inventory.GPUs = append(inventory.GPUs, lost...)
}

// isHidden reports whether a container or a device cgroup keeps a card's node from this process.
func isHidden(busID string) bool {
	if !exists("/dev/nvidiactl") {
		return false
	}
	information, _ := os.ReadFile("/proc/driver/nvidia/gpus/" + busID + "/information")
	_, line, _ := strings.Cut(string(information), "Device Minor:")
	var minor int
	if _, err := fmt.Sscan(line, &minor); err != nil {
		return true // NVIDIA's container runtime leaves the other cards out of that directory
	}
	// access(2) asks the cgroup, and does not start the card as open(2) would.
	return unix.Access(fmt.Sprint("/dev/nvidia", minor), unix.R_OK) != nil
}
