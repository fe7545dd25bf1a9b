package place

import (
	"cmp"
	"math"
	"slices"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Choose returns the best r.Count devices in index order, or a *Refusal.
func Choose(candidates []gpu.Candidate, r Request) ([]gpu.Device, error) {
	if r.Count <= 0 {
		return nil, nil
	}
	candidates = slices.Clone(candidates)
	slices.SortStableFunc(candidates, func(a, b gpu.Candidate) int { return byIndex(a.Device, b.Device) })

	var usable []ranked
	var free []*gpu.Device
	byKind := map[gpu.Kind][]ranked{}
	for i := range candidates {
		c := &candidates[i]
		if r.whyRefused(*c) == "" {
			usable = append(usable, ranked{&c.Device, r.rank(*c)})
			kind := c.Kind()
			byKind[kind] = append(byKind[kind], usable[len(usable)-1])
		}
		if c.State == gpu.Free {
			free = append(free, &c.Device)
		}
	}
	if len(usable) < r.Count {
		return nil, r.refuse(candidates, len(usable))
	}

	choices := []choice{r.bestOf(usable, free, candidates)}
	for _, alike := range byKind {
		if len(alike) >= r.Count && len(alike) < len(usable) {
			choices = append(choices, r.bestOf(alike, free, candidates))
		}
	}
	return slices.MinFunc(choices, compareChoices).devices, nil
}

type ranked struct {
	device *gpu.Device
	rank   rank
}

// choice is a set of devices, in index order, with what speaks against it.
type choice struct {
	devices []gpu.Device
	rank    rank // the sum of its devices'
	cost    cost
}

func compareChoices(a, b choice) int {
	switch order := slices.Compare(a.rank[:], b.rank[:]); {
	case order != 0:
		return order
	case a.cost.less(b.cost):
		return -1
	case b.cost.less(a.cost):
		return 1
	}
	return slices.CompareFunc(a.devices, b.devices, byIndex)
}

// bestOf takes every device that ranks above the last one needed. Among those that tie with it, links decide.
func (r Request) bestOf(usable []ranked, free []*gpu.Device, all []gpu.Candidate) (c choice) {
	slices.SortStableFunc(usable, func(a, b ranked) int { return slices.Compare(a.rank[:], b.rank[:]) })
	last := usable[r.Count-1].rank
	var taken, tied []*gpu.Device
	for _, u := range usable {
		switch slices.Compare(u.rank[:], last[:]) {
		case -1:
			taken = append(taken, u.device)
		case 0:
			tied = append(tied, u.device)
		}
	}
	for _, i := range newSearch(tied, taken, free, r.Policy).best(r.Count - len(taken)) {
		taken = append(taken, tied[i])
	}
	for i, d := range taken {
		c.devices, c.cost = append(c.devices, *d), c.cost.plus(costOf(d, taken[:i], free, r.Policy))
		for k, value := range usable[i].rank {
			c.rank[k] += value
		}
	}
	slices.SortFunc(c.devices, byIndex)
	c.rank[rankUnlike] = penalty(slices.ContainsFunc(c.devices, func(d gpu.Device) bool { return d.Kind() != c.devices[0].Kind() }))
	c.rank[rankOthers] = float64(r.othersLeftOut(c.devices, all))
	return c
}

// othersLeftOut counts the other requests that could not be met beside a choice.
func (r Request) othersLeftOut(chosen []gpu.Device, candidates []gpu.Candidate) (count int) {
	if len(r.Others) == 0 {
		return 0
	}
	candidates = slices.Clone(candidates)
	take := func(by Request, devices []gpu.Device) {
		for i, c := range candidates {
			if slices.Contains(gpu.IDs(devices), c.ID()) {
				candidates[i].State, candidates[i].RoomMiB = gpu.Leased, c.RoomMiB-cmp.Or(by.ShareMiB, c.RoomMiB)
			}
		}
	}
	take(r, chosen)
	// Those with the least choice go first.
	choices := func(other Request) int {
		fitting := slices.DeleteFunc(slices.Clone(candidates), func(c gpu.Candidate) bool { return other.whyRefused(c) != "" })
		return len(fitting) - other.Count
	}
	for _, other := range slices.SortedStableFunc(slices.Values(r.Others), func(a, b Request) int { return choices(a) - choices(b) }) {
		devices, err := Choose(candidates, other)
		take(other, devices)
		if err != nil {
			count++
		}
	}
	return count
}

func byIndex(a, b gpu.Device) int {
	return cmp.Or(cmp.Compare(a.Index, b.Index), cmp.Compare(orInfinity(a.Slice), orInfinity(b.Slice)))
}

// rank holds the criteria that matter more than links. Lower is better.
type rank [rankCount]float64

// The criteria, the most important first. Two of them are of a whole choice.
const (
	rankNoRoom = iota
	rankNotGranted
	rankOthers
	rankWish
	rankNotPreferred
	rankNotShared
	rankSlice
	rankUnlike
	rankDisplay
	rankFree // for a share, a device that others could have whole
	rankLoad
	rankProcesses
	rankUtilization
	rankUsedMemory
	rankCount
)

func (r Request) rank(c gpu.Candidate) rank {
	room := r.HasRoom(c)
	rank := rank{
		rankNoRoom:       penalty(!room),
		rankNotGranted:   penalty(!slices.ContainsFunc(r.Granted, c.Is)),
		rankWish:         float64(r.Wish[c.ID()]),
		rankNotPreferred: penalty(!room || !slices.Contains(r.Prefer, c.Index)),
		rankNotShared:    penalty(!c.Shared),
		rankSlice:        penalty(c.Slice != nil),
		rankDisplay:      penalty(c.DrivesDisplay()),
		rankLoad:         r.Policy.load(c),
	}
	switch {
	case r.ShareMiB > 0: // the tightest fit leaves room for large shares
		rank[rankFree], rank[rankLoad] = penalty(c.State == gpu.Free), float64(c.RoomMiB)
	case !room:
		rank[rankProcesses], rank[rankUtilization], rank[rankUsedMemory] = processCount(c), orInfinity(c.Utilization), orInfinity(c.MemoryUsedMiB)
	}
	return rank
}

// load is the figure that the policy minimises.
func (p Policy) load(c gpu.Candidate) float64 {
	if p == Packed {
		return 0
	}
	if p == FewestProcesses {
		return processCount(c)
	}
	if c.MemoryTotalMiB == nil || c.MemoryUsedMiB == nil || *c.MemoryTotalMiB <= 0 {
		return math.Inf(1)
	}
	total, used := float64(*c.MemoryTotalMiB), float64(*c.MemoryUsedMiB)
	if p == MostMemoryShare {
		return used / total
	}
	return used - total
}

// processCount counts computing processes. A holder that has not touched its GPU yet counts as one.
func processCount(c gpu.Candidate) float64 {
	if c.Processes == nil {
		return math.Inf(1)
	}
	return max(float64(len(c.Computing())), float64(c.Commands), penalty(c.State != gpu.Free))
}

// orInfinity ranks an unknown value last.
func orInfinity[T int | int64](v *T) float64 {
	if v == nil {
		return math.Inf(1)
	}
	return float64(*v)
}

func penalty(bad bool) float64 {
	if bad {
		return 1
	}
	return 0
}
