package hook

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// The lease of a job that is over goes through these steps, whether the job's epilog takes them or a later hook:
//
//	ended     the meters stop. Then, outside the lock: wait until nothing of the job is left, test, undo
//	released  others may have the GPUs. Then, outside the lock: record the usage
//	dropped

// ending is what was found, outside the lock, of a lease whose job is over.
type ending struct {
	ledger.Lease
	// left names what the job has left behind. Without a probe, no GPU is taken for idle.
	left string
	// reset is set while a compute mode is to be put back, which takes a call to the driver.
	reset bool
}

// findEndings leaves out the leases that have a worker. A job's new run ends its earlier ones:
// their witness may be a file that the new run has made anew.
func (h Hook) findEndings(facts node.Facts, newRun ledger.Owner) (endings []ending) {
	view := node.Judge(facts, h.Config)
	for _, l := range facts.Ledger.Leases {
		replaced := l.Job == newRun.Job && l.Run != newRun.Run
		if l.State != ledger.Released && (replaced || l.Over(facts.Now)) && !l.Worker.Active(facts.Now) {
			endings = append(endings, h.findEnding(l, view, len(facts.Cards) > 0))
		}
	}
	return endings
}

// findEnding also removes the job's cgroups once they are empty and, where the site wants that, kills what it has left on its GPUs.
func (h Hook) findEnding(l ledger.Lease, view node.View, probed bool) ending {
	e := ending{Lease: l}
	for _, u := range view.Of(l) {
		if u.Use != "" {
			h.killLeftovers(l, u.Device)
		}
		if u.Use != "" && l.Assignment.Share.MiB == 0 { // a share's neighbours work on
			e.left = fmt.Sprintf("%s, on GPU %s", u.Use, u.Label())
		}
		// A mode counts only while it is seen to be wrong. It never was changed
		// where NVML cannot run, and the reset that brings a lost card back restores it.
		held := l.Held(u.ID())
		e.reset = e.reset || held != nil && held.Restore != "" && u.ComputeMode == gpu.ModeExclusive
	}
	if len(l.GPUs) > 0 && e.left == "" {
		if survivors := l.Survivors(); len(survivors) > 0 {
			e.left = fmt.Sprintf("process %d (%s) of the job still runs", survivors[0].PID, survivors[0].Name)
		} else if !probed {
			e.left = "the GPUs cannot be probed"
		}
	}
	if e.left == "" {
		if err := removeCgroups(l); err != nil {
			e.left = err.Error()
		}
	}
	return e
}

func (h Hook) killLeftovers(l ledger.Lease, d gpu.Device) {
	for _, onGPU := range d.Computing() {
		if p, err := proc.Stat(onGPU.PID); err == nil && h.Config.Job.KillLeftovers && l.Owns(p) && p.Signal(syscall.SIGKILL) == nil {
			l.Logf(syslog.Warn, "killed process %d (%s), left on GPU %s", p.PID, p.Name, d.Label())
		}
	}
}

func removeCgroups(l ledger.Lease) error {
	for _, group := range l.Cgroups {
		if err := confine.Group(group).Remove(); err != nil {
			return err
		}
	}
	return nil
}

// applyEndings runs under the lock. It ends the leases, and releases those for which nothing is left to do.
func applyEndings(stored *ledger.Ledger, endings []ending, p node.Probe) {
	for _, e := range endings {
		l := stored.Get(e.Lease)
		if l == nil || l.State == ledger.Released || !l.Worker.Until.Equal(e.Worker.Until) {
			continue // another hook was quicker
		}
		if l.Live() {
			l.End(time.Now())
			l.ReadCounters(p.GPUs, p.Period)
		}
		l.Worker = ledger.Worker{}
		switch {
		case e.left != "" || e.reset:
		case len(l.GPUs) == 0 || l.NeverRan: // there is no usage to record
			stored.Drop(*l)
		default:
			l.State, l.Cgroups = ledger.Released, nil
			l.Logf(syslog.Info, "GPU %s released", l.Assignment.Labels)
		}
	}
}

// becomeWorker makes this process the worker of an ended lease. The caller holds the lock.
func (h Hook) becomeWorker(stored *ledger.Ledger, e *ending) bool {
	l := stored.Get(e.Lease)
	if l == nil || l.State != ledger.Ended || l.Worker.Active(time.Now()) {
		return false
	}
	self, _ := proc.Stat(os.Getpid())
	limit := h.Config.Health.Timeout.Duration + time.Duration(len(l.GPUs)+1)*h.Config.Probe.Timeout.Duration
	l.Worker = ledger.Worker{Process: self.ID, Until: time.Now().Add(limit)}
	e.Lease = *l
	return true
}

// finish resets the GPUs of a lease whose worker this process is, and releases it unless that fails.
func (h Hook) finish(ctx context.Context, e ending) error {
	if e.reset && e.left == "" {
		err := h.restoreModes(ctx, e.Lease)
		e.reset = err != nil
		if err != nil {
			e.Logf(syslog.Warn, "the lease is kept: %v", err)
		}
	}
	return h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		applyEndings(stored, []ending{e}, node.Probe{})
		return nil
	})
}

func (h Hook) restoreModes(ctx context.Context, l ledger.Lease) (failures error) {
	for _, held := range l.GPUs {
		if held.Restore == "" {
			continue
		}
		if err := h.Prober().SetComputeMode(ctx, held.ID, held.Restore); err != nil {
			failures = errors.Join(failures, fmt.Errorf("the compute mode of GPU %s cannot be restored: %w", held.Label, err))
		}
	}
	return failures
}
