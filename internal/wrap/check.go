package wrap

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/files"
	"github.com/gpulease/gpulease/internal/health"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/syslog"
)

// findCheck settles which test --check runs.
func (w Wrapper) findCheck() (config.Health, error) {
	cfg := w.Config.Health
	name := w.CheckWith
	if name == "" {
		name = string(cfg.Check)
	}
	if name == "" {
		return cfg, exit(StatusUsage, "--check has no test to run; name one with --check-with, or set check under [health] in %s", w.Tree.Config())
	}
	path, err := findCommand(name)
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if err != nil {
		return cfg, exit(StatusUsage, "the health check: %v", err)
	}
	cfg.Check = config.Path(path)
	return cfg, nil
}

// test checks a grant before its command, and sets aside the devices that fail.
func (s *search) test(ctx context.Context, grant Grant) (sound bool, err error) {
	failed, stopped := s.checkUntilSignal(ctx, grant, "before")
	if stopped != 0 {
		return false, endLike(syscall.WaitStatus(stopped))
	}
	for _, drain := range failed {
		s.unsound[drain.ID] = drain.Reason
	}
	return len(failed) == 0, nil
}

// checkUntilSignal is check, except that a signal to end qwrap ends the test and is returned.
// The test has a process group of its own, and would otherwise stay on the GPU.
func (w Wrapper) checkUntilSignal(ctx context.Context, grant Grant, when string) (failed []lease.Drain, stopped syscall.Signal) {
	signals := notify(syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(signals)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan []lease.Drain)
	go func() { done <- w.check(ctx, grant, when) }()
	select {
	case failed = <-done:
		return failed, 0
	case sig := <-signals:
		cancel()
		return <-done, sig.(syscall.Signal)
	}
}

// check runs the test on each device of a grant, and returns those that failed.
// when is "before" or "after".
func (w Wrapper) check(ctx context.Context, grant Grant, when string) (failed []lease.Drain) {
	var devices []lease.Assignment
	runtime := split(grant.Assignment.Runtime)
	for i, name := range split(grant.Assignment.Visible) {
		devices = append(devices, lease.Assignment{Visible: name, Runtime: runtime[i], Labels: grant.Devices[i].Label(), IDs: grant.Devices[i].ID()})
	}
	var labels []string
	// A toolkit that was installed by hand is found only through the user's variables.
	for i, result := range health.Check(ctx, w.Config.Health, devices, w.Environ) {
		d := grant.Devices[i]
		switch result.Verdict {
		case health.Passed:
		case health.Untested:
			w.warn("GPU %s could not be tested %s the command: %s", d.Label(), when, result.Detail)
		case health.Failed:
			reason := fmt.Sprintf("it failed the health check %s a qwrap command (%s)", when, result.Detail)
			failed, labels = append(failed, lease.Drain{ID: d.ID(), Reason: reason, Time: time.Now(), Quarantine: true}), append(labels, d.Label())
			syslog.Warn(fmt.Sprintf("uid %d: GPU %s: %s", os.Getuid(), d.ID(), reason))
			if when == "after" {
				w.warn("WARNING: the command's results may be wrong. GPU %s: %s", d.Label(), reason)
			} else {
				w.warn("GPU %s is not used: %s", d.Label(), reason)
			}
		}
	}
	switch {
	case len(failed) == 0:
	case w.mayQuarantine() && hook.Hook{Node: w.Node}.Drain(ctx, failed) == nil:
		w.warn("%s is quarantined; gpulease resume ends that", gpuList(labels))
	default:
		w.warn("only root can keep others off %s, with: gpulease drain %s --reason 'failed its health check'", gpuList(labels), strings.Join(labels, " "))
	}
	return failed
}

// mayQuarantine is true for root, and for a user who keeps the host's state in a directory of their own.
func (w Wrapper) mayQuarantine() bool {
	info, err := os.Stat(w.Store.StateDir)
	return os.Geteuid() == 0 || err == nil && files.Owner(info) == os.Geteuid()
}
