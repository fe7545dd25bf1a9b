package integration

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/usage"
)

const (
	// idleLimit is well over the minute for which Grid Engine keeps ended jobs booked after an execd has restarted.
	idleLimit = 2 * time.Minute
	// sentBackLimit allows for a job at the head of the queue, which meets one fault after another.
	sentBackLimit = 12
)

// overlaps finds the runs that had a card at the same time in ways that exclude each other: whole and split, or split
// in two ways. Runs on one and the same unit find each other by themselves.
func (l soakLog) overlaps() (findings []string) {
	type use struct {
		run  soakRun
		unit soakUnit
	}
	last := map[soakCard]map[int]use{} // for each layout, the use that ends last
	for _, r := range slices.SortedFunc(slices.Values(l.runs), func(a, b soakRun) int { return a.from.Compare(b.from) }) {
		for _, u := range r.units {
			if last[u.soakCard] == nil {
				last[u.soakCard] = map[int]use{}
			}
			for layout, other := range last[u.soakCard] {
				if layout != u.layout && other.run.to.After(r.from) {
					findings = append(findings, fmt.Sprintf("%s got %s while %s had %s", r.who, u.id, other.run.who, other.unit.id))
				}
			}
			if r.to.After(last[u.soakCard][u.layout].run.to) {
				last[u.soakCard][u.layout] = use{r, u}
			}
		}
	}
	return findings
}

// grantsInReservations finds the jobs that were given a reserved card.
func (l soakLog) grantsInReservations() (findings []string) {
	for _, r := range l.records {
		for _, g := range r.GPUs {
			if l.isKept(parseUnit(g.ID).soakCard, forReservation, r.Started) {
				findings = append(findings, fmt.Sprintf("job %s got %s while it was reserved", r.Job, g.ID))
			}
		}
	}
	return findings
}

func (l soakLog) isKept(card soakCard, why keptFor, at time.Time) bool {
	return slices.ContainsFunc(l.kept, func(k keptCard) bool { return k.soakCard == card && k.why == why && k.has(at) })
}

// idleCards finds the cards that nobody used for longer than idleLimit, while at each second some job waited that would
// have fitted. It also returns the longest such time, within the limit or not.
func (l soakLog) idleCards() (findings []string, longest time.Duration) {
	firstStart := map[string]time.Time{}
	for _, r := range l.runs {
		if first, seen := firstStart[r.who]; !seen || r.from.Before(first) {
			firstStart[r.who] = r.from
		}
	}
	idleFor := map[soakCard]time.Duration{}
	for at := l.from; at.Before(l.to); at = at.Add(time.Second) {
		var waiting []soakJob
		for _, j := range l.jobs {
			if j.count > 0 && l.harmed[j.id] == "" && (span{j.submitted, cmp.Or(firstStart[j.id], l.to)}).has(at) {
				waiting = append(waiting, j)
			}
		}
		idle := l.idleDuring(span{at, at.Add(time.Second)})
		for _, card := range l.cards {
			i := slices.IndexFunc(waiting, l.fitting(card, idle, at))
			if i < 0 {
				idleFor[card] = 0
				continue
			}
			idleFor[card] += time.Second
			longest = max(longest, idleFor[card])
			if idleFor[card] == idleLimit+time.Second {
				findings = append(findings, fmt.Sprintf("GPU %d of %s has been idle for %v at %s, and job %s waits for it",
					card.index, card.host, idleLimit, at.Format(time.TimeOnly), waiting[i].id))
			}
		}
	}
	return findings, longest
}

// idleDuring lists the cards that nobody uses, and that are neither reserved nor excluded.
func (l soakLog) idleDuring(during span) []soakCard {
	used := map[soakCard]bool{}
	for _, r := range l.runs {
		for _, u := range r.units {
			if r.from.Before(during.to) && !r.to.Before(during.from) {
				used[u.soakCard] = true
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(l.cards), func(card soakCard) bool {
		return used[card] || l.isKept(card, forReservation, during.from) || l.isKept(card, forNobody, during.from)
	})
}

// fitting returns the test for a job that could run on a card, together with others of the idle ones.
func (l soakLog) fitting(card soakCard, idle []soakCard, at time.Time) func(soakJob) bool {
	if !slices.Contains(idle, card) {
		return func(soakJob) bool { return false }
	}
	if l.isKept(card, forShares, at) {
		return func(j soakJob) bool { return j.shareMiB > 0 }
	}
	most := 1
	if !l.isKept(card, forSlices, at) {
		most = len(slices.DeleteFunc(slices.Clone(idle), func(other soakCard) bool {
			return other.host != card.host || l.isKept(other, forShares, at) || l.isKept(other, forSlices, at)
		}))
	}
	return func(j soakJob) bool { return j.shareMiB == 0 && j.count <= most }
}

// circles finds the jobs that were sent back to the queue more often than sentBackLimit.
func (l soakLog) circles() (findings []string) {
	for _, job := range slices.Sorted(maps.Keys(l.sentBack)) {
		if hosts := l.sentBack[job]; len(hosts) > sentBackLimit {
			findings = append(findings, fmt.Sprintf("job %s was sent back %d times, by %v", job, len(hosts), hosts))
		}
	}
	return findings
}

// wrongRecords finds the runs of GPU jobs that finished, and do not have exactly one usage record.
// A run's records are those of the last lease that its job got before it began, and after its run before began.
func (l soakLog) wrongRecords() (findings []string) {
	leased, began := map[string][]time.Time{}, map[string][]time.Time{}
	for _, r := range l.records {
		leased[r.Job] = append(leased[r.Job], r.Started)
	}
	for _, r := range l.runs {
		began[r.who] = append(began[r.who], r.from)
	}
	withGPUs := map[string]bool{}
	for _, j := range l.jobs {
		withGPUs[j.id] = j.count > 0
	}
	for _, r := range l.runs {
		if !r.finished || !withGPUs[r.who] {
			continue
		}
		lease, count := lastBefore(leased[r.who], r.from), 0
		for _, started := range leased[r.who] {
			if started.Equal(lease) && started.After(lastBefore(began[r.who], r.from)) {
				count++
			}
		}
		if count != 1 {
			findings = append(findings, fmt.Sprintf("job %s has %d usage records for its run at %s", r.who, count, r.from.Format(time.TimeOnly)))
		}
	}
	return findings
}

// lastBefore is the zero time if none is before the limit.
func lastBefore(times []time.Time, limit time.Time) (last time.Time) {
	for _, t := range times {
		if t.Before(limit) && t.After(last) {
			last = t
		}
	}
	return last
}

// wrongEndings finds the jobs that did not finish exactly once, and those that put a queue into error.
// What follows when a job's shepherd, launcher or execd is killed is up to the scheduler, and is only counted, by cause.
func (l soakLog) wrongEndings() (findings []string, counts map[string]int) {
	finished, counts := map[string]int{}, map[string]int{}
	for _, r := range l.runs {
		if r.finished {
			finished[r.who]++
		}
	}
	for _, j := range l.jobs {
		switch cause := l.harmed[j.id]; {
		case finished[j.id] == 1:
		case cause == "":
			findings = append(findings, fmt.Sprintf("job %s finished %d times", j.id, finished[j.id]))
		case finished[j.id] == 0:
			counts["jobs lost: "+cause]++
		default:
			counts["jobs run again: "+cause]++
		}
	}
	for _, job := range l.queueErrors {
		if l.harmed[job] == "" {
			findings = append(findings, fmt.Sprintf("job %s put a queue into error", job))
		} else {
			counts["queue errors: "+l.harmed[job]]++
		}
	}
	return findings, counts
}

// findings is the result of all the checks.
func (l soakLog) findings() []string {
	idle, _ := l.idleCards()
	endings, _ := l.wrongEndings()
	return slices.Concat(l.overlaps(), l.grantsInReservations(), idle, l.circles(), l.wrongRecords(), endings)
}

// Each check finds its fault in an otherwise clean log.
func TestEachSoakCheckCanFail(t *testing.T) {
	start, card := time.Now(), parseUnit("GPU-node1-0")
	at := func(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }
	clean := func() soakLog {
		return soakLog{
			span: span{at(0), at(600)}, cards: []soakCard{card.soakCard}, jobs: []soakJob{{id: "1.1", count: 1, submitted: at(0)}},
			runs:    []soakRun{{span: span{at(10), at(20)}, who: "1.1", units: []soakUnit{card}, finished: true}},
			records: []usage.Record{{Job: "1.1", Started: at(9), GPUs: []usage.GPU{{ID: card.id}}}},
		}
	}
	equal(t, "findings in the clean log", fmt.Sprint(clean().findings()), "[]")
	for want, harm := range map[string]func(*soakLog){
		"got MIG-node1-0-1-0 while 1.1 had": func(l *soakLog) {
			l.runs = append(l.runs, soakRun{span: span{at(15), at(16)}, who: "pid7.1", units: []soakUnit{parseUnit("MIG-node1-0-1-0")}})
		},
		"while it was reserved": func(l *soakLog) { l.kept = []keptCard{{card.soakCard, span{at(5), at(15)}, forReservation}} },
		"has been idle":         func(l *soakLog) { l.runs[0].span = span{at(300), at(310)} },
		"sent back 13 times":    func(l *soakLog) { l.sentBack = map[string][]string{"1.1": make([]string, sentBackLimit+1)} },
		"has 0 usage records":   func(l *soakLog) { l.records = nil },
		"has 2 usage records":   func(l *soakLog) { l.records = append(l.records, l.records[0]) },
		"finished 0 times":      func(l *soakLog) { l.runs[0].finished = false },
		"put a queue into":      func(l *soakLog) { l.queueErrors = []string{"1.1"} },
	} {
		l := clean()
		harm(&l)
		equal(t, "findings beside "+want, len(l.findings()), 1)
		contains(t, fmt.Sprint(l.findings()), want)
	}
}
