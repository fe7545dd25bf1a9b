package node

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/place"
)

// namedCards reads a job's name by the convention: the cards that it names, if the host has them all.
func namedCards(name string, cfg config.Config, lastCard int) []int {
	indices, _ := place.SplitName(name)
	if !cfg.Job.NameConvention || len(indices) == 0 || slices.Max(indices) > lastCard {
		return nil // g16_water is a job of Gaussian 16
	}
	return indices
}

// NamedCards returns the indices of the cards that a job's name names.
func (v View) NamedCards(name string, cfg config.Config) []int {
	if len(v) == 0 {
		return nil
	}
	return namedCards(name, cfg, v[len(v)-1].Index)
}

// TrueName is the name for a job that holds these cards, and whether that name is one that gpulease gave.
// The owner's own stays as long as it covers them.
func (v View) TrueName(name string, given bool, cards []int, cfg config.Config) (string, bool) {
	said := v.NamedCards(name, cfg)
	if !given && !slices.ContainsFunc(cards, func(index int) bool { return !slices.Contains(said, index) }) {
		return name, false
	}
	for given || len(v.NamedCards(name, cfg)) > 0 { // a given name may be from a host with more cards
		_, name = place.SplitName(name)
		given = false
	}
	name = cmp.Or(name, "job")
	if len(cards) == 0 {
		return name, false
	}
	var numbers []string
	for _, index := range slices.Compact(slices.Sorted(slices.Values(cards))) {
		numbers = append(numbers, strconv.Itoa(index))
	}
	return "G" + strings.Join(numbers, "+") + "-" + name, true
}
