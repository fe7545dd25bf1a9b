package place

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

type cpuRange struct{ first, last uint64 }

// NearCPUs returns the union of the devices' CPU lists, in the kernel's form: 0-7,16-23.
// It is empty if any list is unknown, since an incomplete list would keep a job off the CPUs near one of its GPUs.
func NearCPUs(devices []gpu.Device) string {
	var ranges []cpuRange
	for _, d := range devices {
		for part := range strings.SplitSeq(d.CPUs, ",") {
			r, ok := parseRange(part)
			if !ok {
				return ""
			}
			ranges = append(ranges, r)
		}
	}
	slices.SortFunc(ranges, func(a, b cpuRange) int { return cmp.Compare(a.first, b.first) })
	var parts []string
	for len(ranges) > 0 {
		r := ranges[0]
		for ; len(ranges) > 0 && ranges[0].first <= r.last+1; ranges = ranges[1:] {
			r.last = max(r.last, ranges[0].last)
		}
		part := strconv.FormatUint(r.first, 10)
		if r.last > r.first {
			part += "-" + strconv.FormatUint(r.last, 10)
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ",")
}

func parseRange(s string) (cpuRange, bool) {
	from, to, isRange := strings.Cut(strings.TrimSpace(s), "-")
	if !isRange {
		to = from
	}
	first, errFirst := strconv.ParseUint(from, 10, 32)
	last, errLast := strconv.ParseUint(to, 10, 32)
	return cpuRange{first, last}, errFirst == nil && errLast == nil && first <= last
}
