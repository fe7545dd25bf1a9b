package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// sensorSteps adds our sensor to those that each host runs, or brings its path up to date.
func (s Setup) sensorSteps(at site) (steps []plan.Step) {
	for _, h := range at.hosts {
		if list := s.wantedSensors(at, h); list != "" {
			steps = append(steps,
				s.configStep(fmt.Sprintf("on %s, set load_sensor %s", h.name, list), h, h.local.With("load_sensor", list)))
		}
	}
	return append(steps, s.removeSensorSteps(at.global, at.leftOut, nil)...)
}

// wantedSensors is a host's load_sensor with ours in it. It is empty if that needs no change.
func (s Setup) wantedSensors(at site, h execHost) string {
	path, running := s.Tree.Libexec("loadsensor"), h.sensors(at.global)
	if slices.Contains(running, path) {
		return ""
	}
	return strings.Join(append(slices.DeleteFunc(running, isOurSensor), path), ",")
}

// removeSensorSteps takes our sensor out of each host's own configuration, and leaves the rest.
// reportTimes holds, by host, a load_report_time to put back.
func (s Setup) removeSensorSteps(global client.Settings, hosts []execHost, reportTimes map[string]string) (steps []plan.Step) {
	for _, h := range hosts {
		running := parseList(h.local.Get("load_sensor"))
		if !slices.ContainsFunc(running, isOurSensor) {
			continue
		}
		running = slices.DeleteFunc(running, isOurSensor)
		list := cmp.Or(strings.Join(running, ","), "none")
		if slices.Equal(running, parseList(global.Get("load_sensor"))) {
			list = ""
		}
		what := "on " + h.name + ", stop the sensor"
		if was, changed := reportTimes[h.name]; changed {
			h.local = h.local.With("load_report_time", was)
		}
		if local := h.local.With("load_sensor", list); len(local) > 0 {
			steps = append(steps, s.configStep(what, h, local))
		} else {
			steps = append(steps, qconfStep(s.Client, what, "-dconf", h.name))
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

// notReady names the hosts that are up, but whose GPUs are not known.
func notReady(hosts []execHost) error {
	var problems string
	for _, h := range hosts {
		if h.report.up && h.report.Problem != "" {
			problems += "\n  " + h.name + ": " + text.Plain(h.report.Problem)
		}
	}
	if problems == "" {
		return nil
	}
	return errors.New("some hosts could not start a job under the hooks; install gpulease there at the same path as here, " +
		"and run gpulease doctor there" + problems)
}

// launcherStep keeps the hook lines from starting with an earlier release's launcher, which is a shell script.
func (s Setup) launcherStep(at site) plan.Step {
	old := hostNames(at.hosts)
	return s.pollStep("see that every host has this release's launcher", at, func(ctx context.Context) (pending, err error) {
		r := &reader{ctx: ctx, client: s.Client}
		old = hostNames(slices.DeleteFunc(r.hosts(old), func(h execHost) bool { return !h.hasOldLauncher(at.names) }))
		if len(old) > 0 {
			pending = fmt.Errorf("an earlier release runs on %s; install this one there first", strings.Join(old, ", "))
		}
		return pending, r.err
	})
}

// reportStep updates the reports of at's hosts until all are ready.
func (s Setup) reportStep(at site) plan.Step {
	return s.pollStep("wait for the sensors to report", at, func(ctx context.Context) (pending, err error) {
		loads, err := readLoads(ctx, s.Client, at.names, nil)
		if err != nil {
			return nil, err
		}
		for i, h := range at.hosts {
			at.hosts[i].report = at.judge(h, loads[h.name])
		}
		return notReady(at.hosts), nil
	})
}

func (s Setup) pollStep(what string, at site, check func(context.Context) (pending, err error)) plan.Step {
	return plan.Step{What: fmt.Sprintf("%s, for up to %v", what, s.patience(at)), Do: func(ctx context.Context) error {
		return s.poll(ctx, at, check)
	}}
}

// poll repeats check until nothing is pending, for as long as the hosts' reports may need.
func (s Setup) poll(ctx context.Context, at site, check func(context.Context) (pending, err error)) error {
	pause := min(max(at.slowestReport()/10, 250*time.Millisecond), 3*time.Second)
	for deadline := time.Now().Add(s.patience(at)); ; time.Sleep(pause) {
		pending, err := check(ctx)
		if err != nil || pending == nil || time.Now().After(deadline) {
			return cmp.Or(err, pending)
		}
	}
}

// patience allows for one report that brings the new configuration, one that starts the sensor, and one that carries its values.
func (s Setup) patience(at site) time.Duration {
	return 4*at.slowestReport() + s.Config.Probe.Timeout.Duration + 30*time.Second
}

func (at site) slowestReport() (slowest time.Duration) {
	for _, h := range at.hosts {
		slowest = max(slowest, reportTime(h.configured(at.global, "load_report_time")))
	}
	return slowest
}

func hostNames(hosts []execHost) (names []string) {
	for _, h := range hosts {
		names = append(names, h.name)
	}
	return names
}
