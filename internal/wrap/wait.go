package wrap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Nothing announces the end of outside use, so a waiter also looks by itself: often at first,
// since a process that has died takes a moment to leave its GPU.
const (
	firstPause = 40 * time.Millisecond
	lastPause  = 2 * time.Second
)

// wait stands in line until there is a grant, or for limit if that is not 0.
// It then returns the last round's error. why is that of the round before the wait.
func (s *search) wait(ctx context.Context, limit time.Duration, why error) (Grant, error) {
	if !s.waited {
		go attend(s.notice)
	}
	s.waited = true
	var deadline <-chan time.Time
	if limit > 0 {
		deadline = time.After(limit)
	}
	alarm := newAlarm(s.pool.gates)
	defer alarm.close()
	var own spot
	defer own.leave()

	var said string
	var saidAt time.Time
	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		gist := why.Error()
		if short, ok := errors.AsType[*shortage](why); ok {
			if err := own.take(s.pool.gates, claim.Waiter{Ticket: s.claim.Ticket, Count: s.request.Count, Cards: short.scene.wanted}); err != nil {
				return Grant{}, err
			}
			alarm.watch(short.scene.blockers())
			if slices.ContainsFunc(short.scene.view, func(g node.Unit) bool { return g.Lease != nil }) && !s.pool.inner {
				alarm.watchLedger(s.Store.StateDir)
			}
			gist = fmt.Sprint(short.scene.place, gist)
		}
		if gist != said && time.Since(saidAt) >= lastPause && !s.Quiet {
			s.note("waiting%s: %v", position(why), s.explain(why))
			said, saidAt = gist, time.Now()
		}
		select {
		case <-alarm.rings:
			pause = firstPause / 2
		case <-time.After(pause):
		case <-deadline:
			return Grant{}, why
		case <-ctx.Done():
			return Grant{}, hopeless{ctx.Err()}
		}
		grant, err := s.round(ctx)
		if !passing(err) {
			return grant, err
		}
		why = err
	}
}

// passing reports whether an error may pass on this host: a shortage, a failed probe, a damaged ledger.
func passing(err error) bool {
	_, never := errors.AsType[hopeless](err)
	_, unsound := errors.AsType[*place.Refusal](err)
	return err != nil && !never && !unsound
}

func position(why error) string {
	if short, ok := errors.AsType[*shortage](why); ok {
		return fmt.Sprintf(", number %d in line", short.scene.place)
	}
	return ""
}

// explain says who is behind each gate of a shortage, which costs too much for every round.
func (s *search) explain(why error) error {
	short, ok := errors.AsType[*shortage](why)
	if !ok {
		return why
	}
	who, candidates := status.NewClaimants(s.pool.gates, short.scene.held), short.scene.candidates()
	for i, c := range candidates {
		if c.State != gpu.Leased {
			continue
		}
		if h := who.Of(s.pool.gates, c.ID()); h.User != "" {
			candidates[i].Reason = fmt.Sprintf("held by %s, pid %d (%s)", h.User, h.PID, text.Cut(h.JobName, 60))
			if h.Job != "" {
				candidates[i].Reason = fmt.Sprintf("%s (%s)", node.HeldBy(h.Job, h.User), text.Cut(h.JobName, 60))
			}
		}
	}
	if _, err := place.Choose(candidates, s.request); err != nil {
		return err
	}
	return why
}

// blockers lists the gates whose release could help.
func (s scene) blockers() map[string]bool {
	gates := map[string]bool{}
	for _, o := range s.offers {
		if o.gate != "" && s.wanted&claim.Card(o.Index) != 0 {
			gates[o.gate] = true
		}
	}
	return gates
}

// spot is a qwrap's own place in line.
type spot struct {
	waiter claim.Waiter
	gate   *os.File
}

func (p *spot) take(gates claim.Gates, waiter claim.Waiter) error {
	if p.gate != nil && p.waiter == waiter {
		return nil
	}
	gate, err := gates.Bind(waiter.Gate())
	if err != nil {
		return err
	}
	p.leave()
	p.waiter, p.gate = waiter, gate
	go attend(gate)
	return nil
}

func (p *spot) leave() {
	if p.gate != nil {
		_ = p.gate.Close()
	}
}
