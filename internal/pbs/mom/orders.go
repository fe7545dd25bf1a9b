package mom

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// FollowOrders asks the server for the drains and resumes that wait for this host, and carries them out.
func (m *Host) FollowOrders(ctx context.Context) {
	stored, _ := m.Store.Read()
	hasNoGPU := !stored.Missing && len(stored.Seen) == 0
	if defined := m.Defined(); m.Conf.Dialect == client.TORQUE || hasNoGPU || len(defined) > 0 && !slices.Contains(defined, m.Names.Orders()) {
		return
	}
	asking, cancel := context.WithTimeout(ctx, ServerPatience)
	defer cancel()
	nodes, err := m.Conf.List(asking, "node "+m.Vnode)
	if long, _ := os.Hostname(); client.Says(err, "Unknown node") {
		nodes, _ = m.Conf.List(asking, "node "+long)
	}
	if len(nodes) > 0 {
		m.Obey(ctx, node.ParseOrders(nodes[0].Available(m.Names.Orders())))
	}
}

// CatchUp follows the orders on a host that has been down. The server may send it a job before its first round.
func (m *Host) CatchUp(ctx context.Context) {
	last := hook.ReadNotes(m.Hook.NotesFile).Time
	lock, err := os.Stat(m.Priv("mom.lock")) // written as the MoM starts
	if err == nil && last.Before(lock.ModTime()) || time.Since(last) > max(ledger.LongestGap(m.Config.Probe.Interval.Duration), 2*time.Minute) {
		m.FollowOrders(ctx)
	}
}

// DeleteJob has the server end a job. Root need not be an operator, so it then asks as the job's owner.
func (m *Host) DeleteJob(ctx context.Context, l ledger.Lease) error {
	qdel := m.Conf.Command("qdel", l.Job)
	_, err := qdel.Output(ctx)
	if account, unknown := proc.FindAccount(l.User); err != nil && unknown == nil {
		qdel.As = account.Credential()
		_, err = qdel.Output(ctx)
	}
	return err
}
