// Package usage keeps a record of what each job did with its GPUs, and reports on the records.
package usage

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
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
	ledger.Accounting
	// Running is set in what is known of a job so far. Ended is then the time of that knowledge.
	Running bool `json:"running,omitempty"`
}

// NewRecord describes a lease. One that has not ended is taken up to now.
func NewRecord(host string, l ledger.Lease, now time.Time) Record {
	r := Record{
		Host: host, Job: l.Job, Name: l.Name, User: l.User, Accounting: l.Accounting,
		Submitted: l.Submitted, Started: l.Started, Ended: cmp.Or(l.Ended, now), Running: l.Ended.IsZero(),
	}
	for _, held := range l.GPUs {
		g := GPU{
			Label: held.Label, ID: held.ID, Name: held.Name, ShareMiB: l.Assignment.Share.MiB, MemoryMiB: held.MemoryMiB,
			Utilization: held.Meter.Utilization(), PeakMiB: held.Meter.PeakMiB, Joules: held.Meter.Joules(),
		}
		if held.Fraction < 1 {
			g.Fraction = held.Fraction
		}
		if !held.Meter.Idle.Seen.IsZero() {
			g.IdleSeconds = new(math.Round(held.Meter.Idle.Seconds))
		}
		r.GPUs = append(r.GPUs, g)
	}
	return r
}

// GPUHours weighs each slice and share by its size.
func (r Record) GPUHours() (hours float64) {
	for _, g := range r.GPUs {
		hours += r.held().Hours() * g.weight()
	}
	return hours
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
	IdleSeconds *float64 `json:"idle_seconds,omitempty"`
	MemoryMiB   int64    `json:"memory_mib,omitempty"` // the unit's size
	Fraction    float64  `json:"fraction,omitempty"`   // of the card, for a slice or a share
}

// weight goes by the name for the slice in a record that has no sizes.
func (g GPU) weight() float64 {
	if g.Fraction > 0 || !strings.Contains(g.Label, ":") {
		return cmp.Or(g.Fraction, 1)
	}
	return gpu.Device{Name: g.Name}.Fraction()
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

func percent(v float64) string { return strconv.FormatFloat(math.RoundToEven(v), 'f', -1, 64) + "%" }

func memory(mib int64) string { return strconv.FormatInt(mib, 10) + " MiB" }

func energy(joules float64) string {
	wh := joules / joulesPerWh
	if wh >= 1000 {
		return fmt.Sprintf("%.2f kWh", wh/1000)
	}
	return fmt.Sprintf("%.1f Wh", wh)
}
