// Package setup sets Grid Engine up, undoes that, checks it, and reads the cluster's view.
package setup

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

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
}

func (s Setup) read(ctx context.Context) (site, error) {
	if strings.ContainsAny(s.Tree.Prefix, " \t\n,[]=$@\"'\\;&|<>()*?`") {
		return site{}, fmt.Errorf("a queue's settings cannot hold the path %q; install gpulease where the path has no space or punctuation", s.Tree.Prefix)
	}
	all, err := readQueues(ctx, s.Client)
	if err != nil {
		return site{}, err
	}
	return readSite(ctx, s.Client, all, s.Queues)
}

// Install plans, and perhaps takes, the steps after which GPU jobs can run. Their order lets
// no job start without its hooks, and no hook be set before every host can run it.
func (s Setup) Install(ctx context.Context) error {
	at, err := s.read(ctx)
	if err != nil {
		return err
	}
	n := client.ComplexNames(s.Config.Resource)
	wanted, changed, err := wantedComplexes(at.complexes, n, s.Per)
	if err != nil {
		return err
	}
	resource := wanted.Find(n.GPU)
	hooks, err := s.hookSteps(at, resource.ByDefault())
	if err != nil {
		return err
	}
	if s.Runner.Apply {
		if err := s.saveUndoRecord(at, n); err != nil {
			s.Runner.Note(fmt.Sprintf("--undo will leave the complexes in place, since their present state cannot be saved: %v", err))
		}
	}

	var steps []plan.Step
	if len(changed) > 0 {
		steps = append(steps, s.complexStep("define the complexes", changed, wanted))
	}
	// A load value with no capacity beside it would let any number of jobs start.
	mapped := resource[client.ColumnType] == "RSMAP"
	closed := map[string][]string{}
	for i, host := range at.hosts {
		if host.capacities.Get(n.GPU) == "" && !mapped {
			closed["0"] = append(closed["0"], host.name)
			at.hosts[i].capacities = host.capacities.With(n.GPU, "0")
		}
	}
	steps = append(steps, s.capacitySteps("offer no GPU, until their sensors report, on", n, closed)...)
	sensorSteps := s.sensorSteps(at)
	if err := s.Runner.Run(ctx, append(steps, sensorSteps...)...); err != nil {
		return err
	}

	reports := s.reports(at, n, func(h execHost) client.Settings { return h.load })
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

func (s Setup) finish(n client.Names, resource client.ComplexEntry, reports []hostReport) {
	total := 0
	for _, r := range reports {
		if total += r.total; !r.up {
			s.Runner.Note(fmt.Sprintf("%s is down; see that gpulease is installed there, and run this again when it is back", r.Name))
		}
	}
	if resource.Consumption() == client.PerSlot {
		s.Runner.Note(fmt.Sprintf("%s is booked per slot: -l %[1]s=2 -pe smp 4 takes 8 GPUs", n.GPU))
	}
	if reports != nil && total == 0 {
		s.Runner.Note("no host has a GPU; run gpulease doctor on one that should")
	}
	s.Runner.Finish(fmt.Sprintf("%s can be had with qsub -l %s=1.", text.Count(total, "GPU"), n.GPU))
}

// wantedComplexes adds what is missing, and lists the lines that it changed.
func wantedComplexes(have client.Complexes, n client.Names, per string) (wanted client.Complexes, changed []string, err error) {
	how := cmp.Or(map[string]client.Consumption{"job": client.PerJob, "slot": client.PerSlot}[per], have.Find(n.GPU).Consumption(), client.PerJob)
	wanted = have
	for _, entry := range n.Definitions(how) {
		name, old := entry[client.ColumnName], have.Find(entry[client.ColumnName])
		switch {
		case old != nil && !compatibleTypes(old[client.ColumnType], entry[client.ColumnType]):
			return nil, nil, fmt.Errorf("the complex %s exists with type %s, and gpulease needs %s; rename it, or set another resource in the configuration",
				name, old[client.ColumnType], entry[client.ColumnType])
		case old != nil && (name != n.GPU || old.Consumption() == how):
			continue
		case old != nil:
			relation := entry[client.ColumnRelation]
			entry = slices.Clone(old)
			entry[client.ColumnConsumable], entry[client.ColumnRelation] = how.String(), relation
		case len(have) > 0:
			entry = append(entry, have[0][client.ColumnCount:]...) // a later product's columns, as an ordinary complex has them
		}
		wanted, changed = wanted.With(name, entry), append(changed, entry.String())
	}
	return wanted, changed, nil
}

func compatibleTypes(have, want string) bool {
	counts, words := []string{"INT", "DOUBLE", "RSMAP"}, []string{"STRING", "CSTRING", "RESTRING"}
	return have == want || slices.Contains(counts, have) && slices.Contains(counts, want) ||
		slices.Contains(words, have) && slices.Contains(words, want)
}

func (s Setup) complexStep(what string, lines []string, wanted client.Complexes) plan.Step {
	return plan.Step{What: what, Command: strings.Join(append([]string{"qconf -mc"}, lines...), "\n  "), Do: func(ctx context.Context) error {
		return loadFile(ctx, s.Client, "-Mc", "complexes", wanted.String())
	}}
}

// sensorSteps adds our sensor to those that each host runs, or brings its path up to date.
func (s Setup) sensorSteps(at site) (steps []plan.Step) {
	path := s.Tree.Libexec("loadsensor")
	for _, host := range at.hosts {
		if running := sensors(host.effective(at.global, "load_sensor")); !slices.Contains(running, path) {
			list := strings.Join(append(slices.DeleteFunc(running, isOurSensor), path), ",")
			steps = append(steps, s.configStep(fmt.Sprintf("on %s, set load_sensor %s", host.name, list), host, host.local.With("load_sensor", list)))
		}
	}
	return steps
}

// configStep replaces a host's whole configuration, which is the only way to change a line of it.
func (s Setup) configStep(what string, host execHost, local client.Settings) plan.Step {
	option := "-Mconf"
	if host.local == nil {
		option = "-Aconf"
	}
	return plan.Step{What: what, Command: "qconf " + strings.ToLower(option) + " " + host.name, Do: func(ctx context.Context) error {
		return loadFile(ctx, s.Client, option, host.name, local.String())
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
			return loadFile(ctx, s.Client, "-Mconf", "global", string(global))
		},
	}
}

// capacities groups the hosts whose capacity must change by its new value.
func (s Setup) capacities(at site, n client.Names, reports []hostReport) map[string][]string {
	groups := map[string][]string{}
	for i, host := range at.hosts {
		if total := strconv.Itoa(reports[i].total); reports[i].reporting && host.capacities.Get(n.GPU) != total {
			groups[total] = append(groups[total], host.name)
		}
	}
	return groups
}

func (s Setup) capacitySteps(what string, n client.Names, groups map[string][]string) (steps []plan.Step) {
	for _, value := range slices.Sorted(maps.Keys(groups)) {
		args := append([]string{"-mattr", "exechost", "complex_values", n.GPU + "=" + value}, groups[value]...)
		steps = append(steps, qconfStep(s.Client, what+" "+text.Count(len(groups[value]), "host"), args...))
	}
	return steps
}

func (s Setup) reports(at site, n client.Names, load func(execHost) client.Settings) (reports []hostReport) {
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
