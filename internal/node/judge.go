package node

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/health"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/proc"
	"github.com/gpulease/gpulease/internal/text"
)

// displayAllowanceMiB is what a desktop may use of a card that lists no processes.
const displayAllowanceMiB = 512

// Facts is all that a judgement rests on.
type Facts struct {
	Now    time.Time
	Boot   string
	Cards  []gpu.Device
	Ledger *lease.Ledger
	Drains lease.Drains
	Gates  map[string]bool
	// Over holds, by key, the leases whose jobs have ended, with the processes that they left.
	Over map[string][]proc.Process
	// Locks holds, by card index, the lock directories of older prolog scripts.
	Locks map[int]string
}

// Claimed is the reason for a device whose gate is held without a lease.
const Claimed = "claimed with qwrap"

// HeldBy is the reason for a device that a job has.
func HeldBy(job, user string) string { return fmt.Sprintf("held by job %s of %s", job, user) }

// Judge gives each device its state and the reason for it.
func Judge(f Facts, cfg config.Config) View {
	var view View
	for _, d := range gpu.Units(withMissing(f.Cards, f.Ledger.Seen)) {
		g := GPU{Candidate: gpu.Candidate{Device: d, State: gpu.Free}, Lease: f.Ledger.Holder(d.ID()), Gated: f.Gates[d.ID()]}
		g.Fault = exclusion(d, cfg.GPUs)
		g.Excluded, g.Drained = g.Fault != "", f.drain(d) != ""
		g.Fault = cmp.Or(g.Fault, f.drain(d), health.Fault(d, f.baseline(d, cfg.Health)))

		switch outside := OutsideUse(d, cfg.GPUs); {
		case g.Lease != nil:
			survivors, over := f.Over[g.Lease.Key()]
			g.State, g.Booked = gpu.Leased, !over
			g.Reason = HeldBy(g.Lease.Job, g.Lease.User)
			if over {
				g.Reason = leftBehind(*g.Lease, d, survivors)
			}
		case g.Gated:
			g.State, g.Reason = gpu.Leased, Claimed
		case g.Fault != "":
			g.State, g.Reason = gpu.Unavailable, g.Fault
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
func withMissing(cards, seen []gpu.Device) []gpu.Device {
	cards = slices.Clone(cards)
	for _, old := range seen {
		switch i := slices.IndexFunc(cards, old.SameCard); {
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
	old := health.Baseline{XidsUntil: f.Now.Add(-cfg.XidHold.Duration)}
	for _, pardon := range f.Drains.Pardons {
		if pardon.ID == d.ID() && pardon.Boot == f.Boot {
			old.ECCErrors = pardon.ECCErrors
			if pardon.Time.After(old.XidsUntil) {
				old.XidsUntil = pardon.Time
			}
		}
	}
	return old
}

// OutsideUse names what computes on a device, and is empty for an idle one.
// Where the driver lists no processes, memory in use stands for them.
func OutsideUse(d gpu.Device, cfg config.GPUs) string {
	if d.Processes == nil {
		limit := cfg.BusyMemory.MiB()
		if d.Display {
			limit += displayAllowanceMiB
		}
		if d.MemoryUsedMiB != nil && *d.MemoryUsedMiB > limit {
			return fmt.Sprintf("%d MiB of its memory is in use", *d.MemoryUsedMiB)
		}
		return ""
	}
	return describe(slices.DeleteFunc(d.Computing(), func(p gpu.Process) bool {
		return cfg.SharedMPS && strings.HasPrefix(filepath.Base(p.Name), "nvidia-cuda-mps")
	}))
}

func leftBehind(l lease.Lease, d gpu.Device, survivors []proc.Process) string {
	left := d.Computing()
	if len(left) == 0 {
		for _, p := range survivors {
			left = append(left, gpu.Process{PID: p.PID, Name: p.Name})
		}
	}
	if len(left) == 0 {
		return fmt.Sprintf("job %s of %s has ended; the GPU returns once the job's GPUs are seen to be idle", l.Job, l.User)
	}
	return fmt.Sprintf("job %s of %s has ended, but left %s; the GPU returns when that ends", l.Job, l.User, describe(left))
}

func describe(processes []gpu.Process) string {
	const shown = 3
	var names []string
	for _, p := range processes[:min(shown, len(processes))] {
		name := fmt.Sprintf("process %d", p.PID)
		if p.Name != "" {
			name += " (" + text.Plain(text.Cut(filepath.Base(p.Name), 32)) + ")"
		}
		names = append(names, name)
	}
	if len(processes) > shown {
		names = append(names, fmt.Sprintf("%d more", len(processes)-shown))
	}
	return strings.Join(names, ", ")
}
