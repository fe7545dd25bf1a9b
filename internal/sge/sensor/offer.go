package sensor

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
)

// offeredCount is the load value of the consumable. The scheduler takes the lower of this and
// capacity minus booked. While every GPU is free or booked, its own count is exact and never
// late, so the total lets it rule; the free count would idle a GPU until the next report.
// That does not hold for a suspended job: where each queue counts for itself, another would take its GPUs for free ones.
func offeredCount(view node.View) int {
	c := view.Count()
	if c.Faulty == 0 && !slices.ContainsFunc(view, hasSuspendedJob) && c.Free+c.Booked == c.Total {
		return c.Total
	}
	return c.Free
}

func hasSuspendedJob(u node.Unit) bool {
	return slices.ContainsFunc(u.Holders, func(h node.Holder) bool { return h.Lease != nil && h.Lease.State == ledger.Suspended })
}

type loadValue struct{ name, value string }

// loadValues is one report. Every value is always there: the scheduler would take a missing
// one for the host's full capacity.
//
// A host has one model at a time to match a request against, so a mixed host names
// each in turn, by the report's number.
func loadValues(g snapshot, number int, now time.Time) []loadValue {
	n, digest := client.ComplexNames(g.resource), g.digest
	usable := g.view.Where(func(u node.Unit) bool { return len(g.mapped) == 0 || u.Shared || slices.ContainsFunc(g.mapped, u.Is) })
	if g.problem != nil {
		usable, digest = nil, []string{status.ProblemDigest(g.problem.Error(), now)}
	}
	best := usable.Best()
	model := "unknown"
	if len(best.Models) > 0 {
		model = best.Models[number%len(best.Models)]
	}
	all, _ := g.view.Stocks()
	_, free := usable.Stocks()
	if !all.Mixed() { // the counts say it all, and are never late
		free = all
	}
	values := []loadValue{
		{n.GPU, strconv.Itoa(offeredCount(usable))},
		{n.Free, strconv.Itoa(usable.Count().Free)},
		{n.Total, strconv.Itoa(g.view.Count().Total)},
		{n.Memory, fmt.Sprintf("%dM", best.MemoryMiB)},
		{n.Model, fmt.Sprintf("%.200s", model)},
		{n.Capability, fmt.Sprintf("%g", best.Capability)},
		{n.Time, strconv.FormatInt(now.Unix(), 10)},
		{n.Launcher, "static"},
		{n.Found, all.String()},
		{n.Offer, free.String()},
	}
	for i, page := range digest {
		values = append(values, loadValue{n.Pages[i], page})
	}
	if g.view.CountShares().Units > 0 {
		values = append(values, loadValue{n.Share, fmt.Sprintf("%dM", offeredShare(usable.CountShares()))})
	}
	for _, counter := range all.Counters() {
		limit := n.Limit(counter, all)
		booked := usable.BookedAgainst(func(c place.Counter) bool { return n.Limit(c, all) == limit })
		values = append(values, loadValue{limit, strconv.Itoa(free.CountOf(counter) + booked)})
	}
	return values
}

// offeredShare is the load value for shares. As in offeredCount, the scheduler's own sum rules where it is exact.
func offeredShare(c node.ShareCounts) int64 {
	if c.Units == 1 && c.RoomMiB+c.BookedMiB == c.TotalMiB {
		return c.TotalMiB
	}
	return c.LargestMiB
}

// formatReport must not begin with a blank line, which would hang the execd.
func formatReport(host string, values []loadValue) string {
	var report strings.Builder
	report.WriteString("begin\n")
	for _, v := range values {
		fmt.Fprintf(&report, "%s:%s:%s\n", host, v.name, v.value)
	}
	return report.String() + "end\n"
}
