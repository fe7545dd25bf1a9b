package amd

import (
	"errors"
	"io/fs"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// onlookerMiB is allowed to a process without a queue. The runtime may take a little on each GPU that it only sees.
const onlookerMiB = 16

// processes is what KFD says of the programs that have opened it.
type processes struct {
	// listed is unset where the kernel is too old to list any.
	listed bool
	// unreadable is set if some could not be read.
	unreadable bool
	count      int
	byGPU      map[string][]gpu.Process
}

// readProcesses goes by queues and memory. A process has files for every GPU that it may use, so their presence says nothing.
func (h Host) readProcesses() processes {
	_, err := list(h.path(processDir))
	all := processes{listed: err == nil, unreadable: err != nil && !errors.Is(err, fs.ErrNotExist), byGPU: map[string][]gpu.Process{}}
	for _, pid := range numbered(h.path(processDir)) {
		dir := h.path(processDir, strconv.Itoa(pid))
		entries, err := list(dir)
		if err != nil {
			all.unreadable = all.unreadable || !errors.Is(err, fs.ErrNotExist) // or else it has just ended
			continue
		}
		all.count++
		using := map[string]*int64{} // by GPU, its memory there
		for _, queue := range names(dir + "/queues") {
			using[word(dir+"/queues/"+queue+"/gpuid")] = nil
		}
		for _, entry := range entries {
			if id, found := strings.CutPrefix(entry, "vram_"); found {
				mib := toMiB(number(dir + "/" + entry))
				if _, hasQueue := using[id]; hasQueue || mib != nil && *mib > onlookerMiB {
					using[id] = mib
				}
			}
		}
		name := word("/proc/" + strconv.Itoa(pid) + "/comm")
		for id, mib := range using {
			all.byGPU[id] = append(all.byGPU[id], gpu.Process{PID: pid, Type: gpu.Compute, Name: name, MemoryMiB: mib})
		}
	}
	return all
}

// on lists a node's processes, or is nil where they are unknown. unreadable says that it may have some nevertheless.
func (p processes) on(n node) (found []gpu.Process, unreadable bool) {
	if p.unreadable || p.count > 0 && n.gpuID == "" {
		return nil, true
	}
	if !p.listed {
		return nil, false
	}
	return append([]gpu.Process{}, p.byGPU[n.gpuID]...), false
}
