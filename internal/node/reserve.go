package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Reservations lists those that count, now or later: all of root's, and each user's own that was
// within the site's limits and overlapped no other when it was made.
func (f Facts) Reservations(cfg config.Reserve) []ledger.Reservation {
	isOver := func(r ledger.Reservation) bool { return !r.Until.After(f.Now) }
	all := slices.DeleteFunc(slices.Clone(cmp.Or(f.Ledger.Saved, &f.Drains).Reservations), isOver)
	for _, r := range f.OwnReservations {
		if units := f.Units(); !isOver(r) && checkOwn(r, all, units, cfg) == nil && checkOverlap(r, all, units, f.Now) == nil {
			all = append(all, r)
		}
	}
	slices.SortStableFunc(all, func(a, b ledger.Reservation) int { return a.From.Compare(b.From) })
	return all
}

func reservedUnits(r ledger.Reservation, units []gpu.Device) []gpu.Device {
	return slices.DeleteFunc(slices.Clone(units), func(d gpu.Device) bool { return !r.Covers(d, units) })
}

// checkOwn says why a user may not make a reservation beside others.
func checkOwn(r ledger.Reservation, others []ledger.Reservation, units []gpu.Device, cfg config.Reserve) error {
	const fix = "ask root to make it"
	count := len(reservedUnits(r, units))
	for _, other := range others {
		if other.File != "" && *other.UID == *r.UID {
			count += len(reservedUnits(other, units))
		}
	}
	switch {
	case !cfg.AllowUsers:
		return errors.New("only root may reserve GPUs here; root can let users do so with allow_users = true under [reserve]")
	case cfg.MaxGPUs.IsBelow(count):
		return fmt.Errorf("your reservations would have %d GPUs in all, and the limit is %d; cancel one, or %s", count, cfg.MaxGPUs.Count, fix)
	case cfg.MaxTime.IsBelow(r.Until.Sub(r.From)):
		return fmt.Errorf("a reservation may last %s at most; shorten it, or %s", text.Age(cfg.MaxTime.Duration), fix)
	case cfg.MaxAhead.IsBelow(r.From.Sub(r.Made)):
		return fmt.Errorf("a reservation may begin %s ahead at most; make it later, or %s", text.Age(cfg.MaxAhead.Duration), fix)
	}
	return nil
}

func checkOverlap(r ledger.Reservation, others []ledger.Reservation, units []gpu.Device, now time.Time) error {
	for _, other := range others {
		for _, d := range reservedUnits(r, units) {
			if other.Covers(d, units) && other.From.Before(r.Until) && r.From.Before(other.Until) && other.Until.After(now) {
				return fmt.Errorf("GPU %s is already %s, which overlaps; choose another GPU or time, or cancel reservation %s",
					d.Label(), other.Describe(now), other.ID)
			}
		}
	}
	return nil
}

// reservationOf notes a unit's reservations. One that has begun is a holder for all but those whom it is for.
func (f Facts) reservationOf(u *Unit, all []ledger.Reservation, units []gpu.Device) (holders []Holder) {
	for i, r := range all {
		own := f.User != nil && r.IsFor(*f.User)
		switch {
		case !r.Covers(u.Device, units):
		case r.From.After(f.Now) && !own:
			u.Upcoming = cmp.Or(u.Upcoming, &all[i])
		case r.From.After(f.Now):
		case own:
			u.Reservation = &all[i]
		default:
			u.Reservation = &all[i]
			holders = append(holders, Holder{Kind: Reserved, User: r.For, Reason: r.Describe(f.Now)})
		}
	}
	return holders
}

// Reserve stores a reservation on the host with these cards, and returns its id.
func (n *Node) Reserve(ctx context.Context, cards []gpu.Device, r ledger.Reservation) (id string, err error) {
	defer n.Gates.AwaitAdmission().Close()
	facts, err := n.Gather(cards)
	if err != nil {
		return "", err
	}
	others, units := facts.Reservations(n.Config.Reserve), facts.Units()
	r.ID, r.Made = "r"+text.Random(5), facts.Now
	if err := checkOverlap(r, others, units, facts.Now); err != nil {
		return "", err
	}
	if n.IsAdministrator() {
		return r.ID, n.Store.ChangeDrains(ctx, units, func(saved *ledger.Drains) {
			saved.Reservations = append(slices.DeleteFunc(saved.Reservations, func(old ledger.Reservation) bool {
				return old.Until.Before(facts.Now)
			}), r)
		})
	}
	if err := checkOwn(r, others, units, n.Config.Reserve); err != nil {
		return "", err
	}
	switch {
	case !facts.Ledger.Missing:
		return "", errors.New("a scheduler hands out this host's GPUs; reserve them there, with qrsub or pbs_rsub")
	case r.UID == nil || *r.UID != os.Geteuid():
		return "", errors.New("only root may reserve GPUs for others; leave out --for")
	}
	for _, old := range facts.OwnReservations {
		if *old.UID == *r.UID && !slices.ContainsFunc(others, func(valid ledger.Reservation) bool { return valid.File == old.File }) {
			_ = os.Remove(old.File)
		}
	}
	return r.ID, n.Store.AddOwnReservation(r)
}

// CancelReservation is for root, and for the user who has made it.
func (n *Node) CancelReservation(ctx context.Context, facts Facts, id string) error {
	all := facts.Reservations(n.Config.Reserve)
	named := slices.DeleteFunc(all, func(r ledger.Reservation) bool { return !strings.EqualFold(r.ID, id) })
	if len(named) == 0 {
		return fmt.Errorf("there is no reservation %q; gpulease reserve lists them", id)
	}
	r := named[0]
	switch {
	case !n.IsAdministrator() && (r.File == "" || *r.UID != os.Geteuid()):
		return fmt.Errorf("you have not made reservation %s; ask root to cancel it", r.ID)
	case r.File != "":
		return os.Remove(r.File)
	}
	return n.Store.ChangeDrains(ctx, facts.Units(), func(saved *ledger.Drains) {
		saved.Reservations = slices.DeleteFunc(saved.Reservations, func(old ledger.Reservation) bool { return old.ID == r.ID })
	})
}

// IsAdministrator is true for root, and for a user who keeps the host's state in a directory of their own.
func (n *Node) IsAdministrator() bool {
	info, err := os.Stat(n.Store.StateDir)
	return os.Geteuid() == 0 || err == nil && files.Owner(info) == os.Geteuid()
}
