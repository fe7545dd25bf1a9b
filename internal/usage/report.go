package usage

import (
	"cmp"
	"iter"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
)

// By says what a report has a row for.
type By string

// The groupings.
const (
	ByJob     By = "job"
	ByUser    By = "user"
	ByHost    By = "host"
	ByProject By = "project"
	ByAccount By = "account"
	ByGroup   By = "group"
	ByQueue   By = "queue"
	ByModel   By = "model"
	ByMonth   By = "month"
)

// Report is what `gpulease usage` prints. Its rows are made as they are printed, since there may be millions.
type Report struct {
	By    By
	Rows  iter.Seq[Row]
	Total Row
}

// Row sums up some jobs. A figure covers the GPUs or jobs for which it is known,
// and is nil if there are none.
type Row struct {
	Job  string `json:"job,omitempty"`
	Name string `json:"name,omitempty"`
	User string `json:"user,omitempty"`
	Host string `json:"host,omitempty"`
	ledger.Accounting
	Model   string    `json:"model,omitempty"`
	Month   string    `json:"month,omitempty"`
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
	IdleHours  *float64 `json:"idle_gpu_hours"`
	// PeakPercent is the most of any unit's memory that was in use.
	PeakPercent *float64 `json:"peak_memory_percent"`
	Running     int      `json:"running"` // how many of the jobs
}

// key is the field that a grouping goes by.
func (r *Row) key(by By) *string {
	switch by {
	case ByUser:
		return &r.User
	case ByHost:
		return &r.Host
	case ByProject:
		return &r.Project
	case ByAccount:
		return &r.Account
	case ByGroup:
		return &r.Group
	case ByQueue:
		return &r.Queue
	case ByModel:
		return &r.Model
	}
	return &r.Month
}

// weightedSum is unknown while its weight is zero.
type weightedSum struct{ value, weight float64 }

func (s *weightedSum) add(value, weight float64) {
	s.value += value * weight
	s.weight += weight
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

// totals collects the sums for one row.
type totals struct {
	jobs, running                                  int
	hours                                          float64
	utilization, joules, idle, waiting, turnaround weightedSum
	peakMiB                                        *int64
	peak                                           *float64
	// counted and countedRunning are the first run of the job that was last counted.
	counted, countedRunning *uint32
}

// add counts a run, and its job once.
func (t *totals) add(j job, r *run) {
	if t.counted != &j.runs[0] {
		t.jobs, t.counted = t.jobs+1, &j.runs[0]
		if j.submitted != unknownTime {
			t.waiting.add(float64(max(j.started-j.submitted, 0))/1e6, 1)
		}
		if j.submitted != unknownTime && !j.running {
			t.turnaround.add(float64(max(j.ended-j.submitted, 0))/1e6, 1)
		}
	}
	if r.running && t.countedRunning != &j.runs[0] {
		t.running, t.countedRunning = t.running+1, &j.runs[0]
	}
	t.hours += r.gpus * r.hours()
	if r.measured > 0 {
		t.utilization.add(float64(r.load/r.measured), float64(r.measured)*r.hours())
	}
	if r.joules >= 0 {
		t.joules.add(r.joules, 1)
	}
	if r.idleHours >= 0 {
		t.idle.add(float64(r.idleHours), 1)
	}
	if r.peakMiB >= 0 && (t.peakMiB == nil || int64(r.peakMiB) > *t.peakMiB) {
		t.peakMiB = new(int64(r.peakMiB))
	}
	if peak := round(100*float64(r.peak), 1); r.peak >= 0 && (t.peak == nil || peak > *t.peak) {
		t.peak = new(peak)
	}
}

// fill adds the figures to a row.
func (t *totals) fill(row Row) Row {
	row.Jobs, row.Running, row.GPUHours, row.PeakMiB, row.PeakPercent = t.jobs, t.running, round(t.hours, 6), t.peakMiB, t.peak
	row.Efficiency = t.utilization.dividedBy(t.utilization.weight, 1)
	row.KWh, row.IdleHours = t.joules.dividedBy(1000*joulesPerWh, 6), t.idle.dividedBy(1, 4)
	row.Waiting = t.waiting.dividedBy(t.waiting.weight, 0)
	row.Turnaround = t.turnaround.dividedBy(t.turnaround.weight, 0)
	return row
}

// Report lists jobs in order of their start, hosts and months by name, and all else by falling GPU-hours. Times are in zone.
func (h *History) Report(by By, zone *time.Location) Report {
	var total totals
	var starts []jobStart
	order, groups, keyOf := h.sorted(h.Filter.Until), map[string]*totals{}, h.keys(by, zone)
	if by == ByJob {
		starts = make([]jobStart, 0, len(order))
	}
	for at := 0; at < len(order); {
		j := h.firstJob(order[at:])
		for _, i := range j.runs {
			total.add(j, h.at(i))
			if by == ByJob {
				continue
			}
			key := keyOf(h.at(i))
			if groups[key] == nil {
				groups[key] = &totals{}
			}
			groups[key].add(j, h.at(i))
		}
		if by == ByJob {
			starts = append(starts, jobStart{j.started, uint32(at), uint32(len(j.runs))})
		}
		at += len(j.runs)
	}
	if by == ByJob {
		return Report{by, h.jobRows(starts, order, zone), total.fill(Row{})}
	}
	keys := slices.Sorted(maps.Keys(groups))
	if by != ByHost && by != ByMonth {
		slices.SortStableFunc(keys, func(a, b string) int { return cmp.Compare(groups[b].hours, groups[a].hours) })
	}
	rows := make([]Row, len(keys))
	for i, key := range keys {
		rows[i] = groups[key].fill(Row{})
		*rows[i].key(by) = key
	}
	return Report{by, slices.Values(rows), total.fill(Row{})}
}

// keys returns the function that gives a run's row.
func (h *History) keys(by By, zone *time.Location) func(*run) string {
	if by == ByMonth || by == ByJob {
		return func(r *run) string { return time.UnixMicro(r.ended).In(zone).Format("2006-01") }
	}
	if by == ByHost {
		return func(r *run) string { return h.hosts.values[r.host] }
	}
	keys := make([]string, len(h.labels.values))
	for i, l := range h.labels.values {
		keys[i] = *(&Row{User: l.user, Accounting: l.Accounting, Model: gpu.Device{Name: l.model}.Model()}).key(by)
	}
	return func(r *run) string { return keys[r.labels] }
}

// jobStart says where a job's runs are in the sorted list.
type jobStart struct {
	started   int64
	at, count uint32
}

func (h *History) jobRows(starts []jobStart, order []uint32, zone *time.Location) iter.Seq[Row] {
	slices.SortFunc(starts, func(a, b jobStart) int {
		if a.started != b.started {
			return cmp.Compare(a.started, b.started)
		}
		return cmp.Compare(order[a.at], order[b.at])
	})
	return func(yield func(Row) bool) {
		for _, start := range starts {
			j := h.firstJob(order[start.at:][:start.count])
			first := h.at(j.runs[0])
			row := Row{
				Job: string(h.job(first)), User: h.labelsOf(first).user, Accounting: h.labelsOf(first).Accounting,
				Started: time.UnixMicro(j.started).In(zone), Ended: time.UnixMicro(j.ended).In(zone),
			}
			var t totals
			for _, i := range j.runs {
				r := h.at(i)
				t.add(j, r)
				row.Name, row.Hosts = cmp.Or(row.Name, string(h.name(r))), append(row.Hosts, h.hosts.values[r.host])
			}
			slices.Sort(row.Hosts)
			row.Hosts = slices.Compact(row.Hosts)
			if !yield(t.fill(row)) {
				return
			}
		}
	}
}

// Use is some GPU-hours, and the idle ones among them.
type Use struct{ Hours, Idle float64 }

// Periods spreads each user's use over the periods between some times, which are in order.
func (h *History) Periods(times []time.Time) map[string][]Use {
	users := map[string][]Use{}
	for _, i := range h.sorted(time.Time{}) {
		r := h.at(i)
		user := h.labelsOf(r).user
		for k, end := range times[1:] {
			overlap := min(r.ended, end.UnixMicro()) - max(r.started, times[k].UnixMicro())
			if overlap <= 0 {
				continue
			}
			if users[user] == nil {
				users[user] = make([]Use, len(times)-1)
			}
			part := float64(overlap) / float64(r.ended-r.started)
			users[user][k].Hours += part * r.gpus * r.hours()
			users[user][k].Idle += part * float64(max(r.idleHours, 0))
		}
	}
	return users
}
