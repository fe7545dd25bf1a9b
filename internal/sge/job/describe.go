package job

import (
	"errors"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sge/client"
)

// DescribeJob describes a booking to the flows. The caller adds the witness.
func DescribeJob(b client.Booking, h hook.Hook, s Spool, run string, byDefault func() (client.Charge, error)) (hook.Job, error) {
	request, err := b.Request(h.Config, byDefault)
	// A GPU that takes the place of a granted one must be in the host's map too.
	if ids := hook.ReadNotes(h.NotesFile).Map; len(ids) > 0 && request.ShareMiB == 0 {
		request.Only = client.DeviceNames(slices.Concat(ids, b.Granted[string(h.Config.Resource)]))
	}
	return hook.Job{
		Owner: ledger.Owner{
			Job: s.ID(), Name: b.Name, User: b.Owner, UID: b.UID, Submitted: b.Submitted,
			Accounting: accountingOf(b), SpansHosts: b.SpansHosts, Run: run, Receipt: receipt(s.Execd(), s.ID(), run),
		},
		Request: request,
		Alias:   "SGE_GPU",
	}, err
}

// Variables adds to a lease's own what the starter needs and, under a resource map, the ids that the job really has on this host.
func Variables(h hook.Hook, l ledger.Lease, b client.Booking, line client.HookLine) ledger.Variables {
	more, resource := []string{"GPULEASE_STARTER=" + line.Starter}, string(h.Config.Resource)
	ids := slices.Concat(b.Granted[resource], hook.ReadNotes(h.NotesFile).Map)
	if len(ids) > 0 || b.AsksForMap(resource) {
		more = append(more, client.GrantVariable(resource)+"="+strings.Join(idsOf(l.GPUs, ids), " "))
	}
	return l.Variables(h.Tree, more...)
}

// idsOf gives each GPU its id among those of a map, or else its index.
func idsOf(gpus []ledger.Held, ids []string) (found []string) {
	for _, held := range gpus {
		i := slices.IndexFunc(ids, func(id string) bool {
			return strings.EqualFold(id, held.ID) || slices.Contains(client.DeviceNames([]string{id}), held.Label)
		})
		if i < 0 {
			found = append(found, held.Label)
		} else {
			found = append(found, ids[i])
		}
	}
	return found
}

var errSystemd = errors.New("the job cannot be confined, and does not run unconfined: the shepherd would move it to a systemd scope; " +
	"add ENABLE_SYSTEMD=false to execd_params, or turn [confine] off")

// CheckConfinement fails if the shepherd in dir would take its job out of our cgroup, as Open Cluster Scheduler 9.1 does under systemd.
// Any such line in its settings counts, since a submitter could add one that says the opposite.
func CheckConfinement(cfg config.Config, dir string) error {
	if cfg.Confine.Enabled && slices.Contains(readConfig(dir), "enable_systemd=1") {
		return errSystemd
	}
	return nil
}
