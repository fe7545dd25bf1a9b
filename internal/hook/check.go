package hook

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/health"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/syslog"
)

// check runs the site's test on a lease's GPUs, outside the lock, and quarantines those
// that fail. when is "before" or "after". It reports whether none failed.
func (h Hook) check(ctx context.Context, l lease.Lease, when string) (sound bool, err error) {
	if h.Config.Health.Check == "" {
		return true, nil
	}
	var devices []lease.Assignment
	for i, name := range strings.Split(l.Assignment.Runtime, ",") {
		devices = append(devices, lease.Assignment{Visible: name, Runtime: name, Labels: l.GPUs[i].Label, IDs: l.GPUs[i].ID})
	}
	var drains []lease.Drain
	var lines []string
	for i, result := range health.Check(ctx, h.Config.Health, devices, nil) {
		held := l.GPUs[i]
		switch result.Verdict {
		case health.Passed:
		case health.Untested:
			lines = append(lines, fmt.Sprintf("GPU %s could not be tested %s the job: %s", held.Label, when, result.Detail))
		case health.Failed:
			reason := fmt.Sprintf("it failed the health check %s job %s (%s)", when, l.Job, result.Detail)
			drains = append(drains, lease.Drain{ID: held.ID, Reason: reason, Time: time.Now(), Quarantine: true})
			line := fmt.Sprintf("GPU %s is quarantined: %s", held.Label, reason)
			if when == "after" {
				line = "WARNING: this job's results may be wrong. " + line
			}
			lines = append(lines, line)
		}
	}
	if len(drains) > 0 {
		err = h.Drain(ctx, drains)
	}
	for _, line := range lines {
		syslog.Warn(fmt.Sprintf("job %s of %s: %s", l.Job, l.User, line))
		h.tell(line)
	}
	return len(drains) == 0, err
}
