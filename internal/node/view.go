package node

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Kind is a kind of holder.
type Kind int

// The kinds.
const (
	Job      Kind = iota // in the ledger
	Grant                // a hook that is about to write its lease
	Command              // of qwrap
	Reserved             // for somebody else
	Name                 // a job that is named after the card, or that the scheduler has granted it
	Outside
)

// Holder is one that has a unit.
type Holder struct {
	Kind      Kind
	Job, User string // status finds a command's through its Gate
	Reason    string
	Gate      string
	Private   bool // it takes no guests
	Lease     *ledger.Lease
	// Over is set once the lease's job has ended. Booked is set while the scheduler counts the unit too.
	Over, Booked bool
	// Share is zero for a holder of the whole unit. Otherwise Processes are its own there, and UsedMiB their memory, if known.
	Share     gpu.Share
	Processes []gpu.Process
	UsedMiB   *int64
}

// Unit is a card or a MIG slice, with the verdict on it.
type Unit struct {
	gpu.Candidate
	Holders []Holder
	// Use names what the probe shows on the unit, whoever holds it.
	Use string
	// Fault says why the unit is out of service, even while a job still holds it.
	Fault string
	// Advice is the end of Fault, which says what to do on this host. Resumable is set if gpulease resume ends the fault.
	Advice    string
	Resumable bool
	Drained   bool // or quarantined
	// Reservation is the one in force, and Upcoming the next for somebody else.
	Reservation, Upcoming *ledger.Reservation
}

// Has reports whether the unit has a holder of a kind.
func (u Unit) Has(kind Kind) bool {
	return slices.ContainsFunc(u.Holders, func(h Holder) bool { return h.Kind == kind })
}

// Booked reports whether the scheduler counts the unit as taken.
func (u Unit) Booked() bool {
	return slices.ContainsFunc(u.Holders, func(h Holder) bool { return h.Booked })
}

// View is every unit of a host, in order.
type View []Unit

// Where returns the units that pass a test.
func (v View) Where(test func(Unit) bool) View {
	return slices.DeleteFunc(slices.Clone(v), func(u Unit) bool { return !test(u) })
}

// Of returns the units that a lease holds.
func (v View) Of(l ledger.Lease) View {
	return v.Where(func(u Unit) bool {
		return slices.ContainsFunc(u.Holders, func(h Holder) bool { return h.Kind == Job && h.Lease.Key() == l.Key() })
	})
}

// Devices leaves out the verdicts.
func (v View) Devices() (devices []gpu.Device) {
	for _, u := range v {
		devices = append(devices, u.Device)
	}
	return devices
}

// Gates lists the gates of the commands that hold units.
func (v View) Gates() (gates []string) {
	for _, u := range v {
		for _, h := range u.Holders {
			if h.Kind == Command && !slices.Contains(gates, h.Gate) {
				gates = append(gates, h.Gate)
			}
		}
	}
	return gates
}

// Held marks the units that a job or a command holds.
func (v View) Held() map[string]bool {
	held := map[string]bool{}
	for _, u := range v {
		held[u.ID()] = u.State == gpu.Leased
	}
	return held
}

// Weight is how much of the unit a share of a size is, in parts of claim.Whole. A size of 0 is all of it.
func (u Unit) Weight(shareMiB int64) int {
	if shareMiB == 0 || u.UsableMiB() == 0 {
		return claim.Whole
	}
	return int(min(max(shareMiB*claim.Whole/u.UsableMiB(), 1), claim.Whole))
}

// HeldByUsers is what the jobs and commands of each user hold, by uid. uidOf tells who holds a gate.
func (v View) HeldByUsers(uidOf func(gate string) (int, bool)) map[int]int {
	held := map[int]int{}
	for _, u := range v {
		here, counted := map[int]int{}, map[gpu.Share]bool{}
		for _, h := range u.Holders {
			uid, known := 0, false
			if h.Lease != nil {
				uid, known = h.Lease.UID, true
			} else if h.Kind == Command {
				uid, known = uidOf(h.Gate)
			}
			if known && (h.Share.MiB == 0 || !counted[h.Share]) {
				here[uid], counted[h.Share] = here[uid]+u.Weight(h.Share.MiB), true
			}
		}
		for uid, weight := range here {
			held[uid] += min(weight, claim.Whole)
		}
	}
	return held
}

// Counts is what a scheduler is told.
type Counts struct {
	Total  int // all that are given out whole
	Free   int
	Booked int // held by scheduler jobs
	Faulty int // out of service, held or not
}

// Count sums up the pool.
func (v View) Count() Counts {
	pool := v.Where(func(u Unit) bool { return !u.Excluded && !u.Shared })
	return Counts{
		Total: len(pool), Free: len(pool.Where(func(u Unit) bool { return u.State == gpu.Free })),
		Booked: len(pool.Where(Unit.Booked)), Faulty: len(pool.Where(func(u Unit) bool { return u.Fault != "" })),
	}
}

// ShareCounts is what a scheduler is told of the units for shares.
type ShareCounts struct {
	TotalMiB, BookedMiB int64
	// RoomMiB is all the room that is left, and LargestMiB the most on one unit.
	RoomMiB, LargestMiB int64
	Units               int
}

// CountShares sums up the units that are set aside for shares.
func (v View) CountShares() (c ShareCounts) {
	for _, u := range v.Where(func(u Unit) bool { return u.Shared }) {
		c.Units, c.TotalMiB, c.RoomMiB, c.LargestMiB = c.Units+1, c.TotalMiB+u.UsableMiB(), c.RoomMiB+u.RoomMiB, max(c.LargestMiB,
			u.RoomMiB)
		for _, h := range u.Shares() {
			if h.Booked {
				c.BookedMiB += h.Share.MiB
			}
		}
	}
	return c
}

// Stocks lists by kind all that the host has for jobs, and what of that is free.
func (v View) Stocks() (all, free place.Stocks) {
	for _, u := range v {
		switch {
		case u.Excluded || u.Shared && u.UsableMiB() == 0:
		case u.Shared && u.RoomMiB > 0:
			all, free = all.With(u.Kind(), u.UsableMiB()), free.With(u.Kind(), u.RoomMiB)
		case u.Shared:
			all = all.With(u.Kind(), u.UsableMiB())
		case u.State == gpu.Free:
			all, free = all.With(u.Kind(), 0), free.With(u.Kind(), 0)
		default:
			all = all.With(u.Kind(), 0)
		}
	}
	return all, free
}

// BookedAgainst counts the units whose jobs the scheduler has booked against a counter that passes a test.
// Other jobs that hold such a unit would have taken any kind, so the scheduler does not know which they have.
func (v View) BookedAgainst(isCounter func(place.Counter) bool) int {
	return len(v.Where(func(u Unit) bool {
		return slices.ContainsFunc(u.Holders, func(h Holder) bool { return h.Booked && slices.ContainsFunc(h.Lease.Counters, isCounter) })
	}))
}

// Candidates is the input of place.Choose.
func (v View) Candidates() []gpu.Candidate {
	candidates := make([]gpu.Candidate, len(v))
	for i, u := range v {
		candidates[i] = u.Candidate
	}
	return candidates
}

// Named returns the devices that a label, UUID or bus id names: one, or all slices of a card.
func (v View) Named(name string) (View, error) {
	name, err := v.FullName(name)
	if err != nil {
		return nil, err
	}
	found := v.Where(func(u Unit) bool { return u.Is(name) })
	if len(found) == 0 {
		return nil, fmt.Errorf("this host has no GPU %q; gpulease status lists them", name)
	}
	return found, nil
}

// NamedBy is Named for several names, which may have commas between them too.
func (v View) NamedBy(names []string) (View, error) {
	var ids []string
	for name := range strings.SplitSeq(strings.Join(names, ","), ",") {
		named, err := v.Named(strings.TrimSpace(name))
		if err != nil {
			return nil, err
		}
		ids = append(ids, gpu.IDs(named.Devices())...)
	}
	return v.Where(func(u Unit) bool { return slices.Contains(ids, u.ID()) }), nil
}

// FullName completes the start of a UUID, with or without its "GPU-". It returns any other name as it is.
func (v View) FullName(name string) (string, error) {
	if len(name) < gpu.ShortestUUID || slices.ContainsFunc(v, func(u Unit) bool { return u.Is(name) }) {
		return name, nil
	}
	var found []string
	for _, u := range v {
		for _, uuid := range []string{u.UUID, u.Card} {
			_, bare, _ := strings.Cut(uuid, "-")
			begins := func(s string) bool { return strings.HasPrefix(strings.ToLower(s), strings.ToLower(name)) }
			if bare != "" && (begins(uuid) || begins(bare)) && !slices.Contains(found, uuid) {
				found = append(found, uuid)
			}
		}
	}
	if len(found) > 1 {
		return "", fmt.Errorf("%q is the start of several UUIDs: %s; write more of it", name, text.SomeOf(found))
	}
	return append(found, name)[0], nil
}

// Best is what a host can offer to a job that asks for a kind of GPU.
type Best struct {
	MemoryMiB  int64
	Capability float64
	Models     []string
}

// Best describes the free devices or, when there are none, those that jobs will give back. Those for shares count too.
func (v View) Best() Best {
	var best Best
	anyFree := v.Count().Free > 0
	for _, g := range v {
		if g.State != gpu.Free && (anyFree && !g.Shared || !g.Booked() && g.RoomMiB == 0 || g.Fault != "") {
			continue
		}
		best.MemoryMiB = max(best.MemoryMiB, g.NominalMiB())
		best.Capability = max(best.Capability, g.Capability)
		if model := g.Model(); model != "" && !slices.Contains(best.Models, model) {
			best.Models = append(best.Models, model)
		}
	}
	return best
}
