package sensor

import (
	"fmt"
	"strconv"

	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
)

// kindSettings has the values for kinds and shares, among the resources that the server has defined.
// Each count includes what jobs are booked against it, since the scheduler subtracts that itself.
func (o Offer) kindSettings(m *mom.Host, defined []string) (all []Setting) {
	vnodes := GPUVnodes(m)
	if len(vnodes) == 0 || m.CgroupsHook().Assigns(m.Names) { // which chooses GPUs with no regard to kinds
		return nil
	}
	stocks, free := o.view.Stocks()
	for _, name := range defined {
		switch c := m.Names.Counter(name); {
		case name == m.Names.Kinds() && o.view != nil: // beside a problem, the last value stays
			all = append(all, Setting{m.Vnode, name, "string", stocks.String()})
		case name == m.Names.Share(): // shares that fit into the largest room also fit together
			shares := o.view.CountShares()
			all = append(all, Setting{vnodes[0].Name, name, "size", fmt.Sprintf("%dmb", shares.BookedMiB+shares.LargestMiB)})
		case c != "":
			left := free.CountOf(c) + o.view.BookedAgainst(func(booked place.Counter) bool { return booked == c })
			if stocks.CountOf(c) == o.view.Count().Total { // the count of all GPUs says it, and is never late
				left = stocks.CountOf(c)
			}
			for i, v := range vnodes {
				n := min(left, v.capacity)
				if i == len(vnodes)-1 {
					n = left
				}
				all, left = append(all, Setting{v.Name, name, "long", strconv.Itoa(n)}), left-n
			}
		}
	}
	return all
}
