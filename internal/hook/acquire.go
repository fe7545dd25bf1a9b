package hook

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Job is what a scheduler has booked on this host.
type Job struct {
	ledger.Owner
	Request place.Request // a Count of 0 for a job without GPUs
	Marks   ledger.Marks
	// Alias is the scheduler's customary second name for CUDA_VISIBLE_DEVICES, if any.
	Alias string
}

// Acquire leases a job its GPUs, all or none, and tests them. A repeat returns the same lease.
// After an error the job holds nothing and may be tried again; a shortage is a *place.Refusal.
func (h Hook) Acquire(ctx context.Context, job Job) (ledger.Lease, error) {
	return h.acquireAndTell(ctx, job, h.newCheck(job.Owner))
}

func (h Hook) acquireAndTell(ctx context.Context, job Job, check *node.Check) (ledger.Lease, error) {
	l, err := h.acquire(ctx, job, check)
	if err != nil {
		syslog.Warn(fmt.Sprintf("job %s of %s: refused: %v", job.Job, job.User, err))
		return ledger.Lease{}, err
	}
	if len(l.GPUs) == 0 {
		syslog.Info(fmt.Sprintf("job %s of %s: asks for no GPU, and sees none", job.Job, job.User))
		return l, nil
	}
	syslog.Info(fmt.Sprintf("job %s of %s: granted GPU %s (%s)", job.Job, job.User, l.Assignment.Labels, l.Assignment.IDs))
	h.announce(job, l)
	return l, nil
}

// Reserve is Acquire without the test, for a moment at which the scheduler cannot wait.
// Confirm must follow before the job starts.
func (h Hook) Reserve(ctx context.Context, job Job) (ledger.Lease, error) {
	check := h.newCheck(job.Owner)
	check.Health.Check = ""
	return h.acquireAndTell(ctx, job, check)
}

// Confirm tests the GPUs of a reserved lease, and acquires others if one fails.
func (h Hook) Confirm(ctx context.Context, job Job, l ledger.Lease) (ledger.Lease, error) {
	if len(l.GPUs) == 0 {
		return l, nil
	}
	check := h.newCheck(job.Owner)
	if check.Run(ctx, byIdentity(l), node.Before) {
		_, _ = check.Conclude(ctx, nil) // with no failure, it needs no cards and has no error
		h.announce(job, l)
		return l, nil
	}
	if err := h.withdraw(ctx, l); err != nil {
		return ledger.Lease{}, err
	}
	return h.acquireAndTell(ctx, job, check)
}

func (h Hook) announce(job Job, l ledger.Lease) {
	if h.Config.Job.Announce {
		h.tell(announcement(l, h.Store.Host))
	}
	if wish := missedWish(job, l); wish != "" {
		h.tell(wish)
	}
}

func (h Hook) acquire(ctx context.Context, job Job, check *node.Check) (ledger.Lease, error) {
	if job.Request.Count <= 0 {
		return h.recordEmpty(ctx, job)
	}
	cards, l, err := h.grantHealthy(ctx, job, check)
	checkAtFault, notSaved := check.Conclude(ctx, cards)
	if checkAtFault && err != nil {
		check.Health.Check = "" // the job runs untested
		_, l, err = h.grantHealthy(ctx, job, check)
	}
	if notSaved != nil {
		syslog.Warn(fmt.Sprintf("job %s of %s: a GPU that failed is not quarantined: %v", job.Job, job.User, notSaved))
	}
	return l, err
}

// grantHealthy grants GPUs until they pass the check. Each further round leaves out one more GPU, so the loop ends.
func (h Hook) grantHealthy(ctx context.Context, job Job, check *node.Check) (cards []gpu.Device, l ledger.Lease, err error) {
	for {
		cards, err = h.Cards(ctx, probe.Metered)
		if err != nil {
			return nil, l, fmt.Errorf("the GPUs cannot be probed: %w", err)
		}
		var fresh bool
		l, fresh, err = h.grant(ctx, job, cards, check.Failures())
		if err != nil {
			return cards, l, err
		}
		err = l.WriteReceipt()
		if err == nil && (!fresh || check.Run(ctx, byIdentity(l), node.Before)) {
			if err = h.makeExclusive(ctx, l); err == nil {
				return cards, l, nil
			}
		}
		if undone := h.withdraw(ctx, l); err != nil || undone != nil {
			return cards, l, errors.Join(err, undone)
		}
	}
}

// grant chooses and records under the lock. fresh is false for a lease that was there already.
func (h Hook) grant(ctx context.Context, job Job, cards []gpu.Device, failed map[string]string) (l ledger.Lease, fresh bool, err error) {
	var gates []*os.File
	defer func() { claim.CloseAll(gates) }() // only once the ledger is saved
	var refusal error
	err = h.update(ctx, cards, func(ledger *ledger.Ledger, settle func()) error {
		if have := ledger.Find(job.Job, job.Run); have != nil {
			l = *have
			return nil
		}
		endEarlierRuns(ledger, job)
		settle()
		view, err := h.Survey(cards, ledger)
		if err != nil {
			return err
		}
		var devices []gpu.Device
		// A refusal is no reason to lose what was reclaimed, so it does not fail the update.
		if devices, gates, refusal = h.choose(view, job, failed); refusal == nil {
			l, fresh = h.newLease(job, view, devices), true
			ledger.Leases = append(ledger.Leases, l)
		}
		return nil
	})
	if err == nil {
		err = refusal
	}
	return l, fresh, err
}

// endEarlierRuns is needed where the witness is a file that a rerun makes anew.
func endEarlierRuns(ledger *ledger.Ledger, job Job) {
	for l := ledger.Find(job.Job, ""); l != nil; l = ledger.Find(job.Job, "") {
		l.Ended = time.Now()
	}
}

// choose places the request and binds the gates, again if qwrap takes one first.
func (h Hook) choose(view node.View, job Job, failed map[string]string) ([]gpu.Device, []*os.File, error) {
	request, candidates := job.Request, view.Candidates()
	for i, c := range candidates {
		if reason := failed[c.ID()]; reason != "" {
			candidates[i].State, candidates[i].Reason = gpu.Unavailable, reason
		}
	}
	request.Prefer, _ = place.SplitName(job.Name)
	for {
		devices, err := place.Choose(candidates, request)
		if err != nil {
			return nil, nil, err
		}
		gates, name, err := h.Gates.BindAll(gpu.IDs(devices))
		if !errors.Is(err, claim.ErrTaken) {
			return devices, gates, err
		}
		taken := &candidates[slices.IndexFunc(candidates, func(c gpu.Candidate) bool { return c.ID() == name })]
		taken.State, taken.Reason = gpu.Leased, node.Claimed
	}
}

func (h Hook) newLease(job Job, view node.View, devices []gpu.Device) ledger.Lease {
	numbering := node.NumberingFor(h.Config, h.Config.Confine.Enabled)
	l := ledger.Lease{Owner: job.Owner, Started: time.Now(), Marks: job.Marks, Assignment: view.Assign(devices, numbering)}
	l.Assignment.Alias = job.Alias
	if len(devices) == 0 {
		l.Assignment.Nice = h.Config.Job.CPUNice.Value
	}
	for _, d := range devices {
		held := ledger.Held{ID: d.ID(), Label: d.Label(), Name: d.Name, Minor: d.Minor}
		held.Meter.Start(d)
		if h.Config.Job.ExclusiveMode && d.Slice == nil && d.ComputeMode != gpu.ModeExclusive {
			held.Restore = gpu.ModeDefault
		}
		l.GPUs = append(l.GPUs, held)
	}
	return l
}

// recordEmpty lists a job without GPUs, so that its login shells and tasks find that out.
// It needs no probe, and a ledger that cannot be written stops the job only if it must be confined.
func (h Hook) recordEmpty(ctx context.Context, job Job) (ledger.Lease, error) {
	l := h.newLease(job, nil, nil)
	err := h.Store.Update(ctx, func(ledger *ledger.Ledger) error {
		if ledger.Find(job.Job, job.Run) == nil {
			endEarlierRuns(ledger, job)
			ledger.Leases = append(ledger.Leases, l)
		}
		return nil
	})
	if err != nil && !h.Config.Confine.Enabled {
		syslog.Warn(fmt.Sprintf("job %s of %s: not recorded: %v", job.Job, job.User, err))
		err = nil
	}
	return l, err
}

func (h Hook) makeExclusive(ctx context.Context, l ledger.Lease) error {
	for _, held := range l.GPUs {
		if held.Restore != "" {
			if err := h.Prober.SetComputeMode(ctx, held.ID, gpu.ModeExclusive); err != nil {
				return fmt.Errorf("GPU %s cannot be put into exclusive mode: %w", held.Label, err)
			}
		}
	}
	return nil
}

// withdraw takes back a lease whose job never started.
func (h Hook) withdraw(ctx context.Context, l ledger.Lease) error {
	if err := h.restoreModes(ctx, &l); err != nil {
		// The lease stays, so that a sweep tries again once the witness is gone.
		return err
	}
	l.RemoveReceipt()
	return h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		stored.Leases = slices.DeleteFunc(stored.Leases, func(other ledger.Lease) bool { return other.Key() == l.Key() })
		return nil
	})
}

func announcement(l ledger.Lease, host string) string {
	var names []string
	for _, held := range l.GPUs {
		names = append(names, fmt.Sprintf("GPU %s (%s, %s)", held.Label, held.Name, held.ID))
	}
	return fmt.Sprintf("job %s on %s has %s", l.Job, host, strings.Join(names, ", "))
}

// missedWish tells a job that is named after one GPU that it got another.
func missedWish(job Job, l ledger.Lease) string {
	wished, _ := place.SplitName(job.Name)
	for _, index := range wished[:min(len(wished), len(l.GPUs))] {
		label := fmt.Sprint(index)
		if !slices.ContainsFunc(l.GPUs, func(h ledger.Held) bool { return h.Label == label || strings.HasPrefix(h.Label, label+":") }) {
			return fmt.Sprintf("the name %s asks for GPU %d, which is not available; the job has GPU %s instead",
				text.Cut(job.Name, 80), index, l.Assignment.Labels)
		}
	}
	return ""
}
