package why

import (
	"fmt"
	"slices"

	"github.com/gpulease/gpulease/internal/place"
)

// named is how many hosts, holders or faults an answer names.
const named = 4

// demand is what jobs that are alike ask for, and what the cluster has for them.
type demand struct {
	request place.Request
	parts   int
	apart   bool
	access  *Access
	fits    []bool // by kind

	// These count parts. Each of inService and free has a number for each kind of bar.
	exist, elsewhere int
	inService, free  [Closed]int

	stocks    []place.Stocks // of the hosts that the jobs may use, each once
	forbidden Bar
	quota     string
	lacking   string
	freeHosts [Closed]few[string]
	outages   few[string]
	holders   few[hold]
	users     few[string]
	freeUnits int
	wanted    []uint64 // a bit for each unit that could serve

	rivals         []*demand // those that want some of the same units, itself included
	waiting, ahead int       // the jobs so far of this demand, and of all its rivals
	own, first     *Job      // the first job of this demand, and one of the first of its rivals
	answer         Answer    // apart from what only one job has
	state          state
}

// few keeps the first different values.
type few[T comparable] struct {
	values []T
	more   bool
}

func (f *few[T]) add(value T) {
	switch {
	case f.more || slices.Contains(f.values, value):
	case len(f.values) == named:
		f.more = true
	default:
		f.values = append(f.values, value)
	}
}

type demandKey struct {
	request string
	parts   int
	apart   bool
	access  *Access
}

func keyOf(job *Job) demandKey {
	r := job.Request
	request := fmt.Sprint(r.Count, r.ShareMiB, r.MinMemoryMiB, r.MinCapability, r.Whole, r.Kinds, r.Counters, r.Model)
	return demandKey{request, job.Parts, job.Apart, job.Access}
}

func (d *demand) bar(host int) Bar {
	if d.access == nil {
		return Bar{}
	}
	return d.access.Bars[host]
}

// partsIn is how many parts of a job so many fitting units on one host can serve.
func (d *demand) partsIn(units int) int {
	switch {
	case d.request.Count == 0:
		return d.parts
	case d.apart:
		return min(units/d.request.Count, 1)
	case d.request.ShareMiB > 0 && units > 0: // several may fit on a card
		return d.parts
	}
	return units / d.request.Count
}

func (p *pool) examine(job *Job) *demand {
	d := &demand{request: job.Request, parts: max(job.Parts, 1), apart: job.Apart, access: job.Access}
	d.fits, d.wanted = p.fitting(job.Request), make([]uint64, p.units/64+1)
	shapes := map[string]bool{}
	for i := range p.hosts {
		h, bar := &p.hosts[i], d.bar(i)
		has := d.partsOn(h)
		if bar.Kind == Forbidden {
			if has > 0 {
				d.elsewhere, d.forbidden = d.elsewhere+has, bar
			}
			continue
		}
		if d.exist < d.parts && !shapes[h.shape] {
			shapes[h.shape], d.stocks = true, append(d.stocks, h.Stocks)
		}
		d.exist += has
		switch {
		case has == 0:
		case h.Problem != "" && d.request.Count > 0:
			d.addOutage(h.Name, "", h.Problem)
		case bar.Kind == Closed:
			d.addOutage(h.Name, "", bar.Text)
		default:
			d.addHost(h, bar, has)
		}
	}
	d.state, d.answer = d.judge()
	return d
}

// partsOn counts units in any state. A host whose GPUs are unknown may have whatever the job needs.
func (d *demand) partsOn(h *host) int {
	if h.Unmanaged || h.Problem != "" && len(h.counts) == 0 {
		return d.parts
	}
	units := 0
	for _, c := range h.counts {
		if d.fits[c.kind] {
			units += c.count
		}
	}
	return d.partsIn(units)
}

func (d *demand) addOutage(host, label, cause string) {
	switch {
	case d.outages.more:
	case label == "":
		d.outages.add(host + ": " + cause)
	default:
		d.outages.add("GPU " + label + " of " + host + ": " + cause)
	}
}

func (d *demand) addHost(h *host, bar Bar, has int) {
	inService, free := 0, 0
	for i := range h.units {
		u := &h.units[i]
		switch {
		case d.request.Count == 0 || !d.fits[u.kind]:
			continue
		case u.fault != "":
			d.addOutage(h.Name, u.label, u.fault)
			continue
		case u.readyAt(sizeOf(d.request)) == 0:
			free++
		case bar.Kind != OverQuota:
			for _, taken := range u.holds {
				d.holders.add(hold{job: taken.job, user: taken.user})
				d.users.add(taken.user)
			}
		}
		inService++
		d.wanted[u.number/64] |= 1 << (u.number % 64)
	}
	d.freeUnits += free
	inService, free = d.partsIn(inService), d.partsIn(free)
	if h.Unmanaged || h.Omitted > 0 { // only the scheduler knows
		inService, free = has, has
	}
	d.inService[bar.Kind] += inService
	d.free[bar.Kind] += free
	if free > 0 {
		d.freeHosts[bar.Kind].add(h.Name)
	}
	if bar.Kind == OverQuota && (d.quota == "" || free > 0) {
		d.quota = bar.Text
	}
	if bar.Kind == Lacking && free > 0 && d.lacking == "" {
		d.lacking = bar.Text
	}
}

// meet makes rivals of two demands that want the same unit. d is the new one.
func (d *demand) meet(other *demand) {
	for i, word := range d.wanted {
		if word&other.wanted[i] == 0 {
			continue
		}
		d.rivals, d.ahead = append(d.rivals, other), d.ahead+other.waiting
		if other != d {
			other.rivals = append(other.rivals, d)
		}
		if d.first == nil && other.waiting > 0 {
			d.first = other.own
		}
		return
	}
}

// queue counts a job as one that comes before all later ones.
func (d *demand) queue(job *Job) {
	if d.waiting == 0 {
		d.own = job
	}
	d.waiting++
	for _, rival := range d.rivals {
		rival.ahead++
		if rival.first == nil {
			rival.first = job
		}
	}
}
