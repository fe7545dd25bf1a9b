package status

import (
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Describe reports a view of this host, with qwrap's holders. Its waiters have no names yet.
func Describe(n *node.Node, view node.View, gates claim.List) Report {
	report := New(n.Store.Host, view, NewClaimants(n.Gates, gates).Of)
	for _, w := range gates.Waiters() {
		report.Waiters = append(report.Waiters, Waiter{Holder: Holder{Since: w.Ticket.Time()}, Count: w.Count, gate: w.Gate()})
	}
	return report
}

// NameWaiters asks who each waiter is, which wakes them all.
func (r Report) NameWaiters(who *Claimants) {
	for i, w := range r.Waiters {
		r.Waiters[i].Holder = who.Of(w.gate)
		r.Waiters[i].Since = w.Since
	}
}

// Claimants tells who is behind a gate.
type Claimants struct {
	gates  claim.Gates
	list   claim.List
	claims map[claim.Peer]claim.Claim // read when first needed
	users  map[int]string
}

// NewClaimants is for the gates in a list.
func NewClaimants(gates claim.Gates, list claim.List) *Claimants {
	return &Claimants{gates: gates, list: list, users: map[int]string{}}
}

// Of describes the holder of a gate, and is empty if there is none. The kernel gives
// the user and the process, and the job is the holder's own word.
func (c *Claimants) Of(gate string) Holder {
	peer, err := c.gates.Peer(gate)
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
	holder := Holder{User: c.users[peer.UID], PID: pid, JobName: text.Cut(text.Command(proc.Arguments(pid)...), 200)}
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
