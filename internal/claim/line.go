package claim

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Beside the gates of GPUs, qwrap holds gates whose names are notices to others:
//
//	claim/TICKET/JOB         a qwrap, from its start to its command's end
//	line/TICKET/COUNT/CARDS  a qwrap that waits
//	keeper/PID/TICKET        the keeper of that qwrap's gates, which lets go of this one last
//
// Anyone can put up any notice, so what matters is checked against the gate's Holder.

// Ticket names one qwrap at one moment. Earlier tickets sort first.
type Ticket string

const (
	ticketDigits = 16 // of its time; the pid follows
	jobLimit     = 48 // what is left of a socket name's 107 bytes
	settleLimit  = time.Second
)

// NewTicket returns a ticket for now.
func NewTicket() Ticket {
	return Ticket(fmt.Sprintf("%0*x%06x", ticketDigits, int64(uptime()), os.Getpid()))
}

func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now)
	return time.Duration(now.Nano())
}

// Time is when the ticket was drawn.
func (t Ticket) Time() time.Time {
	drawn, _ := strconv.ParseInt(string(t[:min(len(t), ticketDigits)]), 16, 64)
	return time.Now().Add(time.Duration(drawn) - uptime())
}

// Within returns gates that are apart from all others, for sharing out one allocation.
func (g Gates) Within(allocation string) Gates {
	scope := fnv.New64a()
	scope.Write([]byte(g.prefix + allocation))
	return Gates{prefix: fmt.Sprintf("@gpulease/%016x/", scope.Sum64())}
}

// Peer names the process that opened a gate.
func (g Gates) Peer(name string) (Peer, error) {
	conn, holder, err := g.Connect(name)
	if err == nil {
		_ = conn.Close()
	}
	return holder, err
}

// Claim is the notice of one qwrap.
type Claim struct {
	Ticket Ticket
	Job    string // empty outside a job
}

// NewClaim returns a claim with a new ticket.
func NewClaim(job string) Claim { return Claim{NewTicket(), ShortJob(job)} }

// ShortJob cuts a job's id to what fits into the name of a gate.
func ShortJob(job string) string { return job[:min(len(job), jobLimit)] }

// Gate is the name of the claim's gate.
func (c Claim) Gate() string { return "claim/" + string(c.Ticket) + "/" + c.Job }

// Claims picks the claims out of a list of gates.
func Claims(held map[string]bool) []Claim {
	var claims []Claim
	for name := range held {
		if parts := strings.SplitN(name, "/", 3); len(parts) == 3 && parts[0] == "claim" {
			claims = append(claims, Claim{Ticket(parts[1]), parts[2]})
		}
	}
	return claims
}

// Cards is a set of card indices.
type Cards uint64

// Card is the set of one card.
func Card(index int) Cards { return 1 << (index % 64) }

// Waiter is a place in the waiting line.
type Waiter struct {
	Ticket Ticket
	Count  int
	// Cards are those that could serve the waiter, which later ones leave alone.
	Cards Cards
}

// Gate is the name of the waiter's gate.
func (w Waiter) Gate() string { return fmt.Sprintf("line/%s/%d/%x", w.Ticket, w.Count, w.Cards) }

// Line picks the waiters out of a list of gates, first come first.
func Line(held map[string]bool) []Waiter {
	var line []Waiter
	for name := range held {
		if parts := strings.Split(name, "/"); len(parts) == 4 && parts[0] == "line" {
			count, _ := strconv.Atoi(parts[2])
			cards, _ := strconv.ParseUint(parts[3], 16, 64)
			if waiter := (Waiter{Ticket(parts[1]), count, Cards(cards)}); count > 0 && waiter.Gate() == name {
				line = append(line, waiter)
			}
		}
	}
	slices.SortFunc(line, func(a, b Waiter) int { return cmp.Compare(a.Ticket, b.Ticket) })
	// For a moment, a waiter whose cards change has two gates.
	return slices.CompactFunc(line, func(a, b Waiter) bool { return a.Ticket == b.Ticket })
}

// KeeperGate names the gate of this process's keeper.
func KeeperGate() string { return fmt.Sprintf("keeper/%d/%s", os.Getpid(), NewTicket()) }

// Settle gives the keepers of commands that have just ended the moment that they need to
// let go, so that a GPU is free for whatever a script starts next. It returns the gates that are held.
func (g Gates) Settle() (map[string]bool, error) {
	held, err := g.List()
	deadline, waited := time.Now().Add(settleLimit), false
	for name := range held {
		var pid int
		if _, err := fmt.Sscanf(name, "keeper/%d/", &pid); err != nil || !(Peer{PID: pid}).Ended() {
			continue
		}
		waited = true
		if conn, holder, err := g.Connect(name); err == nil {
			if holder.Ended() && conn.SetReadDeadline(deadline) == nil {
				_, _ = conn.Read(make([]byte, 1))
			}
			_ = conn.Close()
		}
	}
	if waited {
		return g.List()
	}
	return held, err
}

// Ended reports whether the holder is known to be gone. Its gate may live on in other processes.
func (h Peer) Ended() bool {
	p, err := proc.Stat(h.PID)
	return h.PID > 0 && (p.Zombie || err != nil && !proc.ID{PID: h.PID}.Alive())
}

// Stopped reports whether the holder is suspended, as by Ctrl-Z.
func (h Peer) Stopped() bool {
	p, _ := proc.Stat(h.PID)
	return p.Stopped
}
