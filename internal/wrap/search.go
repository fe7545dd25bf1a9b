package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/probe"
)

// probeAge is how long a waiter trusts a probe while its GPUs are claimed anyway.
const probeAge = time.Minute

// search is the state of one qwrap until it has its GPUs.
type search struct {
	Wrapper
	job     *job // nil outside one
	claim   claim.Claim
	notice  *os.File // the claim's gate
	pool    pool
	request place.Request

	cards      []gpu.Device
	probed     time.Time
	neighbours []Neighbour
	unsound    map[string]string // by identity, why a device failed --check
	waited     bool
}

// shortage is the error of a round that found too few GPUs.
type shortage struct {
	*place.Refusal
	scene scene
}

// hopeless is an error that neither waiting nor another try would cure.
type hopeless struct{ error }

func (h hopeless) Unwrap() error { return h.error }

// round makes one attempt. It probes unless the GPUs are plainly still taken.
func (s *search) round(ctx context.Context) (Grant, error) {
	if time.Since(s.probed) < probeAge {
		before, err := s.look()
		if err != nil {
			return Grant{}, err
		}
		if _, err := place.Choose(before.hopeful(), s.request); err != nil {
			if _, err := s.choose(before); err != nil {
				return Grant{}, err
			}
		}
	}
	if err := s.probe(ctx); err != nil {
		return Grant{}, err
	}
	if !s.Check {
		return s.take()
	}
	check := s.newCheck()
	defer s.conclude(ctx, check, s.cards)
	for { // each further round leaves out one more device, so the loop ends
		grant, err := s.take()
		if err != nil {
			return grant, err
		}
		healthy, stopped := checkUntilSignal(ctx, check, grant, node.Before)
		if healthy && stopped == 0 {
			return grant, nil
		}
		claim.CloseAll(grant.Gates)
		if stopped != 0 {
			return Grant{}, hopeless{endLike(syscall.WaitStatus(stopped))}
		}
		maps.Copy(s.unsound, check.Failures())
	}
}

func (s *search) probe(ctx context.Context) error {
	cards, err := s.Cards(ctx, probe.Occupancy)
	if err != nil {
		return fmt.Errorf("the GPUs cannot be probed: %w", err)
	}
	if s.pool.whole() {
		s.askNeighbours(ctx)
	}
	s.cards, s.probed = cards, time.Now()
	return nil
}

// take chooses, binds the gates, and only then reads the ledger: a hook that got there
// first has committed its lease by the time that it lets go of a gate.
func (s *search) take() (Grant, error) {
	now, err := s.look()
	for err == nil {
		var devices []gpu.Device
		if devices, err = s.choose(now); err != nil {
			break
		}
		grant, names := Grant{Devices: devices, cards: s.cards}, now.gateNames(devices)
		var failed string
		grant.Gates, failed, err = s.pool.gates.BindAll(names)
		if errors.Is(err, claim.ErrTaken) {
			now.markTaken(devices[slices.Index(names, failed)], failed)
			err = nil
			continue
		}
		if err != nil {
			break
		}
		var ledger ledger.Ledger
		ledger, err = s.Store.Read()
		leased := slices.IndexFunc(devices, func(d gpu.Device) bool { return ledger.Holder(d.ID()) != nil })
		if err == nil && (leased < 0 || s.pool.inner) {
			grant.Assignment = s.assign(now.view, devices)
			grant.shared = slices.ContainsFunc(devices, func(d gpu.Device) bool { return now.offer(d).State != gpu.Free })
			return grant, nil
		}
		claim.CloseAll(grant.Gates)
		if err == nil {
			now.markLeased(devices[leased], ledger.Holder(devices[leased].ID()))
		}
	}
	return Grant{}, err
}

// choose returns the best devices, a *shortage, or a hopeless error.
func (s *search) choose(now scene) ([]gpu.Device, error) {
	devices, err := place.Choose(now.candidates(), s.request)
	refusal, refused := errors.AsType[*place.Refusal](err)
	if !refused {
		return devices, err
	}
	_, err = place.Choose(now.possible(), s.request)
	if ideal, refused := errors.AsType[*place.Refusal](err); !refused || !ideal.Never {
		return nil, &shortage{refusal, now}
	}
	if len(s.unsound) > 0 {
		return nil, refusal // a job may do better on another host
	}
	if !s.pool.whole() {
		return nil, hopeless{fmt.Errorf("the GPUs must come from the allocation of %s: %s",
			s.pool.origin, strings.NewReplacer("this host has", "it has", "not on this host", "not in it").Replace(refusal.Error()))}
	}
	return nil, hopeless{refusal}
}

// assign names devices to CUDA as their allocation does, which may be confined.
func (s *search) assign(view node.View, devices []gpu.Device) ledger.Assignment {
	a := view.Assign(devices, node.NumberingFor(s.Config, false))
	for i, d := range devices {
		if len(s.pool.visible) > 0 && (s.pool.inner || a.Visible[i] == d.Label()) {
			a.Visible[i] = cmp.Or(s.pool.visible[s.pool.find(d)], a.Visible[i])
		}
	}
	return a
}
