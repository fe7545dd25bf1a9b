package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// state is how the cluster stands to a demand.
type state int

const (
	free state = iota
	taken
	blocked // by a quota, a fault, or something other than GPUs
	never
)

func (d *demand) judge() (state, Answer) {
	withinQuota := d.inService[Open] + d.inService[Booked] + d.inService[Lacking]
	freeNow := d.free[Open] + d.free[Booked]
	switch {
	case d.exist < d.parts:
		return never, d.never()
	case withinQuota+d.inService[OverQuota] < d.parts:
		return blocked, d.outOfService()
	case d.free[Open] >= d.parts:
		return free, Answer{
			Short:  "next to start",
			Reason: d.whereFree(Open) + ", so it should start at the scheduler's next run.",
			Advice: "If it does not, ask an administrator: the cause is none that gpulease can see.",
		}
	case withinQuota < d.parts, freeNow+d.free[OverQuota] >= d.parts && d.free[OverQuota] > 0:
		return blocked, overQuota(d.quota)
	case freeNow >= d.parts:
		return free, Answer{
			Short:  "the scheduler does not count the free GPUs yet",
			Reason: d.whereFree(Open, Booked) + ", but the scheduler counts them as taken. A reservation may keep them.",
			Advice: "Ask again after the hosts' next report.",
		}
	case freeNow+d.free[Lacking] >= d.parts:
		return blocked, d.lacks()
	}
	return taken, d.taken()
}

func (d *demand) never() Answer {
	const advice = "Change its request with qalter, or delete it with qdel."
	reason := place.WhyNever(d.stocks, d.request)
	short, _, _ := strings.Cut(reason, ". The hosts have")
	switch {
	case d.exist+d.elsewhere >= d.parts && d.forbidden.Text != "":
		short = "it may use no host that fits: " + d.forbidden.Text
		return Answer{Short: short, Reason: "There are hosts that fit it, but " + d.forbidden.Text + ".", Advice: advice}
	case d.request.Count == 0:
		return Answer{Short: "there is no host", Reason: "The cluster has no host.", Advice: "Ask an administrator."}
	case d.exist > 0:
		part := text.Count(d.request.Count, "fitting GPU")
		short = fmt.Sprintf("it needs %d times %s, and the hosts have that only %d times", d.parts, part, d.exist)
		reason = short
	case !slices.ContainsFunc(d.stocks, func(s place.Stocks) bool { return s != nil }): // no host has named its kinds
		reason = short
	}
	return Answer{Short: short, Reason: "It cannot start: " + reason + ".", Advice: advice}
}

func (d *demand) outOfService() Answer {
	what := "GPUs"
	if d.request.Count == 0 {
		what = "hosts"
	}
	first := append(d.outages.values, "the hosts report fewer than they had")[0]
	return Answer{
		Short:  "out of service: " + text.Cut(first, shortText),
		Reason: fmt.Sprintf("Too few of the %s that fit it are in service (%s).", what, cmp.Or(list(d.outages, "; "), first)),
		Advice: "Ask an administrator when they return, or ask for other " + what + ".",
	}
}

func overQuota(limit string) Answer {
	return Answer{
		Short: "over a quota: " + text.Cut(limit, shortText), Reason: "It is over a quota: " + sentence(limit),
		Advice: "It can start when enough of the jobs under that quota have ended. If it asks for more than the whole quota, ask for less.",
	}
}

func (d *demand) lacks() Answer {
	a := Answer{
		Short:  "GPUs are free, but not enough " + d.lacking,
		Reason: fmt.Sprintf("%s, but not enough %s.", d.whereFree(Lacking), d.lacking),
		Advice: "Wait for other jobs to end, or ask for less with qalter.",
	}
	if d.request.Count == 0 {
		a.Short, a.Reason = "not enough "+d.lacking, "It asks for no GPU. No host has enough "+d.lacking+" free."
	}
	return a
}

func (d *demand) taken() Answer {
	const outside = "programs outside the scheduler"
	holders, users := few[string]{more: d.holders.more}, few[string]{more: d.users.more}
	for _, h := range d.holders.values {
		name := cmp.Or(h.user, outside)
		if h.job != "" {
			name = "job " + h.job + " of " + h.user
		}
		holders.values = append(holders.values, name)
	}
	for _, user := range d.users.values {
		users.values = append(users.values, cmp.Or(user, outside))
	}
	a := Answer{Short: "GPUs taken by " + list(users, ", "), Advice: "It starts when enough of those have ended."}
	switch {
	case d.request.ShareMiB > 0:
		a.Short = "shares taken by " + list(users, ", ")
		a.Reason, a.Advice = "No card has room for its share. They are taken", a.Advice+" A smaller share may start sooner."
	case d.freeUnits > 0:
		a.Reason = fmt.Sprintf("It needs %s, and too few are free together. The others are taken", d.amount())
		a.Advice += " A job for fewer GPUs may start sooner."
	default:
		a.Reason = "All GPUs that fit it are taken"
	}
	a.Reason += " by " + list(holders, ", ")
	if len(d.outages.values) > 0 {
		a.Reason += ", or out of service (" + list(d.outages, "; ") + ")"
	}
	a.Reason += "."
	if d.request.HasFilter() {
		a.Advice += " A job for any kind of GPU may start sooner."
	}
	return a
}

func (d *demand) amount() string {
	if d.parts > 1 && !d.apart {
		return text.Count(d.parts*d.request.Count, "GPU")
	}
	if d.parts > 1 {
		return fmt.Sprintf("%s on each of %d hosts", text.Count(d.request.Count, "GPU"), d.parts)
	}
	return text.Count(d.request.Count, "GPU") + " on one host"
}

// whereFree begins a sentence with the hosts that have free GPUs and one of these bars.
func (d *demand) whereFree(kinds ...BarKind) string {
	if d.request.Count == 0 {
		return "It asks for no GPU"
	}
	var hosts few[string]
	for _, kind := range kinds {
		for _, name := range d.freeHosts[kind].values {
			hosts.add(name)
		}
		hosts.more = hosts.more || d.freeHosts[kind].more
	}
	return "GPUs that fit it are free on " + list(hosts, ", ")
}

func list(f few[string], separator string) string {
	if f.more {
		return strings.Join(f.values, separator) + " and others"
	}
	return strings.Join(f.values, separator)
}
