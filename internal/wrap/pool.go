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

// withinVariable lists the allocations that this qwrap lies in, the outermost first.
const withinVariable = "GPULEASE_QWRAP_WITHIN"

// pool is the GPUs that a qwrap may choose from: the host's, or an allocation.
type pool struct {
	share gpu.Share // of an allocation that is one
	// gates are the host's, except inside a lease or another qwrap's claim. There the
	// host's gate is taken already, and commands share the allocation out by gates of its own.
	gates claim.Gates
	// within names that lease or claim, after any that it lies in itself.
	within []string
	// members names the devices of an allocation, and visible says how the runtime must be told
	// each, where that is known.
	members, visible []string
	origin           string // what made the allocation
}

func (p pool) inner() bool { return len(p.within) > 0 }
func (p pool) whole() bool { return p.origin == "" }

func (p pool) size() int { return len(p.members) }

// find returns a device's place among the members, or -1.
func (p pool) find(d gpu.Device) int {
	return slices.IndexFunc(p.members, func(name string) bool {
		if p.filtered() {
			return d.IsVisibleAs(name)
		}
		return d.Is(name) || !p.inner() && strings.HasPrefix(name, "GPU-") && d.IsVisibleAs(name)
	})
}

// filtered reports whether the members come from the user's own variables.
func (p pool) filtered() bool { return !p.inner() && len(p.visible) > 0 }

// findPool settles the pool, and the line to stand in.
func (s *search) findPool(ctx context.Context) error {
	found, err := s.innermostPool(ctx, s.job)
	if err != nil {
		return err
	}
	if found.gates != s.line.Gates {
		s.line.Leave()
	}
	s.pool, s.line.Gates, s.line.StateDir = found, found.gates, s.Store.StateDir
	return nil
}

// innermostPool looks for an allocation to stay inside.
func (w Wrapper) innermostPool(ctx context.Context, j *job) (pool, error) {
	host := w.Gates
	gates, stored, err := w.Holdings()
	if err != nil {
		return pool{}, err
	}
	own := w.ownLease(stored, j)
	filters := ledger.ReadFilters(w.Vendor().Filters, w.Environ)
	inherited, settings, restricted := filters.Names, strings.Join(filters.Settings, " "), len(filters.Settings) > 0

	if ticket, environ := w.outerClaim(gates, j); ticket != "" {
		a := ledger.Inherited(environ)
		if len(a.IDs) == 0 {
			return pool{}, errors.New("this runs under qwrap --cpu, which has no GPU to give; start it outside")
		}
		within := append(ledger.ParseList(proc.Getenv(environ, withinVariable)), string(ticket))
		return innerPool(host, within, a, inherited, "the outer qwrap"), nil
	}
	switch {
	case own != nil && len(own.GPUs) > 0:
		return innerPool(host, []string{own.Key()}, own.For(os.Getpid()).Assignment, inherited, "job "+own.Job), nil
	case own != nil && !w.Config.Qwrap.AllowUnbooked:
		request := "-l " + string(w.Config.Resource) + "=1"
		if j != nil && j.GPURequest != "" {
			request = j.GPURequest
		}
		return pool{}, fmt.Errorf("job %s asked for no GPU, and the scheduler hands out this host's; submit it with %s", own.Job, request)
	case own != nil:
		return pool{gates: host}, nil
	}

	if j != nil {
		details, err := j.ask(ctx)
		if details.NoneGranted && !w.Config.Qwrap.AllowUnbooked {
			return pool{}, fmt.Errorf("the scheduler has granted job %s no GPU on this host; submit it with -l %s=1",
				j.ID, w.Config.Resource)
		}
		_, set := proc.Lookup(w.Environ, ledger.VisibleVariable)
		if len(details.Granted) > 0 && (!set || details.Carried) {
			return pool{gates: host, members: details.Granted, origin: "job " + j.ID}, nil
		}
		if restricted && err == nil && details.Carried {
			w.note("%s came along from where the job was submitted, and is ignored", settings)
			restricted = false
		}
	}
	if !restricted {
		return pool{gates: host}, nil
	}
	if len(inherited) == 0 {
		return pool{}, fmt.Errorf("%s allows no GPU; ask the scheduler for one, or unset the variable if it is your own",
			quoteValues(filters.Settings))
	}
	return pool{gates: host, members: inherited, visible: inherited, origin: settings}, nil
}

// quoteValues makes an empty value show.
func quoteValues(settings []string) string {
	var quoted []string
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		quoted = append(quoted, fmt.Sprintf("%s=%q", name, value))
	}
	return strings.Join(quoted, " ")
}

// innerPool is an assignment, or the part of it to which the user has narrowed CUDA_VISIBLE_DEVICES.
func innerPool(host claim.Gates, within []string, a ledger.Assignment, inherited ledger.List, origin string) pool {
	gates := host.Within(within[len(within)-1])
	p := pool{gates: gates, within: within, share: a.Share, origin: origin, members: a.IDs, visible: a.Visible}
	if len(p.visible) != len(p.members) {
		p.visible = nil
	}
	narrow := pool{gates: gates, within: within, share: a.Share, origin: origin}
	for _, name := range inherited {
		i := max(slices.Index(p.visible, name), slices.Index(a.Names(), name)) // by index or by UUID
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
func (w Wrapper) outerClaim(gates claim.List, j *job) (claim.Ticket, []string) {
	claims := gates.Claims()
	if len(claims) == 0 {
		return "", nil
	}
	ancestors := proc.Ancestors(os.Getppid())
	ticketIn := func(environ []string, own bool) claim.Ticket {
		ticket, inJob, _ := strings.Cut(proc.Getenv(environ, claim.Variable), "/")
		i := slices.IndexFunc(claims, func(c claim.Claim) bool { return string(c.Ticket) == ticket })
		// In another job than the one it was set in, the variable came with qsub -V.
		if i < 0 || inJob != j.id() && (j != nil || own) {
			return ""
		}
		peer, err := w.Gates.Peer(claims[i].Gate()) // a gate that nobody serves may take no more connections
		if err == nil && peer.UID != os.Geteuid() && !slices.ContainsFunc(ancestors, func(p proc.Process) bool { return p.PID == peer.PID }) {
			return ""
		}
		return claims[i].Ticket
	}
	if ticket := ticketIn(w.Environ, true); ticket != "" {
		return ticket, w.Environ
	}
	for _, p := range ancestors {
		environ := proc.Environ(p.PID)
		if ticket := ticketIn(environ, false); ticket != "" {
			return ticket, environ
		}
	}
	return "", nil
}

// Inside reports whether this process runs under a qwrap.
func (w Wrapper) Inside() bool {
	gates, _ := w.Gates.ListAfterKeepers()
	ticket, _ := w.outerClaim(gates, w.job())
	return ticket != ""
}
