package place

import (
	"fmt"
	"strings"
	"testing"
)

func TestSplitName(t *testing.T) {
	for name, want := range map[string]string{
		"G0-train": "[0] train", "g1_a-b": "[1] a-b", "G0+12-x": "[0 12] x",
		"G1000-genomes": "[] G1000-genomes", "G-x": "[] G-x", "G0": "[] G0", "G+1-x": "[] G+1-x", "gpu-job": "[] gpu-job",
	} {
		if indices, rest := SplitName(name); fmt.Sprint(indices, " ", rest) != want {
			t.Errorf("%s: got %v %s", name, indices, rest)
		}
	}
}

func FuzzSplitName(f *testing.F) {
	f.Add("G0+1-train")
	f.Fuzz(func(t *testing.T, name string) {
		if indices, rest := SplitName(name); !strings.HasSuffix(name, rest) || (indices == nil) != (rest == name) {
			t.Errorf("got %v %q", indices, rest)
		}
	})
}
