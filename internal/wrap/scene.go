package wrap

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// scene is a pool at one moment, as one qwrap sees it.
type scene struct {
	view   node.View
	offers []offer
	held   map[string]bool // the pool's gates
	place  int             // in line, from 1
	// wanted is the cards that later arrivals must leave to this qwrap.
	wanted claim.Cards
}

// offer is a device of the pool. Its state is Leased or Busy only if --share may take it.
type offer struct {
	gpu.Candidate
	barred bool   // it is never to be had
	faulty bool   // it is out of service for now
	kept   bool   // a lease or a gate keeps it, so a probe would change nothing
	gate   string // the gate that keeps it, if one does
}

func (o *offer) keep(state gpu.State, gate, reason string) {
	o.State, o.kept, o.gate, o.Reason = state, true, gate, reason
}

// look judges the pool by the latest probe, and by the ledger and gates as they are now.
func (s *search) look() (scene, error) {
	ledger, err := s.Store.Read()
	if err != nil {
		return scene{}, err
	}
	now := scene{}
	if now.view, err = s.Survey(s.cards, &ledger); err != nil {
		return scene{}, err
	}
	if now.held, err = s.pool.gates.List(); err != nil {
		return scene{}, err
	}
	named := s.namedCards(&ledger, now.held)
	for _, g := range now.view {
		if s.pool.whole() || s.pool.find(g.Device) >= 0 {
			now.offers = append(now.offers, s.judge(g, now.held, named[g.Index]))
		}
	}
	now.wanted = wantedCards(now.offers, s.request)
	s.yield(&now)
	return now, nil
}

// judge adds to the host's judgement of a device what only qwrap knows.
func (s *search) judge(g node.Unit, held map[string]bool, namedBy string) offer {
	if s.pool.inner {
		// The allocation is ours, whatever the host thinks of it. Running jobs outlast a drain.
		g = node.Unit{Candidate: gpu.Candidate{Device: g.Device, State: gpu.Free}}
	} else if !s.pool.whole() && g.State == gpu.Busy && inOwnSession(g.Computing()) {
		g.State = gpu.Free // another part of the job that has the allocation
	}
	o, sharers := offer{Candidate: g.Candidate}, sharerGates(held, g.ID())
	bar := func(reason string) { o.State, o.Reason, o.barred = gpu.Unavailable, reason, true }
	switch {
	case g.Excluded:
		bar(g.Fault)
	case s.NoDisplay && g.DrivesDisplay():
		bar("it drives a display")
	case s.unsound[g.ID()] != "":
		bar(s.unsound[g.ID()])
	case g.Fault != "":
		o.State, o.faulty = gpu.Unavailable, true
	case g.Lease != nil:
		o.keep(gpu.Unavailable, "", g.Reason)
	case held[g.ID()]:
		o.keep(gpu.Leased, g.ID(), node.Claimed)
	case len(sharers) > 0:
		o.keep(gpu.Leased, sharers[0], "shared with qwrap")
	case namedBy != "":
		o.State, o.Reason = gpu.Unavailable, namedBy
	case g.Gated:
		o.State = gpu.Free // a moment ago it was not, and taking the gate will tell
		if node.OutsideUse(g.Device, s.Config.GPUs) != "" {
			o.State = gpu.Busy
		}
	}
	if users := len(sharers); s.request.Share && o.State == gpu.Leased {
		if held[g.ID()] {
			users++
		}
		o.countUsers(users)
	}
	return o
}

// countUsers stands in a process for each command that has yet to touch the device.
func (o *offer) countUsers(users int) {
	o.Processes = slices.Clip(o.Processes)
	for range users - len(o.Computing()) {
		o.Processes = append(o.Processes, gpu.Process{Type: gpu.Compute})
	}
}

func inOwnSession(processes []gpu.Process) bool {
	self, err := proc.Stat(os.Getpid())
	return err == nil && self.Session != 0 && len(processes) > 0 && !slices.ContainsFunc(processes, func(p gpu.Process) bool {
		other, err := proc.Stat(p.PID)
		return err != nil || other.Session != self.Session
	})
}

// A command that shares a device holds the gate ID+N, with the lowest N that is free.
func sharerGates(held map[string]bool, id string) []string {
	var gates []string
	for name := range held {
		if strings.HasPrefix(name, id+"+") {
			gates = append(gates, name)
		}
	}
	slices.Sort(gates)
	return gates
}

// wantedCards is the cards that could serve a request. A request that has to wait for
// a repair wants none, so that it holds nobody up.
func wantedCards(offers []offer, r place.Request) (cards claim.Cards) {
	count := 0
	for _, o := range offers {
		if o.State != gpu.Free {
			o.MemoryUsedMiB = new(int64(0))
		}
		if !o.barred && !o.faulty && r.Fits(o.Device) {
			cards |= claim.Card(o.Index)
			count++
		}
	}
	if count < r.Count {
		return 0
	}
	return cards
}

// yield leaves to earlier waiters the devices that they want. For each device only the
// nearest of them matters, so that the end of a holder wakes one waiter and not all.
func (s *search) yield(now *scene) {
	ahead := slices.DeleteFunc(claim.Line(now.held), func(w claim.Waiter) bool { return w.Ticket >= s.claim.Ticket })
	now.place = len(ahead) + 1
	open := ^claim.Cards(0)
	for i, waiter := range slices.Backward(ahead) {
		cards := waiter.Cards & open
		if !slices.ContainsFunc(now.offers, func(o offer) bool { return cards&claim.Card(o.Index) != 0 }) {
			continue
		}
		if holder, err := s.pool.gates.Peer(waiter.Gate()); err != nil || holder.Stopped() {
			continue
		}
		open &^= cards
		for k := range now.offers {
			switch o := &now.offers[k]; {
			case cards&claim.Card(o.Index) == 0 || o.barred || o.faulty:
			case o.State == gpu.Free:
				o.keep(gpu.Unavailable, waiter.Gate(), fmt.Sprintf("kept for number %d in line", i+1))
			case !s.request.Share:
				o.kept, o.gate = true, waiter.Gate()
			}
		}
	}
}

func (s scene) candidates() []gpu.Candidate {
	candidates := make([]gpu.Candidate, len(s.offers))
	for i, o := range s.offers {
		candidates[i] = o.Candidate
	}
	return candidates
}

// possible is the candidates that time could make free.
func (s scene) possible() []gpu.Candidate {
	s.offers = slices.DeleteFunc(slices.Clone(s.offers), func(o offer) bool { return o.barred })
	return s.candidates()
}

// hopeful is the candidates as the best of probes could show them.
func (s scene) hopeful() []gpu.Candidate {
	candidates := s.candidates()
	for i, o := range s.offers {
		if !o.kept && !o.barred {
			candidates[i].State, candidates[i].MemoryUsedMiB = gpu.Free, new(int64(0))
		}
	}
	return candidates
}

func (s scene) offer(d gpu.Device) *offer {
	return &s.offers[slices.IndexFunc(s.offers, func(o offer) bool { return o.ID() == d.ID() })]
}

// gateNames lists the gates that give these devices: a sharer's where a device's own is held.
func (s scene) gateNames(devices []gpu.Device) []string {
	names := gpu.IDs(devices)
	for i, d := range devices {
		for n := 1; s.held[names[i]]; n++ {
			names[i] = d.ID() + "+" + strconv.Itoa(n)
		}
	}
	return names
}

// markTaken records that another process was quicker to a gate.
func (s scene) markTaken(d gpu.Device, gate string) {
	s.held[gate] = true
	o := s.offer(d)
	o.keep(gpu.Leased, cmp.Or(o.gate, gate), node.Claimed)
	o.countUsers(len(o.Computing()) + 1)
}

// markLeased records that a hook was quicker.
func (s scene) markLeased(d gpu.Device, l *ledger.Lease) {
	s.offer(d).keep(gpu.Unavailable, "", node.HeldBy(l.Job, l.User))
}
