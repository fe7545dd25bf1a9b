// Package verify checks a job's request against the cluster's GPUs, and writes it so that the scheduler can match it.
// It runs as a client JSV, with the submitter's rights, and in the prolog of a job that has not been through that.
package verify

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

// Job is what matters of a submission.
type Job struct {
	Hard, Soft client.Settings // -l, by the complexes' full names
	// Slots is the fewest that it can have on a host.
	Slots int
	// Lasting is set for a job that is verified or reserved for. Those ignore load values.
	Lasting bool
	// NoCounters is set where no further consumable may be asked for: in an advance reservation, and once the job runs.
	NoCounters bool
	// Implied is set where a job may get GPUs without a count in Hard.
	Implied bool
}

// Cluster is what a decision needs of the scheduler.
type Cluster struct {
	Names     client.Names
	Complexes client.Complexes
	Hosts     []place.Stocks
}

// Verdict is what is to become of a job. The zero value leaves it as it is.
type Verdict struct {
	Refusal, Warning string
	// NoSuchModel is set beside a Refusal if no host has the model at all. A host that joins later may have it.
	NoSuchModel bool
	Hard, Soft  client.Settings // the new requests, if they change
}

// request reads what a job needs on one host. Its Count is 0 if it asks for no GPU.
func (c Cluster) request(job Job) place.Request {
	n, booking := c.Names, client.Booking{Master: true}
	for _, r := range job.Hard {
		booking.Requests = append(booking.Requests, jobfile.Request{Name: r.Name, Text: r.Value, Amount: client.ParseAmount(r.Value)})
	}
	r, resource := booking.Filters(n), c.Complexes.Find(n.GPU)
	amount := client.ParseAmount(c.amount(job))
	if resource.Consumption() == client.PerSlot {
		amount *= float64(max(job.Slots, 1))
	}
	r.Count = client.WholeGPUs(amount)
	if bytes := client.ParseAmount(job.Hard.Get(n.Share)); bytes > 0 {
		r.Count, r.ShareMiB = 1, client.ShareMiB(bytes)
	}
	if job.Implied && r.HasFilter() {
		r.Count = max(r.Count, 1)
	}
	return r
}

// amount is the job's request for GPUs as text, or the complex's default.
func (c Cluster) amount(job Job) string {
	if asked := job.Hard.Get(c.Names.GPU); asked != "" {
		return asked
	}
	return fmt.Sprint(c.Complexes.Find(c.Names.GPU).ByDefault().Amount)
}

// needsHosts is false for most jobs, which then cost no further call.
func (c Cluster) needsHosts(job Job) bool {
	r := c.request(job)
	unlike := slices.ContainsFunc(c.Complexes, func(e client.ComplexEntry) bool {
		counter := string(c.Names.Counter(e.Name()))
		return e.Name() == c.Names.Share || strings.Contains(counter, "MIG") || strings.Contains(counter, gpu.Partition)
	})
	return r.Count > 1 || r.HasFilter() || r.ShareMiB > 0 || r.Count == 1 && unlike
}

// Decide refuses a job that no host can meet. Where hosts are mixed, it adds what tells the scheduler which of them can now.
func (c Cluster) Decide(job Job) Verdict {
	hasShares := func(host place.Stocks) bool { return len(host.Shared()) > 0 }
	if c.Complexes.Find(c.Names.Share) != nil && !slices.ContainsFunc(c.Hosts, hasShares) {
		c.Names.Share = "" // that complex is the site's own
	}
	n, r := c.Names, c.request(job)
	switch {
	case r.ShareMiB > 0 && client.ParseAmount(job.Hard.Get(n.GPU)) > 0:
		return Verdict{Refusal: fmt.Sprintf("%s asks for whole GPUs, and %s for a part of one; leave one of them out", n.GPU, n.Share)}
	case r.Count == 0 && r.HasFilter() && job.Hard.Get(n.GPU) == "":
		return Verdict{Warning: fmt.Sprintf("the job asks for a kind of GPU but not for a number, so it gets none; add -l %s=1", n.GPU)}
	case r.Count == 0:
		return Verdict{}
	}
	if why := place.WhyNever(c.Hosts, r); why != "" {
		hasModel := func(host place.Stocks) bool {
			return slices.ContainsFunc(host, func(s place.Stock) bool { return s.Kind.Device().IsModel(r.Model) })
		}
		return Verdict{Refusal: why, NoSuchModel: r.Model != "" && !slices.ContainsFunc(c.Hosts, hasModel)}
	}
	fitting := place.ServingOnAny(c.Hosts, r)
	hard := job.Hard
	if c.needsPattern(r) {
		name := n.Offer
		if job.Lasting {
			name = n.Kinds
		}
		hard = hard.With(n.Model, "").With(n.Kinds, "").With(n.Offer, "").With(name, place.Pattern(c.Hosts, r))
	}
	if !job.NoCounters {
		hard = c.withCounters(hard, c.amount(job), r)
	}
	var v Verdict
	if hard.SortedPairs() != job.Hard.SortedPairs() {
		v.Hard = hard
	}
	// A soft request draws the job to a host with a whole card.
	if slice := fitting.Where(isSlice); r.ShareMiB == 0 && len(slice) > 0 && len(slice) < len(fitting) && !job.Lasting {
		v.Soft = job.Soft.With(n.Offer, place.Pattern(c.Hosts, wholeOnly(r)))
	}
	return v
}

func wholeOnly(r place.Request) place.Request {
	r.Whole = true
	return r
}

func isSlice(s place.Stock) bool { return s.Kind.Device().Slice != nil }

// needsPattern reports whether the scheduler, by itself, would not send the job to just the hosts that can serve it.
func (c Cluster) needsPattern(r place.Request) bool {
	return slices.ContainsFunc(c.Hosts, func(host place.Stocks) bool {
		serving, kinds := host.Serving(r), host.Kinds()
		if len(kinds) == 1 {
			return len(serving) > 0 && r.Model != "" && !gpu.Matches(r.Model, kinds[0].Device().Model())
		}
		return len(kinds) > 1 && (r.HasFilter() || r.Count > 1)
	})
}

// withCounters books the job against the counters that cover all that fits it. A load value
// alone does not fall as jobs start, so one scheduling cycle could send several to one free GPU.
func (c Cluster) withCounters(hard client.Settings, amount string, r place.Request) client.Settings {
	n := c.Names
	if r.ShareMiB > 0 {
		if resource := c.Complexes.Find(n.GPU); resource.Requestable() == "FORCED" || resource.ByDefault().Amount > 0 {
			hard = hard.With(n.GPU, "0")
		}
		return hard.With(n.Whole, "")
	}
	if client.ParseAmount(amount) == 0 {
		return hard
	}
	amount = fmt.Sprint(client.ParseAmount(amount))
	for _, counter := range place.CountersToBook(n.Counters(c.Complexes), c.Hosts, r) {
		hard = hard.With(counter.Name(n.GPU), amount)
	}
	return hard
}
