package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
)

// awaitSensors returns nil reports when the plan is only printed.
func (s Setup) awaitSensors(ctx context.Context, at site, n client.Names) (reports []hostReport, err error) {
	err = s.Runner.Run(ctx, s.waitStep("report", at, n, func(latest []hostReport) error {
		if reports = latest; len(unready(reports)) > 0 {
			return errors.New("some hosts are not ready; is gpulease installed in " + s.Tree.Prefix + " there?\n  " + strings.Join(unready(reports), "\n  "))
		}
		return nil
	}))
	return reports, err
}

// launcherStep keeps the hook lines from starting with an earlier release's launcher, which is a shell script.
func (s Setup) launcherStep(at site, n client.Names) plan.Step {
	var hostNames []string
	for _, host := range at.hosts {
		hostNames = append(hostNames, host.name)
	}
	return s.pollStep("see that every host has this release's launcher", at, func(ctx context.Context) (pending, err error) {
		hosts, err := readExecHosts(ctx, s.Client, hostNames)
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
func (s Setup) waitStep(until string, at site, n client.Names, check func([]hostReport) error) plan.Step {
	return s.pollStep("wait for the sensors to "+until, at, func(ctx context.Context) (pending, err error) {
		loads, err := readLoads(ctx, s.Client, n)
		if err != nil {
			return nil, err
		}
		return check(s.reports(at, n, func(h execHost) client.Settings { return loads[h.name] })), nil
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
