package node

import (
	"slices"
	"testing"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
)

func cards(count int) View {
	return View{{Candidate: gpu.Candidate{Device: gpu.Device{Index: count - 1}}}}
}

func TestTrueName(t *testing.T) {
	for _, c := range []struct {
		name      string
		given     bool
		cards     []int
		want      string
		wantGiven bool
	}{
		{"train", false, []int{0}, "G0-train", true},
		{"train", false, []int{1, 0, 1}, "G0+1-train", true},
		{"train", false, nil, "train", false},
		{"G0-train", true, []int{1}, "G1-train", true},
		{"G0+1-train", true, nil, "train", false},
		{"g1_train", false, []int{1}, "g1_train", false},
		{"g1_train", false, nil, "g1_train", false},
		{"G0+1-train", false, []int{1}, "G0+1-train", false},
		{"G1-G1-train", false, []int{0}, "G0-train", true},
		{"G1000-genomes", false, []int{0}, "G0-G1000-genomes", true},
		{"g16_water", false, []int{0}, "G0-g16_water", true},
		{"G0-g16_water", true, nil, "g16_water", false},
		{"G7-train", true, []int{0}, "G0-train", true},
		{"G0-", true, nil, "job", false},
	} {
		if got, given := cards(4).TrueName(c.name, c.given, c.cards, config.Default()); got != c.want || given != c.wantGiven {
			t.Errorf("%+v: got %q, %v", c, got, given)
		}
	}
}

func FuzzTrueName(f *testing.F) {
	f.Add("G0-g1_train", uint8(1))
	f.Add("G+-", uint8(0))
	f.Fuzz(func(t *testing.T, name string, card uint8) {
		held := []int{int(card % 16)}
		named, _ := cards(100).TrueName(name, true, held, config.Default())
		said, rest := place.SplitName(named)
		if piled, _ := place.SplitName(rest); !slices.Equal(said, held) || piled != nil {
			t.Errorf("%q on %v becomes %q", name, held, named)
		}
	})
}

func TestOrdinaryNamesAskForNoGPU(t *testing.T) {
	off := config.Default()
	off.Job.NameConvention = false
	for name, want := range map[string][]int{"g1_train": {1}, "G0+3-a": {0, 3}, "g16_water": nil, "g03_opt": nil, "g4_sim": nil, "G1+4-a": nil} {
		if got := cards(4).NamedCards(name, config.Default()); !slices.Equal(got, want) || cards(4).NamedCards(name, off) != nil {
			t.Errorf("%s names %v", name, got)
		}
	}
}
