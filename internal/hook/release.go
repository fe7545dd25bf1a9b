package hook

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// A killed process needs a moment to give back its GPU memory: 156 ms for 40 GiB.
// The driver's figure for the load is up to a second old.
const (
	dyingPause  = 150 * time.Millisecond
	dyingChecks = 9
)

// Release ends a job's lease. An empty run means any. It is harmless when nothing is held.
// GPUs on which something of the job is left stay withheld, and a later sweep frees them.
func (h Hook) Release(ctx context.Context, job, run string) error {
	var l ledger.Lease
	err := h.Store.Update(ctx, func(ledger *ledger.Ledger) error {
		if found := ledger.Find(job, run); found != nil {
			if now := time.Now(); h.Config.Health.Check != "" && found.Over(now) {
				// Nobody else may reclaim the GPUs while they are being tested.
				found.Witness.Until = now.Add(h.Config.Probe.Timeout.Duration + h.Config.Health.Timeout.Duration)
			}
			l = *found
		}
		return nil
	})
	if err != nil || l.Job == "" {
		return err
	}
	leaveCgroups(l)

	var cards []gpu.Device
	var left string
	if len(l.GPUs) > 0 {
		if cards, left = h.awaitIdle(ctx, l); left == "" {
			check := h.newCheck(l.Owner)
			check.Run(ctx, byIdentity(l), node.After)
			if _, err := check.Conclude(ctx, cards); err != nil {
				syslog.Warn(fmt.Sprintf("job %s of %s: %v", l.Job, l.User, err))
			}
		}
	}
	err = h.update(ctx, cards, func(ledger *ledger.Ledger, settle func()) error {
		if found := ledger.Find(l.Job, l.Run); found != nil {
			end(found, gpu.Units(cards), time.Now())
			l = *found
		}
		settle() // looks for survivors once more, since the test may have taken minutes
		return nil
	})
	if left != "" {
		line := fmt.Sprintf("GPU %s stays withheld: %s", l.Assignment.Labels, left)
		syslog.Warn(fmt.Sprintf("job %s of %s: %s", l.Job, l.User, line))
		h.tell(line)
	}
	if h.Config.Job.Summary && !l.Ended.IsZero() {
		for _, line := range h.record(l).Summary() {
			h.tell(line)
		}
	}
	return err
}

// leaveCgroups frees the hook and its parents, which would otherwise see the job's GPUs only.
func leaveCgroups(l ledger.Lease) {
	var pids []int
	for _, p := range proc.Ancestors(os.Getpid()) {
		pids = append(pids, p.PID)
	}
	for _, group := range l.Cgroups {
		if err := group.Leave(pids...); err != nil {
			syslog.Warn(fmt.Sprintf("job %s of %s: %v", l.Job, l.User, err))
		}
	}
}

// awaitIdle probes until nothing of the job is left, or says what is.
func (h Hook) awaitIdle(ctx context.Context, l ledger.Lease) (cards []gpu.Device, left string) {
	for try := range dyingChecks {
		if try > 0 {
			time.Sleep(dyingPause)
		}
		var err error
		if cards, err = h.Cards(ctx, probe.Metered); err != nil {
			return nil, fmt.Sprintf("the GPUs cannot be probed: %v", err)
		}
		if left = h.remains(l, gpu.Units(cards)); left == "" {
			break
		}
	}
	return cards, left
}

// end marks a lease's job as over, and takes the last readings.
func end(l *ledger.Lease, devices []gpu.Device, now time.Time) {
	if !l.Ended.IsZero() {
		return
	}
	l.Ended = now
	for _, d := range devices {
		if held := l.Held(d.ID()); held != nil {
			held.Meter.Stop(d)
		}
	}
}
