package setup

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

func (p *planner) undoServer(ctx context.Context, server client.Record, hooks, defined client.Records, inFile bool) error {
	p.removeHook(hooks)
	if err := p.undoQueues(ctx, server); err != nil {
		return err
	}
	if p.undo.Cycle != "" && client.Number(server.Values[cycleAttribute]) == cycleSeconds {
		p.qmgr("put the scheduler's period back", "set server "+cycleAttribute+"="+p.undo.Cycle, nil)
	}
	ours := func(mine []string) func(string) bool {
		return func(name string) bool { return slices.Contains(mine, name) }
	}
	if added := slices.DeleteFunc(client.Items(server.Values["operators"]), func(o string) bool { return !ours(p.undo.Operators)(o) }); len(added) > 0 {
		p.qmgr("take back the rights of the execution hosts", fmt.Sprintf("set server operators -= %q", strings.Join(added, ",")), nil)
		p.notes = append(p.notes, "run the same command on each execution host, which removes the scripts there")
	}
	if scheduled, _, _ := scheduledResources(client.ReadText(p.conf.SchedConfig())); slices.ContainsFunc(scheduled, ours(p.undo.Scheduled)) {
		p.editScheduled("take "+strings.Join(p.undo.Scheduled, ", ")+" from", nil,
			func(names []string) []string { return slices.DeleteFunc(names, ours(p.undo.Scheduled)) })
	}
	var busy []string
	for _, name := range p.undo.Resources {
		if directive := "delete resource " + name; defined.Find(name).Values != nil && !inFile {
			p.step("delete the resource "+name, text.Command("qmgr", "-c", directive), func(ctx context.Context) error {
				err := p.conf.Qmgr(ctx, directive)
				if client.Says(err, "busy") {
					p.notes = append(p.notes, "the resource "+name+" is kept, since a job, or one in the history, has asked for it; run this again later")
					busy, err = append(busy, name), nil
				}
				return err
			})
		}
	}
	if client.Exists(undoFile(p.conf)) {
		p.step("forget what set-up had added", "", func(context.Context) error {
			if len(busy) > 0 {
				return p.saveUndoRecord(func(m *undoRecord) { *m = undoRecord{Version: undoVersion, Resources: busy} })
			}
			return os.Remove(undoFile(p.conf))
		})
	}
	return nil
}
