package usage

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"
)

// maxClockSkew is the largest gap between two records that still count as one job,
// when one of them has no submission time.
const maxClockSkew = time.Minute

// By says what a report has a row for.
type By string

// The groupings.
const (
	ByJob  By = "job"
	ByUser By = "user"
	ByHost By = "host"
)

// Report is the value behind `gpulease usage --json`.
type Report struct {
	Version int   `json:"version"`
	By      By    `json:"by"`
	Rows    []Row `json:"rows"`
	Total   Row   `json:"total"`
}

// Row sums up some jobs. A figure covers the GPUs or jobs for which it is known,
// and is nil if there are none.
type Row struct {
	Job     string    `json:"job,omitempty"`
	Name    string    `json:"name,omitempty"`
	User    string    `json:"user,omitempty"`
	Host    string    `json:"host,omitempty"`
	Hosts   []string  `json:"hosts,omitempty"`
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`

	Jobs     int     `json:"jobs"`
	GPUHours float64 `json:"gpu_hours"`
	// Efficiency is the mean utilisation, weighted by GPU-hours.
	Efficiency *float64 `json:"efficiency_percent"`
	PeakMiB    *int64   `json:"peak_memory_mib"`
	KWh        *float64 `json:"energy_kwh"`
	// Waiting and Turnaround are the mean seconds from submission to the first start and to the last end.
	Waiting    *float64 `json:"waiting_seconds"`
	Turnaround *float64 `json:"turnaround_seconds"`
}

// weightedSum is unknown while its weight is zero.
type weightedSum struct{ value, weight float64 }

func (s *weightedSum) add(value, weight float64) {
	s.value += value * weight
	s.weight += weight
}

func (s weightedSum) plus(t weightedSum) weightedSum {
	return weightedSum{s.value + t.value, s.weight + t.weight}
}

func (s weightedSum) dividedBy(divisor float64, decimals int) *float64 {
	if s.weight == 0 {
		return nil
	}
	return new(round(s.value/divisor, decimals))
}

func round(v float64, decimals int) float64 {
	return math.Round(v*math.Pow10(decimals)) / math.Pow10(decimals)
}

// gpuTotals sums up the use of some GPUs.
type gpuTotals struct {
	hours               float64
	utilization, joules weightedSum
	peakMiB             *int64
}

func (u *gpuTotals) add(v gpuTotals) {
	u.hours += v.hours
	u.utilization, u.joules = u.utilization.plus(v.utilization), u.joules.plus(v.joules)
	if v.peakMiB != nil && (u.peakMiB == nil || *v.peakMiB > *u.peakMiB) {
		u.peakMiB = v.peakMiB
	}
}

// run is a record with its GPUs summed up.
type run struct {
	Record
	gpuTotals
}

func newRun(r Record) run {
	var all gpuTotals
	for _, g := range r.GPUs {
		one := gpuTotals{hours: r.held().Hours(), peakMiB: g.PeakMiB}
		if g.Utilization != nil {
			one.utilization.add(*g.Utilization, one.hours)
		}
		if g.Joules != nil {
			one.joules.add(*g.Joules, 1)
		}
		all.add(one)
	}
	r.GPUs = nil
	return run{r, all}
}

// job is the runs of one job, on all its hosts and through all its restarts.
type job struct {
	Record
	runs []run
}

// includes reports whether r is a run of this job, and not of a later job with the same number.
func (j job) includes(r run) bool {
	if r.Job != j.Job || r.User != j.User {
		return false
	}
	if r.Submitted.IsZero() || j.Submitted.IsZero() {
		return r.Started.Before(j.Ended.Add(maxClockSkew))
	}
	return r.Submitted.Sub(j.Submitted).Abs() <= time.Second
}

// jobs joins the runs, in order of their start. A record that was read twice counts once.
func (h *History) jobs() []job {
	order := func(a, b run) int {
		return cmp.Or(cmp.Compare(a.Job, b.Job), cmp.Compare(a.User, b.User), a.Started.Compare(b.Started), cmp.Compare(a.Host, b.Host))
	}
	slices.SortFunc(h.runs, order)
	h.runs = slices.CompactFunc(h.runs, func(a, b run) bool { return order(a, b) == 0 })
	var jobs []job
	for i, r := range h.runs {
		if len(jobs) == 0 || !jobs[len(jobs)-1].includes(r) {
			jobs = append(jobs, job{r.Record, h.runs[i : i+1]})
			continue
		}
		j := &jobs[len(jobs)-1]
		j.runs, j.Name = j.runs[:len(j.runs)+1], cmp.Or(j.Name, r.Name)
		if j.Submitted.IsZero() {
			j.Submitted = r.Submitted
		}
		if r.Ended.After(j.Ended) {
			j.Ended = r.Ended
		}
	}
	slices.SortStableFunc(jobs, func(a, b job) int { return a.Started.Compare(b.Started) })
	return jobs
}

func (j job) hosts() []string {
	hosts := make([]string, len(j.runs))
	for i, r := range j.runs {
		hosts[i] = r.Host
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// rowTotals collects the sums for one row.
type rowTotals struct {
	gpuTotals
	jobs                int
	waiting, turnaround weightedSum
}

// plus counts a job with what it used on one host, or on all if host is empty.
func (t rowTotals) plus(j job, host string) rowTotals {
	t.jobs++
	if !j.Submitted.IsZero() {
		t.waiting.add(max(j.Started.Sub(j.Submitted), 0).Seconds(), 1)
		t.turnaround.add(max(j.Ended.Sub(j.Submitted), 0).Seconds(), 1)
	}
	for _, r := range j.runs {
		if host == "" || r.Host == host {
			t.add(r.gpuTotals)
		}
	}
	return t
}

// fill adds the figures to a row.
func (t rowTotals) fill(row Row) Row {
	row.Jobs, row.GPUHours, row.PeakMiB = t.jobs, round(t.hours, 6), t.peakMiB
	row.Efficiency = t.utilization.dividedBy(t.utilization.weight, 1)
	row.KWh = t.joules.dividedBy(1000*joulesPerWh, 6)
	row.Waiting = t.waiting.dividedBy(t.waiting.weight, 0)
	row.Turnaround = t.turnaround.dividedBy(t.turnaround.weight, 0)
	return row
}

// Report lists jobs in order of their start, users by falling GPU-hours, or hosts by name.
func (h *History) Report(by By) Report {
	report := Report{Version: version, By: by, Rows: []Row{}}
	var total rowTotals
	users, hosts := map[string]rowTotals{}, map[string]rowTotals{}
	for _, j := range h.jobs() {
		total = total.plus(j, "")
		switch by {
		case ByJob:
			row := Row{Job: j.Job, Name: j.Name, User: j.User, Hosts: j.hosts(), Started: j.Started, Ended: j.Ended}
			report.Rows = append(report.Rows, rowTotals{}.plus(j, "").fill(row))
		case ByUser:
			users[j.User] = users[j.User].plus(j, "")
		case ByHost:
			for _, host := range j.hosts() {
				hosts[host] = hosts[host].plus(j, host)
			}
		}
	}
	mostFirst := func(a, b string) int { return cmp.Or(cmp.Compare(users[b].hours, users[a].hours), cmp.Compare(a, b)) }
	for _, user := range slices.SortedFunc(maps.Keys(users), mostFirst) {
		report.Rows = append(report.Rows, users[user].fill(Row{User: user}))
	}
	for _, host := range slices.Sorted(maps.Keys(hosts)) {
		report.Rows = append(report.Rows, hosts[host].fill(Row{Host: host}))
	}
	report.Total = total.fill(Row{})
	return report
}
