package usage

import (
	"math"
)

// Total is one figure of a record, for a scheduler's own accounting.
type Total struct {
	Name  string
	Value int64
}

// TotalNames names the figures after the GPU resource: GPU time, the idle part of it, and energy.
func TotalNames(resource string) []string {
	return []string{resource + "_seconds", resource + "_idle_seconds", resource + "_joules"}
}

// Totals adds up a record's GPUs, and weighs slices and shares by their size. A figure that is known for no GPU is left out.
func (r Record) Totals(resource string) []Total {
	var held, idle, joules weightedSum
	for _, g := range r.GPUs {
		held.add(r.held().Seconds(), g.weight())
		if g.IdleSeconds != nil {
			idle.add(min(*g.IdleSeconds, r.held().Seconds()), g.weight())
		}
		if g.Joules != nil {
			joules.add(*g.Joules, 1)
		}
	}
	var totals []Total
	for i, figure := range []weightedSum{held, idle, joules} {
		if figure.weight > 0 {
			totals = append(totals, Total{TotalNames(resource)[i], int64(math.Round(figure.value))})
		}
	}
	return totals
}
