package place

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Counter names some of the units, which a scheduler counts beside all of them. A job is booked against
// the counters that cover all that fits it, so that one scheduling cycle sends no more jobs than a kind has units.
//
//	whole      cards that are not split
//	kind_T4    those of one model
//	size_40G   those with at least that much memory
//	cc_86      those with at least compute capability 8.6
type Counter string

// Whole counts the cards that are not split.
const Whole Counter = "whole"

// ModelCounter counts the units of a device's model. Its name has no character that a formula would take for an operator.
func ModelCounter(d gpu.Device) Counter {
	return Counter("kind_" + strings.NewReplacer("-", "_", ".", "_").Replace(d.Kind().Device().Model()))
}

// SizeCounter counts the units that are at least as large as a device.
func SizeCounter(d gpu.Device) Counter { return Counter("size_" + gpu.Size(d.NominalMiB())) }

// CapabilityCounter counts the units that are at least as capable as a device.
func CapabilityCounter(d gpu.Device) Counter { return Counter(fmt.Sprintf("cc_%.0f", 10*d.Capability)) }

// Name is the counter's name in a scheduler whose count of GPUs is resource.
func (c Counter) Name(resource string) string { return resource + "_" + string(c) }

// ParseCounter reads a Name. It returns nothing for any other resource.
func ParseCounter(resource, name string) Counter {
	rest, found := strings.CutPrefix(name, resource+"_")
	if c := Counter(rest); found && (c == Whole || strings.HasPrefix(rest, "kind_") || c.leastMiB() > 0 || c.leastTenths() > 0) {
		return c
	}
	return ""
}

func (c Counter) leastMiB() int64 {
	size, found := strings.CutPrefix(string(c), "size_")
	if !found {
		return 0
	}
	return gpu.ParseSize(size)
}

func (c Counter) leastTenths() float64 {
	digits, found := strings.CutPrefix(string(c), "cc_")
	if tenths, err := strconv.Atoi(digits); found && err == nil {
		return float64(tenths)
	}
	return 0
}

// IsSize reports whether the counter goes by memory.
func (c Counter) IsSize() bool { return c.leastMiB() > 0 }

// Covers reports whether the counter counts a device.
func (c Counter) Covers(d gpu.Device) bool {
	switch {
	case c.leastMiB() > 0:
		return d.NominalMiB() >= c.leastMiB()
	case c.leastTenths() > 0:
		return math.Round(10*d.Capability) >= c.leastTenths()
	}
	return c == Whole && d.Slice == nil || c == ModelCounter(d)
}

// CountOf is the number of units, among those that are given out whole, that a counter covers.
func (s Stocks) CountOf(c Counter) int {
	return s.unshared().Where(func(stock Stock) bool { return c.Covers(stock.Kind.Device()) }).Count()
}

// Counters lists those that tell a host's kinds apart. It is empty for a host with one kind.
func (s Stocks) Counters() (counters []Counter) {
	kinds := s.unshared().Kinds()
	if len(kinds) < 2 {
		return nil
	}
	size := func(k gpu.Kind) int64 { return k.Device().NominalMiB() }
	slices.SortStableFunc(kinds, func(a, b gpu.Kind) int { return cmp.Compare(size(a), size(b)) })
	counters = []Counter{Whole}
	for i, kind := range kinds {
		if model := ModelCounter(kind.Device()); !slices.Contains(counters, model) {
			counters = append(counters, model)
		}
		if i > 0 && size(kind) > size(kinds[i-1]) {
			counters = append(counters, SizeCounter(kind.Device()))
		}
	}
	return counters
}

// CountersToBook picks, among those that a scheduler has, the counters that cover all that fits a
// request, and not all of some host that could serve it.
func CountersToBook(defined []Counter, hosts []Stocks, r Request) []Counter {
	return slices.DeleteFunc(slices.Clone(defined), func(c Counter) bool {
		tellsApart := c == Whole && r.Whole
		for _, host := range hosts {
			serving := host.Serving(r)
			if serving.CountOf(c) < serving.Count() {
				return true
			}
			tellsApart = tellsApart || len(serving) > 0 && host.CountOf(c) < host.unshared().Count()
		}
		return !tellsApart
	})
}
