package setup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
)

// restartLimit is how often a sensor is started again for its load values to go.
const restartLimit = 2

// stopSteps waits until the qmaster has none of the named load values. A complex cannot be removed before that.
//
// An execd reports only changes. If a value has just changed, and the qmaster has not acknowledged that yet,
// its removal is lost, and the qmaster keeps the value. So the sensor of such a host is started and stopped once more.
func (s Setup) stopSteps(at site, names []string) []plan.Step {
	if at.hosts = withLoadValues(at.hosts, names); len(at.hosts) == 0 {
		return nil
	}
	stopped := func(h execHost) error {
		if hasWholeReport(h.load, at.names) {
			return fmt.Errorf("%s still reports GPUs; is its execd down, or the sensor also named in the global load_sensor? "+
				"If neither, restart the qmaster", h.name)
		}
		return nil
	}
	what := fmt.Sprintf("wait for the sensors to stop, for up to %v", s.patience(at))
	return []plan.Step{{What: what, Do: func(ctx context.Context) error {
		for restarts := 0; ; restarts++ {
			hosts, err := s.awaitHosts(ctx, at, stopped)
			if at.hosts = withLoadValues(hosts, names); err != nil || len(at.hosts) == 0 {
				return err
			}
			if h := at.hosts[0]; restarts == restartLimit {
				return fmt.Errorf("the qmaster keeps the load values %s of %s; unless a sensor of yours reports them, restart the qmaster",
					strings.Join(h.loadValues(names), ", "), h.name)
			}
			if err := s.restartSensors(ctx, at); err != nil {
				return err
			}
		}
	}}}
}

// restartSensors runs the sensors of at's hosts until they have reported, and takes them out again.
func (s Setup) restartSensors(ctx context.Context, at site) error {
	for _, h := range at.hosts {
		s.Runner.Note("the qmaster has kept load values of " + h.name + ", so its sensor is started and stopped once more")
	}
	if err := s.changeSensors(ctx, s.sensorSteps(at)); err != nil {
		return err
	}
	hosts, err := s.awaitHosts(ctx, at, func(h execHost) error {
		if !hasWholeReport(h.load, at.names) {
			return fmt.Errorf("the sensor of %s does not start; restart the qmaster, which also clears its load values", h.name)
		}
		return nil
	})
	return errors.Join(err, s.changeSensors(ctx, s.removeSensorSteps(at.global, hosts, nil)))
}

// changeSensors takes steps that are no part of the plan, and has the execds read the result.
func (s Setup) changeSensors(ctx context.Context, steps []plan.Step) error {
	for _, step := range append(steps, s.rereadStep()) {
		if err := step.Do(ctx); err != nil {
			return err
		}
	}
	return nil
}

// awaitHosts reads each of at's hosts anew until check has nothing against it. It returns the hosts as last read.
func (s Setup) awaitHosts(ctx context.Context, at site, check func(execHost) error) ([]execHost, error) {
	var done []execHost
	pending := at.hosts
	err := s.poll(ctx, at, func(ctx context.Context) (problem, err error) {
		r := &reader{ctx: ctx, client: s.Client}
		hosts := r.hosts(hostNames(pending))
		if r.err != nil {
			return nil, r.err
		}
		pending = nil
		for _, h := range hosts {
			if found := check(h); found != nil {
				pending, problem = append(pending, h), found
			} else {
				done = append(done, h)
			}
		}
		return problem, nil
	})
	return slices.Concat(done, pending), err
}

// loadValues returns those of the names for which the host has a load value.
func (h execHost) loadValues(names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return h.load.Get(name) == "" })
}

func withLoadValues(hosts []execHost, names []string) []execHost {
	return slices.DeleteFunc(slices.Clone(hosts), func(h execHost) bool { return len(h.loadValues(names)) == 0 })
}
