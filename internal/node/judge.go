package node

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/health"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Facts is all that a verdict rests on.
type Facts struct {
	Now    time.Time
	Boot   string
	Cards  []gpu.Device
	Ledger *ledger.Ledger
	Gates  claim.List
	// Drains counts where the ledger has no copy of them.
	Drains ledger.Drains
	// OwnReservations holds those that users have stored, whether they count or not.
	OwnReservations []ledger.Reservation
	// User is the one who asks for GPUs, and whom a reservation of their own does not keep away. Hooks have none.
	User *proc.Identity
	// Over holds, by key, the leases whose jobs have ended, with the processes that they left.
	Over map[string][]proc.Process
	// Locks holds, by card index, the lock directories of older prolog scripts.
	Locks map[int]string
	// Names holds the running jobs that take cards without a lease or a claim.
	Names []NamedJob
	// Confined is set where a device cgroup hides cards from the driver's list.
	Confined bool
	// Explained marks the units whose use is known to be no outside use, such as those that had a holder during an old probe.
	Explained map[string]bool
	// Then is the verdict at the time of that probe, if it is kept.
	Then View
	// InAllocation is set for the units of a lease or a claim, as its owner sees them. Only its Gates count then.
	InAllocation bool
	// AllocationMiB is the size of that lease or claim, if it is a share.
	AllocationMiB int64
	// Owners holds, by pid, the ID of the share that a process on a card belongs to. It is empty for a stranger's,
	// and missing for one that cannot be seen.
	Owners map[int]string
}

// NamedJob is a job without a lease. Its name may say that it uses a card, or the scheduler may have granted it some.
type NamedJob struct {
	Job, User, Name string
	Granted         []string // indices or UUIDs
}

// hidden is the reason for a card that the driver does not show to a confined caller.
const hidden = "hidden from this job, which is confined to its own GPUs"

// Units lists the host's units. Cards that were seen before and are gone are among them, so that the others keep their indices.
func (f Facts) Units() []gpu.Device {
	cards := slices.Clone(f.Cards)
	for _, seen := range f.Ledger.Seen {
		old := seen.Device()
		switch i := slices.IndexFunc(cards, old.SameCard); {
		case i < 0 && len(f.Cards) > 0 && old.Vendor != f.Cards[0].Vendor: // the host gives out another maker's cards now
		case i < 0 && f.Confined:
			old.Lost = hidden
			cards = append(cards, old)
		case i < 0:
			old.Lost = "missing from the driver's list"
			cards = append(cards, old)
		case cards[i].Lost != "":
			cards[i].UUID, cards[i].Name = cmp.Or(cards[i].UUID, old.UUID), cmp.Or(cards[i].Name, old.Name)
		}
	}
	return gpu.Units(cards)
}

// Judge gives each unit its holders, its state and the reason for it. Nothing else decides who has a GPU.
func Judge(f Facts, cfg config.Config) View {
	units, holds := f.Units(), f.Gates.Holds()
	view, reservations := make(View, len(units)), f.Reservations(cfg.Reserve)
	for i, d := range units {
		u := &view[i]
		u.Device, u.State = d, gpu.Free
		if f.InAllocation { // running jobs outlast a drain
			u.Holders = commands(holds, d, units)
		} else {
			f.findFault(u, units, cfg)
			u.Shared = !u.Excluded && slices.ContainsFunc(cfg.GPUs.Shared, func(s config.Selector) bool { return selects(s, d) })
			if !f.Explained[d.ID()] {
				u.Use = OutsideUse(d, cfg.GPUs)
			}
			u.Holders = slices.Concat(f.jobs(*u, units), commands(holds, d, units), f.reservationOf(u, reservations, units))
			if len(u.Holders) == 0 {
				u.Holders = f.outsiders(*u, cfg, units[len(units)-1].Index)
			}
		}
		u.setState()
		f.countShares(u)
	}
	return view
}

func (u *Unit) setState() {
	u.NoGuests = u.Fault != "" || u.Has(Job) || u.Has(Grant) || u.Has(Name) || u.Has(Reserved) || len(u.Shares()) > 0
	for _, h := range u.Holders {
		if h.Kind == Command {
			u.Commands, u.NoGuests = u.Commands+1, u.NoGuests || h.Private
		}
	}
	switch {
	case u.Has(Job) || u.Has(Grant) || u.Has(Command):
		u.State, u.Reason = gpu.Leased, strings.TrimSuffix(u.Holders[0].Reason+"; "+u.Fault, "; ")
	case u.Fault != "":
		u.State, u.Reason = gpu.Unavailable, u.Fault
	case u.Has(Reserved):
		u.State, u.Reason = gpu.Leased, u.Holders[0].Reason
	case u.Lost == hidden:
		u.State, u.Reason = gpu.Unavailable, hidden
	case len(u.Holders) > 0:
		u.State, u.Reason = gpu.Busy, u.Holders[0].Reason
	}
}

func (f Facts) jobs(u Unit, units []gpu.Device) (holders []Holder) {
	for i, l := range f.Ledger.Leases {
		if l.State == ledger.Released || !slices.ContainsFunc(l.GPUs, func(h ledger.Held) bool { return h.Covers(u.Device, units) }) {
			continue
		}
		survivors, over := f.Over[l.Key()]
		h := Holder{Kind: Job, Job: l.Job, User: l.User, Lease: &f.Ledger.Leases[i], Over: over || !l.Live()}
		h.Reason = fmt.Sprintf("held by job %s of %s", l.Job, l.User)
		left := describeProcesses(survivors)
		if l.Assignment.Share.MiB == 0 { // a share's neighbours work on
			left = cmp.Or(u.Use, left)
		}
		switch {
		case h.Over && l.Worker.Until.After(f.Now):
			h.Reason = fmt.Sprintf("job %s of %s has ended; the GPU returns once it is tested and reset", l.Job, l.User)
		case h.Over && left != "":
			h.Reason = fmt.Sprintf("job %s of %s has ended, but left %s; the GPU returns when that ends", l.Job, l.User, left)
		case h.Over:
			h.Reason = fmt.Sprintf("job %s of %s has ended; the GPU returns once the job's GPUs are seen to be idle", l.Job, l.User)
		case l.Held(u.ID()) == nil:
			h.Reason += ", which got its part of this card before the " + gpu.SliceNoun(u.Name+" "+l.GPUs[0].Name) + "s changed"
		case l.State == ledger.Suspended:
			h.Reason += ", which is suspended"
		}
		if l.Held(u.ID()) != nil { // or else it covers the whole card
			h.Share = l.Assignment.Share
		}
		// The scheduler counts a job's units until its epilog has ended.
		h.Booked = l.Held(u.ID()) != nil && (!h.Over || l.Worker.Until.After(f.Now))
		holders = append(holders, h)
	}
	return holders
}

func commands(holds []claim.Hold, d gpu.Device, units []gpu.Device) (holders []Holder) {
	for _, hold := range holds {
		if hold.Unit != d.ID() { // it may cover the whole card
			hold.Share = gpu.Share{}
		}
		switch {
		case !hold.Covers(d, units):
		case hold.Grant:
			holders = append(holders, Holder{Kind: Grant, Gate: hold.Gate, Share: hold.Share, Reason: "a job is about to get it"})
		case !slices.ContainsFunc(holds, hold.IsPartOf):
			holders = append(holders,
				Holder{Kind: Command, Gate: hold.Gate, Share: hold.Share, Private: hold.Private, Reason: "claimed with qwrap"})
		}
	}
	return holders
}

// outsiders are the holders that neither a hook nor qwrap knows of.
func (f Facts) outsiders(u Unit, cfg config.Config, lastCard int) (holders []Holder) {
	for _, j := range f.Names {
		if slices.ContainsFunc(j.Granted, u.Is) {
			reason := fmt.Sprintf("granted to job %s of %s", j.Job, j.User)
			holders = append(holders, Holder{Kind: Name, Job: j.Job, User: j.User, Reason: reason})
		} else if slices.Contains(namedCards(j.Name, cfg, lastCard), u.Index) {
			reason := fmt.Sprintf("named by job %s of %s (%s)", j.Job, j.User, j.Name)
			holders = append(holders, Holder{Kind: Name, Job: j.Job, User: j.User, Reason: reason})
		}
	}
	if u.Use != "" {
		holders = append(holders, Holder{Kind: Outside, Reason: "used from outside: " + u.Use})
	}
	if lock := f.Locks[u.Index]; lock != "" {
		holders = append(holders, Holder{Kind: Outside, Reason: lock + " locks it for an older prolog; remove that if its job is gone"})
	}
	return holders
}

func describeProcesses(survivors []proc.Process) string {
	var processes []gpu.Process
	for _, p := range survivors {
		processes = append(processes, gpu.Process{PID: p.PID, Name: p.Name})
	}
	return describe(processes)
}

// findFault says why a unit is out of service.
func (f Facts) findFault(u *Unit, units []gpu.Device, cfg config.Config) {
	u.Fault = exclusion(u.Device, units, cfg.GPUs)
	u.Excluded = u.Fault != ""
	if u.Lost == hidden {
		return
	}
	drains := cmp.Or(f.Ledger.Saved, &f.Drains)
	for _, drain := range slices.Concat(drains.Drains, f.Ledger.Unsaved) {
		if !gpu.Covers(drain.ID, drain.Card, u.Device, units) {
			continue
		}
		verb := "drained"
		if drain.Quarantine {
			verb = "quarantined"
		}
		u.Drained = true
		u.addFault(health.Problem{Cause: verb + ": " + drain.Reason, Advice: "gpulease resume " + u.Label() + " ends that", Resumable: true})
	}
	known := health.Baseline{Xids: cfg.Health.Xids, XidsUntil: f.Now.Add(-cfg.Health.XidHold.Duration)}
	for _, r := range drains.Resumptions {
		if r.ID == u.ID() && r.Boot == f.Boot {
			known.ECCErrors = r.ECCErrors
			if r.Time.After(known.XidsUntil) {
				known.XidsUntil = r.Time
			}
		}
	}
	u.addFault(health.Fault(u.Device, known))
}

// addFault keeps the first.
func (u *Unit) addFault(p health.Problem) {
	if u.Fault == "" {
		u.Fault, u.Advice, u.Resumable = p.String(), strings.TrimPrefix(p.String(), p.Cause), p.Resumable
	}
}

func exclusion(d gpu.Device, units []gpu.Device, cfg config.GPUs) string {
	for _, s := range cfg.Exclude {
		if s.Name == config.Display && selects(s, d) {
			return "excluded by the configuration, since it drives a display"
		}
		if selects(s, d) {
			return "excluded by the configuration"
		}
	}
	if d.BuiltIn && slices.ContainsFunc(units, func(other gpu.Device) bool { return !other.BuiltIn }) {
		return "built into the processor, and not given out beside real cards"
	}
	if d.MIG {
		return "MIG is on, but it has no slices; create some with nvidia-smi mig"
	}
	return ""
}

func selects(s config.Selector, d gpu.Device) bool {
	return d.Is(s.Name) || s.Name == config.Display && d.DrivesDisplay()
}
