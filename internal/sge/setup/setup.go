// Package setup sets Grid Engine up, undoes that, checks it, and reads the cluster's view.
//
// Set-up and doctor share one survey of the site, and one review of what it found.
package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Setup is one run of `gpulease setup sge`.
type Setup struct {
	Client client.Client
	Tree   install.Tree
	Config config.Config
	Runner *plan.Runner
	Queues []string
	// Per is "job" or "slot". If empty, an existing consumable stays as it is, and a new one is per job.
	Per string
	// Replace takes the place of the queues' prolog and epilog instead of chaining them.
	Replace bool
	// Force goes ahead where the review would refuse.
	Force bool
}

func (s Setup) survey(ctx context.Context) (site, error) {
	if strings.ContainsAny(s.Tree.Prefix, " \t\n,[]=$@\"'\\;&|<>()*?`") {
		return site{}, fmt.Errorf("a queue's settings cannot hold the path %q; "+
			"install gpulease where the path has no space or punctuation", s.Tree.Prefix)
	}
	at, err := survey(ctx, s.Client, s.Tree, s.Config.Resource, func(q queue) bool { return slices.Contains(s.Queues, q.name) })
	if err != nil {
		return at, err
	}
	return at, checkQueueNames(at, s.Queues)
}

func (s Setup) refusal(f findings) error {
	if s.Force {
		return nil
	}
	return f.refusal()
}

func (s Setup) note(all findings) {
	for _, f := range all {
		s.Runner.Note(fmt.Sprintf("%s: %s. Fix: %s", f.topic(), f.text, f.fullFix()))
	}
}

// Install plans, and perhaps takes, the steps after which GPU jobs can run. Their order lets
// no job start without its hooks, and no hook be set before every host can run it.
//
// The site is reviewed twice: before any change, and when the sensors have found the GPUs.
// at stays the site as it was, with only its reports brought up to date.
func (s Setup) Install(ctx context.Context) error {
	at, err := s.survey(ctx)
	if err != nil {
		return err
	}
	jobs, err := s.Client.Jobs(ctx)
	if err != nil {
		return err
	}
	complexes, changed := wantedComplexes(at.complexes, at.names, s.Per)
	resource := complexes.Find(at.names.GPU)
	ofJobs := reviewJobs(at, jobs, resource)
	if err := s.refusal(append(review(at, s.Replace), ofJobs...)); err != nil {
		return fmt.Errorf("nothing is changed, since %w", err)
	}

	closed := closedHosts(at)
	s.remember(at, complexes, closed)
	var steps []plan.Step
	if len(changed) > 0 {
		steps = append(steps, s.complexStep("define the complexes", changed, complexes))
	}
	sensorSteps := s.sensorSteps(at)
	steps = slices.Concat(steps, s.capacitySteps("offer no GPU, until their sensors report, on", at.names, closed), sensorSteps)
	mustWait := len(sensorSteps) > 0 || notReady(at.hosts) != nil
	if mustWait {
		steps = append(steps, s.rereadStep())
	}
	if err := s.Runner.Run(ctx, steps...); err != nil {
		return err
	}
	if mustWait {
		err = s.Runner.Run(ctx, s.reportStep(at))
		err = cmp.Or(errors.Unwrap(err), err) // the runner adds that the steps stand, but they will not
	}
	found := append(review(at, s.Replace), ofJobs...)
	if err := errors.Join(err, s.refusal(found)); err != nil {
		return s.rollBack(ctx, err)
	}

	steps = nil
	for _, q := range at.chosenQueues() {
		steps = append(steps, s.hookSteps(at, q, resource.ByDefault())...)
	}
	if len(steps) > 0 {
		steps = slices.Insert(steps, 0, s.launcherStep(at))
	}
	capacities := wantedCapacities(at, closed)
	complexes, changed = withKindComplexes(complexes, at)
	s.remember(at, complexes, capacities)
	if len(changed) > 0 {
		steps = append(steps, s.complexStep("define the complexes for the kinds found", changed, complexes))
	}
	steps = slices.Concat(steps, s.kindSteps(at, complexes), s.jsvSteps(at.jsv))
	steps = append(steps, s.capacitySteps("offer the GPUs found on", at.names, capacities)...)
	countsKnown := s.Runner.Apply || !mustWait
	if !countsKnown {
		steps = append(steps, plan.Step{What: "check the site against the GPUs that the sensors find"})
		if !at.isMapped() {
			steps[len(steps)-1].What += ", and set the hosts' complex_values to their number"
		}
	}
	if err := s.Runner.Run(ctx, steps...); err != nil {
		return err
	}
	s.note(found)
	s.finish(at, resource, countsKnown)
	return nil
}

func (s Setup) finish(at site, resource client.ComplexEntry, countsKnown bool) {
	name, total := at.names.GPU, 0
	for _, h := range at.hosts {
		if at.isMapped() {
			total += min(h.report.total, int(amount(h.capacities.Get(name))))
		} else {
			total += h.report.total
		}
		if !h.report.up {
			s.Runner.Note(h.name + " is down, so it gets no new hooks; see that gpulease is installed there, " +
				"and run this again when it is back")
		}
	}
	if len(at.leftOut) > 0 {
		s.Runner.Note(leftOutRemark(at))
	}
	if resource.Consumption() == client.PerSlot {
		s.Runner.Note(fmt.Sprintf("%s is booked per slot: -l %[1]s=2 -pe smp 4 takes 8 GPUs", name))
	}
	if countsKnown && total == 0 {
		s.Runner.Note("no host offers a GPU; run gpulease doctor on one that should")
	}
	s.Runner.Finish(fmt.Sprintf("%s can be had with qsub -l %s=1.", text.Count(total, "GPU"), name))
}

// closedHosts gives the capacity 0 to the hosts that count no GPUs yet.
// A load value with no capacity beside it would let any number of jobs start.
func closedHosts(at site) map[string]string {
	closed := map[string]string{}
	for _, h := range at.hosts {
		if !h.counts(at.names.GPU) {
			closed[h.name] = "0"
		}
	}
	return closed
}

// wantedCapacities lists, by host, the capacities that must change to the number of GPUs.
func wantedCapacities(at site, closed map[string]string) map[string]string {
	wanted := map[string]string{}
	for _, h := range at.hosts {
		have := cmp.Or(closed[h.name], h.capacities.Get(at.names.GPU))
		if h.report.reporting && at.needsCapacity(h) && (have == "" || amount(have) != float64(h.report.total)) {
			wanted[h.name] = strconv.Itoa(h.report.total)
		}
	}
	return wanted
}

// needsCapacity reports whether set-up keeps a host's capacity at the number of its GPUs.
func (at site) needsCapacity(h execHost) bool {
	return !at.isMapped() && !at.preempts(h)
}

// capacitySteps sets the hosts' capacities, with one step for each value.
func (s Setup) capacitySteps(what string, n client.Names, byHost map[string]string) []plan.Step {
	hosts := map[string][]string{}
	for _, host := range slices.Sorted(maps.Keys(byHost)) {
		hosts[n.GPU+"="+byHost[host]] = append(hosts[n.GPU+"="+byHost[host]], host)
	}
	return s.valueSteps(what, "-mattr", hosts)
}
