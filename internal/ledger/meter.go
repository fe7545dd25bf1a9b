package ledger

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

	Idle Idleness `json:"idle,omitzero"`

	// Read is when the probe behind the latest reading ended, as the machine's uptime.
	Read time.Duration `json:"read,omitempty"`
}

// Period is when a probe began and ended, as the machine's uptime.
type Period struct{ Began, Ended time.Duration }

// ReadCounter notes the energy counter, which is all that is taken at a job's start and end. It ignores a probe
// that began before the latest reading, and reports so: its lower figure would look like a counter that began anew.
func (m *Meter) ReadCounter(d gpu.Device, probe Period) bool {
	if probe.Began < m.Read {
		return false
	}
	m.Read = probe.Ended
	if d.EnergyMJ == nil {
		return true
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
	return true
}

// ReadCounters notes the energy counters of a lease's units, among a host's cards.
func (l *Lease) ReadCounters(cards []gpu.Device, probe Period) {
	for _, d := range gpu.Units(cards) {
		if held := l.Held(d.ID()); held != nil && l.Assignment.Share.MiB == 0 { // a card's energy cannot be divided
			held.Meter.ReadCounter(d, probe)
		}
	}
}

// Observe takes a sample while the job runs.
func (m *Meter) Observe(d gpu.Device, probe Period, now time.Time) {
	if !m.ReadCounter(d, probe) {
		return
	}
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

// Utilization is the mean in percent, or nil without a sample.
func (m Meter) Utilization() *float64 {
	switch {
	case m.Seconds > 0:
		return new(math.Round(10*m.PercentSeconds/m.Seconds) / 10)
	case !m.Sampled.IsZero():
		return new(float64(m.Percent))
	}
	return nil
}

// Joules is the energy used, or nil if that is unknown.
func (m Meter) Joules() *float64 {
	if m.EnergyMJ == nil {
		return nil
	}
	return new(float64(*m.EnergyMJ) / 1000)
}
