package waiting

import (
	"fmt"
	"slices"

	"github.com/gpulease/gpulease/internal/sge/client"
)

// quotaBook tells whether a job would exceed one of the site's resource quotas.
type quotaBook struct {
	*facts
	balances map[account]balance
	places   map[*rule][]match // whether each queue instance passes a rule's filters
}

func newQuotaBook(f *facts) *quotaBook {
	b, byName := &quotaBook{facts: f, balances: map[account]balance{}, places: map[*rule][]match{}}, map[string]*rule{}
	for _, r := range slices.Concat(f.quotas...) {
		byName[r.name] = r
	}
	for _, use := range f.use {
		for _, limit := range use.Limits {
			if r := byName[use.Rule]; r != nil {
				b.balances[r.account(limit.Resource, use.members())] = balance{limit.Limit, limit.Used}
			}
		}
	}
	return b
}

func (b *quotaBook) placesOf(r *rule) []match {
	if b.places[r] == nil {
		for i := range b.queues.instances {
			q := &b.queues.instances[i]
			host := r.filters[byHost].passes(func(entry string) match { return b.lists.hasHost(entry, q) })
			b.places[r] = append(b.places[r], min(host, r.filters[byQueue].passesName(q.queue)))
		}
	}
	return b.places[r]
}

// jobRules is, for each set, the rules that may hold for one job.
type jobRules struct {
	book *quotaBook
	sets [][]jobRule
}

type jobRule struct {
	*rule
	match   match
	places  []match
	members [filterCount]string
	amounts []float64 // what the job would add to each limit
	// over is the outcome where that is the same for all queue instances.
	over string
}

// isLocal reports whether the rule counts each host or each queue by itself.
func (r *rule) isLocal() bool { return r.filters[byHost].each || r.filters[byQueue].each }

func (b *quotaBook) rulesFor(job client.Listed, l layout) jobRules {
	all := jobRules{book: b}
	for _, set := range b.quotas {
		var rules []jobRule
		for _, r := range set {
			user := r.filters[byUser].passes(func(entry string) match { return b.lists.hasUser(entry, job.Owner) })
			m := min(user, r.filters[byProject].passesName(job.Project), r.filters[byEnvironment].passesName(job.Parallel.Name))
			if m == no {
				continue
			}
			own := jobRule{rule: r, match: m, places: b.placesOf(r), members: [filterCount]string{job.Owner, job.Project, job.Parallel.Name}}
			for _, limit := range r.limits {
				own.amounts = append(own.amounts, b.amount(job, l, limit.Name, len(r.filters[byHost].entries) > 0))
			}
			if !r.isLocal() {
				own.over = b.over(&own, own.members)
			}
			rules = append(rules, own)
		}
		all.sets = append(all.sets, rules)
	}
	return all
}

// amount is how much of a complex a job books: in all, or at the least on one host.
func (b *quotaBook) amount(job client.Listed, l layout, resource string, onOneHost bool) float64 {
	slots, entry := max(job.Slots, 1), b.complexes.Find(resource)
	if onOneHost {
		slots = l.slots
	}
	amount := entry.ByDefault().Amount
	if i := slices.IndexFunc(job.Requests, func(r client.ListedRequest) bool { return r.Name == resource }); i >= 0 {
		amount = parseNumber(job.Requests[i].Value)
	}
	if entry.Relation() != "<=" {
		return 0
	}
	return booked(amount, entry, slots)
}

func (b *quotaBook) over(r *jobRule, members [filterCount]string) string {
	for i, limit := range r.limits {
		if r.amounts[i] <= 0 {
			continue
		}
		a := r.account(limit.Name, members)
		now, inUse := b.balances[a]
		if !inUse {
			now.limit = limit.Value
		}
		if over := now.over(a, r.amounts[i]); over != "" {
			return over
		}
	}
	return ""
}

// key is equal for jobs on which the quotas have the same effect.
func (j jobRules) key() (key string) {
	for _, r := range slices.Concat(j.sets...) {
		key += fmt.Sprintln(r.name, r.match, r.over)
		if r.isLocal() {
			key += fmt.Sprintln(r.members, r.amounts)
		}
	}
	return key
}

// exceeded describes a limit that keeps the job from a queue instance, or is empty. In doubt it is empty.
func (j jobRules) exceeded(instance int) string {
	for _, rules := range j.sets {
		i := slices.IndexFunc(rules, func(r jobRule) bool { return r.places[instance] != no })
		if i < 0 || min(rules[i].match, rules[i].places[instance]) == unknown {
			continue
		}
		r := &rules[i]
		over := r.over
		if r.isLocal() {
			members, q := r.members, &j.book.queues.instances[instance]
			members[byQueue], members[byHost] = q.queue, q.shortHost
			over = j.book.over(r, members)
		}
		if over != "" {
			return over
		}
	}
	return ""
}
