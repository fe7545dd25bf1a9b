package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// probeAge is how long a waiter trusts a probe while its GPUs are held or kept anyway.
const probeAge = 15 * time.Second

// search is the state of one qwrap until it has its GPUs.
type search struct {
	Wrapper
	job     *job // nil outside one
	line    *claim.Line
	pool    pool
	request place.Request // has a Count once the units are known
	waited  bool

	user   proc.Identity
	limits *config.Limits // the user's, by the configuration in force
	limit  time.Duration  // of the command
	uids   map[string]int // of the holders of gates, by inode

	cards      []gpu.Device
	probed     time.Time
	heldThen   map[string]bool // the units that had a holder during the probe
	neighbours []Neighbour
	failed     map[string]string // by identity, why a unit failed --check
}

// outcome is how one try has ended.
type outcome int

const (
	granted   outcome = iota
	tooFew            // too few GPUs are free now
	unknown           // a probe, the ledger or the configuration has failed, which may pass
	unhealthy         // too few pass --check; a job may do better on another host
	never
)

// result is the end of a try: a grant, or why there is none.
type result struct {
	outcome outcome
	grant   Grant
	why     error
	view    node.View // of the pool, for tooFew
	host    node.View
	gates   claim.List
}

func (r result) final() bool   { return r.outcome == granted || r.outcome == never }
func (r result) mayPass() bool { return r.outcome == tooFew || r.outcome == unknown }

// try makes one attempt. It probes unless the GPUs are plainly still taken.
func (s *search) try(ctx context.Context) result {
	if time.Since(s.probed) < probeAge {
		r := s.look(ctx, s.heldThen)
		unheld := r.view.Where(func(u node.Unit) bool {
			return (u.State != gpu.Leased || s.request.HasRoom(u.Candidate)) && s.request.Kept[u.ID()] == "" &&
				!u.Excluded && !u.Drained && s.request.CouldFit(u.Candidate)
		})
		if r.outcome == unknown || r.outcome == tooFew && len(unheld) < s.request.Count {
			return r
		}
	}
	if err := s.probe(ctx); err != nil {
		return result{outcome: unknown, why: err}
	}
	check := s.newCheck()
	defer s.conclude(ctx, check, s.cards)
	for { // each further round leaves out one more unit, so the loop ends
		r := s.look(ctx, nil)
		s.heldThen = r.view.Held()
		if r.outcome == granted {
			r = s.take(ctx, r)
		}
		if errors.Is(r.why, errPoolEnded) {
			continue
		}
		if r.outcome != granted || !s.Check {
			return r
		}
		healthy, stopped := checkUntilSignal(ctx, check, r.grant, node.Before)
		if healthy && stopped == 0 {
			return r
		}
		claim.CloseAll(r.grant.Gates)
		if stopped != 0 {
			return result{outcome: never, why: endLike(syscall.WaitStatus(stopped))}
		}
		maps.Copy(s.failed, check.Failures())
	}
}

func (s *search) probe(ctx context.Context) error {
	p, err := s.Probe(ctx, probe.Occupancy)
	if err != nil {
		return fmt.Errorf("the GPUs cannot be probed: %w", err)
	}
	if !s.pool.inner() {
		s.askNeighbours(ctx)
	}
	s.cards, s.probed = p.GPUs, time.Now()
	return nil
}

// judge gives the verdict on the host and on the pool, by the latest probe and by the gates and the ledger as they are now.
func (s *search) judge(explained map[string]bool, correct func(claim.List)) (host, pool node.View, gates claim.List, err error) {
	facts, err := s.Gather(s.cards)
	if err == nil && s.pool.inner() {
		facts.InAllocation, facts.AllocationMiB = true, s.pool.share.MiB
		facts.Gates, err = s.pool.gates.List()
	}
	if err != nil {
		return nil, nil, nil, err
	}
	correct(facts.Gates)
	facts.User = &s.user
	facts.Explained = maps.Collect(maps.All(explained))
	for _, d := range facts.Units() {
		// Another part of the job that has the allocation is no outsider.
		facts.Explained[d.ID()] = facts.Explained[d.ID()] || !s.pool.whole() && inOwnSession(d.Computing())
	}
	if len(s.neighbours) > 0 {
		facts.Names = s.namedJobs(facts)
	}
	host = node.Judge(facts, s.Config)
	return host, host.Where(func(u node.Unit) bool { return s.pool.whole() || s.pool.find(u.Device) >= 0 }), facts.Gates, nil
}

func inOwnSession(processes []gpu.Process) bool {
	self, err := proc.Stat(os.Getpid())
	return err == nil && self.Session != 0 && len(processes) > 0 && !slices.ContainsFunc(processes, func(p gpu.Process) bool {
		other, err := proc.Stat(p.PID)
		return err != nil || other.Session != self.Session
	})
}

// look finds out whether the request could be met, after the waiters ahead. It takes nothing yet.
func (s *search) look(ctx context.Context, explained map[string]bool) result {
	host, view, gates, err := s.judge(explained, func(claim.List) {})
	if err != nil {
		return result{outcome: unknown, why: err}
	}
	if s.request.Count == 0 {
		s.request, err = s.fillRequest(ctx, host)
	}
	if err == nil {
		err = s.checkLimits(host)
	}
	if err != nil {
		return result{outcome: never, why: err}
	}
	s.request.Failed, s.request.Allocation = s.failed, s.pool.origin
	return s.standInLine(result{host: host, view: view, gates: gates})
}

// standInLine finds what is left for this qwrap after the other waiters, the reservations and its user's limit.
func (s *search) standInLine(r result) result {
	now := s.situation(r)
	s.request.Kept, s.request.Wish = s.line.Kept(now), s.wishes(r.view)
	if reason := s.overLimit(now); reason != "" {
		for _, u := range r.view {
			s.request.Kept[u.ID()] = reason
		}
		s.request.Share = false
		defer func() { s.request.Share = s.Request.Share }()
	}
	_, r.why = place.Choose(r.view.Candidates(), s.request)
	return s.classify(r)
}

func (s *search) classify(r result) result {
	refusal, refused := errors.AsType[*place.Refusal](r.why)
	switch {
	case r.why == nil:
		r.outcome = granted
	case !refused:
		r.outcome = unknown
	case !refusal.Never:
		r.outcome = tooFew
	case refusal.Lasting():
		r.outcome = never
	default:
		r.outcome = unhealthy
	}
	return r
}

// situation is what the line needs to know of a view.
func (s *search) situation(look result) claim.Situation {
	r := s.request
	now := claim.Situation{
		Gates: look.gates, Count: r.Count, Fair: s.Config.Qwrap.Order == config.Fair, Held: s.held(look), Most: s.most(look),
		Holders: map[string][]string{}, Leased: map[string]bool{}, Open: map[string]bool{}, Own: map[string]bool{},
	}
	// Others do not read the scheduler's names, or do not mind used memory, or do not share.
	now.Special = r.Share || r.MinFreeMemoryMiB > 0
	for _, u := range look.view {
		if u.Has(node.Reserved) {
			continue
		}
		now.Open[u.ID()], now.Own[u.ID()] = r.HasRoom(u.Candidate), u.Reservation != nil && u.Reservation.UID != nil
		if r.CouldFit(u.Candidate) && !u.Has(node.Name) {
			now.Wanted = append(now.Wanted, u.Device)
		}
		if u.Fault == "" {
			now.InService = append(now.InService, u.Device)
		}
		if u.State == gpu.Free {
			now.Free = append(now.Free, u.Device)
		}
		for _, h := range u.Holders {
			if h.Gate != "" {
				now.Holders[u.ID()] = append(now.Holders[u.ID()], h.Gate)
			}
		}
		now.Leased[u.ID()], now.Special = u.Has(node.Job), now.Special || u.Has(node.Name)
	}
	return now
}

// take binds the gates of the best units of a look.
func (s *search) take(ctx context.Context, r result) result {
	share := gpu.NewShare(s.request.ShareMiB, string(s.line.Waiter.Ticket))
	taking := node.Taking{Gates: s.pool.gates, Request: s.request, Share: share}
	taking.Judge = func(correct func(claim.List)) (view node.View, err error) {
		r.host, view, r.gates, err = s.judge(nil, correct)
		return view, err
	}
	if s.request.Share {
		taking.Mode = claim.Sharing
	} else if s.NoGuests {
		taking.Mode = claim.Private
	}
	if s.most(r) != nil && share.MiB == 0 { // commands that start together must count each other
		defer s.pool.gates.AwaitAdmission().Close()
	}
	units, bound, view, err := taking.Take(r.view)
	r.view, r.why = view, err
	if err == nil && s.most(r) != nil && s.overLimit(s.situation(r)) != "" {
		bound.Close()
		return s.standInLine(r)
	}
	if err != nil {
		if view != nil {
			s.line.Kept(s.situation(r))
		}
		return s.classify(r)
	}
	r.grant = Grant{Devices: units, Assignment: s.assign(r.host, units, cmp.Or(share, s.pool.share)),
		Gates: slices.Collect(maps.Values(bound)),
		cards: s.cards, within: s.pool.within, upcoming: s.upcoming(view)}
	r.grant.shared = share.MiB == 0 && slices.ContainsFunc(view, func(u node.Unit) bool {
		return u.State != gpu.Free && slices.Contains(gpu.IDs(units), u.ID())
	})
	if err := s.joinOuter(ctx, &r.grant); err != nil {
		claim.CloseAll(r.grant.Gates)
		return result{outcome: unknown, why: err}
	}
	return r
}

var errPoolEnded = errors.New("the allocation has just ended")

// joinOuter holds a grant's units on the host too, and in each allocation between. The command then keeps them
// if it outlives the job or the qwrap that it was started under.
func (s *search) joinOuter(ctx context.Context, grant *Grant) error {
	if !s.pool.inner() {
		return nil
	}
	for i := range s.pool.within {
		gates := s.Gates
		if i > 0 {
			gates = gates.Within(s.pool.within[i-1])
		}
		bound, _, err := gates.Hold(grant.Devices, claim.Guest, s.pool.share)
		if err != nil {
			return err
		}
		grant.Gates = slices.AppendSeq(grant.Gates, maps.Values(bound))
	}
	before := s.pool
	if err := s.findPool(ctx); err != nil || s.pool.gates == before.gates {
		return err
	}
	return errPoolEnded
}

// assign names units to the runtime as their allocation does, which may be confined.
func (s *search) assign(host node.View, units []gpu.Device, share gpu.Share) ledger.Assignment {
	a := host.Assign(units, share, s.Numbering(false))
	for i, d := range units {
		if len(s.pool.visible) > 0 && (s.pool.inner() || d.Rank == nil && a.Visible[i] == d.Label()) {
			a.Visible[i] = cmp.Or(s.pool.visible[s.pool.find(d)], a.Visible[i])
		}
	}
	return a
}
