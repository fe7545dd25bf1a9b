package claim

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Slot is a unit, with the time at which it is free at the latest.
type Slot struct {
	gpu.Device
	Free time.Time // zero if that is unknown
	UID  int       // of its holder
}

// LatestStart is when a waiter starts if every command uses all of its time, and no other user joins the line.
// It is zero if that cannot be told.
func (o Order) LatestStart(own Waiter, slots []Slot, now time.Time) time.Time {
	never := now.AddDate(200, 0, 0)
	slots = slices.Clone(slots)
	var ownEnds []time.Time
	for i, s := range slots {
		slots[i].Free = cmp.Or(s.Free, never)
		if s.UID == own.UID && slots[i].Free.After(now) {
			ownEnds = append(ownEnds, slots[i].Free)
		}
	}
	start := never
	for _, w := range append(o.mayPrecede(own), own) {
		slices.SortStableFunc(slots, func(a, b Slot) int { return a.Free.Compare(b.Free) })
		var taken []*Slot
		for i := range slots {
			if w.Wants(slots[i].Device) && len(taken) < w.Count {
				taken = append(taken, &slots[i])
			}
		}
		if len(taken) < w.Count {
			start = never
			continue
		}
		times := []time.Time{now, taken[w.Count-1].Free}
		if most, limited := o.most[w.Ticket]; limited && w.UID == own.UID && len(ownEnds) > max(most, 0)/Whole {
			slices.SortFunc(ownEnds, time.Time.Compare)
			times = append(times, ownEnds[len(ownEnds)-1-max(most, 0)/Whole])
		}
		start = slices.MaxFunc(times, time.Time.Compare)
		for _, s := range taken {
			s.Free = never
			if w.Limit > 0 {
				s.Free = start.Add(w.Limit)
			}
			if w.UID == own.UID {
				ownEnds = append(ownEnds, s.Free)
			}
		}
	}
	if !start.Before(never) {
		return time.Time{}
	}
	return start
}

// mayPrecede lists the waiters that could start before one. With fair turns that depends on when commands end,
// except for the first waiter of a user who holds nothing: only the first of other users can precede that.
func (o Order) mayPrecede(own Waiter) []Waiter {
	line := o.Expected()
	at := slices.IndexFunc(line, func(w Waiter) bool { return w.Ticket == own.Ticket })
	earlier := slices.Clone(line[:max(at, 0)])
	if !o.fair || o.users[own.UID].held == 0 && !slices.ContainsFunc(earlier, func(w Waiter) bool { return w.UID == own.UID }) {
		return earlier
	}
	return slices.DeleteFunc(slices.Clone(line), func(w Waiter) bool { return w.UID == own.UID && w.Ticket >= own.Ticket })
}
