package health

import (
	"slices"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
)

// Findings is what the health check has found for one job or command, on all the devices that it tried.
type Findings struct {
	Passed bool           // on some device
	Failed []ledger.Drain // each with its exit status
	Detail string         // of the last failure
	// Untested says why the check could not test, where the fault is its own.
	Untested string
	// Limited is set when the check ran within a job's memory limit. A failure then counts
	// only beside a pass, so that no job can take healthy devices out of service.
	Limited bool
}

// Conclusion is what follows from findings.
type Conclusion struct {
	Quarantine []ledger.Drain
	// CheckAtFault is set when the check has failed alike on every card. It then quarantines nothing.
	CheckAtFault bool
}

// Conclude applies findings to the stored drains.
// inService lists the host's devices that nothing but a quarantine keeps from jobs.
func Conclude(stored *ledger.Drains, f Findings, inService []gpu.Device) Conclusion {
	f.Failed = slices.Clone(f.Failed)
	for i, drain := range f.Failed {
		if k := slices.IndexFunc(inService, func(d gpu.Device) bool { return d.ID() == drain.ID }); k >= 0 {
			f.Failed[i].Card = inService[k].Card
		}
	}
	switch {
	case f.Passed: // so the check works, and every failure is its device's
		for _, drains := range [][]ledger.Drain{stored.Drains, f.Failed} {
			for i := range drains {
				drains[i].Status = 0
			}
		}
		stored.BrokenCheck = ledger.BrokenCheck{}
	case len(f.Failed) > 0 && failsEverywhere(slices.Concat(f.Failed, stored.Drains), inService):
		if status := f.Failed[0].Status; !f.Limited {
			stored.Drains = slices.DeleteFunc(stored.Drains, func(d ledger.Drain) bool { return d.Status == status })
			stored.BrokenCheck = ledger.BrokenCheck{Status: status, Detail: f.Detail}
		}
		return Conclusion{CheckAtFault: true}
	case f.Limited:
		return Conclusion{}
	case len(f.Failed) == 0 && stored.BrokenCheck.Status == 0:
		stored.BrokenCheck.Detail = f.Untested
	}
	stored.Add(f.Failed...)
	return Conclusion{Quarantine: f.Failed}
}

// failsEverywhere reports whether each device has failed as the first of drains did. It takes two cards to tell.
func failsEverywhere(drains []ledger.Drain, inService []gpu.Device) bool {
	cards := map[int]bool{}
	for _, d := range inService {
		i := slices.IndexFunc(drains, func(drain ledger.Drain) bool { return drain.ID == d.ID() })
		switch {
		case i >= 0 && drains[i].Status == 0: // drained by hand, or known to be faulty
		case i >= 0 && drains[i].Status == drains[0].Status:
			cards[d.Index] = true
		default:
			return false
		}
	}
	return len(cards) > 1
}
