package status

import (
	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Describe reports a view of this host, with qwrap's holders and waiters.
func Describe(n *node.Node, view node.View) Report {
	gates := n.Gates
	held, _ := gates.List() // without it, the report only lacks jobs, ages and waiters
	who := NewClaimants(gates, held)
	report := New(n.Store.Host, view, func(id string) Holder { return who.Of(gates, id) })
	for _, waiter := range claim.Line(held) {
		if holder := who.Of(gates, waiter.Gate()); holder.User != "" {
			holder.Since = waiter.Ticket.Time()
			report.Waiters = append(report.Waiters, Waiter{Holder: holder, Count: waiter.Count})
		}
	}
	return report
}

// Claimants tells who is behind a gate.
type Claimants struct {
	claims map[claim.Peer]claim.Claim
	users  map[int]string
}

// NewClaimants reads the claims among a host's gates.
func NewClaimants(gates claim.Gates, held map[string]bool) Claimants {
	c := Claimants{claims: map[claim.Peer]claim.Claim{}, users: map[int]string{}}
	for _, claim := range claim.Claims(held) {
		if holder, err := gates.Peer(claim.Gate()); err == nil {
			c.claims[holder] = claim
		}
	}
	return c
}

// Of describes the holder of a gate, and is empty if there is none. The kernel gives
// the user and the process, and the job is the holder's own word.
func (c Claimants) Of(gates claim.Gates, name string) Holder {
	peer, err := gates.Peer(name)
	if err != nil {
		return Holder{}
	}
	if c.users[peer.UID] == "" {
		c.users[peer.UID] = proc.UserName(peer.UID)
	}
	holder := Holder{User: c.users[peer.UID], PID: peer.PID, JobName: text.Cut(text.Command(proc.Arguments(peer.PID)...), 200)}
	if peer.Ended() {
		holder.JobName = "(ended; a process that it started holds on)"
	}
	if claim, found := c.claims[peer]; found {
		holder.Job, holder.Since = claim.Job, claim.Ticket.Time()
	}
	return holder
}
