package node

import (
	"testing"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
)

func TestOutsideUse(t *testing.T) {
	computes := func(name string, mib int64) gpu.Process {
		return gpu.Process{PID: 7, Type: gpu.Compute, Name: name, MemoryMiB: &mib}
	}
	draws := func(name string, mib int64) gpu.Process {
		return gpu.Process{PID: 8, Type: gpu.Graphics, Name: name, MemoryMiB: &mib}
	}
	type list = []gpu.Process
	mps := computes("nvidia-cuda-mps-server", 30)
	// Each case is a card of 16 GiB.
	for name, c := range map[string]struct {
		used                                          int64
		load                                          int
		processes                                     list
		screen, noList, noPersistence, system, unread bool
		settings, want                                string
	}{
		"idle":            {},
		"a small program": {used: 5, processes: list{computes("python", 5)}, want: "process 7 (python)"},
		"no name":         {processes: list{computes("", 5)}, want: "process 7"},
		"unreadable":      {unread: true, want: "use that cannot be ruled out"},

		"the driver's own memory":  {used: 256},
		"a hidden program":         {used: 257, want: "257 MiB of memory that no listed process explains"},
		"hidden, beside Xorg":      {used: 922, processes: list{draws("Xorg", 22)}, want: "900 MiB of memory that no listed process explains"},
		"no list, little memory":   {used: 64, noList: true},
		"no list, more memory":     {used: 65, noList: true, want: "65 MiB of memory that no listed process explains"},
		"a site's busy_memory":     {used: 1200, settings: `busy_memory = "1GiB"`},
		"a hidden desktop":         {used: 2304, screen: true},
		"more than a screen needs": {used: 2305, screen: true, want: "2305 MiB of memory that no listed process explains"},
		"caches in system memory":  {used: 9000, system: true},

		"a little load":                {used: 100, load: 9},
		"hidden load":                  {used: 100, load: 10, want: "10% load that no listed process explains"},
		"hidden load, system memory":   {used: 9000, load: 50, system: true, want: "50% load that no listed process explains"},
		"an old sample":                {load: 89},
		"an old sample, system memory": {load: 50, system: true},
		"full load on an empty card":   {load: 90, want: "90% load that no listed process explains"},
		"a card that has just started": {load: 100, noPersistence: true},

		"Xorg without a screen": {used: 22, processes: list{draws("Xorg", 22)}},
		"a browser":             {used: 900, load: 79, screen: true, processes: list{draws("Xorg", 400), computes("chromium", 183)}},
		"a remote desktop":      {used: 500, processes: list{computes("gnome-remote-desktop-daemon", 500)}},
		"a job beside a browser": {used: 343, screen: true, processes: list{computes("chromium", 183), computes("python", 160)},
			want: "process 7 (python)"},
		"rendering, by its memory": {used: 14022, processes: list{draws("Xorg", 22), draws("blender", 14000)},
			want: "process 8 (blender), process 8 (Xorg), with 14022 MiB"},
		"rendering, by its load":     {used: 900, load: 80, processes: list{draws("blender", 900)}, want: "process 8 (blender), with 80% load"},
		"a job named as a browser":   {used: 9000, processes: list{computes("chrome", 9000)}, want: "process 7 (chrome), with 9000 MiB"},
		"a site's desktop program":   {used: 300, processes: list{computes("Viewer2", 300)}, settings: `desktop_programs = ["viewer*"]`},
		"no longer a site's program": {used: 300, processes: list{computes("chrome", 300)}, settings: `desktop_programs = []`, want: "process 7 (chrome)"},

		"an MPS server":               {used: 30, processes: list{mps}, want: "process 7 (nvidia-cuda-mps-server)"},
		"a shared MPS server":         {used: 30, processes: list{mps}, settings: "shared_mps = true"},
		"a client of a shared server": {used: 930, processes: list{mps, computes("train", 900)}, settings: "shared_mps = true", want: "process 7 (train)"},
	} {
		t.Run(name, func(t *testing.T) {
			cfg, err := config.Parse([]byte("[gpus]\n"+c.settings), "gpulease.toml", "node1")
			if err != nil {
				t.Fatal(err)
			}
			card := gpu.Device{
				MemoryTotalMiB: new(int64(16384)), MemoryUsedMiB: &c.used, Utilization: &c.load, Processes: append(list{}, c.processes...),
				Display: &c.screen, Persistence: new(!c.noPersistence), SystemMemory: c.system, Unreadable: c.unread,
			}
			if c.noList {
				card.Processes = nil
			}
			if got := OutsideUse(card, cfg.GPUs); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}
