// Package probe is what every way to list a host's GPUs shares, and the simulation.
package probe

import (
	"errors"

	"github.com/gpulease/gpulease/internal/sys/run"
)

// Depth says how much to ask, since each question to the driver takes time.
type Depth int

const (
	// Occupancy is what a choice needs: identity, memory, load, processes, health, modes, MIG and
	// links. NVLinks are read only where they can decide a choice, with three cards or more.
	Occupancy Depth = iota
	// Metered adds the energy counter, which is read at a job's start and end.
	Metered
	// Full also adds the driver's version.
	Full
)

// ErrNoDriver is wrapped by the error on a host with neither an NVIDIA driver nor an
// NVIDIA card. Such a host has no GPU and no fault.
var ErrNoDriver = errors.New("this host has no NVIDIA driver and no NVIDIA card")

// TimedOut reports whether a probe failed at its deadline.
func TimedOut(err error) bool {
	_, ok := errors.AsType[*run.TimeoutError](err)
	return ok
}
