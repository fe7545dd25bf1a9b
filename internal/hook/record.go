package hook

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/usage"
)

// mostUnrecorded keeps the ledger small while data_dir takes no records.
const mostUnrecorded = 1000

// recordUsage writes the usage records of the released leases, and drops those. What it cannot write, a later call does.
func (h Hook) recordUsage(ctx context.Context) {
	if len(h.unrecorded()) == 0 {
		return
	}
	err := h.Store.WithDataDir(ctx, func() error {
		for _, l := range h.unrecorded() {
			if err := h.appendRecord(l); err != nil {
				return err
			}
			if err := h.Store.Update(ctx, func(stored *ledger.Ledger) error { retire(stored, l); return nil }); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		return
	}
	waiting := h.unrecorded()
	_ = h.Store.Update(ctx, func(stored *ledger.Ledger) error {
		for i, l := range waiting {
			if len(waiting)-i > mostUnrecorded {
				l.Logf(syslog.Warn, "its usage record is lost: %v", err)
				retire(stored, l)
			} else if now := stored.Get(l); now != nil && !now.Overdue {
				l.Logf(syslog.Warn, "its usage is not recorded yet: %v", err)
				now.Overdue = true
				_ = now.WriteReceipt() // which outlasts a reboot
			}
		}
		return nil
	})
}

func (h Hook) unrecorded() []ledger.Lease {
	stored, _ := h.Store.Read()
	return slices.DeleteFunc(stored.Leases, func(l ledger.Lease) bool { return l.State != ledger.Released })
}

func (h Hook) appendRecord(l ledger.Lease) error {
	if l.NeverRan || len(l.GPUs) == 0 {
		return nil
	}
	err := usage.Append(h.Store.DataDir, h.Config.Usage.MaxSize.Bytes, usage.NewRecord(h.Store.Host, l, time.Now()))
	if errors.Is(err, files.ErrTooLarge) { // no later call would do better
		l.Logf(syslog.Warn, "%v", err)
		return nil
	}
	return err
}

// retire drops a released lease. After a release by hand, an empty one stays until its cgroups can be removed.
func retire(stored *ledger.Ledger, l ledger.Lease) {
	if now := stored.Get(l); now != nil && len(now.Cgroups) > 0 {
		now.State, now.GPUs, now.Overdue = ledger.Ended, nil, false
		l.RemoveReceipt()
	} else {
		stored.Drop(l)
	}
}

// recordRunning keeps a file of the running jobs' use so far, for reports on other hosts.
func (h Hook) recordRunning(ctx context.Context, stored *ledger.Ledger) {
	if h.Config.Usage.MaxSize.Bytes > 0 {
		records := usage.Running(h.Store.Host, stored, time.Now())
		_ = h.Store.WithDataDir(ctx, func() error { return usage.ReplaceRunning(h.Store.DataDir, h.Store.Host, records) })
	}
}
