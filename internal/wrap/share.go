package wrap

import (
	"context"
	"os/signal"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
)

// watchVariable names to a keeper the share that it is to watch.
const watchVariable = "GPULEASE_QWRAP_WATCH"

// watchShare tells a command once of each holder on its card that is over its share. It runs in the keeper, until that ends.
func (w Wrapper) watchShare(ctx context.Context, share gpu.Share) {
	signal.Ignore(syscall.SIGPIPE, syscall.SIGTTOU)
	told := map[string]bool{}
	for {
		n, err := node.Open()
		if err != nil {
			time.Sleep(config.Default().Probe.Interval.Duration)
			continue
		}
		time.Sleep(n.Config.Probe.Interval.Duration)
		view, _ := n.Look(ctx, probe.Occupancy)
		for _, e := range view.ExcessesFor(share, n.Config.Job.KillOverShare) {
			if !told[e.Share] {
				w.warn("%s", e.Line)
			}
			told[e.Share] = true
			e.Enforce()
		}
	}
}
