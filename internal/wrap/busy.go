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
	grant, why := s.round(ctx)
	if over(why) {
		return grant, why
	}
	if s.job != nil && s.pool.whole() {
		s.dropStaleName(ctx)
	}
	if s.Timeout > 0 && passing(why) {
		if grant, why = s.wait(ctx, s.Timeout, why); over(why) {
			return grant, why
		}
	}
	if s.job != nil && s.pool.whole() && s.Busy != Wait && s.Busy != Fail {
		grant, err := s.leave(ctx, why)
		stay, stays := errors.AsType[*obstacle](err)
		if !stays {
			return grant, err
		}
		s.warn("job %s stays on this host: %s", s.job.ID, stay.reason)
	} else if s.Busy == Requeue && s.job == nil {
		return Grant{}, &Exit{StatusRequeue, s.explain(why)}
	}
	if s.Timeout > 0 && passing(why) {
		return Grant{}, fmt.Errorf("gave up after %s: %w", text.Age(s.Timeout), s.explain(why))
	}
	// A probe that has never worked is no reason to wait.
	if _, short := errors.AsType[*shortage](why); !short || s.Busy == Fail {
		return Grant{}, s.explain(why)
	}
	return s.wait(ctx, 0, why)
}

// over reports whether a search has ended, with a grant or for good.
func over(err error) bool {
	_, never := errors.AsType[hopeless](err)
	return err == nil || never
}

// obstacle is why a job can be neither resubmitted nor requeued.
type obstacle struct{ reason string }

func (o *obstacle) Error() string { return o.reason }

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

// leave passes the job's work on to a copy or a later run, and returns the *Exit that says so.
// It returns a grant if one came up first, or an *obstacle.
func (s *search) leave(ctx context.Context, why error) (Grant, error) {
	c := s.circumstances(ctx)
	busy, reason := decide(s.Busy, c)
	if busy == Wait {
		return Grant{}, &obstacle{reason}
	}
	if c.Tries >= s.Tries {
		return Grant{}, fmt.Errorf("job %s gives up, since it has been queued again %s (see --tries): %w", s.job.ID, text.Count(c.Tries, "time"), s.explain(why))
	}
	// The tasks of an array have one start time and one count of tries between them.
	pause, when := delay(s.Delay, c.Tries, rand.Float64()), ""
	if !c.Array && c.unasked == nil {
		when = fmt.Sprintf(" (try %d of %d)", c.Tries+1, s.Tries)
		if err := s.job.scheduler.Postpone(ctx, c.Tries+1, time.Now().Add(pause)); err == nil {
			when = ", to start in " + text.Age(pause.Round(time.Second)) + when
		} else if passing(why) {
			s.note("the next try cannot be put off, so job %s waits here for %s first: %v", s.job.ID, text.Age(pause), err)
			var grant Grant
			if grant, why = s.wait(ctx, max(pause, firstPause), why); over(why) {
				return grant, why
			}
		}
	}

	defer s.job.lock()()
	if err := s.job.left(); err != nil {
		return Grant{}, err
	}
	s.job.asked = false // a dependent may have been submitted meanwhile
	if busy, reason = decide(s.Busy, s.circumstances(ctx)); busy == Wait {
		return Grant{}, &obstacle{reason}
	}
	if busy == Requeue {
		if err := s.job.scheduler.Requeue(ctx); err != nil {
			return Grant{}, &obstacle{"it cannot be requeued: " + err.Error()}
		}
		if reason != "" {
			when += ", and not resubmitted, since " + reason
		}
		return Grant{}, s.depart(StatusRequeue, why, "job %s is requeued%s", s.job.ID, when)
	}
	id, err := s.job.scheduler.Resubmit(ctx)
	if _, unsure := errors.AsType[*run.TimeoutError](err); unsure {
		return Grant{}, s.depart(StatusNoGPU, why, "job %s may or may not have been resubmitted, so it runs nothing; look for a copy with qstat: %v", s.job.ID, err)
	}
	if err != nil {
		return Grant{}, &obstacle{"it cannot be resubmitted: " + err.Error()}
	}
	return Grant{}, s.depart(StatusNoGPU, why, "job %s is resubmitted as job %s%s", s.job.ID, id, when)
}

func (s *search) depart(status int, why error, format string, args ...any) error {
	s.job.seal(strconv.Itoa(status))
	s.warn("%v", s.explain(why))
	return exit(status, format, args...)
}
