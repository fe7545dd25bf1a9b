package node

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Shares lists one holder for each share of the unit.
func (u Unit) Shares() (shares []Holder) {
	for _, h := range u.Holders {
		if h.Share.MiB > 0 && !slices.ContainsFunc(shares, func(other Holder) bool { return other.Share == h.Share }) {
			shares = append(shares, h)
		}
	}
	return shares
}

// PartOf is the figures of the unit that a share accounts for. Load and energy cannot be divided.
func (u Unit) PartOf(share gpu.Share) gpu.Device {
	if share.MiB == 0 {
		return u.Device
	}
	var part gpu.Device
	if i := slices.IndexFunc(u.Holders, func(h Holder) bool { return h.Share == share }); i >= 0 {
		part.MemoryUsedMiB = u.Holders[i].UsedMiB
	}
	return part
}

// Observe takes a sample of each unit of a running job or command. interval is the usual time between two.
func (v View) Observe(l *ledger.Lease, probed ledger.Period, now time.Time, interval time.Duration) {
	for _, u := range v {
		held := l.Held(u.ID())
		if held == nil || probed.Began < held.Meter.Read {
			continue
		}
		held.Meter.Idle.Observe(u.Device, l.State == ledger.Suspended, now, interval)
		if u.Lost == "" {
			held.Meter.Observe(u.PartOf(l.Assignment.Share), probed, now)
		}
	}
}

// OverShare reports whether a holder uses more than it has declared.
func (h Holder) OverShare() bool { return h.UsedMiB != nil && *h.UsedMiB > h.Share.MiB }

// DescribeExcess names a holder that is over its share.
func (h Holder) DescribeExcess() string {
	who := fmt.Sprintf("job %s of %s", h.Job, h.User)
	if h.Lease == nil {
		who = describe(largestFirst(h.Processes)) + ", under qwrap,"
	}
	return fmt.Sprintf("%s uses %d MiB, over its share of %s", who, *h.UsedMiB, gpu.Size(h.Share.MiB))
}

// countShares finds what each share uses, and the room that is left. Shares are admitted by what they declare,
// since those that start together have not allocated yet. Use beyond that takes room too.
func (f Facts) countShares(u *Unit) {
	usable := cmp.Or(f.AllocationMiB, u.UsableMiB())
	if u.State == gpu.Free {
		u.RoomMiB = usable
	}
	if len(u.Shares()) == 0 {
		return
	}
	owned := func(id string) []gpu.Process {
		return slices.DeleteFunc(u.Computing(), func(p gpu.Process) bool {
			owner, seen := f.Owners[p.PID]
			return !seen || owner != id || p.MemoryMiB == nil
		})
	}
	// Where the driver's list leaves memory unexplained, a holder without processes may have it.
	complete := u.Processes != nil && !slices.ContainsFunc(u.Computing(), func(p gpu.Process) bool {
		_, seen := f.Owners[p.PID]
		return !seen || p.MemoryMiB == nil
	}) && (u.MemoryUsedMiB == nil || u.SystemMemory || *u.MemoryUsedMiB-u.MemoryOf(u.Processes) <= idleListMiB)
	for i, h := range u.Holders {
		if processes := owned(h.Share.ID); h.Share.MiB > 0 && (complete || len(processes) > 0) {
			u.Holders[i].Processes, u.Holders[i].UsedMiB = processes, new(u.MemoryOf(processes))
		}
	}

	var declared, taken int64
	var remarks []string
	for _, h := range u.Shares() {
		declared, taken = declared+h.Share.MiB, taken+h.Share.MiB
		if h.OverShare() {
			taken, remarks = taken+*h.UsedMiB-h.Share.MiB, append(remarks, h.DescribeExcess())
		}
		if h.Over || h.Lease != nil && h.Lease.State == ledger.Suspended {
			remarks = append(remarks, h.Reason)
		}
	}
	if strangers := owned(""); len(strangers) > 0 {
		taken, remarks = taken+u.MemoryOf(strangers), append(remarks, "used from outside too: "+describe(strangers))
	}
	if u.MemoryUsedMiB != nil && !u.SystemMemory && f.isCurrent(*u) {
		taken = max(taken, *u.MemoryUsedMiB)
	}
	if f.InAllocation {
		taken = declared
	}
	if slices.ContainsFunc(u.Holders, func(h Holder) bool { return h.Share.MiB == 0 }) {
		return
	}
	if u.Fault == "" {
		u.RoomMiB = max(usable-taken, 0)
	}
	summary := fmt.Sprintf("%s in %s, with room for %s", gpu.Size(declared), text.Count(len(u.Shares()), "share"), gpu.Size(u.RoomMiB))
	u.Reason = strings.TrimSuffix(strings.Join(append(remarks, summary, u.Fault), "; "), "; ")
}

// isCurrent reports whether the probe's figure of used memory is free of holders that have gone since.
func (f Facts) isCurrent(u Unit) bool {
	then := f.Then.Where(func(old Unit) bool { return old.ID() == u.ID() })
	return !f.Explained[u.ID()] || len(then) == 1 && !slices.ContainsFunc(then[0].Holders, func(old Holder) bool {
		return !slices.ContainsFunc(u.Holders, func(h Holder) bool { return h.Share == old.Share })
	})
}

// findOwners finds the share of each process on a unit that has shares. A command's are those at or below its process.
func (n *Node) findOwners(f Facts) map[int]string {
	if !slices.ContainsFunc(gpu.Units(f.Cards), func(d gpu.Device) bool { return len(d.Processes) > 0 }) {
		return nil
	}
	commands, shared := map[int]string{}, map[string]bool{}
	for _, hold := range f.Gates.Holds() {
		if hold.Share.MiB == 0 {
			continue
		}
		shared[hold.Unit] = true
		if peer, err := n.Gates.Peer(hold.Gate); err == nil && !hold.Grant {
			commands[peer.PID] = hold.Share.ID
		}
	}
	leases := slices.DeleteFunc(slices.Clone(f.Ledger.Leases), func(l ledger.Lease) bool {
		return l.Assignment.Share.MiB == 0 || l.State == ledger.Released
	})
	owners := map[int]string{}
	for _, d := range gpu.Units(f.Cards) {
		here := slices.DeleteFunc(slices.Clone(leases), func(l ledger.Lease) bool { return l.Held(d.ID()) == nil })
		for _, onGPU := range d.Computing() {
			if !shared[d.ID()] && len(here) == 0 {
				break
			}
			if line := proc.Ancestors(onGPU.PID); len(line) > 0 {
				owners[onGPU.PID] = ownerOf(line, commands, here)
			}
		}
	}
	return owners
}

// ownerOf is given a process and then its ancestors.
func ownerOf(line []proc.Process, commands map[int]string, leases []ledger.Lease) string {
	for _, l := range leases {
		if l.Owns(line[0]) {
			return l.Assignment.Share.ID
		}
	}
	for _, p := range line {
		if id := commands[p.PID]; id != "" {
			return id
		}
	}
	return ""
}

// Excess is news of a holder that is over its share, for itself or for a neighbour.
type Excess struct {
	Share string // the ID of the one that is over
	Line  string
	// Kill lists the processes to end, for the holder itself where the site wants that.
	Kill []gpu.Process
}

// ExcessesFor lists what the holder of a share is to be told.
func (v View) ExcessesFor(share gpu.Share, kill bool) (all []Excess) {
	for _, u := range v {
		shares := u.Shares()
		if !slices.ContainsFunc(shares, func(h Holder) bool { return h.Share == share }) {
			continue
		}
		for _, h := range slices.DeleteFunc(shares, func(h Holder) bool { return !h.OverShare() }) {
			e := Excess{Share: h.Share.ID, Line: fmt.Sprintf("on GPU %s, %s", u.Label(), h.DescribeExcess())}
			switch {
			case h.Share != share:
				e.Line += "; if your program runs out of GPU memory, that is the likely cause"
			case kill:
				e.Line, e.Kill = e.Line+"; its processes on the GPU are killed. Ask for a larger share", h.Processes
			default:
				e.Line += "; that can make its neighbours fail. Ask for a larger share"
			}
			all = append(all, e)
		}
	}
	return all
}

// Enforce kills the processes in Kill.
func (e Excess) Enforce() {
	for _, onGPU := range e.Kill {
		if p, err := proc.Stat(onGPU.PID); err == nil {
			_ = p.Signal(syscall.SIGKILL)
		}
	}
}
