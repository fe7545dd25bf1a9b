// Package ledger holds what a host stores: the leases of scheduler jobs, their receipts, and the drains.
// Only root writes them, and anyone can read them.
package ledger

import (
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/usage"
)

// Owner is one run of one scheduler job on this host.
type Owner struct {
	Job       string    `json:"job"` // as people write it: 12.1, or 47[1].server
	Run       string    `json:"run"` // tells a rerun from the run before it
	Name      string    `json:"name"`
	User      string    `json:"user"`
	UID       int       `json:"uid"`
	Submitted time.Time `json:"submitted,omitzero"`
	Witness   Witness   `json:"witness"`
	// Receipt is a file, among the scheduler's own, that keeps a copy of the lease.
	Receipt string `json:"receipt,omitempty"`
}

// Lease is what one run of a job holds. A job without GPUs has an empty one.
type Lease struct {
	Owner
	Started time.Time `json:"started"`
	// Ended is set once the job is over, while something of it still keeps the lease.
	Ended      time.Time       `json:"ended,omitzero"`
	GPUs       []Held          `json:"gpus,omitempty"`
	Assignment Assignment      `json:"assignment"`
	Marks      Marks           `json:"trail,omitzero"`
	Cgroups    []confine.Group `json:"cgroups,omitempty"`
}

// Held is one device of a lease.
type Held struct {
	ID    string `json:"id"`
	Label string `json:"label"`
	Name  string `json:"name,omitempty"`
	Minor *int   `json:"minor,omitempty"`
	// Restore is the compute mode to put back. It is recorded before the mode is changed.
	Restore gpu.ComputeMode `json:"restore,omitempty"`
	Meter   usage.Meter     `json:"meter,omitzero"`
}

// Key names the lease among all that this host has seen since it started.
func (o Owner) Key() string { return o.Job + "/" + o.Run }

// Is reports whether a person means this job: "12" stands for 12.1 and for 12[3].server too.
func (o Owner) Is(job string) bool {
	rest, found := strings.CutPrefix(o.Job, job)
	return found && (rest == "" || rest[0] == '.' || rest[0] == '[')
}

// Held returns the lease's entry for a device, or nil.
func (l Lease) Held(id string) *Held {
	if i := slices.IndexFunc(l.GPUs, func(h Held) bool { return h.ID == id }); i >= 0 {
		return &l.GPUs[i]
	}
	return nil
}

// Holds reports whether the lease includes a device.
func (l Lease) Holds(id string) bool { return l.Held(id) != nil }

// Over reports whether the job has ended, whether or not a hook has noticed.
func (l Lease) Over(now time.Time) bool { return !l.Ended.IsZero() || !l.Witness.Alive(now) }

// Ledger is the state of a host since it started.
type Ledger struct {
	Version int     `json:"version"`
	Boot    string  `json:"boot"`
	Leases  []Lease `json:"leases"`
	// Seen lists the cards that probes have found, so that one that vanishes is missed.
	Seen []gpu.Device `json:"seen,omitempty"`
	// Drains holds the quarantines that data_dir could not take.
	Drains []Drain `json:"drains,omitempty"`
}

// Find returns the lease of a job that has not ended, or nil. An empty run means any.
func (l *Ledger) Find(job, run string) *Lease {
	for i, lease := range l.Leases {
		if lease.Job == job && (run == "" || lease.Run == run) && lease.Ended.IsZero() {
			return &l.Leases[i]
		}
	}
	return nil
}

// Holder returns the lease that includes a device, or nil.
func (l *Ledger) Holder(id string) *Lease {
	for i, lease := range l.Leases {
		if lease.Holds(id) {
			return &l.Leases[i]
		}
	}
	return nil
}

// Remember adds cards to Seen. A card takes the place of any that had its identity or its slot.
func (l *Ledger) Remember(cards []gpu.Device) {
	for _, card := range cards {
		if card.Lost != "" {
			continue // its identity may be unknown
		}
		known := gpu.Device{UUID: card.UUID, BusID: card.BusID, Name: card.Name}
		if !slices.ContainsFunc(l.Seen, func(d gpu.Device) bool { return d.ID() == known.ID() && d.BusID == known.BusID }) {
			l.Seen = append(slices.DeleteFunc(l.Seen, card.SameCard), known)
		}
	}
}
