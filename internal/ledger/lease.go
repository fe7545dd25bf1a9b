// Package ledger holds what a host stores: the leases of scheduler jobs, their receipts, and the drains.
// Only root writes them, and anyone can read them.
package ledger

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Owner is one run of one scheduler job on this host.
type Owner struct {
	Job       string    `json:"job"` // as people write it: 12.1, or 47[1].server
	Run       string    `json:"run"` // tells a rerun from the run before it
	Name      string    `json:"name"`
	User      string    `json:"user"`
	UID       int       `json:"uid"`
	Submitted time.Time `json:"submitted,omitzero"`
	Accounting
	// SpansHosts is set for a job that runs on other hosts too.
	SpansHosts bool    `json:"spans_hosts,omitempty"`
	Witness    Witness `json:"witness"`
	// Receipt is a file, among the scheduler's own, that keeps a copy of the lease.
	Receipt string `json:"receipt,omitempty"`
}

// Accounting is what a job is counted under.
type Accounting struct {
	Project string `json:"project,omitempty"`
	Account string `json:"account,omitempty"`
	Group   string `json:"group,omitempty"`
	Queue   string `json:"queue,omitempty"`
}

// State is how far a lease has come.
type State string

// The states, in order. A lease may skip any but the last two.
const (
	Reserved  State = "reserved" // the GPUs are chosen
	Testing   State = "testing"  // the health check runs before the job
	Running   State = "running"
	Suspended State = "suspended"
	Ended     State = "ended"    // the job is over, but a check, an undo or its leftovers keep the GPUs
	Released  State = "released" // the GPUs are free; the lease stays until its usage is recorded
)

// Lease is what one run of a job holds. A job without GPUs has an empty one.
//
// Programs of an earlier release drop the fields that they do not know when they write the ledger.
// So each added field has a safe meaning when it is missing.
type Lease struct {
	Owner
	State      State           `json:"state,omitempty"`
	Started    time.Time       `json:"started"`
	Ended      time.Time       `json:"ended,omitzero"`
	NeverRan   bool            `json:"never_ran,omitempty"` // so it gets no usage record
	Overdue    bool            `json:"overdue,omitempty"`   // its usage record could not be written at once
	Worker     Worker          `json:"worker,omitzero"`
	GPUs       []Held          `json:"gpus,omitempty"`
	Assignment Assignment      `json:"assignment"`
	Named      []int           `json:"named,omitempty"`    // the cards that the job's name asks for
	Counters   []place.Counter `json:"counters,omitempty"` // against which the scheduler has booked the job
	Told       []string        `json:"told,omitempty"`     // the shares whose excess the job has been told of
	Marks      Marks           `json:"trail,omitzero"`
	Cgroups    []Cgroup        `json:"cgroups,omitempty"`
}

// Worker is a hook that tests or resets a lease's GPUs, outside the lock. Others leave the lease alone meanwhile.
type Worker struct {
	Process proc.ID   `json:"process"`
	Until   time.Time `json:"until"`
}

// Active reports whether the worker is still at it.
func (w Worker) Active(now time.Time) bool { return now.Before(w.Until) && w.Process.Alive() }

// Cgroup is a cgroup that was made for a job.
type Cgroup struct {
	Path string `json:"path"`
}

// Held is one unit of a lease.
type Held struct {
	ID    string `json:"id"`
	Card  string `json:"card,omitempty"`
	Label string `json:"label"`
	Name  string `json:"name,omitempty"`
	Minor *int   `json:"minor,omitempty"`
	// OtherMinors names further device nodes that a confined job may open.
	OtherMinors []int `json:"other_minors,omitempty"`
	// MemoryMiB is the unit's size, and Fraction how much of its card is held. Both are 0 where they are unknown.
	MemoryMiB int64   `json:"memory_mib,omitempty"`
	Fraction  float64 `json:"fraction,omitempty"`
	// Restore is the compute mode to put back. It is recorded before the mode is changed.
	Restore gpu.ComputeMode `json:"restore,omitempty"`
	Meter   Meter           `json:"meter,omitzero"`
}

// NewHeld describes a unit, or a share of it.
func NewHeld(d gpu.Device, share gpu.Share) Held {
	h := Held{ID: d.ID(), Card: d.Card, Label: d.Label(), Name: d.Name, Minor: d.Minor, MemoryMiB: d.NominalMiB(), Fraction: d.Fraction()}
	h.OtherMinors = d.OtherMinors
	if share.MiB > 0 && h.MemoryMiB > 0 {
		h.Fraction *= min(float64(share.MiB)/float64(h.MemoryMiB), 1)
	}
	return h
}

// Covers reports whether d, one of a host's units, is held.
func (h Held) Covers(d gpu.Device, units []gpu.Device) bool {
	if h.Card == "" && strings.HasPrefix(h.Label, strconv.Itoa(d.Index)+":") {
		h.Card = d.Card // an earlier release recorded only the card's index
	}
	return gpu.Covers(h.ID, h.Card, d, units)
}

// Logf writes a line about the job to the system log, with syslog.Info or syslog.Warn.
func (o Owner) Logf(log func(string), format string, args ...any) {
	log("job " + o.Job + " of " + o.User + ": " + fmt.Sprintf(format, args...))
}

// Key names the lease among all that this host has seen since it started.
func (o Owner) Key() string { return o.Job + "/" + o.Run }

// Is reports whether a person means this job: "12" stands for 12.1 and for 12[3].server too.
func (o Owner) Is(job string) bool {
	rest, found := strings.CutPrefix(o.Job, job)
	return found && (rest == "" || rest[0] == '.' || rest[0] == '[')
}

// Held returns the lease's entry for a unit, or nil.
func (l Lease) Held(id string) *Held {
	if i := slices.IndexFunc(l.GPUs, func(h Held) bool { return h.ID == id }); i >= 0 {
		return &l.GPUs[i]
	}
	return nil
}

func (l Lease) same(other Lease) bool {
	return other.Key() == l.Key() && other.Started.Equal(l.Started)
}

// Cards lists the indices of the cards that the lease is on.
func (l Lease) Cards() (indices []int) {
	for _, held := range l.GPUs {
		card, _, _ := strings.Cut(held.Label, ":")
		index, _ := strconv.Atoi(card)
		indices = append(indices, index)
	}
	return indices
}

// Live reports whether the ledger takes the job for one that has not ended.
func (l Lease) Live() bool { return l.State != Ended && l.State != Released }

// HasStarted reports whether a live lease's job has been let run.
func (l Lease) HasStarted() bool { return l.State == Running || l.State == Suspended }

// Over reports whether the job has ended, whether or not a hook has noticed.
func (l Lease) Over(now time.Time) bool { return !l.Live() || !l.Witness.Alive(now) }

// End marks a live lease's job as over.
func (l *Lease) End(now time.Time) {
	if l.Live() {
		l.NeverRan, l.State, l.Ended = !l.HasStarted(), Ended, now
	}
}

// Ledger is the state of a host since it started.
type Ledger struct {
	Version int     `json:"version"`
	Boot    string  `json:"boot"`
	Leases  []Lease `json:"leases"`
	// Seen lists the cards that probes have found, so that one that vanishes is missed.
	Seen []Card `json:"seen,omitempty"`
	// Unsaved holds the quarantines that data_dir has yet to take.
	Unsaved []Drain `json:"drains,omitempty"`
	// Saved is a copy of the drains in data_dir, so that no job waits for that.
	Saved *Drains `json:"saved_drains,omitempty"`

	// Missing is set when there is no ledger from this boot.
	Missing bool `json:"-"`
}

// Card is a physical GPU.
type Card struct {
	UUID  string `json:"uuid,omitempty"`
	BusID string `json:"bus_id,omitempty"`
	Name  string `json:"name,omitempty"`
	// Identity and Vendor are as in gpu.Device.
	Identity string `json:"identity,omitempty"`
	Vendor   string `json:"vendor,omitempty"`
}

// Device is all that is known of a card that a probe does not find.
func (c Card) Device() gpu.Device {
	return gpu.Device{UUID: c.UUID, BusID: c.BusID, Name: c.Name, Identity: c.Identity, Vendor: c.Vendor}
}

// Find returns the live lease of a job, or nil. An empty run means any.
func (l *Ledger) Find(job, run string) *Lease {
	for i, lease := range l.Leases {
		if lease.Job == job && (run == "" || lease.Run == run) && lease.Live() {
			return &l.Leases[i]
		}
	}
	return nil
}

// Get returns the entry for a lease that was read earlier, in whatever state it is now, or nil.
func (l *Ledger) Get(lease Lease) *Lease {
	for i, other := range slices.Backward(l.Leases) {
		if lease.same(other) {
			return &l.Leases[i]
		}
	}
	return nil
}

// Drop removes a lease and its receipt.
func (l *Ledger) Drop(lease Lease) {
	l.Leases = slices.DeleteFunc(l.Leases, lease.same)
	lease.RemoveReceipt()
}

// Remember adds cards to Seen. A card takes the place of any that had its identity or its slot.
func (l *Ledger) Remember(cards []gpu.Device) {
	for _, card := range cards {
		known := Card{UUID: card.UUID, BusID: card.BusID, Name: card.Name, Identity: card.Identity, Vendor: card.Vendor}
		if card.Lost == "" && !slices.Contains(l.Seen, known) { // a lost card's identity may be unknown
			l.Forget(card)
			l.Seen = append(l.Seen, known)
		}
	}
}

// Forget takes a card out of Seen.
func (l *Ledger) Forget(card gpu.Device) {
	l.Seen = slices.DeleteFunc(l.Seen, func(seen Card) bool { return card.SameCard(seen.Device()) })
}
