package sensor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/job"
	"github.com/gpulease/gpulease/internal/sge/tasks"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const (
	// roundGap keeps frequent requests from turning into frequent probes.
	roundGap = time.Second
	// defaultGap is the least time between two looks at the complex's default.
	defaultGap = 30 * time.Second
)

// reading is the outcome of one round.
type reading struct {
	resource config.Name
	hook     hook.Hook
	cards    []gpu.Device
	view     node.View // the last that could be had, also beside a problem
	report   status.Report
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
	digest   string
	problem  error // why nothing is on offer
}

func (r *reading) failed(problem error) snapshot {
	return snapshot{resource: r.resource, view: r.view, problem: problem}
}

// holder answers from the round, since naming a user may take a directory service seconds.
func (r *reading) holder(id string) status.Holder {
	if i := slices.IndexFunc(r.report.GPUs, func(g status.GPU) bool { return g.UUID == id && g.PID != 0 }); i >= 0 {
		return r.report.GPUs[i].Holder
	}
	return status.Holder{}
}

// current judges the probe against the ledger and gates of this moment.
func (r *reading) current() snapshot {
	ledger, err := r.hook.Store.Read()
	if err != nil {
		return r.failed(err)
	}
	view, err := r.hook.Survey(r.cards, &ledger)
	if err != nil {
		return r.failed(err)
	}
	return snapshot{resource: r.resource, view: view, digest: status.New("", view, r.holder).Digest()}
}

// rounds sweeps at the configured interval, and soon after each request.
func (s *sensor) rounds(ctx context.Context) {
	announce := sync.OnceFunc(func() { close(s.first) })
	var lastDefault time.Time
	for {
		interval := s.round(ctx)
		announce()
		next := time.After(max(interval, roundGap))
		if r := s.latest.Load(); r != nil && len(r.view) > 0 && time.Since(lastDefault) > defaultGap {
			lastDefault = time.Now()
			go s.noteDefault(ctx, r.resource)
		}
		time.Sleep(roundGap)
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
	defer tasks.Survive("a round")
	h, good, broken := job.OpenHook(s.execd)
	cfg := config.Default()
	if h.Node != nil {
		cfg = h.Config
		s.note(func(n *job.Notes) { n.Config = good })
	}
	s.latest.CompareAndSwap(nil, &reading{resource: cfg.Resource, problem: errStarting})
	last := s.latest.Load()

	r := &reading{resource: cfg.Resource, hook: h, view: last.view, problem: broken}
	if h.Node != nil {
		before, _ := h.Store.Read()
		swept, err := h.Sweep(ctx)
		if err == nil {
			r.view, r.report = swept.View, swept.Report
			r.cards = withoutOwners(swept.Cards, func(id string) bool {
				return before.Holder(id) != nil || slices.ContainsFunc(swept.View, func(g node.Unit) bool { return g.ID() == id && g.State == gpu.Leased })
			})
		}
		r.problem = cmp.Or(broken, err, missingParts(h.Tree))
	}
	r.expires = time.Now().Add(2*cfg.Probe.Interval.Duration + cfg.Probe.Timeout.Duration + 5*time.Second)
	s.latest.Store(r)
	if r.problem != nil && fmt.Sprint(r.problem) != fmt.Sprint(last.problem) {
		syslog.Warn(fmt.Sprintf("the sensor offers no GPU: %v", r.problem))
	}
	return cfg.Probe.Interval.Duration
}

// withoutOwners forgets the use of devices that had an owner during the probe.
// Once that owner is gone, they would pass for outside use and idle the GPU until the next report.
func withoutOwners(devices []gpu.Device, owned func(id string) bool) []gpu.Device {
	devices = slices.Clone(devices)
	for i, d := range devices {
		if owned(d.ID()) {
			devices[i].Processes = append([]gpu.Process{}, slices.DeleteFunc(slices.Clone(d.Processes), func(p gpu.Process) bool {
				return p.Type != gpu.Graphics
			})...)
			devices[i].MemoryUsedMiB, devices[i].Utilization = nil, nil
		}
		devices[i].Slices = withoutOwners(d.Slices, owned)
	}
	return devices
}

// missingParts keeps jobs, and set-up, away from a host where a hook would fail to start.
func missingParts(tree install.Tree) error {
	for _, path := range []string{
		"/usr/bin/env", "/bin/bash", tree.Libexec(client.Launcher), tree.Libexec("prolog"), tree.Libexec("epilog"), tree.Libexec(client.Starter),
	} {
		if _, err := exec.LookPath(path); err != nil {
			return fmt.Errorf("%s cannot be run on this host; install it", path)
		}
	}
	return nil
}

func (s *sensor) noteDefault(ctx context.Context, resource config.Name) {
	defer tasks.Survive("reading the complex")
	var seen *client.Charge
	if c, err := client.Find(os.Environ()); err == nil {
		if value, err := job.AskDefault(ctx, c, resource); err == nil {
			seen = &value
		}
	}
	s.note(func(n *job.Notes) { n.Default = seen })
}

// note changes the notes, and writes them only if they differ.
func (s *sensor) note(change func(*job.Notes)) {
	s.noting.Lock()
	defer s.noting.Unlock()
	n := job.ReadNotes(s.execd)
	before, _ := json.Marshal(n)
	change(&n)
	if after, err := json.Marshal(n); err == nil && string(after) != string(before) && job.IsExecdSpool(s.execd) {
		_ = files.AsOwner(s.execd, func() error { return files.Replace(job.NotesFile(s.execd), after) })
	}
}
