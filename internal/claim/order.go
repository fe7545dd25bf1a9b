package claim

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

// Whole is one unit, in the measure of what a user holds. A share counts by its part of the unit.
const Whole = 1000

// noLimit is more than anybody holds.
const noLimit = math.MaxInt32

// turn is what the first waiter of a user says of itself.
type turn struct {
	// held is what its user has held since an uptime. Once that is no longer true, the user has only just begun to wait.
	held  int
	since time.Duration
	// most is how much its user may hold when it starts.
	most int
	// gathering is set once units have been kept for it, and it needs more. Nobody overtakes it then.
	gathering bool
}

const turnFormat = "%d/%d/%d/%t"

func (t turn) gate(ticket Ticket) string {
	return "turn/" + string(ticket) + "/" + fmt.Sprintf(turnFormat, t.held, int64(t.since), t.most, t.gathering)
}

func (l List) turns() map[Ticket]turn {
	turns := map[Ticket]turn{}
	for name := range l {
		if rest, found := strings.CutPrefix(name, "turn/"); found {
			var t turn
			ticket, fields, _ := strings.Cut(rest, "/")
			if _, err := fmt.Sscanf(fields, turnFormat, &t.held, &t.since, &t.most, &t.gathering); err == nil {
				turns[Ticket(ticket)] = t
			}
		}
	}
	return turns
}

// Order decides who is served first. Each user's waiters keep their order of arrival. With fair turns, the user who holds
// the least comes first, and of two who hold the same, the one who has waited longer since that last changed.
type Order struct {
	fair    bool
	waiters []Waiter // in order of arrival
	users   map[int]standing
	// most holds how much the user of a waiter may hold when it starts, where there is a limit.
	most map[Ticket]int
}

type standing struct {
	held      int
	since     time.Duration
	gathering Ticket // the last of the user's waiters that gathers units, if any
}

// NewOrder is for the waiters in a list. held is what each user holds, by uid.
func NewOrder(gates List, held map[int]int, fair bool) Order {
	return newOrder(gates.Waiters(), gates.turns(), held, fair)
}

func newOrder(waiters []Waiter, turns map[Ticket]turn, held map[int]int, fair bool) Order {
	o := Order{fair: fair, waiters: waiters, users: map[int]standing{}, most: map[Ticket]int{}}
	mostOf := map[int]int{} // a waiter that says nothing stands as the one before it
	for _, w := range waiters {
		o.fair = o.fair && !w.old // which would not give way
		s, known := o.users[w.UID]
		if !known {
			s = standing{held: held[w.UID], since: math.MaxInt64}
		}
		t, said := turns[w.Ticket]
		if said && t.held == s.held {
			s.since = min(s.since, t.since)
		}
		if t.gathering {
			s.gathering = w.Ticket
		}
		if said {
			mostOf[w.UID] = t.most
		}
		if most, said := mostOf[w.UID]; said && most != noLimit {
			o.most[w.Ticket] = most
		}
		if said || !known {
			o.users[w.UID] = s
		}
	}
	return o
}

// atLimit reports whether a waiter's user holds too much for it to start.
func (o Order) atLimit(w Waiter) bool {
	most, limited := o.most[w.Ticket]
	return limited && o.users[w.UID].held > most
}

// place is a waiter with what it is sorted by.
type place struct {
	Waiter
	held  int // -1 while it gathers
	since time.Duration
}

func comparePlaces(a, b place) int {
	if order := cmp.Or(cmp.Compare(a.held, b.held), cmp.Compare(a.since, b.since)); order != 0 {
		return order
	}
	return cmp.Compare(a.Ticket, b.Ticket)
}

// placeOf is a waiter's place once its user holds that much more.
func (o Order) placeOf(w Waiter, more int) place {
	switch s := o.users[w.UID]; {
	case !o.fair:
		return place{Waiter: w}
	case w.Ticket <= s.gathering:
		return place{w, -1, s.since}
	default:
		return place{w, s.held + more, s.since}
	}
}

// before lists, in order, the waiters that would get a GPU before one, if it came free now.
func (o Order) before(own Waiter) []Waiter {
	mine := o.placeOf(own, 0)
	earlier := slices.DeleteFunc(slices.Clone(o.waiters), func(w Waiter) bool {
		return comparePlaces(o.placeOf(w, 0), mine) >= 0 || w.UID != own.UID && o.atLimit(w)
	})
	if len(o.users) > 1 {
		slices.SortFunc(earlier, func(a, b Waiter) int { return comparePlaces(o.placeOf(a, 0), o.placeOf(b, 0)) })
	}
	return earlier
}

// Expected lists the waiters in the order in which they start if GPUs come free one by one.
func (o Order) Expected() []Waiter {
	if len(o.users) < 2 {
		return o.waiters
	}
	places, more := make([]place, len(o.waiters)), map[int]int{}
	for i, w := range o.waiters {
		places[i] = o.placeOf(w, more[w.UID])
		more[w.UID] += w.Count * Whole
	}
	slices.SortFunc(places, comparePlaces)
	line := make([]Waiter, len(places))
	for i, p := range places {
		line[i] = p.Waiter
	}
	return line
}
