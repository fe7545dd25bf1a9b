package node

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/health"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Facts is all that a judgement rests on.
type Facts struct {
	Now    time.Time
	Boot   string
	Cards  []gpu.Device
	Ledger *ledger.Ledger
	Drains ledger.Drains
	Gates  map[string]bool
	// Over holds, by key, the leases whose jobs have ended, with the processes that they left.
	Over map[string][]proc.Process
	// Locks holds, by card index, the lock directories of older prolog scripts.
	Locks map[int]string
	// Confined is set where a device cgroup hides cards from the driver's list.
	Confined bool
}

// Claimed is the reason for a device whose gate is held without a lease.
const Claimed = "claimed with qwrap"

// hidden is the reason for a card that the driver does not show to a confined caller.
const hidden = "hidden from this job, which is confined to its own GPUs"

// HeldBy is the reason for a device that a job has.
func HeldBy(job, user string) string { return fmt.Sprintf("held by job %s of %s", job, user) }

// Judge gives each device its state and the reason for it.
func Judge(f Facts, cfg config.Config) View {
	var view View
	for _, d := range gpu.Units(withMissing(f.Cards, f.Ledger.Seen, f.Confined)) {
		g := Unit{Candidate: gpu.Candidate{Device: d, State: gpu.Free}, Lease: f.Ledger.Holder(d.ID()), Gated: f.Gates[d.ID()]}
		g.Fault = exclusion(d, cfg.GPUs)
		g.Excluded, g.Drained = g.Fault != "", f.drain(d) != ""
		if d.Lost != hidden {
			g.Fault = cmp.Or(g.Fault, f.drain(d), health.Fault(d, f.baseline(d, cfg.Health)))
		}

		switch outside := OutsideUse(d, cfg.GPUs); {
		case g.Lease != nil:
			survivors, over := f.Over[g.Lease.Key()]
			g.State, g.Booked = gpu.Leased, !over
			g.Reason = HeldBy(g.Lease.Job, g.Lease.User)
			if over {
				g.Reason = leftBehind(*g.Lease, outside, survivors)
			}
		case g.Gated:
			g.State, g.Reason = gpu.Leased, Claimed
		case g.Fault != "":
			g.State, g.Reason = gpu.Unavailable, g.Fault
		case d.Lost == hidden:
			g.State, g.Reason = gpu.Unavailable, hidden
		case outside != "":
			g.State, g.Reason = gpu.Busy, "used from outside: "+outside
		case f.Locks[d.Index] != "":
			g.State, g.Reason = gpu.Busy, f.Locks[d.Index]+" locks it for an older prolog; remove that if its job is gone"
		}
		if g.State == gpu.Leased && g.Fault != "" {
			g.Reason += "; " + g.Fault
		}
		view = append(view, g)
	}
	return view
}

// withMissing adds the cards that were seen before and are gone, so that the others keep their indices.
func withMissing(cards, seen []gpu.Device, confined bool) []gpu.Device {
	cards = slices.Clone(cards)
	for _, old := range seen {
		switch i := slices.IndexFunc(cards, old.SameCard); {
		case i < 0 && confined:
			old.Lost = hidden
			cards = append(cards, old)
		case i < 0:
			old.Lost = "missing from the driver's list"
			cards = append(cards, old)
		case cards[i].Lost != "":
			cards[i].UUID, cards[i].Name = cmp.Or(cards[i].UUID, old.UUID), cmp.Or(cards[i].Name, old.Name)
		}
	}
	return cards
}

func exclusion(d gpu.Device, cfg config.GPUs) string {
	for _, s := range cfg.Exclude {
		if s.Name == config.Display && d.DrivesDisplay() {
			return "excluded by the configuration, since it drives a display"
		}
		if d.Is(s.Name) {
			return "excluded by the configuration"
		}
	}
	if d.MIG {
		return "MIG is on, but it has no slices; create some with nvidia-smi mig"
	}
	return ""
}

func (f Facts) drain(d gpu.Device) string {
	for _, drain := range slices.Concat(f.Drains.Drains, f.Ledger.Drains) {
		if drain.ID != d.ID() {
			continue
		}
		verb := "drained"
		if drain.Quarantine {
			verb = "quarantined"
		}
		return fmt.Sprintf("%s: %s; gpulease resume %s ends that", verb, drain.Reason, d.Label())
	}
	return ""
}

func (f Facts) baseline(d gpu.Device, cfg config.Health) health.Baseline {
	old := health.Baseline{Xids: cfg.Xids, XidsUntil: f.Now.Add(-cfg.XidHold.Duration)}
	for _, pardon := range f.Drains.Resumptions {
		if pardon.ID == d.ID() && pardon.Boot == f.Boot {
			old.ECCErrors = pardon.ECCErrors
			if pardon.Time.After(old.XidsUntil) {
				old.XidsUntil = pardon.Time
			}
		}
	}
	return old
}

func leftBehind(l ledger.Lease, use string, survivors []proc.Process) string {
	var processes []gpu.Process
	for _, p := range survivors {
		processes = append(processes, gpu.Process{PID: p.PID, Name: p.Name})
	}
	if left := cmp.Or(use, describe(processes)); left != "" {
		return fmt.Sprintf("job %s of %s has ended, but left %s; the GPU returns when that ends", l.Job, l.User, left)
	}
	return fmt.Sprintf("job %s of %s has ended; the GPU returns once the job's GPUs are seen to be idle", l.Job, l.User)
}
