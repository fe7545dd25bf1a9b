package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// quietTime is the least time between two messages of a waiter.
const quietTime = 2 * time.Second

// wait stands in line until a try has an outcome that waiting does not change, or for limit if that is not 0.
// r is the try before the wait.
func (s *search) wait(ctx context.Context, r result, limit time.Duration) result {
	s.waited = true
	defer s.line.Leave()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // with more, Go wakes a second thread for each question
	sleep, cancel := context.WithTimeout(ctx, cmp.Or(limit, math.MaxInt64))
	defer cancel()
	var said string
	var saidAt time.Time
	for r.mayPass() {
		if err := s.line.Show(); err != nil {
			return result{outcome: never, why: err}
		}
		if now := s.summary(r); now != said && time.Since(saidAt) >= quietTime && !s.Quiet {
			s.note("waiting%s", s.waitingMessage(r))
			said, saidAt = now, time.Now()
		}
		s.detached.settle()
		changed, err := s.sleep(sleep)
		if err != nil {
			break
		}
		if changed {
			s.probed = time.Time{}
		}
		r = s.tryAgain(ctx)
	}
	return r
}

// sleep turns off the collection of garbage that Go makes every two minutes. In a long line, that costs more than all the rest.
func (s *search) sleep(ctx context.Context) (changed bool, err error) {
	const mostMemory = 32 << 20
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(mostMemory))
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	return s.line.Sleep(ctx)
}

// tryAgain follows changes to the configuration, and the end of the allocation.
func (s *search) tryAgain(ctx context.Context) result {
	n, err := node.Open()
	if err != nil {
		return result{outcome: unknown, why: err}
	}
	if !reflect.DeepEqual(n.Config.Qwrap, s.Config.Qwrap) {
		s.limits = nil
	}
	s.Node = n
	if s.pool.gates != s.Gates {
		err = s.findPool(ctx)
	}
	if err != nil {
		return result{outcome: unknown, why: err}
	}
	return s.try(ctx)
}

// summary changes when a waiter has something new to say. A figure of memory or load is nothing new.
func (s *search) summary(r result) string {
	if r.outcome != tooFew {
		return r.why.Error()
	}
	summary := fmt.Sprint(s.line.Place)
	for _, u := range r.view.Where(func(u node.Unit) bool { return s.request.CouldFit(u.Candidate) }) {
		summary += fmt.Sprint(u.State, u.Fault)
	}
	return summary
}

func (s *search) waitingMessage(r result) string {
	if refusal, ok := errors.AsType[*place.Refusal](s.explain(r)); ok {
		const mostReasons = 3
		latest, now := "", time.Now()
		if start := s.line.LatestStart(status.Slots(r.view, s.pool.gates, now), now); start.After(now) {
			latest = fmt.Sprintf("; your turn comes at %s at the latest, unless other users join the line", text.Moment(start, now))
		}
		return fmt.Sprintf(", number %d in line: %s%s", s.line.Place, refusal.Short(mostReasons), latest)
	}
	return ": " + r.why.Error()
}

// explain is why a try has failed, with the names of the commands in its way. Finding those costs too much for every try.
func (s *search) explain(r result) error {
	if r.outcome != tooFew {
		return r.why
	}
	who, candidates := status.NewClaimants(s.pool.gates, r.gates), r.view.Candidates()
	for i, u := range r.view {
		if u.State != gpu.Leased || u.Holders[0].Kind != node.Command || len(u.Shares()) > 0 || u.Fault != "" {
			continue
		}
		switch h := who.Of(u.Holders[0].Gate); {
		case h.Job != "":
			candidates[i].Reason = fmt.Sprintf("held by job %s of %s (%s)", h.Job, h.User, text.Cut(h.JobName, 40))
		case h.User != "":
			candidates[i].Reason = fmt.Sprintf("held by %s, pid %d (%s)", h.User, h.PID, text.Cut(h.JobName, 40))
		}
		if u.Holders[0].Private && s.Request.Share {
			candidates[i].Reason += ", who takes no guests"
		}
	}
	request := s.request
	request.Share = request.Share && s.overLimit(s.situation(r)) == ""
	_, err := place.Choose(candidates, request)
	return cmp.Or(err, r.why)
}
