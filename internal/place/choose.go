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

	type ranked struct {
		device *gpu.Device
		rank   rank
	}
	var usable []ranked
	var free []*gpu.Device
	for i := range candidates {
		c := &candidates[i]
		if r.whyRefused(*c) == "" {
			usable = append(usable, ranked{&c.Device, r.rank(*c)})
		}
		if c.State == gpu.Free {
			free = append(free, &c.Device)
		}
	}
	if len(usable) < r.Count {
		return nil, r.refuse(candidates, len(usable))
	}

	// Take every device that ranks above the last one needed. Among those that tie with it, links decide.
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

	chosen := make([]gpu.Device, len(taken))
	for i, d := range taken {
		chosen[i] = *d
	}
	slices.SortFunc(chosen, byIndex)
	return chosen, nil
}

func byIndex(a, b gpu.Device) int {
	return cmp.Or(cmp.Compare(a.Index, b.Index), cmp.Compare(orInfinity(a.Slice), orInfinity(b.Slice)))
}

// rank holds the criteria that matter more than links, the most important first. Lower is better.
type rank [8]float64

func (r Request) rank(c gpu.Candidate) rank {
	free := c.State == gpu.Free
	preferred := free && slices.Contains(r.Prefer, c.Index)
	granted := slices.ContainsFunc(r.Granted, c.Is)
	rank := rank{penalty(!free), penalty(!granted), penalty(!preferred), penalty(c.DrivesDisplay()), r.Policy.load(c)}
	if !free {
		rank[5], rank[6], rank[7] = processCount(c), orInfinity(c.Utilization), orInfinity(c.MemoryUsedMiB)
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
