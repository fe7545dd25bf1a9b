package claim

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

// A gate's name says what it stands for. Programs of earlier releases may still hold and read these names.
//
//	ID                       a command holds the unit
//	ID+N                     a further command holds it: one that shares it, or runs inside another's allocation
//	ID+N+SHARE               a command holds a share of it
//	admission                somebody is taking a share
//	grant/ID                 a hook is about to lease it
//	card/CARD/GATE           the card of a gate's MIG slice, in short
//	claim/TICKET/JOB         a qwrap that has its GPUs, or waits for them in a job
//	line/WAITER/COUNT/CARDS  a qwrap that waits: TICKET.UID.SLICES.LIMIT, or only TICKET in earlier releases
//	turn/TICKET/…            how the first waiter of a user stands; see turn
//	private/ID               the unit's holder takes no guests
//	keeper/PID/TICKET        the keeper of a command's gates, until the command ends
//	usage/TICKET             a keeper that has yet to write its command's last usage record
//	job/JOB, name/JOB        locks among the qwraps of one job
//	hooks/PERIOD             hooks run on this host, so it must have a ledger
//
// Anyone can bind any name, so what matters is checked against the gate's Peer.

// Ticket names one qwrap at one moment. Earlier tickets sort first.
type Ticket string

const (
	ticketDigits = 16 // of its time; the pid follows
	jobLimit     = 48 // what is left of a socket name's 107 bytes
)

// NewTicket returns a ticket for now.
func NewTicket() Ticket {
	return Ticket(fmt.Sprintf("%0*x%06x", ticketDigits, int64(proc.Uptime()), os.Getpid()))
}

// Time is when the ticket was drawn.
func (t Ticket) Time() time.Time {
	drawn, _ := strconv.ParseInt(string(t[:min(len(t), ticketDigits)]), 16, 64)
	return proc.BootTime().Add(time.Duration(drawn))
}

// Claim tells of one qwrap.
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

// Claims picks out the claims.
func (l List) Claims() (claims []Claim) {
	for name := range l {
		if rest, found := strings.CutPrefix(name, "claim/"); found {
			if ticket, job, found := strings.Cut(rest, "/"); found {
				claims = append(claims, Claim{Ticket(ticket), job})
			}
		}
	}
	return claims
}

// KeeperGate names the gate of this process's keeper.
func KeeperGate() string { return fmt.Sprintf("keeper/%d/%s", os.Getpid(), NewTicket()) }

// UsageGate names the gate at which a keeper tells its command's usage so far.
func UsageGate(ticket Ticket) string { return "usage/" + string(ticket) }

// UsageGates picks out those gates.
func (l List) UsageGates() (gates []string) {
	for name := range l {
		if strings.HasPrefix(name, "usage/") {
			gates = append(gates, name)
		}
	}
	return gates
}

// JobLock names the gate that a job's qwraps take to change its name or its fate.
func JobLock(job string) string { return "job/" + ShortJob(job) }

// RenameLock names the gate of the one keeper that is about to take a GPU out of a job's name.
func RenameLock(job string) string { return "name/" + ShortJob(job) }
