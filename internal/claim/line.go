package claim

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/watch"
)

// Only the front of the line watches the GPUs. A waiter whose units are all wanted by earlier ones sleeps,
// connected to the nearest of those. Its depth is one more than theirs, and 0 at the front.
// Depth 1 looks at the GPUs too, to notice a waiter that leaves them unused.
// The deeper ones only ask, ever more rarely, whether the waiter before them still answers.
const (
	// Nothing announces the end of outside use. A process that has died takes a moment to leave its GPU.
	firstPause    = 40 * time.Millisecond
	pause         = 2 * time.Second
	pausePerDepth = 100 * time.Millisecond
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
	// Special is set when something may serve this qwrap that serves no earlier one, so that it must not sleep.
	Special bool
}

// Line is one qwrap's part in the line.
type Line struct {
	Gates    Gates
	Ticket   Ticket
	StateDir string
	Place    int // from 1

	latest Situation
	ahead  map[string]Waiter // by unit, the nearest earlier waiter that wants it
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

// Kept returns, by identity, the units that are left to earlier waiters, each with the reason.
func (l *Line) Kept(now Situation) map[string]string {
	if l.links == nil {
		l.links, l.events = map[string]*Link{}, make(chan struct{}, 1)
	}
	l.latest = now
	l.dropLinks(func(_ string, link *Link) bool { return link.Closed() })
	earlier := slices.DeleteFunc(now.Gates.Waiters(), func(w Waiter) bool { return w.Ticket >= l.Ticket })
	l.Place = len(earlier) + 1
	l.findAhead(l.withoutLate(earlier))

	kept := map[string]string{}
	for id, w := range l.ahead {
		if w.enough(now.InService) {
			kept[id] = fmt.Sprintf("kept for number %d in line", slices.Index(earlier, w)+1)
		}
	}
	return kept
}

// withoutLate leaves out the waiters that have not taken their turn. It also leaves out those that wait
// for a repair, unless this qwrap waits for the same one.
func (l *Line) withoutLate(earlier []Waiter) []Waiter {
	before, own := l.ready, NewWaiter(l.Ticket, l.latest.Count, l.latest.Wanted)
	l.ready = map[Ticket]time.Time{}
	return slices.DeleteFunc(slices.Clone(earlier), func(w Waiter) bool {
		if !w.enough(l.latest.Free) {
			return !w.enough(l.latest.InService) && !w.servedBefore(own)
		}
		l.ready[w.Ticket] = cmp.Or(before[w.Ticket], time.Now())
		return time.Since(l.ready[w.Ticket]) > turnTime
	})
}

// findAhead finds, for each wanted unit, the nearest of the waiters that wants it and answers.
func (l *Line) findAhead(waiters []Waiter) {
	slices.Reverse(waiters)
	l.silent = map[string]bool{}
	for more := 16; ; more *= 16 {
		l.ahead = map[string]Waiter{}
		for _, d := range l.latest.Wanted {
			if i := slices.IndexFunc(waiters, func(w Waiter) bool { return w.Wants(d) && l.mayAnswer(w) }); i >= 0 {
				l.ahead[d.ID()] = waiters[i]
			}
		}
		if l.awaitAnswers() {
			return
		}
		for _, w := range waiters[:min(more, len(waiters))] { // a whole sweep may be stopped, so ask many at once
			l.mayAnswer(w)
		}
	}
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
	for _, w := range l.ahead {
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
	l.own, l.server, l.ledger, l.ahead, l.shown = nil, nil, nil, nil, ""
}
