// Package probe is what every way to list a host's GPUs shares, and the simulation.
package probe

import (
	"context"
	"errors"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// Prober is one maker's way to list and change a host's GPUs.
type Prober interface {
	Vendor() gpu.Vendor
	// Probe returns the host's cards, with their slices inside them, within the configured time.
	Probe(ctx context.Context, depth Depth) (gpu.Inventory, error)
	// GPUMinors lists the minor numbers that a confined job must not open, unless they are its own. It calls no driver.
	GPUMinors() []int
	SetComputeMode(ctx context.Context, id string, mode gpu.ComputeMode) error
	LimitMemory(ctx context.Context, id, cgroup string, mib int64) error
}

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

// ErrNoDriver is wrapped by the error on a host with neither a driver nor a card.
// Such a host has no GPU and no fault.
var ErrNoDriver = errors.New("this host has no GPU driver and no GPU")

// TimedOut reports whether a probe failed at its deadline.
func TimedOut(err error) bool {
	_, ok := errors.AsType[*run.TimeoutError](err)
	return ok
}
