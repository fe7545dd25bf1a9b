package wrap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// claimVariable holds TICKET/JOB of the qwrap that a process runs under.
const claimVariable = "GPULEASE_QWRAP"

// pool is the GPUs that a qwrap may choose from: the host's, or an allocation.
type pool struct {
	// gates are the host's, except inside a lease or another qwrap's claim. There the
	// host's gate is taken already, and commands share the allocation out by gates of its own.
	gates claim.Gates
	inner bool
	// members names the devices of an allocation, and visible says how CUDA must be told
	// each, where that is known.
	members, visible []string
	origin           string // what made the allocation
}

func (p pool) whole() bool { return p.origin == "" }

func (p pool) size() int { return len(p.members) }

// find returns a device's place among the members, or -1. CUDA takes the start of a UUID too.
func (p pool) find(d gpu.Device) int {
	return slices.IndexFunc(p.members, func(name string) bool {
		return d.Is(name) || !p.inner && len(name) > len("GPU-") && strings.HasPrefix(strings.ToLower(d.UUID), strings.ToLower(name))
	})
}

// findPool looks for an allocation to stay inside, the innermost first.
func (w Wrapper) findPool(ctx context.Context, j *job) (pool, error) {
	host := w.Gates
	stored, err := w.Store.Read()
	if err != nil {
		return pool{}, err
	}
	own := w.ownLease(&stored, j)
	inherited, restricted := proc.Lookup(w.Environ, ledger.VisibleVariable)

	if ticket, environ := w.outerClaim(j); ticket != "" {
		a := ledger.Inherited(environ)
		if len(a.IDs) == 0 {
			return pool{}, errors.New("this runs under qwrap --cpu, which has no GPU to give; start it outside")
		}
		return innerPool(host.Within(string(ticket)), a, inherited, "the outer qwrap"), nil
	}
	switch {
	case own != nil && len(own.GPUs) > 0:
		return innerPool(host.Within(own.Key()), own.For(os.Getpid()).Assignment, inherited, "job "+own.Job), nil
	case own != nil && !w.Config.Qwrap.AllowUnbooked:
		return pool{}, fmt.Errorf("job %s asked for no GPU, and the scheduler hands out this host's; submit it with -l %s=1", own.Job, w.Config.Resource)
	case own != nil:
		return pool{gates: host}, nil
	}

	if j != nil {
		details, err := j.ask(ctx)
		if len(details.Granted) > 0 && (!restricted || details.Carried) {
			return pool{gates: host, members: details.Granted, origin: "job " + j.ID}, nil
		}
		if restricted && err == nil && details.Carried {
			w.note("%s=%s came along from where the job was submitted, and is ignored", ledger.VisibleVariable, inherited)
			restricted = false
		}
	}
	if !restricted {
		return pool{gates: host}, nil
	}
	names := splitVisible(inherited)
	if len(names) == 0 {
		return pool{}, fmt.Errorf("%s=%q allows no GPU; ask the scheduler for one, or unset the variable if it is your own", ledger.VisibleVariable, inherited)
	}
	return pool{gates: host, members: names, visible: names, origin: ledger.VisibleVariable + "=" + inherited}, nil
}

// innerPool is an assignment, or the part of it to which the user has narrowed CUDA_VISIBLE_DEVICES.
func innerPool(gates claim.Gates, a ledger.Assignment, inherited, origin string) pool {
	p := pool{gates: gates, inner: true, origin: origin, members: a.IDs, visible: a.Visible}
	if len(p.visible) != len(p.members) {
		p.visible = nil
	}
	narrow := pool{gates: gates, inner: true, origin: origin}
	for _, name := range splitVisible(inherited) {
		i := slices.Index(p.visible, name)
		if i < 0 {
			return p
		}
		narrow.members, narrow.visible = append(narrow.members, p.members[i]), append(narrow.visible, name)
	}
	if narrow.size() == 0 {
		return p
	}
	return narrow
}

// ownLease finds the lease of the job that this runs in. The variable alone proves little,
// since qsub -V carries it into other jobs.
func (w Wrapper) ownLease(stored *ledger.Ledger, j *job) *ledger.Lease {
	if len(stored.Leases) == 0 {
		return nil
	}
	now := time.Now()
	if above := stored.Above(os.Getpid(), now); above != nil {
		return above
	}
	for i, l := range stored.Leases {
		mine := l.UID == os.Getuid() || os.Getuid() == 0
		if mine && !l.Over(now) && (j != nil && j.ID == l.Job || j == nil && l.Key() == w.getenv(ledger.KeyVariable)) {
			return &stored.Leases[i]
		}
	}
	return nil
}

// outerClaim finds the qwrap that this runs under, and the environment that it gave.
// Ancestors are asked too: after env -i, a qwrap would wait for its own parent for ever.
func (w Wrapper) outerClaim(j *job) (claim.Ticket, []string) {
	held, _ := w.Gates.Settle()
	claims := claim.Claims(held)
	ours := func(claim claim.Claim) bool {
		holder, err := w.Gates.Peer(claim.Gate())
		// A gate that nobody attends may take no more connections.
		return err != nil || holder.UID == os.Geteuid() ||
			slices.ContainsFunc(proc.Ancestors(os.Getppid()), func(p proc.Process) bool { return p.PID == holder.PID })
	}
	standing := func(environ []string, own bool) claim.Ticket {
		value, _ := proc.Lookup(environ, claimVariable)
		ticket, inJob, _ := strings.Cut(value, "/")
		// In another job than the one it was set in, the variable came with qsub -V.
		if (inJob == j.id() || j == nil && !own) && slices.ContainsFunc(claims, func(c claim.Claim) bool { return string(c.Ticket) == ticket && ours(c) }) {
			return claim.Ticket(ticket)
		}
		return ""
	}
	if ticket := standing(w.Environ, true); ticket != "" {
		return ticket, w.Environ
	}
	if len(claims) > 0 {
		for _, p := range proc.Ancestors(os.Getppid()) {
			environ := proc.Environ(p.PID)
			if ticket := standing(environ, false); ticket != "" {
				return ticket, environ
			}
		}
	}
	return "", nil
}

// Inside reports whether this process runs under a qwrap.
func (w Wrapper) Inside() bool {
	ticket, _ := w.outerClaim(w.job())
	return ticket != ""
}

// splitVisible reads CUDA_VISIBLE_DEVICES as CUDA does, up to the first entry that names no device.
func splitVisible(list string) []string {
	var names []string
	for _, name := range ledger.ParseList(list) {
		kind, _, _ := strings.Cut(strings.ToUpper(name), "-")
		if kind != "GPU" && kind != "MIG" && strings.Trim(name, "0123456789") != "" || slices.Contains(names, name) {
			break
		}
		names = append(names, name)
	}
	return names
}
