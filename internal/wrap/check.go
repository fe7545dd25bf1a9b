package wrap

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/node"
)

// findCheck settles which test --check runs.
func (w Wrapper) findCheck() (config.Health, error) {
	cfg := w.Config.Health
	name := w.CheckWith
	if name == "" {
		name = string(cfg.Check)
	}
	if name == "" {
		return cfg, exit(StatusUsage, "--check has no test to run; name one with --check-with, or set check under [health] in %s",
			w.Tree.Config())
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

// newCheck prepares the health check. A toolkit that was installed by hand is found only through the user's variables.
func (w Wrapper) newCheck() *node.Check {
	return &node.Check{
		Node: w.Node, Health: w.health, Environ: w.Environ, Noun: "command", Subject: fmt.Sprint("a qwrap command of uid ", os.Getuid()),
		MayQuarantine: w.IsAdministrator(), Tell: func(line string) { w.warn("%s", line) },
	}
}

// checkUntilSignal runs the check, except that a signal to end qwrap ends the check and is returned.
// The check has a process group of its own, and would otherwise stay on the GPU.
func checkUntilSignal(ctx context.Context, check *node.Check, grant Grant, when node.When) (healthy bool, stopped syscall.Signal) {
	signals := notify(syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(signals)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan bool)
	go func() { done <- check.Run(ctx, grant.Assignment, when) }()
	select {
	case healthy = <-done:
		return healthy, 0
	case sig := <-signals:
		cancel()
		return <-done, sig.(syscall.Signal)
	}
}

// conclude quarantines what has failed, where this user may.
func (w Wrapper) conclude(ctx context.Context, check *node.Check, cards []gpu.Device) {
	if _, err := check.Conclude(ctx, cards); err != nil {
		w.warn("a GPU that failed is not quarantined: %v", err)
	}
}
