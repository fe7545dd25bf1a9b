package claim

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Waiter is a place in the line.
type Waiter struct {
	Ticket Ticket
	Count  int
	// cards and slices are sets of the units that could serve the waiter, in service or not.
	cards, slices uint64
	// old is set for a qwrap of an earlier release, which names no slices and answers no question.
	old bool
}

// NewWaiter describes a qwrap that needs count of these units.
func NewWaiter(ticket Ticket, count int, units []gpu.Device) Waiter {
	w := Waiter{Ticket: ticket, Count: count}
	for _, d := range units {
		card, slice := bits(d)
		w.cards, w.slices = w.cards|card, w.slices|slice
	}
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
func (w Waiter) Gate() string { return fmt.Sprintf("line/%s/%d/%x", w.Ticket, w.Count, w.cards) }

func (w Waiter) slicesGate() string { return fmt.Sprintf("slices/%s/%x", w.Ticket, w.slices) }

// Waiters picks out the line, first come first.
func (l List) Waiters() (line []Waiter) {
	slicesOf := map[Ticket]uint64{}
	for name := range l {
		switch parts := strings.Split(name, "/"); {
		case len(parts) == 4 && parts[0] == "line":
			count, _ := strconv.Atoi(parts[2])
			cards, _ := strconv.ParseUint(parts[3], 16, 64)
			if w := (Waiter{Ticket: Ticket(parts[1]), Count: count, cards: cards}); count > 0 && w.Gate() == name {
				line = append(line, w)
			}
		case len(parts) == 3 && parts[0] == "slices":
			slicesOf[Ticket(parts[1])], _ = strconv.ParseUint(parts[2], 16, 64)
		}
	}
	for i, w := range line {
		set, named := slicesOf[w.Ticket]
		line[i].slices, line[i].old = set, !named
	}
	slices.SortFunc(line, func(a, b Waiter) int { return cmp.Compare(a.Ticket, b.Ticket) })
	// For a moment, a waiter whose units change has two gates.
	return slices.CompactFunc(line, func(a, b Waiter) bool { return a.Ticket == b.Ticket })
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
