package status

import (
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// forecasts is the number of waiters whose latest start is worked out.
const forecasts = 50

// Describe reports a view of this host, with qwrap's holders. Its waiters have no names yet.
func Describe(n *node.Node, view node.View, facts node.Facts) Report {
	who := NewClaimants(n.Gates, facts.Gates)
	who.details = n.Gates.Details(view.Gates()...)
	report := New(n.Store.Host, view, who.Of)
	report.Reservations = NewReservations(facts.Reservations(n.Config.Reserve), view.Devices())
	held := view.HeldByUsers(func(gate string) (int, bool) { d, found := who.details[gate]; return d.Peer.UID, found })
	order, slots := claim.NewOrder(facts.Gates, held, n.Config.Qwrap.Order == config.Fair), slotsOf(view, who.details, facts.Now)
	for i, w := range order.Expected() {
		waiter := Waiter{Holder: Holder{Since: w.Ticket.Time()}, Count: w.Count, gate: w.Gate()}
		if i < forecasts {
			waiter.LatestStart = order.LatestStart(w, slots, facts.Now)
		}
		report.Waiters = append(report.Waiters, waiter)
	}
	return report
}

// Slots asks the commands that hold units when they end.
func Slots(view node.View, gates claim.Gates, now time.Time) []claim.Slot {
	return slotsOf(view, gates.Details(view.Gates()...), now)
}

// slotsOf leaves the time unknown for a unit with a fault, a reservation, or a holder without a time limit.
func slotsOf(view node.View, details map[string]claim.Details, now time.Time) (slots []claim.Slot) {
	for _, u := range view {
		slot := claim.Slot{Device: u.Device, Free: now, UID: -1}
		known := u.Fault == "" && u.Upcoming == nil
		for _, h := range u.Holders {
			d := details[h.Gate]
			known, slot.UID = known && !d.Until.IsZero(), d.Peer.UID
			if d.Until.After(slot.Free) {
				slot.Free = d.Until
			}
		}
		if !known {
			slot.Free = time.Time{}
		}
		slots = append(slots, slot)
	}
	return slots
}

// NameWaiters asks who each waiter is, which wakes them all.
func (r Report) NameWaiters(who *Claimants) {
	var gates []string
	for _, w := range r.Waiters {
		gates = append(gates, w.gate)
	}
	who.details = who.gates.Details(gates...)
	for i, w := range r.Waiters {
		r.Waiters[i].Holder = who.Of(w.gate)
		r.Waiters[i].Since = w.Since
	}
}

// Claimants tells who is behind a gate.
type Claimants struct {
	gates   claim.Gates
	list    claim.List
	claims  map[claim.Peer]claim.Claim // read when first needed
	users   map[int]string
	details map[string]claim.Details
}

// NewClaimants is for the gates in a list.
func NewClaimants(gates claim.Gates, list claim.List) *Claimants {
	return &Claimants{gates: gates, list: list, users: map[int]string{}}
}

// Of describes the holder of a gate, and is empty if there is none. The kernel gives
// the user and the process, and the job is the holder's own word.
func (c *Claimants) Of(gate string) Holder {
	details, asked := c.details[gate]
	peer, err := details.Peer, error(nil)
	if !asked {
		peer, err = c.gates.Peer(gate)
	}
	pid := peer.PID
	if err != nil || peer.Ended() {
		pid = c.liveProcess(gate, peer)
	}
	if err != nil { // nobody serves the gate, and its backlog is full
		peer.UID, _, err = proc.Credentials(pid)
	}
	if err != nil {
		return Holder{}
	}
	if c.users[peer.UID] == "" {
		c.users[peer.UID] = proc.UserName(peer.UID)
	}
	args := proc.Arguments(pid)
	if len(args) > 3 && args[1] == claim.DetachedFlag {
		args = slices.Replace(args, 0, 3, "qwrap")
	}
	holder := Holder{
		User: c.users[peer.UID], UID: peer.UID, PID: pid, JobName: text.Cut(text.Command(args...), 200),
		Note: details.Note, Until: details.Until, idle: details.Idle,
	}
	if pid == 0 && peer.PID != 0 {
		holder.PID, holder.JobName = peer.PID, "(ended; a process that it started holds on)"
	}
	if own, found := c.claimOf(peer); found {
		holder.Job, holder.Since = own.Job, own.Ticket.Time()
	}
	return holder
}

// liveProcess finds the process that has inherited a gate, or returns 0. Only its owner and root
// can see that in /proc, so the keeper is asked first.
func (c *Claimants) liveProcess(gate string, peer claim.Peer) int {
	answered := make(chan struct{}, 1)
	if link, err := c.gates.Link(gate, answered); err == nil {
		defer link.Close()
		link.Ask()
		select {
		case <-answered:
		case <-time.After(300 * time.Millisecond):
		}
		pid, _ := link.Answer()
		if uid, _, err := proc.Credentials(pid); err == nil && uid == peer.UID {
			return pid
		}
	}
	return proc.WithSocket(c.list[gate])
}

func (c *Claimants) claimOf(peer claim.Peer) (claim.Claim, bool) {
	if c.claims == nil {
		c.claims = map[claim.Peer]claim.Claim{}
		for _, own := range c.list.Claims() {
			if holder, err := c.gates.Peer(own.Gate()); err == nil {
				c.claims[holder] = own
			}
		}
	}
	own, found := c.claims[peer]
	return own, found
}
