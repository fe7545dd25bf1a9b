package node

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// What an idle device may show. docs/health.md gives the recordings behind each figure.
const (
	// idleListMiB is allowed beyond gpus.busy_memory where the driver lists processes.
	idleListMiB = 192
	// A screen may take an eighth of a card's memory without any process being listed for it.
	leastScreenMiB, mostScreenMiB = 512, 3072
	// A desktop's programs may take half of a card's memory, and this much of a small card's.
	leastDesktopMiB = 2048
	// No program can run in contextMiB or less.
	contextMiB = 16

	idleLoad, desktopLoad, emptyLoad = 10, 80, 90 // percent
)

// OutsideUse names what uses a device, and is empty for an idle one. The driver leaves out the
// processes of other PID namespaces without a word, so memory and load count too.
func OutsideUse(d gpu.Device, cfg config.GPUs) string {
	working := slices.DeleteFunc(d.Computing(), func(p gpu.Process) bool { return isBackground(p, cfg) })
	if len(working) > 0 {
		return describe(working)
	}
	if d.Unreadable {
		return "use that cannot be ruled out"
	}
	// From here on, every listed process is a desktop's or a shared MPS server.
	listed := d.MemoryOf(d.Processes)
	switch {
	case listed > leastDesktopMiB && d.MemoryTotalMiB != nil && listed > *d.MemoryTotalMiB/2:
		return fmt.Sprintf("%s, with %d MiB", describe(largestFirst(d.Processes)), listed)
	case d.MemoryUsedMiB != nil && !d.SystemMemory && *d.MemoryUsedMiB-listed > unlistedLimit(d, cfg):
		return fmt.Sprintf("%d MiB of memory that no listed process explains", *d.MemoryUsedMiB-listed)
	case d.Utilization == nil || *d.Utilization < loadLimit(d, listed):
		return ""
	case listed > gpu.ScreenMiB:
		return fmt.Sprintf("%s, with %d%% load", describe(largestFirst(d.Processes)), *d.Utilization)
	}
	return fmt.Sprintf("%d%% load that no listed process explains", *d.Utilization)
}

// isBackground reports whether a process with a compute context may stay on a device that is given out.
func isBackground(p gpu.Process, cfg config.GPUs) bool {
	name := filepath.Base(p.Name)
	return cfg.SharedMPS && strings.HasPrefix(name, "nvidia-cuda-mps") ||
		slices.ContainsFunc(cfg.DesktopPrograms, func(g config.Glob) bool { return g.Matches(name) })
}

// unlistedLimit is the most memory that an idle device uses beyond its listed processes'.
func unlistedLimit(d gpu.Device, cfg config.GPUs) int64 {
	limit := cfg.BusyMemory.MiB()
	if d.Processes != nil {
		limit += idleListMiB
	}
	if d.DrivesDisplay() {
		limit += min(max(d.NominalMiB()/8, leastScreenMiB), mostScreenMiB)
	}
	return limit
}

// loadLimit is the least load that counts as use.
func loadLimit(d gpu.Device, listedMiB int64) int {
	const never = 101
	empty := d.MemoryUsedMiB != nil && *d.MemoryUsedMiB <= contextMiB // caches in system memory only add to the figure
	switch {
	case d.DrivesDisplay() || listedMiB > gpu.ScreenMiB:
		return desktopLoad
	case empty && d.Persistence != nil && !*d.Persistence:
		return never // the probe itself has started the card, which then clears its ECC memory at full load
	case empty:
		return emptyLoad // the driver's last sample may be of a program that has just ended
	}
	return idleLoad
}

func largestFirst(processes []gpu.Process) []gpu.Process {
	size := func(p gpu.Process) int64 { return gpu.Device{}.MemoryOf([]gpu.Process{p}) }
	return slices.SortedStableFunc(slices.Values(processes), func(a, b gpu.Process) int { return cmp.Compare(size(b), size(a)) })
}

func describe(processes []gpu.Process) string {
	const shown = 3
	var names []string
	for _, p := range processes[:min(shown, len(processes))] {
		name := fmt.Sprintf("process %d", p.PID)
		if p.Name != "" {
			name += " (" + text.Plain(text.Cut(filepath.Base(p.Name), 32)) + ")"
		}
		names = append(names, name)
	}
	if len(processes) > shown {
		names = append(names, fmt.Sprintf("%d more", len(processes)-shown))
	}
	return strings.Join(names, ", ")
}
