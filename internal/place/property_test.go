package place

import (
	"errors"
	"flag"
	"math/bits"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/gpulease/gpulease/internal/gpu"
)

func pick[T any](t *rapid.T, label string, values ...T) T {
	return rapid.SampledFrom(values).Draw(t, label)
}

func anyMachine(t *rapid.T) machine {
	m := plain(pick(t, "cards", 8, 7, 6, 5, 4, 3, 2, 1))
	hasNVLink, hasSwitch := rapid.Bool().Draw(t, "NVLink"), rapid.Bool().Draw(t, "NVSwitch")
	for i := range m {
		c := &m[i]
		c.State = pick(t, "state", gpu.Free, gpu.Free, gpu.Free, gpu.Free, gpu.Free, gpu.Leased, gpu.Busy, gpu.Unavailable)
		c.Display = new(pick(t, "display", false, false, false, false, false, true))
		c.MemoryTotalMiB = new(pick[int64](t, "total", 16384, 16384, 8192))
		c.MemoryUsedMiB = new(pick[int64](t, "used", 0, 0, 0, 64))
		c.NUMANode = pick(t, "node", new(0), new(1), nil)
		c.Bridges = rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b"}), 0, 3).Draw(t, "bridges")
		if hasSwitch {
			c.NVLinks[gpu.NVSwitch] = pick(t, "switch links", 12, 12, 6, 0)
		}
		for j := 0; hasNVLink && j < i; j++ {
			m.link(pick(t, "links", 0, 0, 1, 2, 18), i, j)
		}
	}
	return m
}

// wiring counts, over all pairs of a set: NVLink paths, NVLinks, shared bridges and shared nodes.
func wiring(set []gpu.Candidate) []int64 {
	counts := make([]int64, 4)
	for i, a := range set {
		for _, b := range set[:i] {
			links := max(a.NVLinks[b.BusID], min(a.NVLinks[gpu.NVSwitch], b.NVLinks[gpu.NVSwitch]))
			counts[0] += int64(min(links, 1))
			counts[1] += int64(links)
			for n := 1; n <= min(len(a.Bridges), len(b.Bridges)) && slices.Equal(a.Bridges[:n], b.Bridges[:n]); n++ {
				counts[2]++
			}
			if a.NUMANode != nil && b.NUMANode != nil && *a.NUMANode == *b.NUMANode {
				counts[3]++
			}
		}
	}
	return counts
}

// merit judges a whole set as docs/placement.md words it. More is better.
func merit(r Request, set, left []gpu.Candidate) []int64 {
	var preferred, headless, policy, small, empty int64
	var indices []int64
	for _, c := range set {
		total, used := *c.MemoryTotalMiB, *c.MemoryUsedMiB
		if slices.Contains(r.Prefer, c.Index) {
			preferred++
		}
		if !*c.Display {
			headless++
		}
		switch r.Policy {
		case MostMemory:
			policy += total - used
		case MostMemoryShare:
			policy += (total - used) * 16384 / total
		case Packed:
			small -= total
		}
		empty -= used
		indices = append(indices, -int64(c.Index))
	}
	alike := int64(1)
	if slices.ContainsFunc(set, func(c gpu.Candidate) bool { return *c.MemoryTotalMiB != *set[0].MemoryTotalMiB }) {
		alike = 0
	}
	return slices.Concat([]int64{preferred, alike, headless, policy}, wiring(set), wiring(left), []int64{small, empty}, indices)
}

func bruteForce(m machine, r Request) (labels string, found bool) {
	var best []int64
	for mask := range uint(1) << len(m) {
		var set, left []gpu.Candidate
		var devices []gpu.Device
		for i, c := range m {
			if mask>>i&1 == 1 && c.State == gpu.Free && *c.MemoryTotalMiB >= r.MinMemoryMiB {
				set, devices = append(set, c), append(devices, c.Device)
			} else if c.State == gpu.Free {
				left = append(left, c)
			}
		}
		if len(set) != r.Count || bits.OnesCount(mask) != r.Count {
			continue
		}
		if merit := merit(r, set, left); slices.Compare(merit, best) > 0 {
			best, labels = merit, strings.Join(gpu.Labels(devices), ",")
		}
	}
	return labels, best != nil
}

func TestChoiceEqualsAnExhaustiveSearch(t *testing.T) {
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name, value := range map[string]int{"rapid.seed": 1, "rapid.checks": 3000} {
		if !given[name] {
			if err := flag.Set(name, strconv.Itoa(value)); err != nil {
				t.Fatal(err)
			}
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		m := anyMachine(t)
		r := Request{
			Count:        rapid.IntRange(1, len(m)).Draw(t, "count"),
			Prefer:       pick(t, "prefer", nil, nil, []int{1}, []int{0, 2, 5}),
			MinMemoryMiB: pick[int64](t, "memory", 0, 0, 0, 10000),
			Policy:       pick(t, "policy", Packed, Packed, MostMemory, MostMemoryShare, FewestProcesses),
		}
		want, found := bruteForce(m, r)
		got, err := Choose(rapid.Permutation(m).Draw(t, "order"), r)
		if strings.Join(gpu.Labels(got), ",") != want || (err == nil) != found {
			t.Fatalf("got %q, %v; want %q", gpu.Labels(got), err, want)
		}
		if refusal, ok := errors.AsType[*Refusal](err); ok {
			for i := range m {
				m[i].State = gpu.Free
			}
			if _, possible := bruteForce(m, r); refusal.Never == possible {
				t.Fatalf("Never is %v for %v", refusal.Never, err)
			}
		}
	})
}
