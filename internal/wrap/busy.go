package wrap

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const longestDelay = 10 * time.Minute

// obtain tries once, waits out the time limit if there is one, and then does what Busy says.
func (s *search) obtain(ctx context.Context) (Grant, error) {
	r, mayLeave := s.try(ctx), s.job != nil && s.pool.whole()
	if !r.final() && mayLeave {
		s.dropStaleName(ctx)
	}
	if s.Timeout > 0 && r.mayPass() {
		r = s.wait(ctx, r, s.Timeout)
	}
	if !r.final() && mayLeave && s.Busy != Wait && s.Busy != Fail {
		var obstacle string
		r, obstacle = s.leave(ctx, r)
		if obstacle != "" {
			s.warn("job %s stays on this host: %s", s.job.ID, obstacle)
		}
	}
	switch {
	case r.final():
	case s.Busy == Requeue && s.job == nil:
		return Grant{}, &Exit{StatusRequeue, s.explain(r)}
	case s.Timeout > 0 && r.mayPass():
		return Grant{}, fmt.Errorf("gave up after %s: %w", text.Age(s.Timeout), s.explain(r))
	case r.outcome == tooFew && s.Busy != Fail: // a probe that has never worked is no reason to wait
		r = s.wait(ctx, r, 0)
	}
	return r.grant, s.explain(r)
}

// circumstances are what decides how a job leaves.
type circumstances struct {
	Job
	Details
	unasked error // why there are no Details
	ran     bool  // another qwrap of the job has started a command
	rank    bool  // mpirun started this qwrap
}

// decide turns what the user asked for, Auto, Resubmit or Requeue, into what is done.
// It gives a reason when that is not the first choice.
func decide(asked Busy, c circumstances) (busy Busy, reason string) {
	switch {
	case c.Interactive:
		return Wait, "it is interactive"
	case asked == Requeue:
		return Requeue, ""
	case asked == Auto && c.ran:
		return Wait, "part of its work has run, and would run again"
	case asked == Auto && c.rank:
		return Wait, "it has other ranks"
	case c.Array:
		reason = "a copy would repeat every task of its array"
	case c.unasked != nil:
		reason = "it cannot be resubmitted: " + c.unasked.Error()
	case asked == Auto && c.Harm != "":
		reason = c.Harm
	default:
		return Resubmit, ""
	}
	// Status 99 requeues only if it is the job's. A script might go on, and the work be lost.
	if c.Whole && c.unasked == nil {
		return Requeue, reason
	}
	return Wait, reason
}

// delay grows by half with each try. jitter, from 0 to 1, keeps jobs from returning together.
func delay(first time.Duration, tries int, jitter float64) time.Duration {
	grown := min(float64(first)*math.Pow(1.5, float64(min(tries, 100))), float64(max(first, longestDelay)))
	return time.Duration(grown * (0.75 + jitter/2))
}

func (s *search) circumstances(ctx context.Context) circumstances {
	c := circumstances{Job: s.job.Job, ran: s.job.fate() == fateRan}
	_, c.rank = localRank(s.Environ)
	c.Details, c.unasked = s.job.ask(ctx)
	return c
}

// leave passes the job's work on to a copy or a later run, and returns the result with which qwrap ends.
// It returns a grant if one came up first, or the obstacle for which the job can be neither resubmitted nor requeued.
func (s *search) leave(ctx context.Context, r result) (_ result, obstacle string) {
	c := s.circumstances(ctx)
	busy, reason := decide(s.Busy, c)
	if busy == Wait {
		return r, reason
	}
	if c.Tries >= s.Tries {
		times := text.Count(c.Tries, "time")
		return ended(fmt.Errorf("job %s gives up, since it has been queued again %s (see --tries): %w", s.job.ID, times, s.explain(r))), ""
	}
	// The tasks of an array have one start time and one count of tries between them.
	pause, when := delay(s.Delay, c.Tries, rand.Float64()), ""
	if !c.Array && c.unasked == nil {
		when = fmt.Sprintf(" (try %d of %d)", c.Tries+1, s.Tries)
		if err := s.job.scheduler.Postpone(ctx, c.Tries+1, time.Now().Add(pause)); err == nil {
			when = ", to start in " + text.Age(pause.Round(time.Second)) + when
		} else if r.mayPass() {
			s.note("the next try cannot be delayed, so job %s waits here for %s first: %v", s.job.ID, text.Age(pause), err)
			r = s.wait(ctx, r, max(pause, time.Millisecond))
		}
	}
	if r.final() {
		return r, ""
	}

	defer s.job.lock()()
	if err := s.job.left(); err != nil {
		return ended(err), ""
	}
	s.job.asked = false // a dependent may have been submitted meanwhile
	busy, reason = decide(s.Busy, s.circumstances(ctx))
	switch busy {
	case Wait:
		return r, reason
	case Requeue:
		if err := s.job.scheduler.Requeue(ctx); err != nil {
			return r, "it cannot be requeued: " + err.Error()
		}
		if reason != "" {
			when += ", and not resubmitted, since " + reason
		}
		return s.depart(StatusRequeue, r, "is requeued"+when), ""
	}
	id, err := s.job.scheduler.Resubmit(ctx)
	if _, unsure := errors.AsType[*run.TimeoutError](err); unsure {
		return s.depart(StatusNoGPU, r,
			"may or may not have been resubmitted, so it runs nothing; look for a copy with qstat: "+err.Error()), ""
	}
	if err != nil {
		return r, "it cannot be resubmitted: " + err.Error()
	}
	return s.depart(StatusNoGPU, r, "is resubmitted as job "+id+when), ""
}

func ended(why error) result { return result{outcome: never, why: why} }

func (s *search) depart(status int, r result, what string) result {
	s.job.setFate(strconv.Itoa(status))
	s.warn("%v", s.explain(r))
	return ended(exit(status, "job %s %s", s.job.ID, what))
}
