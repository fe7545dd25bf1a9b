package client

import (
	"strings"

	"github.com/gpulease/gpulease/internal/place"
)

// Counter returns the counter that a complex is, or nothing.
func (n Names) Counter(name string) place.Counter { return place.ParseCounter(n.GPU, name) }

// Counters picks the counters out of the complexes.
func (n Names) Counters(all Complexes) (counters []place.Counter) {
	for _, entry := range all {
		if c := n.Counter(entry.Name()); c != "" && entry.Consumption() != NotConsumed {
			counters = append(counters, c)
		}
	}
	return counters
}

// Limit names the load value that says how much of a counter may be booked now on a host. It is empty where the
// counter's capacity says that. A size that the host lacks has the limit of the next larger one.
func (n Names) Limit(c place.Counter, stocks place.Stocks) string {
	for _, own := range stocks.Counters() {
		if own == c || own.IsSize() && c.IsSize() && stocks.CountOf(own) == stocks.CountOf(c) {
			return n.limitPrefix() + string(own)
		}
	}
	return ""
}

// IsLimit reports whether a complex is a counter's Limit.
func (n Names) IsLimit(name string) bool { return strings.HasPrefix(name, n.limitPrefix()) }

// limitPrefix has no hyphen, which a formula would take for a minus.
func (n Names) limitPrefix() string { return strings.ReplaceAll(n.GPU, "-", "_") + "_limit_" }
