package pbs

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/text"
)

func (p *planner) undoServer(ctx context.Context, server record, hooks, defined records, inFile bool) error {
	p.removeHook(hooks)
	if err := p.undoQueues(ctx, server); err != nil {
		return err
	}
	if p.made.Cycle != "" && number(server.values[cycleAttribute]) == cycleSeconds {
		p.qmgr("put the scheduler's period back", "set server "+cycleAttribute+"="+p.made.Cycle, nil)
	}
	ours := func(mine []string) func(string) bool {
		return func(name string) bool { return slices.Contains(mine, name) }
	}
	if added := slices.DeleteFunc(items(server.values["operators"]), func(o string) bool { return !ours(p.made.Operators)(o) }); len(added) > 0 {
		p.qmgr("take back the rights of the execution hosts", fmt.Sprintf("set server operators -= %q", strings.Join(added, ",")), nil)
		p.notes = append(p.notes, "run the same command on each execution host, which removes the scripts there")
	}
	if scheduled, _, _ := scheduledResources(readText(p.conf.schedConfig())); slices.ContainsFunc(scheduled, ours(p.made.Scheduled)) {
		p.editScheduled("take "+strings.Join(p.made.Scheduled, ", ")+" from", nil,
			func(names []string) []string { return slices.DeleteFunc(names, ours(p.made.Scheduled)) })
	}
	var busy []string
	for _, name := range p.made.Resources {
		if directive := "delete resource " + name; defined.find(name).values != nil && !inFile {
			p.step("delete the resource "+name, text.Command("qmgr", "-c", directive), func(ctx context.Context) error {
				err := p.conf.qmgr(ctx, directive)
				if says(err, "busy") {
					p.notes = append(p.notes, "the resource "+name+" is kept, since a job, or one in the history, has asked for it; run this again later")
					busy, err = append(busy, name), nil
				}
				return err
			})
		}
	}
	if exists(p.conf.madeFile()) {
		p.step("forget what set-up had added", "", func(context.Context) error {
			if len(busy) > 0 {
				return p.remember(func(m *made) { *m = made{Version: madeVersion, Resources: busy} })
			}
			return os.Remove(p.conf.madeFile())
		})
	}
	return nil
}
