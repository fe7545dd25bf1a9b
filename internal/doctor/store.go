package doctor

import (
	"errors"
	"slices"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// checkStore checks what the host has stored, and who may change it. It returns the ledger.
func checkStore(f *Findings, n *node.Node, inCluster bool) *ledger.Ledger {
	drains, err := n.Store.ReadDrains(nil)
	if err != nil {
		f.Fault("drains", err.Error(), "as that says; until then, drains and usage records cannot be saved")
	}
	checkOwnership(f, n, inCluster, !errors.Is(err, files.ErrNoAnswer))
	if broken := drains.BrokenCheck; n.Config.Health.Check != "" && broken.Detail != "" {
		const fix = "run it by hand with the argument 0, and repair or rebuild it; this finding goes when it next passes for a job"
		if broken.Status != 0 {
			f.Fault("health check", "it fails alike on every GPU, so jobs here run untested: "+broken.Detail, fix)
		} else {
			f.Warn("health check", "it could not test, so jobs here run untested: "+broken.Detail, fix)
		}
	}
	_, stored, err := n.Holdings()
	if err != nil {
		f.Fault("ledger", err.Error(), "if this lasts, see that the load sensor or the periodic hook runs")
	}
	if late := slices.DeleteFunc(slices.Clone(stored.Leases), func(l ledger.Lease) bool { return !l.Overdue }); len(late) > 0 {
		f.Warn("usage", "the records of "+text.Count(len(late), "job")+" wait in the ledger, since they cannot be written; syslog says why",
			"see that "+n.Store.DataDir+" answers, has room and can be written")
	}
	return stored
}
