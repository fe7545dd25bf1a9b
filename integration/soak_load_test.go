package integration

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"
)

// mostWaiting keeps every host busy, and the scheduler's cycle short.
const mostWaiting = 60

// nestedScript is a job whose GPUs go to three qwraps inside it.
const nestedScript = `#!/bin/bash
for _ in 1 2 3; do qwrap --timeout 10s env JOB_ID= %[1]s 0.2 & done
wait
GPULEASE_UUIDS= exec %[1]s
`

// submission is a job, with the end of its qsub line.
type submission struct {
	soakJob
	command string
}

// draw makes a job. An earlier release knows no shares.
func (s *soak) draw(random *rand.Rand, upgraded bool) submission {
	j := submission{soakJob{count: []int{0, 1, 1, 1, 1, 1, 1, 2, 2, 3}[random.IntN(10)]}, fmt.Sprintf("%s 0.%d", s.run, random.IntN(10))}
	switch kind := random.IntN(25); {
	case kind < 5 && upgraded:
		j.count, j.shareMiB = 1, []int{512, 1024, 1500, 3072}[random.IntN(4)]
	case kind == 5:
		j.count, j.command = 2, s.Path("nested")
	case kind == 6:
		j.command = s.run + " 3" // it meets more changes
	}
	return j
}

// submit sends jobs as alice or as bob, in turn.
func (s *soak) submit(jobs ...submission) {
	var lines strings.Builder
	for _, j := range jobs {
		request := fmt.Sprint("gpu=", j.count)
		if j.shareMiB > 0 {
			request = fmt.Sprintf("gpu_share=%dM", j.shareMiB)
		}
		fmt.Fprintf(&lines, "qsub -terse -r y -j y -o %s -l %s %s\n", s.Path("out/job-logs"), request, j.command)
	}
	s.count["submissions"]++
	ids := strings.Fields(s.Root().As([]string{"alice", "bob"}[s.count["submissions"]%2]).MustSh(lines.String()))
	if len(ids) != len(jobs) {
		s.T.Fatalf("qsub has answered %v to %d jobs", ids, len(jobs))
	}
	for i, j := range jobs {
		j.id, j.submitted = ids[i]+".1", time.Now()
		s.log.jobs = append(s.log.jobs, j.soakJob)
	}
}

// topUp submits more jobs once the queue has room for them. The seed fixes their sizes and lengths.
func (s *soak) topUp(count int, upgraded bool) {
	var jobs []submission
	for range min(count, *soakJobs-len(s.log.jobs)) {
		jobs = append(jobs, s.draw(s.sizes, upgraded))
	}
	s.Await("room in the queue", func() bool { return strings.Count(s.tend(), "qw ")+len(jobs) <= mostWaiting })
	s.submit(jobs...)
}

// wrapUntilStopped keeps a user on each host running commands through qwrap, of each form in turn.
// An earlier release refuses the forms that it does not know.
func (s *soak) wrapUntilStopped() {
	const forms = `run=%s
	wrap() { qwrap --timeout 5s "$@"; }
	plain() { wrap $run 0.3; }
	share() { wrap --memory 1G $run 0.5 & wrap --memory 2G $run 0.5; wait; }
	nested() { wrap -n 2 sh -c "for n in 1 2 3; do qwrap --timeout 5s $run 0.2 & done; wait"; }
	outliving() { wrap sh -c "qwrap --timeout 5s $run 1.5 & sleep 0.3" | cat; }
	detached() { qwrap --wait "$(wrap --detach $run 0.5)"; }
	while :; do
		for form in plain share nested outliving detached; do
			[[ ! -e %s ]] || exit 0
			$form >/dev/null 2>&1 && echo $form
			sleep 1.5
		done
	done`
	for _, host := range s.Hosts {
		s.background.Go(func() {
			out, _ := s.On(host).As("bob").Sh(fmt.Sprintf(forms, s.run, s.Path("out/stop")))
			for form := range strings.FieldsSeq(out) {
				s.countLater("qwrap: " + form)
			}
		})
	}
}

// fill has jobs take every GPU at once, so that none is lost unseen behind the others.
func (s *soak) fill() {
	hold := submission{soakJob{count: 1}, s.run + " until filled"}
	var jobs []submission
	for range len(s.log.cards) - len(s.Hosts) + 1 { // less the cards for shares, and with one that is split in two
		jobs = append(jobs, hold)
	}
	hold.shareMiB = 3072
	for range s.Hosts {
		jobs = append(jobs, hold)
	}
	before := len(s.Starts(""))
	s.submit(jobs...)
	s.Await("jobs to get every GPU", func() bool { s.tend(); return len(s.Starts("")) >= before+len(jobs) })
	s.Signal("filled")
}
