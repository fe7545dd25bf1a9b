package usage

import (
	"bytes"
	"cmp"
	"hash/crc32"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
)

const (
	// maxClockSkew is the largest gap between two records that still count as one job,
	// when one of them has no submission time.
	maxClockSkew = time.Minute
	// Runs and their text are kept in blocks, so that nothing is copied as a table grows.
	runsPerBlock, textPerBlock = 1 << 13, 1 << 20
	unknownTime                = math.MinInt64
)

// table holds millions of records in about 100 bytes each, with no pointers for the collector to follow.
type table struct {
	blocks [][]run
	count  int
	text   [][]byte
	hosts  numbering[string]
	labels numbering[labels]
}

// labels is what many records have in common.
type labels struct {
	user, model string
	ledger.Accounting
}

// clone lets go of the line from which the labels were read.
func (l labels) clone() labels {
	for _, s := range []*string{&l.user, &l.model, &l.Project, &l.Account, &l.Group, &l.Queue} {
		*s = strings.Clone(*s)
	}
	return l
}

// numbering keeps each value once.
type numbering[T comparable] struct {
	values  []T
	numbers map[T]uint32
}

func (n *numbering[T]) number(value T, clone func(T) T) uint32 {
	i, found := n.numbers[value]
	if !found {
		if n.numbers == nil {
			n.numbers = map[T]uint32{}
		}
		i = uint32(len(n.values))
		n.values = append(n.values, clone(value))
		n.numbers[n.values[i]] = i
	}
	return i
}

// run is the GPUs of one model in one record. A figure below 0 is unknown.
type run struct {
	submitted, started, ended int64 // in microseconds
	// gpus is their number by size, and measured that of those whose load is known.
	gpus, joules                    float64
	measured, load, idleHours, peak float32 // peak is a part of the unit's memory
	peakMiB                         int32
	host, labels                    uint32
	// The job's id and name follow each other in a block of text.
	block, jobLength, nameLength uint16
	running                      bool
	offset                       uint32
}

func (t *table) at(i uint32) *run { return &t.blocks[i/runsPerBlock][i%runsPerBlock] }

func (t *table) labelsOf(r *run) *labels { return &t.labels.values[r.labels] }

func (t *table) job(r *run) []byte { return t.text[r.block][r.offset:][:r.jobLength] }

func (t *table) name(r *run) []byte {
	return t.text[r.block][r.offset+uint32(r.jobLength):][:r.nameLength]
}

func (t *table) add(record *Record, host uint32) {
	job, name := record.Job[:min(len(record.Job), nameLimit)], record.Name[:min(len(record.Name), 4*nameLimit)]
	if len(t.text) == 0 || len(t.text[len(t.text)-1])+len(job)+len(name) > textPerBlock {
		t.text = append(t.text, make([]byte, 0, textPerBlock))
	}
	block := len(t.text) - 1
	empty := run{
		submitted: unknownTime, started: record.Started.UnixMicro(), ended: record.Ended.UnixMicro(), running: record.Running,
		host: host, joules: -1, idleHours: -1, peak: -1, peakMiB: -1,
		block: uint16(block), offset: uint32(len(t.text[block])), jobLength: uint16(len(job)), nameLength: uint16(len(name)),
	}
	t.text[block] = append(append(t.text[block], job...), name...)
	if !record.Submitted.IsZero() {
		empty.submitted = record.Submitted.UnixMicro()
	}
	slices.SortFunc(record.GPUs, func(a, b GPU) int { return cmp.Compare(a.Name, b.Name) })
	var r *run
	held := record.held()
	for i, g := range record.GPUs {
		if i == 0 || g.Name != record.GPUs[i-1].Name {
			empty.labels = t.labels.number(labels{record.User, g.Name, record.Accounting}, labels.clone)
			r = t.append(empty)
		}
		r.add(g, held)
	}
}

func (t *table) append(r run) *run {
	if t.count%runsPerBlock == 0 {
		t.blocks = append(t.blocks, make([]run, runsPerBlock))
	}
	added := t.at(uint32(t.count))
	*added, t.count = r, t.count+1
	return added
}

func (r *run) add(g GPU, held time.Duration) {
	weight := g.weight()
	r.gpus += weight
	if g.Utilization != nil {
		r.measured, r.load = r.measured+float32(weight), r.load+float32(weight**g.Utilization)
	}
	if g.Joules != nil {
		r.joules = max(r.joules, 0) + *g.Joules
	}
	if g.IdleSeconds != nil {
		r.idleHours = max(r.idleHours, 0) + float32(weight*min(*g.IdleSeconds/3600, held.Hours()))
	}
	if g.PeakMiB != nil {
		r.peakMiB = max(r.peakMiB, int32(min(*g.PeakMiB, math.MaxInt32)))
	}
	if g.PeakMiB != nil && g.MemoryMiB > 0 {
		r.peak = max(r.peak, float32(*g.PeakMiB)/float32(g.MemoryMiB))
	}
}

func (r *run) hours() float64 {
	return float64(max(r.ended-r.started, 0)) / float64(time.Hour/time.Microsecond)
}

// job is the runs of one job, on all its hosts and through all its restarts.
type job struct {
	runs                      []uint32
	submitted, started, ended int64
	running                   bool
}

// includes reports whether r is a run of this job, and not of a later job with the same number.
func (j job) includes(r *run) bool {
	if r.submitted == unknownTime || j.submitted == unknownTime {
		return r.started < j.ended+maxClockSkew.Microseconds()
	}
	return max(r.submitted-j.submitted, j.submitted-r.submitted) <= time.Second.Microseconds()
}

// sorted lists the runs that ended before a time, with those of one job together.
// Of several records of one run, only the last counts.
func (t *table) sorted(until time.Time) []uint32 {
	type entry struct{ hash, run uint32 } // the hash spares most comparisons a look at the run
	entries := make([]entry, t.count)
	for i := range entries {
		entries[i] = entry{crc32.ChecksumIEEE(t.job(t.at(uint32(i)))), uint32(i)}
	}
	compare := func(x, y entry) int {
		if x.hash != y.hash {
			return cmp.Compare(x.hash, y.hash)
		}
		a, b := t.at(x.run), t.at(y.run)
		la, lb := t.labelsOf(a), t.labelsOf(b)
		return cmp.Or(bytes.Compare(t.job(a), t.job(b)), cmp.Compare(la.user, lb.user), cmp.Compare(a.started, b.started),
			cmp.Compare(a.host, b.host), cmp.Compare(la.model, lb.model))
	}
	slices.SortFunc(entries, compare)
	order := make([]uint32, 0, len(entries))
	for len(entries) > 0 {
		last, same := entries[0].run, 1
		for ; same < len(entries) && compare(entries[0], entries[same]) == 0; same++ {
			if t.at(entries[same].run).replaces(t.at(last)) {
				last = entries[same].run
			}
		}
		if until.IsZero() || t.at(last).ended < until.UnixMicro() {
			order = append(order, last)
		}
		entries = entries[same:]
	}
	return order
}

func (r *run) replaces(other *run) bool {
	return r.ended > other.ended || r.ended == other.ended && other.running
}

// firstJob joins the runs at the start of a sorted list.
func (t *table) firstJob(order []uint32) job {
	first := t.at(order[0])
	j, count := job{submitted: first.submitted, started: first.started, ended: first.ended, running: first.running}, 1
	for ; count < len(order); count++ {
		r := t.at(order[count])
		if !j.includes(r) || !bytes.Equal(t.job(r), t.job(first)) || t.labelsOf(r).user != t.labelsOf(first).user {
			break
		}
		j.ended, j.running = max(j.ended, r.ended), j.running || r.running
		if j.submitted == unknownTime {
			j.submitted = r.submitted
		}
	}
	j.runs = order[:count]
	return j
}

// GCPercent suits a program that reads many records. Nearly all that stays has no pointers, so collecting is cheap.
const GCPercent = 25
