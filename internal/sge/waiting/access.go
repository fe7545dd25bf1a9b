package waiting

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/why"
)

// mostComparisons bounds the unlike jobs times the queue instances, and so the time that the cluster view takes.
const mostComparisons = 500_000

// sites works out what keeps a job from each host.
type sites struct {
	*facts
	hosts    []why.Host
	hostOf   []int    // for each queue instance
	closures []string // the same
	quota    *quotaBook
	known    map[string]*access
}

type access struct {
	why.Access
	limit time.Duration // the longest that its queues allow, or 0
}

func newSites(f *facts) *sites {
	s, numbers := &sites{facts: f, quota: newQuotaBook(f), known: map[string]*access{}}, map[string]int{}
	for _, host := range f.gpuHosts {
		numbers[host.Name], s.hosts = len(s.hosts), append(s.hosts, why.Host{Host: host})
	}
	for _, q := range f.queues.instances {
		i, listed := numbers[q.host]
		if !listed {
			i = len(s.hosts)
			numbers[q.host], s.hosts = i, append(s.hosts, why.Host{Host: status.Host{Name: q.host}})
		}
		s.hostOf, s.closures = append(s.hostOf, i), append(s.closures, q.closure())
		h, has := &s.hosts[i], func(name string) bool { return f.queues.offer(q, name).text != "" }
		if kinds := cmp.Or(f.queues.offer(q, f.names.Found).text, f.queues.offer(q, f.names.Kinds).text); kinds != "" {
			h.Stocks = place.ParseStocks(kinds)
		} else if len(h.GPUs) == 0 && (has(f.names.GPU) || has(f.names.Share)) {
			h.Unmanaged, h.Problem = true, ""
		}
	}
	return s
}

// need is a job's request for one complex.
type need struct {
	resource     int // its place in an instance's offers
	text         string
	amount       float64
	booked       float64 // on one host
	complex      client.ComplexEntry
	short, never why.Bar
}

func (s *sites) needs(job client.Listed, l layout) []need {
	var all []need
	for _, r := range append([]client.ListedRequest{{Name: slotCount, Value: "1"}}, job.Requests...) {
		i := slices.Index(s.queues.resources, r.Name)
		if i < 0 || s.isOurs(r.Name) {
			continue
		}
		n := need{
			resource: i, text: r.Value, amount: parseNumber(r.Value), complex: s.complexes.Find(r.Name),
			short: why.Bar{Kind: why.Lacking, Text: r.Name},
			never: why.Bar{Kind: why.Forbidden, Text: "their queues do not meet its -l " + r.Name + "=" + r.Value},
		}
		n.booked = booked(n.amount, n.complex, l.slots)
		all = append(all, n)
	}
	return all
}

func booked(amount float64, entry client.ComplexEntry, slots int) float64 {
	if entry.Consumption() == client.PerSlot {
		return amount * float64(slots)
	}
	return amount
}

// rounding allows for the three decimals of qstat.
const rounding = 1.001

// bar compares a need with an instance's offer. What it cannot compare bars nothing.
func (n *need) bar(q *instance) why.Bar {
	o, met := q.offers[n.resource], true
	switch kind := n.complex.Type(); {
	case o.text == "" && strings.Contains(q.state, "u"): // its load values are missing
	case o.text == "":
		return n.never
	case kind == "HOST":
		met = gpu.Matches(n.text, q.host) || gpu.Matches(n.text, q.shortHost) || strings.HasPrefix(n.text, q.shortHost+".")
	case strings.HasSuffix(kind, "STRING"):
		met = n.complex.Relation() != "==" || gpu.Matches(n.text, o.text)
	case n.complex.Relation() == "==":
		met = n.amount == o.amount
	case n.complex.Relation() == "<=" && o.source == 'c':
		met = n.booked <= o.amount*rounding
	case n.complex.Relation() == "<=":
		met = n.amount <= o.amount*rounding
	}
	switch {
	case met:
		return why.Bar{}
	case o.source == 'f' || n.complex.Relation() == "==":
		return n.never
	}
	return n.short
}

// access is nil once too many unlike jobs have been examined.
func (s *sites) access(job client.Listed, l layout) *access {
	rules := s.quota.rulesFor(job, l)
	var others []client.ListedRequest
	for _, r := range job.Requests {
		if !s.isOurs(r.Name) {
			others = append(others, r)
		}
	}
	asked := job.ID == s.asked
	key := fmt.Sprintf("%v %q %q %d %d %d %s", asked, job.Queues, others, l.slots, l.request.Count, l.request.ShareMiB, rules.key())
	if a := s.known[key]; a != nil || !asked && len(s.known)*len(s.queues.instances) > mostComparisons {
		return a
	}
	a := &access{Access: why.Access{Bars: make([]why.Bar, len(s.hosts))}}
	for i := range a.Bars {
		a.Bars[i] = why.Bar{Kind: why.Forbidden, Text: "they have no queue"}
	}
	needs, seen, unlimited := s.needs(job, l), make([]bool, len(s.hosts)), false
	for i := range s.queues.instances {
		q, host := &s.queues.instances[i], s.hostOf[i]
		bar := s.bar(i, job, l, needs, rules)
		if !seen[host] || bar.Kind < a.Bars[host].Kind {
			a.Bars[host], seen[host] = bar, true
		}
		if bar.Kind != why.Forbidden && len(s.hosts[host].GPUs) > 0 {
			a.limit, unlimited = max(a.limit, q.limit), unlimited || q.limit == 0
		}
	}
	if unlimited {
		a.limit = 0
	}
	s.known[key] = a
	return a
}

// bar is the most lasting thing that keeps a job from one queue instance.
func (s *sites) bar(number int, job client.Listed, l layout, needs []need, rules jobRules) (worst why.Bar) {
	q := &s.queues.instances[number]
	switch {
	case len(job.Queues) > 0 && !slices.ContainsFunc(job.Queues, func(asked string) bool { return s.isQueue(asked, q) }):
		return why.Bar{Kind: why.Forbidden, Text: "its -q leaves them out"}
	case job.ID == s.asked && s.selected != nil && !s.selected[q.name]:
		return why.Bar{Kind: why.Forbidden, Text: "their queues do not take its user or its parallel environment"}
	case q.slots > 0 && q.slots < l.slots:
		return why.Bar{Kind: why.Forbidden, Text: "their queues have fewer slots than it needs on one host"}
	}
	for i := range needs {
		if bar := needs[i].bar(q); bar.Kind > worst.Kind {
			worst = bar
		}
	}
	if worst.Kind == why.Forbidden {
		return worst
	}
	if s.closures[number] != "" {
		return why.Bar{Kind: why.Closed, Text: s.closures[number]}
	}
	if over := rules.exceeded(number); over != "" {
		return why.Bar{Kind: why.OverQuota, Text: over}
	}
	resource, amount := s.names.GPU, float64(l.request.Count)
	if l.request.ShareMiB > 0 {
		resource, amount = s.names.Share, float64(l.request.ShareMiB<<20)
	}
	switch left := s.queues.offer(*q, resource); {
	case worst.Kind != why.Open:
	case strings.Contains(q.state, "a"):
		worst = why.Bar{Kind: why.Lacking, Text: "spare capacity (the queue has a load alarm)"}
	case left.text != "" && amount > left.amount*rounding:
		worst.Kind = why.Booked
	}
	return worst
}

// isQueue reads one entry of -q: QUEUE, QUEUE@HOST or QUEUE@@GROUP, each of which may be a pattern.
func (s *sites) isQueue(asked string, q *instance) bool {
	queue, host, _ := strings.Cut(asked, "@")
	if !matches(queue, q.queue) {
		return false
	}
	return host == "" || s.lists.hasHost(host, q) != no
}
