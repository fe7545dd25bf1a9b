package sge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Setup is one run of `gpulease setup sge`.
type Setup struct {
	Client Client
	Tree   install.Tree
	Config config.Config
	Runner *plan.Runner
	Queues []string
	// Per is "job" or "slot". If empty, an existing consumable stays as it is, and a new one is per job.
	Per string
	// Replace takes the place of the queues' prolog and epilog instead of chaining them.
	Replace bool
}

func (s Setup) read(ctx context.Context) (site, error) {
	if strings.ContainsAny(s.Tree.Prefix, " \t\n,[]=$@\"'\\;&|<>()*?`") {
		return site{}, fmt.Errorf("a queue's settings cannot hold the path %q; install gpulease where the path has no space or punctuation", s.Tree.Prefix)
	}
	all, err := s.Client.queues(ctx)
	if err != nil {
		return site{}, err
	}
	return s.Client.readSite(ctx, all, s.Queues)
}

// Install plans, and perhaps takes, the steps after which GPU jobs can run. Their order lets
// no job start without its hooks, and no hook be set before every host can run it.
func (s Setup) Install(ctx context.Context) error {
	at, err := s.read(ctx)
	if err != nil {
		return err
	}
	n := complexNames(s.Config.Resource)
	wanted, changed, err := wantedComplexes(at.complexes, n, s.Per)
	if err != nil {
		return err
	}
	resource := wanted.find(n.gpu)
	hooks, err := s.hookSteps(at, resource.byDefault())
	if err != nil {
		return err
	}
	if s.Runner.Apply {
		if err := s.remember(at, n); err != nil {
			s.Runner.Note(fmt.Sprintf("--undo will leave the complexes in place, since their present state cannot be saved: %v", err))
		}
	}

	var steps []plan.Step
	if len(changed) > 0 {
		steps = append(steps, s.complexStep("define the complexes", changed, wanted))
	}
	// A load value with no capacity beside it would let any number of jobs start.
	mapped := resource[columnType] == "RSMAP"
	closed := map[string][]string{}
	for i, host := range at.hosts {
		if host.capacities.get(n.gpu) == "" && !mapped {
			closed["0"] = append(closed["0"], host.name)
			at.hosts[i].capacities = host.capacities.with(n.gpu, "0")
		}
	}
	steps = append(steps, s.capacitySteps("offer no GPU, until their sensors report, on", n, closed)...)
	sensorSteps := s.sensorSteps(at)
	if err := s.Runner.Run(ctx, append(steps, sensorSteps...)...); err != nil {
		return err
	}

	reports := s.reports(at, n, func(h execHost) settings { return h.load })
	if len(sensorSteps) > 0 || len(unready(reports)) > 0 {
		if err := s.Runner.Run(ctx, s.rereadStep()); err != nil {
			return err
		}
		if reports, err = s.awaitSensors(ctx, at, n); err != nil {
			return err
		}
	}
	if len(hooks) > 0 {
		hooks = slices.Insert(hooks, 0, s.launcherStep(at, n))
	}
	if err := s.Runner.Run(ctx, hooks...); err != nil {
		return err
	}
	if reports == nil {
		err = s.Runner.Run(ctx, plan.Step{What: "set each host's complex_values to the number of GPUs that its sensor finds"})
	} else if !mapped {
		err = s.Runner.Run(ctx, s.capacitySteps("offer the GPUs found on", n, s.capacities(at, n, reports))...)
	}
	if err != nil {
		return err
	}
	s.finish(n, resource, reports)
	return nil
}

func (s Setup) finish(n names, resource complexEntry, reports []hostReport) {
	total := 0
	for _, r := range reports {
		if total += r.total; !r.up {
			s.Runner.Note(fmt.Sprintf("%s is down; see that gpulease is installed there, and run this again when it is back", r.Name))
		}
	}
	if resource.consumption() == perSlot {
		s.Runner.Note(fmt.Sprintf("%s is booked per slot: -l %[1]s=2 -pe smp 4 takes 8 GPUs", n.gpu))
	}
	if reports != nil && total == 0 {
		s.Runner.Note("no host has a GPU; run gpulease doctor on one that should")
	}
	s.Runner.Finish(fmt.Sprintf("%s can be had with qsub -l %s=1.", text.Count(total, "GPU"), n.gpu))
}

// wantedComplexes adds what is missing, and lists the lines that it changed.
func wantedComplexes(have complexes, n names, per string) (wanted complexes, changed []string, err error) {
	how := cmp.Or(map[string]consumption{"job": perJob, "slot": perSlot}[per], have.find(n.gpu).consumption(), perJob)
	wanted = have
	for _, entry := range n.definitions(how) {
		name, old := entry[columnName], have.find(entry[columnName])
		switch {
		case old != nil && !compatibleTypes(old[columnType], entry[columnType]):
			return nil, nil, fmt.Errorf("the complex %s exists with type %s, and gpulease needs %s; rename it, or set another resource in the configuration",
				name, old[columnType], entry[columnType])
		case old != nil && (name != n.gpu || old.consumption() == how):
			continue
		case old != nil:
			relation := entry[columnRelation]
			entry = slices.Clone(old)
			entry[columnConsumable], entry[columnRelation] = how.String(), relation
		case len(have) > 0:
			entry = append(entry, have[0][columnCount:]...) // a later product's columns, as an ordinary complex has them
		}
		wanted, changed = wanted.with(name, entry), append(changed, entry.String())
	}
	return wanted, changed, nil
}

func compatibleTypes(have, want string) bool {
	counts, words := []string{"INT", "DOUBLE", "RSMAP"}, []string{"STRING", "CSTRING", "RESTRING"}
	return have == want || slices.Contains(counts, have) && slices.Contains(counts, want) ||
		slices.Contains(words, have) && slices.Contains(words, want)
}

func (s Setup) complexStep(what string, lines []string, wanted complexes) plan.Step {
	return plan.Step{What: what, Command: strings.Join(append([]string{"qconf -mc"}, lines...), "\n  "), Do: func(ctx context.Context) error {
		return s.Client.load(ctx, "-Mc", "complexes", wanted.String())
	}}
}

// sensorSteps adds our sensor to those that each host runs, or brings its path up to date.
func (s Setup) sensorSteps(at site) (steps []plan.Step) {
	path := s.Tree.Libexec("loadsensor")
	for _, host := range at.hosts {
		if running := sensors(host.effective(at.global, "load_sensor")); !slices.Contains(running, path) {
			list := strings.Join(append(slices.DeleteFunc(running, isOurSensor), path), ",")
			steps = append(steps, s.configStep(fmt.Sprintf("on %s, set load_sensor %s", host.name, list), host, host.local.with("load_sensor", list)))
		}
	}
	return steps
}

// configStep replaces a host's whole configuration, which is the only way to change a line of it.
func (s Setup) configStep(what string, host execHost, local settings) plan.Step {
	option := "-Mconf"
	if host.local == nil {
		option = "-Aconf"
	}
	return plan.Step{What: what, Command: "qconf " + strings.ToLower(option) + " " + host.name, Do: func(ctx context.Context) error {
		return s.Client.load(ctx, option, host.name, local.String())
	}}
}

// rereadStep is needed because an execd never hears of a host configuration that was
// added after it started. It fetches both again when the global one has a new version.
func (s Setup) rereadStep() plan.Step {
	return plan.Step{
		What: "save the global configuration unchanged, so that the execds read their own", Command: "qconf -mconf global",
		Do: func(ctx context.Context) error {
			global, err := s.Client.Run(ctx, "qconf", "-sconf", "global")
			if err != nil {
				return err
			}
			return s.Client.load(ctx, "-Mconf", "global", string(global))
		},
	}
}

// capacities groups the hosts whose capacity must change by its new value.
func (s Setup) capacities(at site, n names, reports []hostReport) map[string][]string {
	groups := map[string][]string{}
	for i, host := range at.hosts {
		if total := strconv.Itoa(reports[i].total); reports[i].reporting && host.capacities.get(n.gpu) != total {
			groups[total] = append(groups[total], host.name)
		}
	}
	return groups
}

func (s Setup) capacitySteps(what string, n names, groups map[string][]string) (steps []plan.Step) {
	for _, value := range slices.Sorted(maps.Keys(groups)) {
		args := append([]string{"-mattr", "exechost", "complex_values", n.gpu + "=" + value}, groups[value]...)
		steps = append(steps, s.Client.change(what+" "+text.Count(len(groups[value]), "host"), args...))
	}
	return steps
}

func (s Setup) reports(at site, n names, load func(execHost) settings) (reports []hostReport) {
	for _, host := range at.hosts {
		reports = append(reports, readReport(host.name, load(host), n, reportTime(host.effective(at.global, "load_report_time")), time.Now()))
	}
	return reports
}

// unready names the hosts that are up, but whose GPUs are not known.
func unready(reports []hostReport) (problems []string) {
	for _, r := range reports {
		if r.up && r.Problem != "" {
			problems = append(problems, r.Name+": "+text.Plain(r.Problem))
		}
	}
	return problems
}

// awaitSensors returns nil reports when the plan is only printed.
func (s Setup) awaitSensors(ctx context.Context, at site, n names) (reports []hostReport, err error) {
	err = s.Runner.Run(ctx, s.waitStep("report", at, n, func(latest []hostReport) error {
		if reports = latest; len(unready(reports)) > 0 {
			return errors.New("some hosts are not ready; is gpulease installed in " + s.Tree.Prefix + " there?\n  " + strings.Join(unready(reports), "\n  "))
		}
		return nil
	}))
	return reports, err
}

// launcherStep keeps the hook lines from starting with an earlier release's launcher, which is a shell script.
func (s Setup) launcherStep(at site, n names) plan.Step {
	var hostNames []string
	for _, host := range at.hosts {
		hostNames = append(hostNames, host.name)
	}
	return s.pollStep("see that every host has this release's launcher", at, func(ctx context.Context) (pending, err error) {
		hosts, err := s.Client.execHosts(ctx, hostNames)
		hostNames = nil
		for _, host := range hosts {
			if hasOldLauncher(host, n) {
				hostNames = append(hostNames, host.name)
				pending = fmt.Errorf("an earlier release runs on %s; install this one there first", strings.Join(hostNames, ", "))
			}
		}
		return pending, err
	})
}

// waitStep reads the hosts' reports until check has no more to say against them.
func (s Setup) waitStep(until string, at site, n names, check func([]hostReport) error) plan.Step {
	return s.pollStep("wait for the sensors to "+until, at, func(ctx context.Context) (pending, err error) {
		loads, err := s.Client.loads(ctx, n)
		if err != nil {
			return nil, err
		}
		return check(s.reports(at, n, func(h execHost) settings { return loads[h.name] })), nil
	})
}

// pollStep repeats check until nothing is pending, for as long as the hosts' reports may need.
func (s Setup) pollStep(what string, at site, check func(context.Context) (pending, err error)) plan.Step {
	var slowest time.Duration
	for _, host := range at.hosts {
		slowest = max(slowest, reportTime(host.effective(at.global, "load_report_time")))
	}
	// One report brings the new configuration, one starts the sensor, and one carries its values.
	patience := 4*slowest + s.Config.Probe.Timeout.Duration + 30*time.Second
	return plan.Step{What: fmt.Sprintf("%s, for up to %v", what, patience), Do: func(ctx context.Context) error {
		for deadline := time.Now().Add(patience); ; time.Sleep(min(max(slowest/10, 250*time.Millisecond), 3*time.Second)) {
			pending, err := check(ctx)
			if err != nil || pending == nil || time.Now().After(deadline) {
				return cmp.Or(err, pending)
			}
		}
	}}
}
