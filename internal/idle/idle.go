// Package idle decides when the owner of idle GPUs is warned, and when their job or command is ended.
package idle

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// retryTime is the least time between two tries to end a job.
	retryTime     = 5 * time.Minute
	notifyTimeout = 10 * time.Second
)

// Event is what is to happen. The site's command is told it.
type Event string

// The events.
const (
	None   Event = ""
	Warn   Event = "warn"
	End    Event = "end"
	DryRun Event = "dry-run" // it would be ended
)

// Notice is an event, with what the owner is told.
type Notice struct {
	Event  Event
	Labels ledger.List
	For    time.Duration
	Line   string
}

// Decide looks at a lease's meters, and notes in them what it decides. noun is "job" or "command".
// A job is ended only when all of its GPUs are idle, and its owner has had the time between the two settings to act.
// mayEnd is asked only when there is something to do.
func Decide(l *ledger.Lease, cfg config.Idle, noun string, mayEnd func() bool, now time.Time) Notice {
	if cfg.WarnAfter.Duration == 0 {
		return Notice{}
	}
	n := Notice{For: math.MaxInt64}
	notice := cfg.EndAfter.Duration - cfg.WarnAfter.Duration
	unwarned, due := false, cfg.EndAfter.Duration > 0
	for _, held := range l.GPUs {
		i := held.Meter.Idle
		if i.For() >= cfg.WarnAfter.Duration {
			n.Labels, n.For, unwarned = append(n.Labels, held.Label), min(n.For, i.For()), unwarned || i.Warned.IsZero()
		}
		tried := !i.Ended.IsZero() && (cfg.DryRun || now.Sub(i.Ended) < retryTime)
		due = due && i.For() >= cfg.EndAfter.Duration && !i.Warned.IsZero() && now.Sub(i.Warned) >= notice && !tried
	}
	if len(n.Labels) == 0 || !unwarned && !due {
		return Notice{}
	}
	ends := cfg.EndAfter.Duration > 0 && !l.SpansHosts && mayEnd()
	n.Line = fmt.Sprintf("GPU %s has been idle for %s", n.Labels, text.Age(n.For))
	switch {
	case unwarned && ends && !cfg.DryRun && len(n.Labels) == len(l.GPUs):
		n.Event, n.Line = Warn, fmt.Sprintf("%s; the %s will be ended in %s if that goes on", n.Line, noun, text.Age(notice))
	case unwarned:
		n.Event, n.Line = Warn, fmt.Sprintf("%s; if the %s no longer needs it, end it, so that others can have the GPU", n.Line, noun)
	case ends && cfg.DryRun:
		n.Event, n.Line = DryRun, fmt.Sprintf("%s, so the %s would be ended, but this is a dry run", n.Line, noun)
	case ends:
		n.Event, n.Line = End, fmt.Sprintf("%s, so the %s is ended", n.Line, noun)
	}
	for k, held := range l.GPUs {
		switch i := &l.GPUs[k].Meter.Idle; {
		case !slices.Contains(n.Labels, held.Label):
		case unwarned:
			i.Warned = now
		default:
			i.Ended = now
		}
	}
	return n
}

// IsExempt reports whether the site never ends this owner's jobs.
func IsExempt(o ledger.Owner, cfg config.Idle, inGroup func(name string) bool) bool {
	among := func(globs []config.Glob, name string) bool {
		return name != "" && slices.ContainsFunc(globs, func(g config.Glob) bool { return g.Matches(name) })
	}
	return among(cfg.ExemptUsers, o.User) || among(cfg.ExemptQueues, o.Queue) || among(cfg.ExemptProjects, o.Project) ||
		slices.ContainsFunc(cfg.ExemptGroups, inGroup)
}

// Report writes a notice to the system log, and runs the site's command. Users' text reaches that only in variables and its input.
func (n Notice) Report(ctx context.Context, o ledger.Owner, cfg config.Idle, host string) {
	o.Logf(syslog.Warn, "%s", n.Line)
	if cfg.Notify == "" {
		return
	}
	environ := []string{
		"PATH=" + run.SystemPath, "GPULEASE_EVENT=" + string(n.Event), "GPULEASE_USER=" + o.User, "GPULEASE_JOB=" + o.Job,
		"GPULEASE_JOB_NAME=" + text.Plain(text.Cut(o.Name, 200)), "GPULEASE_HOST=" + host, "GPULEASE_GPUS=" + n.Labels.String(),
		fmt.Sprintf("GPULEASE_IDLE_SECONDS=%.0f", n.For.Seconds()),
	}
	message := text.Plain(fmt.Sprintf("Job %s of %s on %s: %s.", o.Job, o.User, host, n.Line)) + "\n"
	err := run.AsExecvp(string(cfg.Notify), nil, func(path string, args []string) error {
		_, err := run.Command{Path: path, Args: args, Env: environ, Dir: "/", Stdin: []byte(message), Timeout: notifyTimeout}.Output(ctx)
		return err
	})
	if err != nil {
		o.Logf(syslog.Warn, "the command in notify under [idle] has failed: %v", err)
	}
}
