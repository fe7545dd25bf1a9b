package ledger

import (
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
)

func TestSplitVisible(t *testing.T) {
	for list, want := range map[string]string{
		"": "", "-1": "", "NoDevFiles": "", "2, 0": "2 0", "0,-1,1": "0", "1,1": "1", "GPU-ab,MIG-cd": "GPU-ab MIG-cd",
	} {
		if got := strings.Join(splitVisible(list), " "); got != want {
			t.Errorf("%q: got %q, want %q", list, got, want)
		}
	}
}

func TestFiltersApplyOneAfterAnother(t *testing.T) {
	filters := gpu.Filters{Outer: "OUTER", Override: "OVERRIDE"}
	for environ, want := range map[string]string{
		"OUTER=4,2":                                   "4,2",
		"OUTER=4,2 CUDA_VISIBLE_DEVICES=1":            "2",
		"OUTER=2 CUDA_VISIBLE_DEVICES=2":              "",
		"OUTER= CUDA_VISIBLE_DEVICES=0":               "",
		"OVERRIDE= CUDA_VISIBLE_DEVICES=0":            "",
		"OUTER=4,2 OVERRIDE=0 CUDA_VISIBLE_DEVICES=1": "4",
		"OUTER=GPU-a,GPU-b OVERRIDE=GPU-b,7,0":        "GPU-b",
	} {
		if got := ReadFilters(filters, strings.Fields(environ)).Names.String(); got != want {
			t.Errorf("%s: got %q, want %q", environ, got, want)
		}
	}
}

func FuzzReadFilters(f *testing.F) {
	f.Add("4,2", "1")
	f.Add("GPU-a", "GPU-a,99999999999999999999")
	f.Fuzz(func(t *testing.T, outer, inner string) {
		r := ReadFilters(gpu.Filters{Outer: "OUTER"}, []string{"OUTER=" + outer, VisibleVariable + "=" + inner})
		for _, name := range r.Names {
			if !slices.Contains(ParseList(outer), name) {
				t.Errorf("%q has passed the outer filter", name)
			}
		}
	})
}
