package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// wish applies what an owner's name for a job asks for.
func wish(r place.Request, name string) place.Request {
	indices, _ := place.SplitName(name)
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

// trueName is the name for a job that holds these cards, and whether that name is qwrap's.
// The owner's own stays as long as it covers them.
func trueName(name string, given bool, cards []int) (string, bool) {
	said, _ := place.SplitName(name)
	if !given && !slices.ContainsFunc(cards, func(index int) bool { return !slices.Contains(said, index) }) {
		return name, false
	}
	for len(said) > 0 {
		_, name = place.SplitName(name)
		said, _ = place.SplitName(name)
	}
	name = cmp.Or(name, "job")
	if len(cards) == 0 {
		return name, false
	}
	var numbers []string
	for _, index := range slices.Compact(slices.Sorted(slices.Values(cards))) {
		numbers = append(numbers, strconv.Itoa(index))
	}
	return "G" + strings.Join(numbers, "+") + "-" + name, true
}

// rename makes the job's name tell the cards that its qwraps hold now, and reports whether
// the name is then qwrap's. The caller holds the job's lock.
func (j *job) rename(ctx context.Context, devices []gpu.Device) (given bool, err error) {
	details, err := j.scheduler.Details(ctx)
	if err != nil {
		return false, err
	}
	held, err := j.gates.List()
	if err != nil {
		return false, err
	}
	var ours []claim.Peer
	for _, own := range claim.Claims(held) {
		if own.Job != claim.ShortJob(j.ID) {
			continue
		}
		if holder, err := j.gates.Peer(own.Gate()); err == nil && holder.UID == os.Geteuid() {
			ours = append(ours, holder)
		}
	}
	var cards []int
	for _, d := range devices {
		if slices.ContainsFunc(append(sharerGates(held, d.ID()), d.ID()), func(gate string) bool {
			holder, err := j.gates.Peer(gate)
			return err == nil && slices.Contains(ours, holder)
		}) {
			cards = append(cards, d.Index)
		}
	}
	name, given := trueName(details.Name, details.Given, cards)
	if name == details.Name && given == details.Given {
		return given, nil
	}
	return given, j.scheduler.Rename(ctx, name, given)
}

// start commits the job to running here, and names it after its GPUs.
func (s *search) start(ctx context.Context, grant *Grant) error {
	defer s.job.lock()()
	if err := s.job.left(); err != nil {
		return err
	}
	s.job.seal(fateRan)
	if s.job.Array {
		return nil
	}
	_, err := s.job.ask(ctx)
	if err == nil {
		grant.named, err = s.job.rename(ctx, s.devices())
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
		_, _ = s.job.rename(ctx, s.devices())
	}
}

// devices lists the host's devices as the latest probe numbers them.
func (s *search) devices() []gpu.Device {
	ledger, _ := s.Store.Read()
	view, _ := s.Survey(s.cards, &ledger)
	var devices []gpu.Device
	for _, g := range view {
		devices = append(devices, g.Device)
	}
	return devices
}

// askNeighbours keeps the last answer when the scheduler gives none.
func (s *search) askNeighbours(ctx context.Context) {
	var all []Neighbour
	for _, scheduler := range s.Schedulers {
		found, err := scheduler.Neighbours(ctx, s.Store.Host)
		if err != nil && !errors.Is(err, errors.ErrUnsupported) {
			if s.probed.IsZero() && s.job != nil {
				s.warn("the names of other jobs cannot be read, so a GPU that is taken by name only looks free: %v", err)
			}
			return
		}
		all = append(all, found...)
	}
	s.neighbours = all
}

// namedCards says, by card index, which other job's name takes a card. The name of a job
// with a lease or a qwrap counts for nothing, since the ledger or its gates tell the truth.
// Two jobs that wish for one GPU would otherwise keep each other from it.
func (s *search) namedCards(ledger *ledger.Ledger, held map[string]bool) map[int]string {
	named := map[int]string{}
	for _, n := range s.neighbours {
		indices, _ := place.SplitName(n.Name)
		if len(indices) == 0 || ledger.Find(n.ID, "") != nil || s.usesQwrap(n, held) {
			continue
		}
		for _, index := range indices {
			named[index] = fmt.Sprintf("named by job %s of %s (%s)", n.ID, n.Owner, n.Name)
		}
	}
	return named
}

// usesQwrap believes only the job's owner.
func (s *search) usesQwrap(n Neighbour, held map[string]bool) bool {
	return slices.ContainsFunc(claim.Claims(held), func(own claim.Claim) bool {
		if own.Job != claim.ShortJob(n.ID) {
			return false
		}
		holder, err := s.Gates.Peer(own.Gate())
		return err == nil && proc.UserName(holder.UID) == n.Owner
	})
}
