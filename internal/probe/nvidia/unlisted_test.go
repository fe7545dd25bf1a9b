package nvidia

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/pci"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

func TestCardsOnTheBusButNotInTheDriver(t *testing.T) {
	const first, second = "0000:01:00.0", "0000:02:00.0"
	for name, c := range map[string]struct {
		model, driver string // of the first card; the driver lists the second
		hidden        bool
		want          string
	}{
		"failed to start":            {model: "h100", driver: "nvidia", want: "lost=true index=1 unused=[]"},
		"dropped by the driver":      {model: "h100", want: "lost=true index=1 unused=[]"},
		"hidden by a container":      {model: "h100", driver: "nvidia", hidden: true, want: "lost=false index=0 unused=[]"},
		"kept for a virtual machine": {model: "h100", driver: "vfio-pci", want: "lost=false index=0 unused=[{0000:01:00.0 vfio-pci}]"},
		"too old for the driver":     {model: "gt710", want: "lost=false index=0 unused=[{0000:01:00.0 }]"},
	} {
		inventory := gpu.Inventory{GPUs: []gpu.Device{{UUID: "GPU-b", BusID: second}}}
		onBus := []pci.Card{{BusID: first, Model: c.model, Driver: c.driver}, {BusID: second, Model: "h100", Driver: "nvidia"}}
		addUnlisted(&inventory, onBus, func(string) bool { return c.hidden })
		units := gpu.Units(inventory.GPUs)
		if got := fmt.Sprintf("lost=%v index=%d unused=%v", units[0].Lost != "", units[len(units)-1].Index, inventory.Unused); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestACardWithoutAnAddressIsNotCountedTwice(t *testing.T) {
	inventory := gpu.Inventory{GPUs: []gpu.Device{{BusID: pci.After(""), Health: gpu.Health{Lost: "GPU is lost"}}}}
	addUnlisted(&inventory, []pci.Card{{BusID: "0000:01:00.0", Driver: "nvidia"}}, func(string) bool { return false })
	probetest.WantJSON(t, inventory.GPUs, "[{'bus_id':'+','lost':'GPU is lost'}]")
}

func TestAProbeComparesWithSysfs(t *testing.T) {
	p := fakeSMI(t, map[string]string{"-q -x": report(smiGPU(1, ""))})
	for busID, links := range map[string]map[string]string{
		"feed:01:00.0": {"driver": "../drivers/nvidia"},
		"feed:01:00.4": {"driver": "../drivers/nvidia", "physfn": "../feed:01:00.0"}, // a virtual function
		"feed:02:00.0": {},
		"feed:03:00.0": {"driver": "../drivers/vfio-pci"},
	} {
		dir := filepath.Join(p.pciDevices(), busID)
		probetest.Check(t, os.MkdirAll(dir, 0o755))
		for name, value := range map[string]string{"vendor": "0x10de", "class": "0x030200", "device": "0x2330"} {
			probetest.Check(t, os.WriteFile(filepath.Join(dir, name), []byte(value+"\n"), 0o644))
		}
		for name, target := range links {
			probetest.Check(t, os.Symlink(target, filepath.Join(dir, name)))
		}
	}
	inventory := probed(t, p, probe.Occupancy)
	probetest.WantJSON(t, inventory.GPUs[1:], "[{'bus_id':'feed:02:00.0','lost':'it is on the PCI bus, but the driver does not list it'}]")
	probetest.WantJSON(t, inventory.Unused, "[{'bus_id':'feed:03:00.0','driver':'vfio-pci'}]")
}
