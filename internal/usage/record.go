// Package usage keeps a record of what each job did with its GPUs, and reports on the records.
package usage

import (
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// idlePercent is the mean utilisation under which a GPU counts as having sat idle.
	idlePercent = 5
	joulesPerWh = 3600
	unknown     = "unknown"
)

// Record is what one run of a job held on one host.
type Record struct {
	Host      string    `json:"host"`
	Job       string    `json:"job"`
	Name      string    `json:"name"`
	User      string    `json:"user"`
	Submitted time.Time `json:"submitted,omitzero"` // zero when unknown
	Started   time.Time `json:"started"`
	Ended     time.Time `json:"ended"`
	GPUs      []GPU     `json:"gpus"`
}

// GPU is the use of one GPU. A figure is nil when it is unknown.
type GPU struct {
	Label       string   `json:"label"`
	ID          string   `json:"id"`
	Name        string   `json:"name,omitempty"`
	ShareMiB    int64    `json:"share_mib,omitempty"` // 0 for the whole GPU
	Utilization *float64 `json:"mean_utilization_percent,omitempty"`
	PeakMiB     *int64   `json:"peak_memory_mib,omitempty"`
	Joules      *float64 `json:"energy_joules,omitempty"`
}

// held is never negative, even if the clock was set back under the job.
func (r Record) held() time.Duration { return max(r.Ended.Sub(r.Started), 0) }

// Summary returns the lines that end a job's log, one for each GPU.
func (r Record) Summary() []string {
	lines := make([]string, len(r.GPUs))
	for i, g := range r.GPUs {
		line := "GPU " + g.Label
		if g.Name != "" {
			line += " (" + g.Name + ")"
		}
		if g.ShareMiB > 0 { // load and energy are the whole card's
			lines[i] = text.Plain(fmt.Sprintf("%s: held a share of %s for %s, peak memory %s", line,
				memory(g.ShareMiB), text.Age(r.held()), show(g.PeakMiB, memory)))
			continue
		}
		line += fmt.Sprintf(": held %s, mean utilisation %s, peak memory %s, energy %s",
			text.Age(r.held()), show(g.Utilization, percent), show(g.PeakMiB, memory), show(g.Joules, energy))
		if g.Utilization != nil && *g.Utilization < idlePercent {
			line += "; it sat idle: check that the program uses it, or ask for fewer GPUs"
		}
		lines[i] = text.Plain(line)
	}
	return lines
}

func show[T int64 | float64](v *T, format func(T) string) string {
	if v == nil {
		return unknown
	}
	return format(*v)
}

func percent(v float64) string { return fmt.Sprintf("%.0f%%", v) }

func memory(mib int64) string { return fmt.Sprintf("%d MiB", mib) }

func energy(joules float64) string {
	wh := joules / joulesPerWh
	if wh >= 1000 {
		return fmt.Sprintf("%.2f kWh", wh/1000)
	}
	return fmt.Sprintf("%.1f Wh", wh)
}
