package claim

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/watch"
)

// Sleep stands in line, by the situation that Kept was last given, until it is time for another look.
// changed reports that the units have changed, so that they need a new probe. The error is the context's, or a gate's.
func (l *Line) Sleep(ctx context.Context) (changed bool, err error) {
	wasBusy := l.busy()
	l.busySince.Store(0)
	defer func() { l.busySince.Store(int64(proc.Uptime())) }()
	front := l.isFront()
	l.watch()
	l.setDepth(front, wasBusy)
	if err := l.Show(); err != nil {
		return false, err
	}
	var ledgerChanged chan struct{}
	if l.ledger != nil {
		ledgerChanged = l.ledger.Changed
	}
	timer := time.NewTimer(l.nextPause())
	for !l.hasNews() {
		before := l.depth.Load()
		l.setDepth(front, false)
		if depth := l.depth.Load(); before > 1 && depth < before && depth <= toldDepth {
			timer.Reset(pause + depthPause(depth))
		}
		select {
		case <-ctx.Done():
			return false, ctx.Err()
		case <-l.events:
		case <-ledgerChanged:
			return false, nil
		case <-timer.C:
			if l.depth.Load() <= 1 || !l.askAhead() {
				return false, nil
			}
			timer.Reset(l.nextPause())
		}
	}
	changed, l.pause = l.hungUp() || l.rank == 0 && l.holderHasEnded(), 0
	if !l.isOwnNews() {
		time.Sleep(time.Duration(min(l.rank, 10)) * pausePerRival)
	}
	l.dropLinks(l.isNews)
	for _, waiters := range []map[string]Waiter{l.ahead, l.rivals} {
		maps.DeleteFunc(waiters, func(_ string, w Waiter) bool { return l.links[w.Gate()] == nil })
	}
	return changed, nil
}

// Show puts up this qwrap's gates. It wakes later waiters if what they went to sleep on has changed.
func (l *Line) Show() error {
	if l.latest.Count == 0 {
		return nil // it has not seen the units yet
	}
	names := []string{l.Waiter.Gate()}
	if l.isFront() {
		names = slices.Insert(names, 0, l.turn.gate(l.Waiter.Ticket))
	} else {
		l.turn.since = 0
	}
	before, server := l.own, l.server
	l.own = Bound{}
	defer before.Close()
	for _, name := range names {
		if before[name] != nil {
			l.own[name] = before[name]
			delete(before, name)
		} else if err := l.own.Add(l.Gates, name); err != nil {
			return err
		} else if name == l.Waiter.Gate() {
			l.server = Serve(l.own[name], Answers{
				Number:  func() (int, bool) { return int(l.depth.Load()), !l.busy() },
				Details: func() Details { return l.Details },
			})
		}
	}
	shown := fmt.Sprint(l.Waiter.Gate(), l.Waiter.enough(l.latest.InService), gpu.IDs(l.latest.InService))
	if server != nil && shown != l.shown {
		server.HangUp()
	}
	l.shown = shown
	return nil
}

// isFront reports whether there is a unit that no earlier waiter of the same user wants.
func (l *Line) isFront() bool { return len(l.ahead) < max(len(l.latest.Wanted), 1) }

func (l *Line) busy() bool {
	since := time.Duration(l.busySince.Load())
	return since != 0 && proc.Uptime()-since > turnTime
}

// watch keeps links to the waiters ahead, and to the holders of the units for which nobody is ahead.
func (l *Line) watch() {
	keep, leased, announced := maps.Clone(l.silent), false, true
	if keep == nil {
		return
	}
	for _, w := range l.awaited() {
		keep[w.Gate()] = true
	}
	for _, d := range l.latest.Wanted {
		if _, found := l.ahead[d.ID()]; found {
			continue
		}
		leased = leased || l.latest.Leased[d.ID()]
		for _, gate := range l.latest.Holders[d.ID()] {
			keep[gate] = true
			announced = l.link(gate) != nil && announced // if not, it was most likely freed just now
		}
		unheld := len(l.latest.Holders[d.ID()]) == 0 && !l.latest.Leased[d.ID()]
		announced = announced && !(unheld && slices.ContainsFunc(l.latest.InService, func(u gpu.Device) bool { return u.ID() == d.ID() }))
	}
	l.dropLinks(func(gate string, _ *Link) bool { return !keep[gate] })
	if announced {
		l.pause = pause
	}
	if leased && l.ledger == nil {
		l.ledger, l.pause = watch.New(watch.Replacements), 0 // it may have changed just now
	}
	if leased {
		l.ledger.Add(l.StateDir)
	}
}

// setDepth tells later waiters of a change near the front, and of the end of a silence.
func (l *Line) setDepth(front, wasSilent bool) {
	depth := math.MaxInt32
	for _, w := range l.ahead {
		if n, given := l.links[w.Gate()].Answer(); given {
			depth = min(depth, n+1)
		}
	}
	if front || l.latest.Special {
		depth = 0
	}
	if depth > 1 {
		l.ready = nil // looks that are far apart do not show that a GPU has stayed free
	}
	changed := l.depth.Swap(int64(depth)) != int64(depth)
	if l.server != nil && (wasSilent || changed && depth <= toldDepth) {
		l.server.Tell(depth)
	}
}

func (l *Line) nextPause() time.Duration {
	l.pause = min(max(2*l.pause, firstPause), pause)
	return l.pause*time.Duration(1+l.rank) + depthPause(min(l.depth.Load(), int64(l.Place)))
}

// depthPause grows faster far back, where it decides what a long line costs.
func depthPause(depth int64) time.Duration {
	return time.Duration(depth)*pausePerDepth + time.Duration(max(depth-farDepth, 0))*pausePerFarDepth
}

// hasNews reports whether a gate was freed, a waiter has hung up, or a silent one answers again.
func (l *Line) hasNews() bool {
	for gate, link := range l.links {
		if l.isNews(gate, link) {
			return true
		}
	}
	return false
}

func (l *Line) isNews(gate string, link *Link) bool {
	_, given := link.Answer()
	return link.Closed() || given && l.silent[gate]
}

// isOwnNews reports whether it may have become this qwrap's turn: its user holds less, or a waiter has left.
func (l *Line) isOwnNews() bool {
	for gate, link := range l.links {
		if l.isNews(gate, link) && (link.UID == l.Waiter.UID || strings.HasPrefix(gate, "line/")) {
			return true
		}
	}
	return false
}

// holderHasEnded reports whether a gate that held a wanted unit was freed.
func (l *Line) holderHasEnded() bool {
	for gate, link := range l.links {
		if link.Closed() && !strings.HasPrefix(gate, "line/") {
			return true
		}
	}
	return false
}

// hungUp reports whether a waiter ahead has closed the link, and is still in line.
func (l *Line) hungUp() bool {
	for _, w := range l.ahead {
		if l.links[w.Gate()].Closed() {
			_, err := l.Gates.Peer(w.Gate())
			return err == nil
		}
	}
	return false
}

// askAhead reports whether the waiters ahead still answer.
func (l *Line) askAhead() bool {
	for _, w := range l.awaited() {
		l.links[w.Gate()].Ask()
	}
	return l.awaitAnswers()
}
