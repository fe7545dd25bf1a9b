package place

import (
	"slices"

	"github.com/gpulease/gpulease/internal/gpu"
)

const (
	// exhaustiveLimit is the number of steps for 8 of 16, so every request on up to 16 devices is searched in full.
	exhaustiveLimit = 24310
	// greedyStarts bounds the work on larger hosts.
	greedyStarts = 32
	// unknownMiB is more memory than any set of cards has.
	unknownMiB = 1 << 40
)

// cost is what taking a device, or a set, costs. Its fields are in order of importance.
type cost struct {
	distance int64 // minus the closeness within the job's set
	// closenessToFree sums over all free devices. Among equally linked sets, the one
	// with the least leaves the best-linked devices to later jobs.
	closenessToFree int64
	size            int64
	used            int64
}

func (c cost) plus(d cost) cost {
	return cost{c.distance + d.distance, c.closenessToFree + d.closenessToFree, c.size + d.size, c.used + d.used}
}

func (c cost) less(d cost) bool {
	switch {
	case c.distance != d.distance:
		return c.distance < d.distance
	case c.closenessToFree != d.closenessToFree:
		return c.closenessToFree < d.closenessToFree
	case c.size != d.size:
		return c.size < d.size
	}
	return c.used < d.used
}

// search finds the cheapest subset of a pool. The first found wins a tie, which favours low indices.
type search struct {
	costs []cost // of adding each device to the current set
	pairs [][]int64

	set, bestSet []int
	bestCost     cost
}

// newSearch prepares to add devices of pool to those already taken.
func newSearch(pool, taken, free []*gpu.Device, policy Policy) *search {
	s := &search{costs: make([]cost, len(pool)), pairs: make([][]int64, len(pool))}
	for i, d := range pool {
		s.costs[i], s.pairs[i] = costOf(d, taken, free, policy), make([]int64, len(pool))
		for j, other := range pool[:i] {
			s.pairs[i][j] = closeness(d, other)
			s.pairs[j][i] = s.pairs[i][j]
		}
	}
	return s
}

// costOf is the cost of adding a device to those already taken.
func costOf(d *gpu.Device, taken, free []*gpu.Device, policy Policy) cost {
	c := cost{used: mebibytes(d.MemoryUsedMiB)}
	if policy == Packed {
		c.size = mebibytes(d.MemoryTotalMiB)
	}
	for _, other := range taken {
		c.distance -= closeness(d, other)
	}
	for _, other := range free {
		c.closenessToFree += closeness(d, other)
	}
	return c
}

func mebibytes(v *int64) int64 { return int64(min(orInfinity(v), unknownMiB)) }

// best returns the positions in the pool of the count devices to take.
func (s *search) best(count int) []int {
	if canTryAll(len(s.costs), count) {
		s.tryAll(0, count, cost{})
		return s.bestSet
	}
	s.grow(s.cheapest(make([]bool, len(s.costs))), count)
	starts := min(len(s.costs), greedyStarts)
	for i := range starts {
		s.grow(i*len(s.costs)/starts, count)
	}
	return s.bestSet
}

// canTryAll reports whether tryAll is quick for k of n devices. It takes n+1 choose k steps.
func canTryAll(n, k int) bool {
	steps := 1
	for i := 0; i < min(k, n+1-k) && steps <= exhaustiveLimit; i++ {
		steps = steps * (n + 1 - i) / (i + 1)
	}
	return steps <= exhaustiveLimit
}

// tryAll tries every way to add the missing number of devices, from position first on.
func (s *search) tryAll(first, missing int, sum cost) {
	if missing == 0 {
		s.keepIfBest(sum)
		return
	}
	for i := first; i+missing <= len(s.costs); i++ {
		next := sum.plus(s.costs[i])
		s.push(i)
		s.tryAll(i+1, missing-1, next)
		s.pop()
	}
}

// grow starts with one device and adds the cheapest next one until the set is complete.
func (s *search) grow(start, count int) {
	var sum cost
	in := make([]bool, len(s.costs))
	for i := start; len(s.set) < count; i = s.cheapest(in) {
		sum, in[i] = sum.plus(s.costs[i]), true
		s.push(i)
	}
	s.keepIfBest(sum)
	for range count {
		s.pop()
	}
}

func (s *search) cheapest(skip []bool) int {
	found := -1
	for i, c := range s.costs {
		if !skip[i] && (found < 0 || c.less(s.costs[found])) {
			found = i
		}
	}
	return found
}

func (s *search) keepIfBest(sum cost) {
	if s.bestSet == nil || sum.less(s.bestCost) {
		s.bestSet, s.bestCost = slices.Clone(s.set), sum
	}
}

func (s *search) push(i int) {
	s.set = append(s.set, i)
	for j, closeness := range s.pairs[i] {
		s.costs[j].distance -= closeness
	}
}

func (s *search) pop() {
	last := len(s.set) - 1
	for j, closeness := range s.pairs[s.set[last]] {
		s.costs[j].distance += closeness
	}
	s.set = s.set[:last]
}
