package wrap

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// applyName asks for the cards that an owner's name for a job names.
func applyName(r place.Request, indices []int) place.Request {
	indices = slices.Compact(slices.Sorted(slices.Values(indices)))
	if r.Count > len(indices) {
		r.Prefer = indices
		return r
	}
	for _, index := range indices {
		r.Only = append(r.Only, strconv.Itoa(index))
	}
	return r
}

// rename makes the job's name tell the cards that its qwraps hold now, and reports whether
// the name is then qwrap's. The caller holds the job's lock.
func (s *search) rename(ctx context.Context) (given bool, err error) {
	details, err := s.job.scheduler.Details(ctx)
	if err != nil {
		return false, err
	}
	facts, err := s.Gather(s.cards)
	if err != nil {
		return false, err
	}
	ours := slices.DeleteFunc(s.claimPeers(facts.Gates, s.job.ID), func(p claim.Peer) bool { return p.UID != os.Geteuid() })
	view := node.Judge(facts, s.Config)
	var cards []int
	for _, u := range view {
		for _, h := range u.Holders {
			if peer, err := s.Gates.Peer(h.Gate); err == nil && slices.Contains(ours, peer) {
				cards = append(cards, u.Index)
			}
		}
	}
	name, given := view.TrueName(details.Name, details.Given, cards, s.Config)
	if name == details.Name && given == details.Given {
		return given, nil
	}
	return given, s.job.scheduler.Rename(ctx, name, given)
}

// claimPeers lists the qwraps that say that they run in a job.
func (s *search) claimPeers(gates claim.List, job string) (peers []claim.Peer) {
	for _, c := range gates.Claims() {
		if c.Job != claim.ShortJob(job) {
			continue
		}
		if peer, err := s.Gates.Peer(c.Gate()); err == nil {
			peers = append(peers, peer)
		}
	}
	return peers
}

// start commits the job to running here, and names it after its GPUs.
func (s *search) start(ctx context.Context, grant *Grant) error {
	defer s.job.lock()()
	if err := s.job.left(); err != nil {
		return err
	}
	s.job.setFate(fateRan)
	if s.job.Array || !s.Config.Job.NameConvention {
		return nil
	}
	_, err := s.job.ask(ctx)
	if err == nil {
		grant.named, err = s.rename(ctx)
	}
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		s.warn("job %s is not renamed, but qwrap and gpulease see its claim: %v", s.job.ID, err)
	}
	return nil
}

// dropStaleName takes back a name that an earlier run left, before the job waits or is copied.
func (s *search) dropStaleName(ctx context.Context) {
	if _, given := s.job.name(ctx); given {
		defer s.job.lock()()
		_, _ = s.rename(ctx)
	}
}

// askNeighbours keeps the last answer when the scheduler gives none.
func (s *search) askNeighbours(ctx context.Context) {
	var all []Neighbour
	for _, scheduler := range s.Schedulers {
		found, err := scheduler.Neighbours(ctx, s.Store.Host)
		all = append(all, found...)
		if err == nil || errors.Is(err, errors.ErrUnsupported) {
			continue
		}
		if s.probed.IsZero() && s.job != nil && s.readsNames() {
			s.warn("the names of other jobs cannot be read, so a GPU that is taken by name only looks free: %v", err)
		}
		if len(found) == 0 {
			return
		}
	}
	s.neighbours = all
}

func (s *search) readsNames() bool { return s.pool.whole() && s.Config.Job.NameConvention }

// namedJobs lists the other jobs whose names or grants take cards. Neither counts for a job with a lease, since the ledger
// tells the truth. Nor does the name of one with a qwrap of its owner's, whose gates do:
// two jobs that are named after one GPU would otherwise keep each other from it.
func (s *search) namedJobs(facts node.Facts) (named []node.NamedJob) {
	for _, n := range s.neighbours {
		j := node.NamedJob{Job: n.ID, User: n.Owner, Granted: n.Granted}
		indices, _ := place.SplitName(n.Name)
		isOwner := func(p claim.Peer) bool { return proc.UserName(p.UID) == n.Owner }
		if len(indices) > 0 && s.readsNames() && !slices.ContainsFunc(s.claimPeers(facts.Gates, n.ID), isOwner) {
			j.Name = n.Name
		}
		if (j.Name != "" || len(j.Granted) > 0) && facts.Ledger.Find(n.ID, "") == nil {
			named = append(named, j)
		}
	}
	return named
}
