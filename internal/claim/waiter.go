package claim

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Waiter is a place in the line.
type Waiter struct {
	Ticket Ticket
	Count  int
	UID    int
	// Limit is the longest that it will hold its units, or 0.
	Limit time.Duration
	// cards and slices are sets of the units that could serve the waiter, in service or not.
	cards, slices uint64
	// old is set for a qwrap of an earlier release, which names neither its user nor slices, and answers no question.
	old  bool
	gate string
}

// Wanting returns the waiter with a need for count of these units.
func (w Waiter) Wanting(count int, units []gpu.Device) Waiter {
	w.Count, w.cards, w.slices = count, 0, 0
	for _, d := range units {
		card, slice := bits(d)
		w.cards, w.slices = w.cards|card, w.slices|slice
	}
	seconds := uint64((w.Limit + time.Second - 1) / time.Second)
	w.gate = fmt.Sprintf("line/%s.%s.%s.%s/%d/%x", w.Ticket,
		strconv.FormatUint(uint64(uint32(w.UID)), 36), strconv.FormatUint(w.slices, 36), strconv.FormatUint(seconds, 36), w.Count, w.cards)
	return w
}

// bits are exact for 64 cards, and for 8 slices on each of 8.
func bits(d gpu.Device) (card, slice uint64) {
	if d.Slice != nil {
		slice = 1 << ((d.Index*8 + *d.Slice) % 64)
	}
	return 1 << (d.Index % 64), slice
}

// Wants reports whether a unit could serve the waiter.
func (w Waiter) Wants(d gpu.Device) bool {
	card, slice := bits(d)
	return w.cards&card != 0 && (w.old || w.slices&slice == slice)
}

// servedBefore reports whether whatever serves other would serve w too.
func (w Waiter) servedBefore(other Waiter) bool {
	return w.Count <= other.Count && other.cards&^w.cards == 0 && other.slices&^w.slices == 0
}

// Gate is the name of the waiter's gate.
func (w Waiter) Gate() string { return w.gate }

// Waiters picks out the waiters, in order of arrival.
func (l List) Waiters() []Waiter {
	line := make([]Waiter, 0, len(l))
	for name := range l {
		if w, ok := parseWaiter(name); ok {
			line = append(line, w)
		}
	}
	slices.SortFunc(line, func(a, b Waiter) int { return cmp.Compare(a.Ticket, b.Ticket) })
	// For a moment, a waiter whose units change has two gates.
	return slices.CompactFunc(line, func(a, b Waiter) bool { return a.Ticket == b.Ticket })
}

func parseWaiter(gate string) (w Waiter, ok bool) {
	rest, found := strings.CutPrefix(gate, "line/")
	if !found {
		return w, false
	}
	ok = true
	next := func(separator string, base, size int) uint64 {
		var field string
		field, rest, _ = strings.Cut(rest, separator)
		n, err := strconv.ParseUint(field, base, size)
		ok = ok && err == nil
		return n
	}
	end := strings.IndexAny(rest, "./")
	if end < 0 {
		return w, false
	}
	w, rest = Waiter{Ticket: Ticket(rest[:end]), UID: -1, old: rest[end] == '/', gate: gate}, rest[end+1:]
	if !w.old {
		w.UID, w.slices, w.Limit = int(next(".", 36, 32)), next(".", 36, 64), time.Duration(next("/", 36, 32))*time.Second
	}
	w.Count, w.cards = int(next("/", 10, 31)), next("/", 16, 64)
	return w, ok && w.Count > 0
}

// enough reports whether the waiter needs no more units than it wants among these.
func (w Waiter) enough(units []gpu.Device) bool {
	count := 0
	for _, d := range units {
		if w.Wants(d) {
			count++
		}
	}
	return count >= w.Count
}
