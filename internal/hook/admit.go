package hook

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// Admit is called for each process that is about to become the job or a task of it. It adds
// the process's marks to the lease and, where that is on, confines it to the lease's GPUs.
// After an error the process must not run. The lease's variables are final only after this.
func (h Hook) Admit(ctx context.Context, l *ledger.Lease, pid int, marks ledger.Marks) error {
	if !h.Config.Confine.Enabled {
		if len(marks.Groups)+len(marks.Sessions) == 0 {
			return nil
		}
		if err := h.amend(ctx, l, func(l *ledger.Lease) { l.Marks.Add(marks) }); err != nil {
			l.Logf(syslog.Warn, "a task is not recorded: %v", err)
		}
		return nil
	}
	if err := h.confine(ctx, l, pid, marks); err != nil {
		err = fmt.Errorf("the job cannot be confined, and does not run unconfined: %w", err)
		l.Logf(syslog.Warn, "%v", err)
		return err
	}
	return nil
}

func (h Hook) confine(ctx context.Context, l *ledger.Lease, pid int, marks ledger.Marks) error {
	var minors []int
	for _, held := range l.GPUs {
		if held.Minor == nil {
			return fmt.Errorf("the driver names no device node for GPU %s", held.Label)
		}
		minors = append(append(minors, *held.Minor), held.OtherMinors...)
	}
	group, err := confine.Plan(pid, l.Key())
	if err != nil {
		return err
	}
	// The group is recorded before it is made, so that no crash can leave one behind.
	err = h.amend(ctx, l, func(l *ledger.Lease) {
		l.Marks.Add(marks)
		if !slices.Contains(l.Cgroups, ledger.Cgroup(group)) {
			l.Cgroups = append(l.Cgroups, ledger.Cgroup(group))
		}
	})
	if err != nil {
		return err
	}
	if err := group.Enter(pid, h.GPUNodes(), minors); err != nil {
		return err
	}
	h.limitShare(ctx, l, group)
	return nil
}
