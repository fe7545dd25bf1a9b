package why

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
)

// unknownTime is the end of what has no time limit. All times of a pool count from the cluster's Now.
const unknownTime = time.Duration(math.MaxInt64)

// pool is the cluster's units, with who holds them until when.
type pool struct {
	hosts []host
	kinds []kind
	units int
}

// kind is a stock without its count. Of a vague one only the model is known, or not even that.
type kind struct {
	place.Stock
	vague bool
}

type host struct {
	*Host
	shape  string      // equal for hosts with the same stocks
	counts []kindCount // of all units, also those that the report leaves out
	units  []unit
}

type kindCount struct{ kind, count int }

type unit struct {
	number, kind int // its place among the pool's
	label        string
	fault        string // why it is out of service
	size         int64  // the MiB for shares, or 1 for a unit that is given out whole
	holds        []hold // in the order of their ends
	notBefore    time.Duration
}

type hold struct {
	job, user string // both are empty for use from outside
	size      int64
	end       time.Duration
}

// newPool joins the hosts' reports with the scheduler's running jobs, which are more recent.
func newPool(c Cluster) *pool {
	p, runs, byName := &pool{hosts: make([]host, len(c.Hosts))}, make(map[string]*Run, len(c.Running)), map[string]*host{}
	for i := range c.Running {
		runs[c.Running[i].ID] = &c.Running[i]
	}
	reported := map[string]bool{}
	for i := range c.Hosts {
		h := &p.hosts[i]
		h.Host, h.shape, byName[c.Hosts[i].Name] = &c.Hosts[i], c.Hosts[i].Stocks.String(), h
		for _, stock := range h.Stocks {
			h.counts = append(h.counts, kindCount{p.number(kind{Stock: stock}), stock.Count})
		}
		p.addUnits(h, c, runs)
		for _, g := range h.GPUs {
			for _, holder := range holdersOf(g) {
				reported[holder.Job] = true
			}
		}
	}
	for _, run := range c.Running {
		if h := byName[run.Host]; h != nil && run.Request.Count > 0 && !reported[run.ID] {
			p.book(h, run, c.Now)
		}
	}
	return p
}

func (p *pool) number(k kind) int {
	k.Count = 0
	if !slices.Contains(p.kinds, k) {
		p.kinds = append(p.kinds, k)
	}
	return slices.Index(p.kinds, k)
}

func (p *pool) addUnits(h *host, c Cluster, runs map[string]*Run) {
	models := make([]string, len(h.Stocks))
	for i, stock := range h.Stocks {
		models[i] = stock.Kind.Device().Model()
	}
	for _, g := range h.GPUs {
		if g.Excluded {
			continue
		}
		k := kindOf(g, h.Stocks, models)
		u := unit{number: p.units, kind: p.number(k), label: g.Label, size: max(k.ShareMiB, 1)}
		if h.Stocks == nil {
			h.counts = append(h.counts, kindCount{u.kind, 1})
		}
		if g.State == gpu.Unavailable || g.Fault {
			u.fault = cmp.Or(g.Reason, string(gpu.Unavailable))
		}
		holders := holdersOf(g)
		if g.State != gpu.Free && len(holders) == 0 {
			u.add(hold{size: u.size, end: unknownTime})
		}
		for _, holder := range holders {
			taken := hold{job: holder.Job, user: holder.User, size: u.size, end: unknownTime}
			if holder.MemoryMiB != nil {
				taken.size = min(*holder.MemoryMiB, u.size)
			}
			if run := runs[holder.Job]; run != nil {
				taken.end = run.end(c.Now)
			} else if c.Complete && holder.Job != "" && (g.Reason == "" || holder.MemoryMiB != nil) {
				continue // it has ended since the report, and has left nothing behind
			}
			u.add(taken)
		}
		h.units, p.units = append(h.units, u), p.units+1
	}
}

func holdersOf(g status.Brief) []status.BriefHolder {
	if len(g.Holders) == 0 && g.Job != "" {
		return []status.BriefHolder{{Job: g.Job, User: g.User}}
	}
	return g.Holders
}

// kindOf finds a reported unit among its host's stocks, whose models are given.
func kindOf(g status.Brief, stocks place.Stocks, models []string) kind {
	found := kind{Stock: place.Stock{Kind: gpu.Kind(g.Model)}, vague: true}
	if g.Shared {
		found.ShareMiB = math.MaxInt32
	}
	for i, stock := range stocks {
		if models[i] != g.Model && len(stocks) > 1 || (stock.ShareMiB > 0) != g.Shared {
			continue
		}
		if found.vague || g.MemoryTotalMiB != nil && *g.MemoryTotalMiB == stock.Kind.Device().NominalMiB() {
			found = kind{Stock: stock}
		}
	}
	return found
}

// book gives free units to a job that has started since its host's report.
func (p *pool) book(h *host, run Run, now time.Time) {
	fits, left := p.fitting(run.Request), run.Request.Count
	for i := range h.units {
		if u := &h.units[i]; left > 0 && fits[u.kind] && u.fault == "" && u.readyAt(sizeOf(run.Request)) == 0 {
			u.add(hold{job: run.ID, user: run.User, size: sizeOf(run.Request), end: run.end(now)})
			left--
		}
	}
}

// fitting says, for each of the pool's kinds, whether it could serve a request.
func (p *pool) fitting(r place.Request) []bool {
	fits := make([]bool, len(p.kinds))
	for i, k := range p.kinds {
		k.Count = r.Count
		if k.vague {
			fits[i] = (k.ShareMiB > 0) == (r.ShareMiB > 0) && (r.Model == "" || k.Kind == "" || k.Kind.Device().IsModel(r.Model))
		} else {
			fits[i] = len(place.Stocks{k.Stock}.Serving(r)) > 0
		}
	}
	return fits
}

// sizeOf is how much of a unit's size a request takes.
func sizeOf(r place.Request) int64 { return max(r.ShareMiB, 1) }

func (r Run) end(now time.Time) time.Duration {
	if r.Limit <= 0 || r.Since.IsZero() || r.Suspended {
		return unknownTime
	}
	return max(r.Since.Add(r.Limit).Sub(now), time.Second)
}

func (u *unit) add(h hold) {
	i, _ := slices.BinarySearchFunc(u.holds, h.end, func(old hold, end time.Duration) int { return cmp.Compare(old.end, end) })
	u.holds = slices.Insert(u.holds, i, h)
}

// readyAt is when the unit has room for so much at the latest. It is 0 if it has room now.
func (u *unit) readyAt(size int64) time.Duration {
	room := u.size - size
	for i := len(u.holds) - 1; i >= 0; i-- {
		room -= u.holds[i].size
		if room < 0 {
			return max(u.holds[i].end, u.notBefore)
		}
	}
	return u.notBefore
}
