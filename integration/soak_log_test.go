package integration

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/usage"
)

// soakLog is what happened in a soak, as the test, the jobs and the qmaster saw it. Only the records are gpulease's word.
type soakLog struct {
	span
	cards []soakCard
	jobs  []soakJob
	kept  []keptCard
	// harmed says, by job, what was done to its shepherd, launcher or execd.
	harmed map[string]string

	runs        []soakRun
	records     []usage.Record
	sentBack    map[string][]string // the hosts, by job
	queueErrors []string            // the job that caused each
}

type span struct{ from, to time.Time }

func (s span) has(t time.Time) bool { return !t.Before(s.from) && t.Before(s.to) }

type soakCard struct {
	host  string
	index int
}

// soakUnit is a whole card, whose layout is 0, or a slice.
type soakUnit struct {
	soakCard
	id     string
	layout int
}

// parseUnit reads GPU-HOST-INDEX or MIG-HOST-INDEX-LAYOUT-SLICE.
func parseUnit(id string) soakUnit {
	u := soakUnit{id: id}
	_, _ = fmt.Sscan(strings.ReplaceAll(id, "-", " "), new(string), &u.host, &u.index, &u.layout)
	return u
}

type soakJob struct {
	id        string // JOB.TASK
	count     int
	shareMiB  int
	submitted time.Time
}

// soakRun is one run of a job or a command. If it was killed, its span is only its start.
type soakRun struct {
	span
	who      string
	units    []soakUnit
	finished bool
}

type keptFor int

const (
	forShares keptFor = iota
	forSlices
	forReservation
	forNobody
)

// keptCard is a time in which a card was not there for every job.
type keptCard struct {
	soakCard
	span
	why keptFor
}

// runScript is Work, between two lines in the file "runs".
const runScript = `#!/bin/bash
umask 0
note() { echo "$1 ${EPOCHREALTIME/./} ${JOB_ID:-pid$$}.1 $$ $GPULEASE_UUIDS" >>%s; }
note start
. %s
note end
`

func parseRuns(text string) (runs []soakRun) {
	open := map[string]int{}
	for line := range strings.Lines(text) {
		f := strings.Fields(line)
		micros, _ := strconv.ParseInt(f[1], 10, 64)
		at, process := time.UnixMicro(micros), f[2]+" "+f[3]
		if f[0] == "end" {
			runs[open[process]].to, runs[open[process]].finished = at, true
			continue
		}
		r := soakRun{span: span{at, at}, who: f[2]}
		for id := range strings.FieldsFuncSeq(strings.Join(f[4:], ","), func(r rune) bool { return r == ',' }) {
			r.units = append(r.units, parseUnit(id))
		}
		open[process], runs = len(runs), append(runs, r)
	}
	return runs
}

// parseMessages reads the qmaster's log.
func parseMessages(text string) (sentBack map[string][]string, queueErrors []string) {
	sentBack = map[string][]string{}
	for _, match := range regexp.MustCompile(`job (\d+\.1) failed on host (\w+) rescheduling`).FindAllStringSubmatch(text, -1) {
		sentBack[match[1]] = append(sentBack[match[1]], match[2])
	}
	for _, match := range regexp.MustCompile(`marked QERROR as result of job (\d+)`).FindAllStringSubmatch(text, -1) {
		queueErrors = append(queueErrors, match[1]+".1")
	}
	return sentBack, queueErrors
}

// readLog adds what the cluster has written to what the test has noted.
func (s *soak) readLog() soakLog {
	l, messages := s.log, s.Read("cell/spool/qmaster/messages")
	l.to, l.runs = time.Now(), parseRuns(s.Read("out/runs"))
	l.sentBack, l.queueErrors = parseMessages(messages)
	for _, host := range s.Hosts {
		for line := range strings.Lines(s.Read("data", "usage-"+host+".jsonl")) {
			var r usage.Record
			if json.Unmarshal([]byte(line), &r) == nil { // a killed writer may leave half a line
				l.records = append(l.records, r)
			}
		}
	}
	// A restarted execd may give a new job the group of an older one, whose shepherd then kills both.
	killed := regexp.MustCompile(`(?m)^(.{19}).* job (\d+\.1) failed on host (\w+) .* died through signal KILL`)
	for _, match := range killed.FindAllStringSubmatch(messages, -1) {
		when, err := time.ParseInLocation("01/02/2006 15:04:05", match[1], time.Local)
		s.Check(err)
		if slices.ContainsFunc(s.restarts[match[3]], func(t time.Time) bool { return span{t.Add(-time.Second), t.Add(time.Minute)}.has(when) }) {
			s.harm("execd killed", match[2])
		}
	}
	return l
}
