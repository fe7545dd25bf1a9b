package place

import (
	"flag"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/gpulease/gpulease/internal/gpu"
)

const (
	t4     gpu.Kind = "Tesla_T4:16G:7.5"
	ampere gpu.Kind = "NVIDIA_A100:80G:8"
	v100   gpu.Kind = "Tesla_V100:32G:7"
	slice  gpu.Kind = "NVIDIA_A100_MIG_1g.10gb:10G:8:slice"
)

func ofKinds(kinds ...gpu.Kind) (m machine) {
	for i, kind := range kinds {
		d := kind.Device()
		d.Index, d.UUID = i, "GPU-"+string(rune('a'+i))
		m = append(m, gpu.Candidate{Device: d, State: gpu.Free, RoomMiB: d.UsableMiB()})
	}
	return m
}

// The scheduler sends a job to a host exactly when the host would grant it.
func TestAPatternMatchesTheHostsThatWouldGrant(t *testing.T) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		t.Fatal(err)
	}
	rapid.Check(t, func(t *rapid.T) {
		m := ofKinds(rapid.SliceOfN(rapid.SampledFrom([]gpu.Kind{t4, ampere, v100, slice}), 1, 8).Draw(t, "kinds")...)
		var all, free Stocks
		for i, c := range m {
			m[i].State, all = pick(t, "state", gpu.Free, gpu.Free, gpu.Leased), all.With(c.Kind(), 0)
			if m[i].State == gpu.Free {
				free = free.With(c.Kind(), 0)
			}
		}
		r := Request{
			Count: pick(t, "count", 1, 1, 2, 3, 5), Whole: pick(t, "whole", false,
				true), MinMemoryMiB: pick[int64](t, "memory", 0, 0, 20000),
			Model: pick(t, "model", "", "", "A100*", "!T4", "1g.10gb"), MinCapability: pick(t, "capability", 0, 0, 7.5),
		}
		hosts := []Stocks{ParseStocks(all.String())}
		_, refusal := Choose(m, r)
		pattern := Pattern(hosts, r)
		if gpu.Matches(pattern, free.String()) != (refusal == nil) || (WhyNever(hosts, r) == "") != gpu.Matches(pattern, all.String()) {
			t.Fatalf("%s on %s, but the host says %v", pattern, free, refusal)
		}
		if _, err := Choose(m, Request{Count: r.Count, Kinds: ParseStocks(pattern).Kinds()}); pattern != "" && (err == nil) != (refusal == nil) {
			t.Fatalf("the host reads %s in another way: %v", pattern, err)
		}
	})
}

func TestKindsAndSharesAreChosenWell(t *testing.T) {
	shares := ofKinds(t4, t4, t4, t4)
	shares[1].State, shares[1].RoomMiB, shares[3].Shared = gpu.Leased, 9000, true
	shares[3].State, shares[3].RoomMiB = gpu.Leased, 4096
	for name, c := range map[string]struct {
		m    machine
		r    Request
		want string
	}{
		"a whole card before a slice": {ofKinds(slice, ampere), Request{Count: 1, Model: "A100*"}, "1"},
		"a slice by its profile":      {ofKinds(ampere, slice), Request{Count: 1, Model: "1g.10gb"}, "1:0"},
		"alike":                       {ofKinds(t4, ampere, v100, ampere), Request{Count: 2}, "1,3"},
		"unlike if need be":           {ofKinds(t4, ampere, v100), Request{Count: 2}, "0,2"},
		"what another job needs":      {ofKinds(t4, ampere), Request{Count: 1, Others: []Request{{Count: 1, Model: "T4"}}}, "1"},
		"a shared card first":         {shares, Request{Count: 1, ShareMiB: 4096}, "3"},
		"then one that has shares":    {shares, Request{Count: 1, ShareMiB: 4097}, "1"},
		"then a free one":             {shares, Request{Count: 1, ShareMiB: 9001}, "0"},
		"not one that is kept":        {shares, Request{Count: 1, ShareMiB: 5000, Kept: map[string]string{"GPU-b": "kept"}}, "0"},
		"a job's share":               {shares, Request{Count: 1, ShareMiB: 4097, OnlyShared: true}, ""},
		"whole beside shares":         {shares, Request{Count: 3}, ""},
	} {
		if got, err := Choose(c.m, c.r); strings.Join(gpu.Labels(got), ",") != c.want {
			t.Errorf("%s: got %v, %v; want %s", name, gpu.Labels(got), err, c.want)
		}
	}
}

func FuzzParseStocks(f *testing.F) {
	f.Add("/Tesla_T4:16G:7.5+++/Tesla_T4:16G:7.5:shared15109+")
	f.Fuzz(func(t *testing.T, text string) {
		hosts, r := []Stocks{ParseStocks(text)}, Request{Count: 3}
		if pattern := Pattern(hosts, r); len(pattern) >= gpu.ExpressionLimit || pattern != "" && WhyNever(hosts, r) != "" {
			t.Errorf("got %q", pattern)
		}
	})
}
