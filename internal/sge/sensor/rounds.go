package sensor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/job"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const (
	// roundGap keeps frequent requests from turning into frequent probes.
	roundGap = time.Second
	// restFactor does so for a slow driver: between rounds, the sensor rests this many times as long as one takes.
	restFactor = 10
)

// reading is the outcome of one round.
type reading struct {
	resource config.Name
	hook     hook.Hook
	facts    node.Facts
	view     node.View // the last that could be had, also beside a problem
	report   status.Report
	mapped   []string // the devices in the host's resource map, if it has one
	problem  error
	expires  time.Time
}

func (r *reading) unusable(now time.Time) error {
	if r.problem == nil && now.After(r.expires) {
		return errors.New("the sensor's last probe is too old")
	}
	return r.problem
}

// snapshot is what one report says.
type snapshot struct {
	resource config.Name
	view     node.View
	mapped   []string
	digest   []string
	problem  error // why nothing is on offer
}

func (r *reading) failed(problem error) snapshot {
	return snapshot{resource: r.resource, view: r.view, problem: problem}
}

// current judges the round's probe against the ledger and gates of this moment.
// Names come from the round, since a directory service may take seconds to give one.
func (r *reading) current() snapshot {
	facts, err := r.hook.Gather(r.facts.Cards)
	if err != nil {
		return r.failed(err)
	}
	// Once a holder is gone, its processes in the probe must not idle the GPU until the next report.
	facts.Explained, facts.Then = r.facts.Explained, r.facts.Then
	view := node.Judge(facts, r.hook.Config)
	room := status.InLoadValues(len(client.ComplexNames(r.resource).Pages))
	digest := status.New("", view, r.report.Claimant).Digest(room, facts.Ledger.LastOrder(), time.Now())
	return snapshot{resource: r.resource, view: view, mapped: r.mapped, digest: digest}
}

// rounds sweeps at the configured interval, and soon after each request.
func (s *sensor) rounds(ctx context.Context) {
	announce := sync.OnceFunc(func() { close(s.first) })
	for {
		interval, began := roundGap, time.Now()
		syslog.Survive("a round", func() { interval = s.round(ctx) })
		announce()
		next := time.After(max(interval, roundGap))
		time.Sleep(max(min(restFactor*time.Since(began), interval), roundGap))
		select {
		case <-ctx.Done():
			return
		case <-s.asked:
		case <-next:
		}
	}
}

// round reads the configuration anew and sweeps. It returns the time until the next.
func (s *sensor) round(ctx context.Context) time.Duration {
	h, err := job.OpenHook(s.tasks.Execd)
	cfg := config.Default()
	if err == nil {
		cfg = h.Config
	}
	s.latest.CompareAndSwap(nil, &reading{resource: cfg.Resource, problem: errStarting})
	r := &reading{resource: cfg.Resource, hook: h, view: s.latest.Load().view, problem: err}
	if err == nil {
		s.obey(ctx, h)
		h.EndJob = deleteJob
		swept, err := h.Sweep(ctx)
		if swept.View != nil {
			r.view = swept.View
		}
		r.facts, r.report, r.problem = swept.Facts, swept.Report, cmp.Or(err, missingParts(h.Tree), s.tasks.Problem())
	}
	r.expires = time.Now().Add(2*cfg.Probe.Interval.Duration + cfg.Probe.Timeout.Duration + 15*time.Second)
	notes := *cmp.Or(s.resource.Load(), new(hook.ReadNotes(h.NotesFile)))
	s.askAgain(ctx, r, cfg.Probe.Interval.Duration)
	r.mapped = client.DeviceNames(notes.Map)
	s.latest.Store(r)
	h.SaveNotes(hook.Notes{Default: notes.Default, Map: notes.Map}, r.problem)
	return cfg.Probe.Interval.Duration
}

// missingParts keeps jobs, and set-up, away from a host where a hook would fail to start.
func missingParts(tree install.Tree) error {
	for _, path := range []string{
		"/usr/bin/env", "/bin/bash",
		tree.Libexec(client.Launcher), tree.Libexec("prolog"), tree.Libexec("epilog"), tree.Libexec(client.Starter),
	} {
		if _, err := exec.LookPath(path); err != nil {
			return fmt.Errorf("%s cannot be run on this host; install it", path)
		}
	}
	return nil
}
