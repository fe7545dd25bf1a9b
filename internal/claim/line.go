package claim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/watch"
)

// Each user's waiters form a chain, and only its front watches the GPUs. A waiter whose units are all wanted by earlier ones
// of its user sleeps, connected to the nearest of those. Its depth is one more than theirs, and 0 at the front.
// Depth 1 looks at the GPUs too, to notice a waiter that leaves them unused.
// The deeper ones only ask, ever more rarely, whether the waiter before them still answers.
// When a GPU comes free, the fronts of all users look, and those whose turn it is not leave it alone.
const (
	// Nothing announces the end of outside use. A process that has died takes a moment to leave its GPU.
	firstPause    = 40 * time.Millisecond
	pause         = 2 * time.Second
	pausePerDepth = 100 * time.Millisecond
	// Each place beyond farDepth adds pausePerFarDepth as well.
	farDepth         = 30
	pausePerFarDepth = 400 * time.Millisecond
	// pausePerRival lets the waiter whose turn it probably is look first.
	pausePerRival = 20 * time.Millisecond
	// A change of depth is passed on at once up to this depth.
	toldDepth = 16

	answerTime = 750 * time.Millisecond
	// turnTime is how long a waiter may be busy with one look, or leave enough free GPUs untaken.
	turnTime = 3 * time.Second
)

// Situation is what a qwrap knows of the units in one look.
type Situation struct {
	Gates           List
	Count           int
	Wanted          []gpu.Device // those that could serve it, in service or not
	InService, Free []gpu.Device
	// Holders lists, by unit, the gates that hold it. Leased marks those that the ledger holds.
	Holders map[string][]string
	Leased  map[string]bool
	// Open marks the units that have room for it, and Own those that are reserved for its user alone.
	Open, Own map[string]bool
	// Special is set when something may serve this qwrap that serves no earlier one, so that it must not sleep.
	Special bool

	Fair bool
	// Held is what each user holds, by uid. Most is how much its own may hold when it starts, if there is a limit.
	Held map[int]int
	Most *int
}

// Line is one qwrap's part in the line.
type Line struct {
	Gates    Gates
	Waiter   Waiter
	Details  Details
	StateDir string
	Place    int // from 1

	latest Situation
	order  Order
	turn   turn
	// By unit, ahead holds the nearest earlier waiter of the same user that wants it. Where there is none,
	// rivals holds the waiter of another user whose turn it is.
	ahead, rivals map[string]Waiter
	rank          int // the fewest other users that come first for a wanted unit
	// ready holds, for earlier waiters, since when enough GPUs have been free for them.
	ready map[Ticket]time.Time
	links map[string]*Link // by gate
	// silent holds the gates of waiters that do not answer. Their links stay, to tell when they do.
	silent map[string]bool
	events chan struct{}
	ledger *watch.Dirs
	pause  time.Duration

	own       Bound
	server    *Server
	shown     string       // what later waiters have gone to sleep on
	depth     atomic.Int64 // both are read by the server
	busySince atomic.Int64 // as uptime; 0 while it sleeps
}

// anyUnit stands for the units of a waiter that wants none for now, as when all are reserved.
const anyUnit = ""

// Kept returns, by identity, the units that are left to other waiters, each with the reason.
func (l *Line) Kept(now Situation) map[string]string {
	if l.links == nil {
		l.links, l.events = map[string]*Link{}, make(chan struct{}, 1)
	}
	l.latest, l.Waiter = now, l.Waiter.Wanting(now.Count, now.Wanted)
	l.dropLinks(func(_ string, link *Link) bool { return link.Closed() })
	l.findOrder()
	l.findAhead(l.withoutLate(l.order.before(l.Waiter)))

	line := l.order.Expected()
	number := func(w Waiter) int {
		return slices.IndexFunc(line, func(other Waiter) bool { return other.Ticket == w.Ticket }) + 1
	}
	l.Place = number(l.Waiter)
	kept := map[string]string{}
	for _, waiters := range []map[string]Waiter{l.ahead, l.rivals} {
		for id, w := range waiters {
			if w.enough(now.InService) {
				kept[id] = fmt.Sprintf("kept for number %d in line", number(w))
			}
		}
	}
	hasOne := slices.ContainsFunc(now.Wanted, func(d gpu.Device) bool { return now.Open[d.ID()] && kept[d.ID()] == "" })
	l.turn.gathering = (l.turn.gathering || hasOne) && now.Count > 1 && l.Waiter.enough(now.InService) && !l.order.atLimit(l.Waiter)
	return kept
}

// LatestStart is Order.LatestStart for this qwrap, by the situation that Kept was last given.
func (l *Line) LatestStart(slots []Slot, now time.Time) time.Time {
	return l.order.LatestStart(l.Waiter, slots, now)
}

// findOrder puts this qwrap among the waiters, as it stands now.
func (l *Line) findOrder() {
	now, own := l.latest, l.Waiter
	if held := now.Held[own.UID]; held != l.turn.held || l.turn.since == 0 {
		l.turn.held, l.turn.since = held, proc.Uptime()
	}
	l.turn.most = *cmp.Or(now.Most, new(noLimit))
	waiters, turns := now.Gates.Waiters(), now.Gates.turns()
	i, shown := slices.BinarySearchFunc(waiters, own.Ticket, func(w Waiter, t Ticket) int { return cmp.Compare(w.Ticket, t) })
	if !shown {
		waiters = slices.Insert(waiters, i, own)
	}
	waiters[i], turns[own.Ticket] = own, l.turn
	l.order = newOrder(waiters, turns, now.Held, now.Fair)
}

// withoutLate leaves out the waiters that have not taken their turn. It also leaves out those that wait
// for a repair, unless this qwrap waits for the same one.
func (l *Line) withoutLate(earlier []Waiter) []Waiter {
	before := l.ready
	l.ready = map[Ticket]time.Time{}
	// By unit, the first waiter that it is kept for. That user's later waiters have their turn too, unless it needs more units.
	firstOf, gathered := map[string]Waiter{}, map[string]bool{}
	return slices.DeleteFunc(earlier, func(w Waiter) bool {
		if !w.enough(l.latest.InService) {
			return w.UID != l.Waiter.UID || !w.servedBefore(l.Waiter)
		}
		free := slices.DeleteFunc(slices.Clone(l.latest.Free), func(d gpu.Device) bool {
			first, kept := firstOf[d.ID()]
			return !w.Wants(d) || gathered[d.ID()] || kept && first.UID != w.UID
		})
		ready := len(free) >= w.Count && !l.order.atLimit(w) && (w.UID != l.Waiter.UID || !l.order.atLimit(l.Waiter))
		if ready {
			l.ready[w.Ticket] = cmp.Or(before[w.Ticket], time.Now())
		}
		if ready && time.Since(l.ready[w.Ticket]) > turnTime {
			return true
		}
		for _, d := range free {
			firstOf[d.ID()], gathered[d.ID()] = w, !ready
		}
		return false
	})
}

// findAhead finds, for each wanted unit, the waiter that comes before this one and answers.
func (l *Line) findAhead(earlier []Waiter) {
	others := slices.DeleteFunc(slices.Clone(earlier), func(w Waiter) bool { return w.UID == l.Waiter.UID })
	own := slices.DeleteFunc(earlier, func(w Waiter) bool { return w.UID != l.Waiter.UID })
	slices.Reverse(own)
	l.silent = map[string]bool{}
	for more := 16; ; more *= 16 {
		l.ahead, l.rivals = map[string]Waiter{}, map[string]Waiter{}
		note := func(into map[string]Waiter, id string, among []Waiter, test func(Waiter) bool) bool {
			i := slices.IndexFunc(among, test)
			if i >= 0 {
				into[id] = among[i]
			}
			return i >= 0
		}
		for _, d := range l.latest.Wanted {
			if !note(l.ahead, d.ID(), own, func(w Waiter) bool { return w.Wants(d) && l.mayAnswer(w) }) && !l.latest.Own[d.ID()] {
				note(l.rivals, d.ID(), others, func(w Waiter) bool { return w.Wants(d) && (!l.latest.Open[d.ID()] || l.mayAnswer(w)) })
			}
		}
		if len(l.latest.Wanted) == 0 {
			note(l.ahead, anyUnit, own, func(w Waiter) bool { return w.cards == 0 && l.mayAnswer(w) })
		}
		if l.awaitAnswers() {
			break
		}
		for _, w := range slices.Concat(own[:min(more, len(own))], others[:min(more, len(others))]) {
			l.mayAnswer(w) // a whole sweep may be stopped, so ask many at once
		}
	}
	l.rank = l.countRivals(others)
}

func (l *Line) countRivals(others []Waiter) int {
	fewest := len(others)
	for _, d := range l.latest.Wanted {
		users := map[int]bool{}
		for _, w := range others {
			if w.Wants(d) && !users[w.UID] && !l.silent[w.Gate()] {
				users[w.UID] = true
			}
		}
		fewest = min(fewest, len(users))
	}
	return min(fewest, len(l.order.users))
}

// awaited lists the waiters whose answers this qwrap relies on.
func (l *Line) awaited() []Waiter {
	waiters := slices.Collect(maps.Values(l.ahead))
	for id, w := range l.rivals {
		if l.latest.Open[id] {
			waiters = append(waiters, w)
		}
	}
	return waiters
}

// mayAnswer connects to a waiter, and reports false once it is known not to answer.
func (l *Line) mayAnswer(w Waiter) bool {
	link := l.link(w.Gate())
	switch {
	case link == nil:
		return false
	case w.old:
		p, _ := proc.Stat(link.PID)
		return !p.Stopped
	}
	if _, given := link.Answer(); link.Asked.IsZero() || given && time.Since(link.Asked) > pause/2 {
		link.Ask()
	}
	_, given := link.Answer()
	l.silent[w.Gate()] = !given && (link.Closed() || time.Since(link.Asked) >= answerTime)
	return !l.silent[w.Gate()]
}

// awaitAnswers reports whether each waiter ahead has answered in time.
func (l *Line) awaitAnswers() bool {
	for _, w := range l.awaited() {
		for link := l.links[w.Gate()]; !w.old; {
			if _, given := link.Answer(); given {
				break
			}
			if link.Closed() || time.Since(link.Asked) >= answerTime {
				return false
			}
			select {
			case <-l.events:
			case <-time.After(answerTime - time.Since(link.Asked)):
			}
		}
	}
	return true
}

// link returns nil for a gate that cannot be reached. Connections are kept from look to look,
// since those to a gate that nobody serves would pile up in its backlog.
func (l *Line) link(gate string) *Link {
	if l.links[gate] == nil {
		link, err := l.Gates.Link(gate, l.events)
		if err != nil {
			return nil
		}
		l.links[gate] = link
	}
	return l.links[gate]
}

func (l *Line) dropLinks(drop func(gate string, link *Link) bool) {
	for gate, link := range l.links {
		if drop(gate, link) {
			link.Close()
			delete(l.links, gate)
		}
	}
}

// Leave gives up the place. The ticket gives it back.
func (l *Line) Leave() {
	l.own.Close()
	l.dropLinks(func(string, *Link) bool { return true })
	if l.ledger != nil {
		go l.ledger.Close() // the kernel takes milliseconds to end a watch
	}
	l.own, l.server, l.ledger, l.ahead, l.rivals, l.shown, l.turn = nil, nil, nil, nil, nil, "", turn{}
}
