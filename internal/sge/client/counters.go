package client

import (
	"cmp"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
)

// A counter is a consumable that counts some of the GPUs. A job is booked against each that covers all that fits it.
//
//	gpu_whole      cards that are not split
//	gpu_kind_T4    those of one model
//	gpu_size_40G   those with at least that much memory
//
// The last two exist only for what mixed hosts have.

// CountedModel is the model that a counter counts, and empty for any other complex.
func (n Names) CountedModel(name string) string {
	if model, found := strings.CutPrefix(name, n.GPU+"_kind_"); found {
		return model
	}
	return ""
}

func (n Names) countedMiB(name string) int64 {
	if size, found := strings.CutPrefix(name, n.GPU+"_size_"); found {
		return int64(ParseAmount(size)) >> 20
	}
	return 0
}

// IsCounter reports whether a complex is a counter.
func (n Names) IsCounter(name string) bool {
	return name == n.Whole || n.CountedModel(name) != "" || n.countedMiB(name) > 0
}

// Count is the number of units, among those that are given out whole, that a counter covers.
func (n Names) Count(counter string, stocks place.Stocks) int {
	return stocks.Where(func(s place.Stock) bool {
		d, least := s.Kind.Device(), n.countedMiB(counter)
		covered := counter == n.Whole && d.Slice == nil || n.CountedModel(counter) == d.Model() || least > 0 && d.NominalMiB() >= least
		return covered && s.ShareMiB == 0
	}).Count()
}

// CountersFor lists the counters that tell a host's kinds apart, smaller sizes first. It is empty for a host with one kind.
func (n Names) CountersFor(stocks place.Stocks) (counters []string) {
	kinds := stocks.Where(func(s place.Stock) bool { return s.ShareMiB == 0 }).Kinds()
	if len(kinds) < 2 {
		return nil
	}
	size := func(k gpu.Kind) int64 { return k.Device().NominalMiB() }
	slices.SortStableFunc(kinds, func(a, b gpu.Kind) int { return cmp.Compare(size(a), size(b)) })
	counters = []string{n.Whole}
	for i, kind := range kinds {
		if model := n.GPU + "_kind_" + kind.Device().Model(); !slices.Contains(counters, model) {
			counters = append(counters, model)
		}
		if i > 0 && size(kind) > size(kinds[i-1]) {
			counters = append(counters, n.GPU+"_size_"+gpu.Size(size(kind)))
		}
	}
	return counters
}

// Limit names the load value that says how much of a counter may be booked now on a host. It is empty where the
// counter's capacity says that. A size that the host lacks has the limit of the next larger one.
func (n Names) Limit(counter string, stocks place.Stocks) string {
	for _, own := range n.CountersFor(stocks) {
		bothSizes := n.countedMiB(own) > 0 && n.countedMiB(counter) > 0
		if own == counter || bothSizes && n.Count(own, stocks) == n.Count(counter, stocks) {
			// A formula would take these for operators.
			return strings.NewReplacer("-", "_", ".", "_").Replace(n.GPU + "_limit" + strings.TrimPrefix(own, n.GPU))
		}
	}
	return ""
}

// IsLimit reports whether a complex is a counter's Limit.
func (n Names) IsLimit(name string) bool {
	return strings.HasPrefix(name, strings.ReplaceAll(n.GPU, "-", "_")+"_limit_")
}
