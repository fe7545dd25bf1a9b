package hook

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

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
	// UUIDs is set where no index is sure to name the right GPU.
	UUIDs bool
}

func (j Job) share() gpu.Share { return gpu.NewShare(j.Request.ShareMiB, j.Key()) }

// Acquire leases a job its GPUs, all or none, tests them, and lets it run. A repeat returns the same lease.
// After an error a job that did not run holds nothing, and may be tried again; a shortage is a *place.Refusal.
func (h Hook) Acquire(ctx context.Context, job Job) (ledger.Lease, error) {
	if job.Request.Count <= 0 {
		h.TellIfUncounted(job)
		return h.recordEmpty(ctx, job)
	}
	check := h.newCheck(job.Owner)
	if job.Request.ShareMiB > 0 {
		check.Health.Check = "" // it would take the neighbours' memory
	}
	l, p, err := h.startOnHealthy(ctx, job, check)
	checkAtFault, notSaved := check.Conclude(ctx, p.GPUs)
	if checkAtFault && err != nil {
		check.Health.Check = "" // the job runs untested
		l, _, err = h.startOnHealthy(ctx, job, check)
	}
	if notSaved != nil {
		job.Logf(syslog.Warn, "a GPU that failed is not quarantined: %v", notSaved)
	}
	if err != nil {
		job.Logf(syslog.Warn, "refused: %v", err)
		return ledger.Lease{}, err
	}
	return l, nil
}

// TellIfUncounted warns a job that names a kind of GPU, and gets none for want of a number.
func (h Hook) TellIfUncounted(job Job) {
	if job.Request.Count <= 0 && job.Request.HasFilter() {
		h.tell(fmt.Sprintf("job %s asks for a kind of GPU but not for a number, so it gets none; add %s=1", job.Job, h.Config.Resource))
	}
}

// Reserve only chooses the GPUs, for a moment at which the scheduler cannot wait. Acquire must follow before the job starts.
func (h Hook) Reserve(ctx context.Context, job Job) (ledger.Lease, error) {
	if job.Request.Count <= 0 {
		return h.recordEmpty(ctx, job)
	}
	l, _, err := h.grant(ctx, job, ledger.Reserved)
	if err != nil {
		job.Logf(syslog.Warn, "refused: %v", err)
	}
	return l, err
}

// startOnHealthy grants GPUs until they pass the check. Each further round leaves out one more GPU, so the loop ends.
func (h Hook) startOnHealthy(ctx context.Context, job Job, check *node.Check) (l ledger.Lease, p node.Probe, err error) {
	first := ledger.Running // one write will do
	if check.Health.Check != "" || h.Config.Job.ExclusiveMode {
		first = ledger.Reserved
	}
	for {
		stored, _ := h.Store.Read()
		have := stored.Find(job.Job, job.Run)
		switch {
		case have != nil && have.HasStarted():
			return *have, p, nil
		case have != nil:
			l = *have
			l.Submitted = job.Submitted // which the scheduler may not have told at Reserve
		default:
			job.Request.Failed = check.Failures()
			l, p, err = h.grant(ctx, job, first)
		}
		if err == nil && !l.HasStarted() {
			err = h.start(ctx, &l, check)
		}
		if err == nil {
			h.announce(l, job.Request)
		}
		if !errors.Is(err, errUnhealthy) {
			return l, p, err
		}
	}
}

var errUnhealthy = errors.New("a GPU has failed the health check")

// start tests the GPUs of a reserved lease and prepares them. If that fails, it withdraws the lease.
func (h Hook) start(ctx context.Context, l *ledger.Lease, check *node.Check) error {
	var after node.Probe
	submitted := l.Submitted
	err := h.test(ctx, l, check)
	if err == nil && check.Health.Check != "" {
		after, _ = h.Probe(ctx, probe.Metered) // so that the check's energy is not the job's
	}
	if err == nil {
		err = h.makeExclusive(ctx, *l)
	}
	if err == nil {
		err = h.amend(ctx, l, func(l *ledger.Lease) {
			l.Submitted = cmp.Or(l.Submitted, submitted)
			if l.State == ledger.Testing {
				startMeters(l, after)
			}
			if !l.HasStarted() {
				l.State = ledger.Running
			}
		})
	}
	if err != nil {
		return cmp.Or(h.withdraw(ctx, *l), err)
	}
	return nil
}

func (h Hook) test(ctx context.Context, l *ledger.Lease, check *node.Check) error {
	if check.Health.Check == "" {
		return nil
	}
	err := h.amend(ctx, l, func(l *ledger.Lease) {
		if !l.HasStarted() {
			l.State = ledger.Testing
		}
	})
	if err == nil && !check.Run(ctx, byIdentity(*l), node.Before) {
		err = errUnhealthy
	}
	return err
}

func startMeters(l *ledger.Lease, p node.Probe) {
	for i := range l.GPUs {
		l.GPUs[i].Meter = ledger.Meter{}
	}
	l.ReadCounters(p.GPUs, p.Period)
}

func (h Hook) makeExclusive(ctx context.Context, l ledger.Lease) error {
	for _, held := range l.GPUs {
		if held.Restore != "" {
			if err := h.Prober().SetComputeMode(ctx, held.ID, gpu.ModeExclusive); err != nil {
				return fmt.Errorf("GPU %s cannot be put into exclusive mode: %w", held.Label, err)
			}
		}
	}
	return nil
}

// withdraw takes back a lease whose job never started. One that a repeated call has started meanwhile stays.
func (h Hook) withdraw(ctx context.Context, l ledger.Lease) error {
	if err := h.restoreModes(ctx, l); err != nil {
		return err // the lease stays, so that a sweep tries again once the witness is gone
	}
	return h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		if now := stored.Get(l); now != nil && now.State == l.State {
			stored.Drop(l)
		}
		return nil
	})
}

// asksForSlice reports whether a request that the named slice meets would not be met by its card.
func asksForSlice(r place.Request, name string) bool {
	card := gpu.CardName(name)
	isCard := func(k gpu.Kind) bool { return k.Device().Slice == nil }
	if len(r.Only) > 0 || r.Model != "" && !(gpu.Device{Name: card}).IsModel(r.Model) {
		return true
	}
	// At submission, a model becomes kinds and counters. So does a size or a capability, which asks for no slice.
	onlySlices := len(r.Kinds) > 0 && !slices.ContainsFunc(r.Kinds, isCard)
	byModel := r.MinMemoryMiB == 0 && r.MinCapability == 0
	return byModel && (onlySlices || slices.Contains(r.Counters, place.ModelCounter(gpu.Device{Name: name})))
}

func (h Hook) announce(l ledger.Lease, request place.Request) {
	var names []string
	for _, held := range l.GPUs {
		names = append(names, fmt.Sprintf("GPU %s (%s)", held.Label, strings.TrimPrefix(held.Name+", "+held.ID, ", ")))
	}
	what := strings.Join(names, ", ")
	if mib := l.Assignment.Share.MiB; mib > 0 {
		what = "a share of " + gpu.Size(mib) + " on " + what
	}
	if h.Config.Job.Announce {
		h.tell(fmt.Sprintf("job %s on %s has %s", l.Job, h.Store.Host, what))
	}
	if first := l.GPUs[0]; first.ID != first.Card && l.Assignment.Share.MiB == 0 && !asksForSlice(request, first.Name) {
		h.tell(fmt.Sprintf("GPU %s is a %s, not a whole card; ask for %s_whole=1 to wait for a whole one",
			first.Label, gpu.SliceNoun(first.Name), h.Config.Resource))
	}
	for _, index := range l.Named[:min(len(l.Named), len(l.GPUs))] {
		if !slices.Contains(l.Cards(), index) {
			h.tell(fmt.Sprintf("the name %s asks for GPU %d, which is not available; the job has GPU %s instead",
				text.Cut(l.Name, 80), index, l.Assignment.Labels))
			return
		}
	}
}
