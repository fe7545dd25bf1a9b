package nvidia

import (
	"fmt"
	"os"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// hasSystemMemory also goes by the model, since NVML tells only from driver 580 on.
func hasSystemMemory(d gpu.Device) bool {
	return d.SystemMemory || d.IsModel("GH200*|GB200*|GB300*|GB10|Thor*|Orin*")
}

// AddUnifiedMemory gives each card without memory of its own the host's, which is what its programs use.
func AddUnifiedMemory(cards []gpu.Device) {
	for i := range cards {
		addUnifiedMemory(&cards[i])
	}
}

func addUnifiedMemory(d *gpu.Device) {
	d.SystemMemory = hasSystemMemory(*d)
	if !d.SystemMemory || d.MemoryTotalMiB != nil || d.Lost != "" || d.MIG {
		return
	}
	meminfo, _ := os.ReadFile("/proc/meminfo")
	mib := func(key string) int64 {
		_, line, _ := strings.Cut(string(meminfo), key+":")
		var kib int64
		_, _ = fmt.Sscan(line, &kib)
		return kib >> 10
	}
	if total := mib("MemTotal"); total > 0 {
		d.MemoryTotalMiB, d.MemoryUsedMiB = &total, new(total-mib("MemAvailable"))
	}
}
