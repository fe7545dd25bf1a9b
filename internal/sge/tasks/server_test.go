package tasks

import (
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

func TestAPartThatFailsIsStartedAgainAndReported(t *testing.T) {
	var s Server
	if err := s.Problem(); err != nil {
		t.Errorf("at first: %v", err)
	}
	runs := 0
	s.keepRunning(t.Context(), "a test", func() {
		runs++
		if runs == 1 {
			panic("a bug")
		}
	})
	if runs != 2 || s.failed.Load() == 0 {
		t.Errorf("it ran %d times", runs)
	}
	s.failed.Store(int64(proc.Uptime()))
	if s.Problem() == nil {
		t.Error("the host goes on offering GPUs after a failure")
	}
	s.failed.Store(0)
	s.beat.Store(int64(proc.Uptime() - time.Hour))
	if s.Problem() == nil {
		t.Error("the host goes on offering GPUs while the server hangs")
	}
}
