package hook

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// mostTold bounds the lease of a long job beside many careless ones.
const mostTold = 64

// watchShares tells each job once of each holder on its card that is over its share.
func (h Hook) watchShares(ctx context.Context, leases []ledger.Lease, view node.View) {
	for _, l := range leases {
		if !l.HasStarted() || l.Assignment.Share.MiB == 0 {
			continue
		}
		for _, e := range view.ExcessesFor(l.Assignment.Share, h.Config.Job.KillOverShare) {
			if !slices.Contains(l.Told, e.Share) {
				l.Logf(syslog.Warn, "%s", e.Line)
				tellRunning(l, e.Line)
				_ = h.amend(ctx, &l, func(l *ledger.Lease) { l.Told = append(l.Told[max(len(l.Told)-mostTold, 0):], e.Share) })
			}
			e.Enforce()
		}
	}
}

// tellRunning writes a line to the standard error of a job's oldest process.
func tellRunning(l ledger.Lease, line string) {
	account, err := proc.FindAccount(strconv.Itoa(l.UID))
	if processes := l.Survivors(); err == nil && len(processes) > 0 {
		account.Append(fmt.Sprintf("/proc/%d/fd/2", slices.MinFunc(processes, byAge).PID), []byte("gpulease: "+text.Plain(line)+"\n"))
	}
}

// limitShare has the driver enforce a confined job's share, where it can. The share is watched either way.
func (h Hook) limitShare(ctx context.Context, l *ledger.Lease, group confine.Group) {
	if l.Assignment.Share.MiB == 0 || l.GPUs[0].ID != l.GPUs[0].Card || !group.IsV2() {
		return
	}
	err := h.Prober().LimitMemory(ctx, l.GPUs[0].ID, group.Path, l.Assignment.Share.MiB)
	if err == nil {
		err = h.amend(ctx, l, func(l *ledger.Lease) { l.Assignment.Limited = true })
	}
	if err != nil {
		l.Logf(syslog.Info, "its share is only watched: %v", err)
	}
}
