package hook

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/idle"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const (
	// idleTime keeps a slow mail command from holding up a sweep: after it, other idle jobs wait for the next.
	idleTime   = 3 * time.Second
	endTimeout = 10 * time.Second
)

// watchIdle warns the owners of idle GPUs, and has the scheduler end their jobs where the site wants that.
func (h Hook) watchIdle(ctx context.Context, leases []ledger.Lease) {
	began := time.Now()
	for _, l := range leases {
		if l.State != ledger.Running || time.Since(began) > idleTime {
			continue
		}
		l.GPUs = slices.Clone(l.GPUs)
		notice := idle.Decide(&l, h.Config.Idle, "job", func() bool { return h.mayEnd(l) }, time.Now())
		decided := l
		if notice.Event == idle.None || h.amend(ctx, &l, func(stored *ledger.Lease) { stored.TakeIdleMarks(decided) }) != nil {
			continue
		}
		tellRunning(l, notice.Line)
		if notice.Event == idle.End {
			if err := h.endIdleJob(ctx, l); err != nil {
				l.Logf(syslog.Warn, "it is idle, but cannot be ended: %v", err)
				tellRunning(l, "the scheduler has not ended the job; that is tried again later")
				continue
			}
		}
		notice.Report(ctx, l.Owner, h.Config.Idle, h.Store.Host)
	}
}

// mayEnd spares a job whose owner's groups cannot be looked up.
func (h Hook) mayEnd(l ledger.Lease) bool {
	account, err := proc.FindAccount(strconv.Itoa(l.UID))
	return h.EndJob != nil && err == nil && !idle.IsExempt(l.Owner, h.Config.Idle, account.Identity().InGroup)
}

func (h Hook) endIdleJob(ctx context.Context, l ledger.Lease) error {
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	return h.EndJob(ctx, l)
}
