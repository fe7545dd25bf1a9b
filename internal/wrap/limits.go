package wrap

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// grace is the time between the end of a command's time, when it is asked to end, and its being killed.
func grace(limit time.Duration) time.Duration {
	return min(max(limit/10, 2*time.Second), 30*time.Second)
}

// checkLimits settles the command's time, and fails for what the site never allows. An allocation has been checked already.
func (s *search) checkLimits(host node.View) error {
	if s.limits == nil {
		isUser := func(name string) bool { return name == strconv.Itoa(s.user.UID) || name == proc.UserName(s.user.UID) }
		s.limits = new(s.Config.Qwrap.LimitsFor(isUser, s.user.InGroup))
	}
	s.limit = s.Time
	if !s.pool.inner() {
		s.limit = cmp.Or(s.Time, s.limits.MaxTime.Duration)
	}
	s.line.Waiter.Limit = 0
	if s.limit > 0 {
		s.line.Waiter.Limit = s.limit + grace(s.limit)
	}
	switch most := s.most(result{host: host, view: host}); {
	case s.pool.inner():
	case s.Request.Share && !s.Config.Qwrap.AllowShare:
		return exit(StatusUsage, "--share is turned off on this host; leave it out, or take a share of a GPU with --memory")
	case s.limits.MaxTime.IsBelow(s.Time):
		return exit(StatusUsage, "you may hold a GPU for %s at most on this host; give a shorter --time", text.Age(s.limits.MaxTime.Duration))
	case most != nil && *most < 0:
		return fmt.Errorf("you may hold %s at most on this host; ask for fewer", text.Count(s.limits.MaxGPUs.Count, "GPU"))
	}
	return nil
}

// most is how much the user may hold when the command starts, or nil for no limit. A reservation raises the limit to its size.
func (s *search) most(r result) *int {
	if s.pool.inner() || s.limits.MaxGPUs.Count == 0 {
		return nil
	}
	reserved := r.host.Where(func(u node.Unit) bool { return u.Reservation != nil && !u.Has(node.Reserved) })
	need := s.request.Count * claim.Whole
	for _, u := range r.view {
		if s.request.ShareMiB > 0 && s.request.CouldFit(u.Candidate) {
			need = min(need, u.Weight(s.request.ShareMiB))
		}
	}
	return new(max(s.limits.MaxGPUs.Count, len(reserved))*claim.Whole - need)
}

func (s *search) overLimit(now claim.Situation) string {
	if now.Most == nil || now.Held[s.user.UID] <= *now.Most {
		return ""
	}
	return fmt.Sprintf("you may hold only %s at a time", text.Count(s.limits.MaxGPUs.Count, "GPU"))
}

// held is what each user holds on the host. It asks each gate only once who holds it.
func (s *search) held(r result) map[int]int {
	if s.pool.inner() {
		return nil
	}
	before := s.uids
	s.uids = map[string]int{}
	return r.host.HeldByUsers(func(gate string) (int, bool) {
		inode := r.gates[gate]
		uid, known := before[inode]
		if !known {
			peer, err := s.Gates.Peer(gate)
			if err != nil {
				return 0, false
			}
			uid = peer.UID
		}
		s.uids[inode] = uid
		return uid, true
	})
}

// upcoming holds, by identity, the reservations of others that begin before the command's time is over.
func (s *search) upcoming(view node.View) map[string]*ledger.Reservation {
	all := map[string]*ledger.Reservation{}
	for _, u := range view {
		if u.Upcoming != nil && (s.limit == 0 || time.Until(u.Upcoming.From) < s.line.Waiter.Limit) {
			all[u.ID()] = u.Upcoming
		}
	}
	return all
}

// wishes draws a command to the units that are reserved for its user, and away from those that it would have to leave.
func (s *search) wishes(view node.View) map[string]int {
	wishes := map[string]int{}
	for _, u := range view {
		if u.Reservation != nil {
			wishes[u.ID()] = -1
		}
	}
	for id := range s.upcoming(view) {
		wishes[id] = 1
	}
	return wishes
}
