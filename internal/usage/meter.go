// Package usage measures what jobs do with their GPUs, keeps a record of each, and reports on the records.
package usage

import (
	"math"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// longestStep keeps the two samples around an outage of the sampler from outweighing all others.
const longestStep = 5 * time.Minute

// Meter holds the running totals for one GPU of one lease. The zero value is ready,
// and a copy is independent of its original.
type Meter struct {
	// Percent is the latest utilisation sample, taken at Sampled.
	Percent int       `json:"percent,omitempty"`
	Sampled time.Time `json:"sampled,omitzero"`
	// PercentSeconds is the integral of utilisation over the Seconds between samples.
	PercentSeconds float64 `json:"percent_seconds,omitempty"`
	Seconds        float64 `json:"seconds,omitempty"`

	PeakMiB *int64 `json:"peak_mib,omitempty"`

	// CounterMJ is the latest reading of the driver's counter, and EnergyMJ its growth so far.
	CounterMJ *uint64 `json:"counter_mj,omitempty"`
	EnergyMJ  *uint64 `json:"energy_mj,omitempty"`
}

// Start notes the energy counter at the grant. The job has not run yet, so it takes no other sample.
func (m *Meter) Start(d gpu.Device) { m.readCounter(d) }

// Stop notes the energy counter at release. The job has ended, so it takes no other sample.
func (m *Meter) Stop(d gpu.Device) { m.readCounter(d) }

// Observe takes a sample while the job runs.
func (m *Meter) Observe(d gpu.Device, now time.Time) {
	m.readCounter(d)
	if used := d.MemoryUsedMiB; used != nil && *used >= 0 && (m.PeakMiB == nil || *used > *m.PeakMiB) {
		m.PeakMiB = new(*used)
	}
	if d.Utilization == nil || *d.Utilization < 0 || *d.Utilization > 100 {
		return
	}
	if !m.Sampled.IsZero() {
		step := min(max(now.Sub(m.Sampled), 0), longestStep).Seconds()
		m.PercentSeconds += step * float64(m.Percent+*d.Utilization) / 2
		m.Seconds += step
	}
	m.Percent, m.Sampled = *d.Utilization, now
}

func (m *Meter) readCounter(d gpu.Device) {
	if d.EnergyMJ == nil {
		return
	}
	if m.CounterMJ != nil {
		growth := *d.EnergyMJ
		if growth >= *m.CounterMJ { // or else the driver was loaded anew, and counts from zero
			growth -= *m.CounterMJ
		}
		if m.EnergyMJ != nil {
			growth += *m.EnergyMJ
		}
		m.EnergyMJ = &growth
	}
	m.CounterMJ = new(*d.EnergyMJ)
}

// Result is what the meter has found out about the named GPU.
func (m Meter) Result(label, id, name string) GPU {
	g := GPU{Label: label, ID: id, Name: name, PeakMiB: m.PeakMiB}
	if m.Seconds > 0 {
		g.Utilization = new(math.Round(10*m.PercentSeconds/m.Seconds) / 10)
	} else if !m.Sampled.IsZero() {
		g.Utilization = new(float64(m.Percent))
	}
	if m.EnergyMJ != nil {
		g.Joules = new(float64(*m.EnergyMJ) / 1000)
	}
	return g
}
