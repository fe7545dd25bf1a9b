package gpu

import (
	"strings"
	"testing"
)

func TestModelExpressions(t *testing.T) {
	t4, slice := Device{Name: "Tesla T4"}, Device{Name: "NVIDIA A100-SXM4-80GB MIG 3g.40gb"}
	for expression, want := range map[string][2]bool{
		"T4": {true, false}, "t4": {true, false}, "Tesla T4": {true, false}, "A100*": {false, true}, "3g.40gb": {false, true},
		"A100* | T4": {true, true}, "!T4": {false, true}, "!t4": {true, true}, "!Tesla*": {true, true}, "A100*&!*MIG*": {false, false},
		"(T4|V100)&!A*": {true, false}, "T4|A*&V*": {true, false}, "!(T4|V100)": {false, true}, "!!T[0-9]": {true, false},
		"(T4": {}, "T4)": {}, "T4|": {}, "!": {}, "": {}, "[": {}, strings.Repeat("(", 1<<20): {},
	} {
		if got := [2]bool{t4.IsModel(expression), slice.IsModel(expression)}; got != want {
			t.Errorf("%.40q: got %v, want %v", expression, got, want)
		}
	}
}

func TestAKindKeepsWhatARequestAsksFor(t *testing.T) {
	for want, d := range map[Kind]Device{
		"Tesla_T4:16G:7.5": {Name: "Tesla T4", MemoryTotalMiB: new(int64(15360)), Capability: 7.5},
		"NVIDIA_H200_MIG_1g.18gb:18G:9:slice": {Name: "NVIDIA H200 MIG 1g.18gb",
			MemoryTotalMiB: new(int64(16384)), Capability: 9, Slice: new(3)},
		"odd__name_:1400M:0": {Name: "odd (name)", MemoryTotalMiB: new(int64(1400))},
		"unknown:0G:0":       {},
	} {
		if got := d.Kind(); got != want || got.Device().Kind() != want {
			t.Errorf("got %s and %s, want %s", got, got.Device().Kind(), want)
		}
	}
}

func FuzzMatches(f *testing.F) {
	f.Add("!(A100*|T4)&*[0-9]", "V100")
	f.Fuzz(func(t *testing.T, expression, value string) {
		if Matches(expression, value) && Matches("!("+expression+")", value) {
			t.Errorf("%q and its opposite both match %q", expression, value)
		}
		Kind(value).Device()
		ParseShare(value)
	})
}
