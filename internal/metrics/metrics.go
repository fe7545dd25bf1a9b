// Package metrics writes a host's status in Prometheus's text format, for node_exporter's textfile collector.
package metrics

import (
	"bytes"
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// labelLimit is the most characters of a label's value.
const labelLimit = 256

type label struct{ name, value string }

// gauge is one metric. With no samples it is left out: an unknown figure is never zero.
type gauge struct {
	name, help string
	samples    []byte
}

func (g *gauge) add(value float64, labels []label, more ...label) {
	var pairs []string
	for _, l := range slices.Concat(labels, more) {
		if l.value != "" {
			// Plain also fixes bad UTF-8, for which node_exporter would drop the whole file.
			value := text.Plain(text.Cut(l.value, labelLimit))
			pairs = append(pairs, l.name+`="`+strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(value)+`"`)
		}
	}
	series := "gpulease_" + g.name
	if len(pairs) > 0 {
		series += "{" + strings.Join(pairs, ",") + "}"
	}
	if bytes.Contains(g.samples, []byte(series+" ")) { // node_exporter takes a series only once
		return
	}
	g.samples = fmt.Appendf(g.samples, "%s %s\n", series, strconv.FormatFloat(value, 'f', -1, 64))
}

// Render returns the content of the textfile.
func Render(r status.Report) []byte {
	var gauges []*gauge
	define := func(name, help string) *gauge {
		gauges = append(gauges, &gauge{name: name, help: help})
		return gauges[len(gauges)-1]
	}
	var (
		count       = define("gpus", "GPUs and MIG slices in each state.")
		info        = define("gpu_info", "The model of a GPU.")
		state       = define("gpu_state", "Whether a GPU is in the state.")
		fault       = define("gpu_fault", "Whether a GPU is out of service: faulty, quarantined or drained.")
		why         = define("gpu_fault_info", "Why a GPU is out of service.")
		excluded    = define("gpu_excluded", "Whether the configuration keeps a GPU from jobs.")
		leftover    = define("gpu_leftover", "Whether something that an ended job left behind keeps a GPU.")
		size        = define("gpu_memory_size_bytes", "The memory of a GPU.")
		used        = define("gpu_memory_used_bytes", "The memory in use on a GPU.")
		utilization = define("gpu_utilization_ratio", "The share of recent time in which a GPU ran a kernel.")
		idle        = define("gpu_idle_seconds", "How long a GPU that is held has done nothing.")
		processes   = define("gpu_processes", "Processes that compute on a GPU.")
		since       = define("gpu_lease_start_time_seconds", "When the holder got a GPU, in Unix time.")
		holds       = define("gpu_holder_bytes", "The memory that a holder has on a GPU: its share, or else all.")
		shareUsed   = define("gpu_share_used_bytes", "The memory that the processes of a share use.")
		waiters     = define("waiters", "qwrap commands that wait for GPUs.")
	)
	states := []gpu.State{gpu.Free, gpu.Leased, gpu.Busy, gpu.Unavailable}
	counts := map[gpu.State]float64{}
	for _, g := range r.GPUs {
		device := []label{{"gpu", g.Label}, {"uuid", g.UUID}}
		held := slices.Concat(device, holderLabels(g.Holder))
		counts[g.State]++
		info.add(1, device, label{"model", g.Name})
		for _, s := range states {
			state.add(boolValue(g.State == s), device, label{"state", string(s)})
		}
		fault.add(boolValue(g.Fault), device)
		if g.Fault {
			why.add(1, device, label{"reason", g.Reason})
		}
		excluded.add(boolValue(g.Excluded), device)
		leftover.add(boolValue(g.Ended), held)
		if g.MemoryTotalMiB != nil {
			size.add(float64(*g.MemoryTotalMiB)*(1<<20), device)
		}
		if g.MemoryUsedMiB != nil {
			used.add(float64(*g.MemoryUsedMiB)*(1<<20), held)
		}
		if g.Utilization != nil {
			utilization.add(float64(*g.Utilization)/100, held)
		}
		if g.IdleSeconds != nil {
			idle.add(float64(*g.IdleSeconds), held)
		}
		if g.Processes != nil {
			processes.add(float64(*g.Processes), held)
		}
		for _, h := range g.Holders {
			holder := append(holderLabels(h.Holder), label{"pid", strings.TrimPrefix(strconv.Itoa(h.PID), "0")})
			if mib := cmp.Or(h.MemoryMiB, g.MemoryTotalMiB); mib != nil {
				holds.add(float64(*mib)*(1<<20), device, holder...)
			}
			if h.UsedMiB != nil {
				shareUsed.add(float64(*h.UsedMiB)*(1<<20), device, holder...)
			}
		}
		if !g.Since.IsZero() {
			since.add(float64(g.Since.Unix()), held)
		}
	}
	for _, s := range states {
		count.add(counts[s], nil, label{"state", string(s)})
	}
	waiters.add(float64(len(r.Waiters)), nil)

	var out bytes.Buffer
	for _, g := range gauges {
		if len(g.samples) > 0 {
			fmt.Fprintf(&out, "# HELP gpulease_%s %s\n# TYPE gpulease_%[1]s gauge\n%[3]s", g.name, g.help, g.samples)
		}
	}
	return out.Bytes()
}

// holderLabels avoids the label "job", which Prometheus keeps for the scrape's target.
func holderLabels(h status.Holder) []label {
	name := h.JobName
	if h.PID != 0 && name != "" { // a command's arguments may hold secrets, and metrics leave the host
		program, _, _ := strings.Cut(name, " ")
		name = path.Base(program)
	}
	return []label{{"job_id", h.Job}, {"job_name", name}, {"user", h.User}}
}

func boolValue(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
