package ledger

import (
	"fmt"
	"hash/crc32"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Idleness follows how long one GPU of one holder has done nothing.
type Idleness struct {
	// Seen is the latest sample with a known load, and Since the first of the idle ones that lead up to it.
	Seen  time.Time `json:"seen,omitzero"`
	Since time.Time `json:"since,omitzero"`
	// Picture is a checksum of the memory and the processes at Seen.
	Picture uint32 `json:"picture,omitempty"`
	// Seconds is all the time between two idle samples in a row.
	Seconds float64 `json:"seconds,omitempty"`
	// Warned is when the owner was told of this stretch, and Ended when the job was last to be ended for it.
	Warned time.Time `json:"warned,omitzero"`
	Ended  time.Time `json:"ended,omitzero"`
}

// Observe takes a sample. A GPU is idle while its load is 0 and neither its memory nor its processes change.
// Nothing that is unknown counts as idle: a load that the driver does not tell, a gap in the samples, or a suspended job.
func (i *Idleness) Observe(d gpu.Device, suspended bool, now time.Time, interval time.Duration) {
	next := Idleness{Seen: now, Seconds: i.Seconds}
	if d.Utilization == nil || d.Lost != "" {
		next.Seen = i.Seen
	} else if *d.Utilization == 0 && !suspended {
		next.Since, next.Picture = now, picture(d)
	}
	step := now.Sub(i.Seen)
	if !next.Since.IsZero() && !i.Since.IsZero() && next.Picture == i.Picture && step >= 0 && step <= LongestGap(interval) {
		next.Since, next.Seconds, next.Warned, next.Ended = i.Since, i.Seconds+step.Seconds(), i.Warned, i.Ended
	}
	*i = next
}

// LongestGap is the most time between two samples that follow each other.
func LongestGap(interval time.Duration) time.Duration { return 3*interval + 10*time.Second }

func picture(d gpu.Device) uint32 {
	var sum uint32
	if d.MemoryUsedMiB != nil && !d.SystemMemory {
		sum = uint32(*d.MemoryUsedMiB)
	}
	for _, p := range d.Computing() {
		sum += crc32.ChecksumIEEE(fmt.Append(nil, p.PID, d.MemoryOf([]gpu.Process{p})))
	}
	return sum
}

// For is how long the GPU had been idle at the latest sample.
func (i Idleness) For() time.Duration {
	if i.Since.IsZero() {
		return 0
	}
	return i.Seen.Sub(i.Since)
}

// IdleTimes holds, by identity, how long each unit of a running job has been idle, where that is known.
func (l Lease) IdleTimes() map[string]time.Duration {
	times := map[string]time.Duration{}
	for _, held := range l.GPUs {
		if l.HasStarted() && !held.Meter.Idle.Seen.IsZero() {
			times[held.ID] = held.Meter.Idle.For()
		}
	}
	return times
}

// TakeIdleMarks copies from another copy of the lease when its owner was warned, and when it was to be ended.
func (l *Lease) TakeIdleMarks(from Lease) {
	for k, held := range l.GPUs {
		if other := from.Held(held.ID); other != nil && other.Meter.Idle.Since.Equal(held.Meter.Idle.Since) {
			l.GPUs[k].Meter.Idle.Warned, l.GPUs[k].Meter.Idle.Ended = other.Meter.Idle.Warned, other.Meter.Idle.Ended
		}
	}
}
