package why

import (
	"cmp"
	"slices"
	"time"
)

// forecast starts the waiting jobs in their order, as if each job ran until its time limit.
type forecast struct {
	pool *pool
	// steps is how many more units it may look at. It bounds the time for a long line on a large cluster.
	steps int
}

// slot is a unit, and when it has room.
type slot struct {
	unit  *unit
	ready time.Duration
}

// start books all of a job's tasks, and returns when the first starts.
func (f *forecast) start(job *Job, d *demand) time.Duration {
	first := f.startTask(job, d)
	for task, last := 1, first; task < job.Tasks && last != unknownTime; task++ {
		last = f.startTask(job, d)
	}
	return first
}

func (f *forecast) startTask(job *Job, d *demand) time.Duration {
	if f.steps < 0 {
		return unknownTime
	}
	var chosen []slot
	for range d.parts {
		part := f.earliest(d, chosen)
		if part == nil {
			f.forget(d)
			return unknownTime
		}
		chosen = append(chosen, part...)
	}
	start, end := slices.MaxFunc(chosen, byTime).ready, unknownTime
	if job.Limit > 0 && job.Limit < unknownTime-start {
		end = start + job.Limit
	}
	for _, s := range chosen {
		s.unit.holds = slices.DeleteFunc(s.unit.holds, func(h hold) bool { return h.end <= start })
		s.unit.notBefore = start
		s.unit.add(hold{size: sizeOf(d.request), end: end})
	}
	return start
}

func byTime(a, b slot) int { return cmp.Compare(a.ready, b.ready) }

// earliest finds the units for one more part of a job, or nil. It leaves out hosts that lack something else.
func (f *forecast) earliest(d *demand, chosen []slot) (best []slot) {
	count := d.request.Count
	var slots []slot
	for i := range f.pool.hosts {
		h := &f.pool.hosts[i]
		if d.bar(i).Kind > Booked || f.steps < 0 {
			continue
		}
		slots, f.steps = slots[:0], f.steps-len(h.units)*(1+len(chosen))
		for j := range h.units {
			u := &h.units[j]
			if slices.ContainsFunc(chosen, func(s slot) bool { return s.unit == u }) {
				if d.apart {
					slots = slots[:0]
					break
				}
			} else if d.wants(u) {
				slots = append(slots, slot{u, u.readyAt(sizeOf(d.request))})
			}
		}
		slots = slices.DeleteFunc(slots, func(s slot) bool { return s.ready == unknownTime || best != nil && s.ready >= best[count-1].ready })
		if len(slots) >= count {
			slices.SortFunc(slots, byTime)
			best = slices.Clone(slots[:count])
		}
	}
	return best
}

// forget is for a job whose start is unknown. It may take any of its units at any time, and so delay those behind it.
func (f *forecast) forget(d *demand) {
	for i := range f.pool.hosts {
		for j := range f.pool.hosts[i].units {
			if u := &f.pool.hosts[i].units[j]; d.wants(u) {
				u.notBefore = unknownTime
			}
		}
	}
	f.steps -= f.pool.units
}

func (d *demand) wants(u *unit) bool { return d.wanted[u.number/64]&(1<<(u.number%64)) != 0 }
