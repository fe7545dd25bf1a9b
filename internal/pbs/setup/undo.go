package setup

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// reviewUndo finds the jobs that an undo would harm: the server's, and those in this host's ledger.
func (p *planner) reviewUndo(ctx context.Context) (f doctor.Findings) {
	var running, waiting []string
	count := p.names.Count()
	if p.site.isSetUp() && p.site.defined.Find(count).Values != nil {
		jobs, err := gpuJobs(ctx, p.conf, p.names)
		if err != nil {
			f.Fault("jobs", "they cannot be listed: "+err.Error(), "try again")
		}
		for _, job := range jobs {
			if strings.ContainsAny(job.Values["job_state"], "RESUB") {
				running = append(running, job.Name)
			} else if slices.Contains(p.undo.Scheduled, count) {
				waiting = append(waiting, job.Name)
			}
		}
	}
	for _, l := range p.leases() {
		if len(l.GPUs) > 0 && !l.Over(time.Now()) {
			running = append(running, l.Job)
		}
	}
	if len(running) > 0 {
		f.Fault("job "+text.SomeOf(client.SortedSet(running)), "it holds GPUs, of which later jobs would know nothing",
			"wait for it to end; after --force, run the undo on its hosts once it has ended, which releases them")
	}
	if len(waiting) > 0 {
		f.Fault("job "+text.SomeOf(waiting), "it waits for "+count+", which no host will offer", "let it run, or delete it")
	}
	return f
}

func (p *planner) leases() []ledger.Lease {
	if !p.conf.IsMoM() {
		return nil
	}
	stored, _ := node.New(p.Tree, p.Config).Store.Read()
	return stored.Leases
}

// releaseEnded stands in for the sweep, which no longer runs.
func (p *planner) releaseEnded() {
	for _, l := range p.leases() {
		if len(l.GPUs) > 0 && l.State != ledger.Released && l.Over(time.Now()) {
			p.step("release the GPUs of an ended job", text.Command("gpulease", "release", l.Job), func(ctx context.Context) error {
				_, err := hook.Hook{Node: node.New(p.Tree, p.Config)}.Revoke(ctx, l.Job, p.Force)
				return err
			})
		}
	}
}

// undoServer takes back what is still as set-up left it. kept becomes the record of what has to stay.
func (p *planner) undoServer() {
	server, kept := p.site.server, &undoRecord{Version: undoVersion}
	p.removeHook(submitHook)
	p.removeHook(client.HookName)
	p.removeHook(trialHook)
	if before := p.undo.DefaultQueue; before != nil {
		p.putBack("default_queue", change{*before, routingQueue})
	}
	if p.undo.Cycle != "" {
		p.putBack(cycleAttribute, change{p.undo.Cycle, fmt.Sprint(cycleSeconds)})
	}
	if p.undo.Released != nil {
		p.putBack(releasedAttribute, *p.undo.Released)
	}
	added := slices.DeleteFunc(client.Items(server.Values["operators"]), func(o string) bool {
		return !slices.Contains(p.undo.Operators, o)
	})
	if len(added) > 0 {
		p.qmgr("take back the rights of the execution hosts", fmt.Sprintf("set server operators -= %q", strings.Join(added, ",")), nil)
		p.note("run the same command on each execution host, which removes any classic scripts there")
	}
	for _, name := range slices.Backward(p.undo.Queues) { // the routing queue is last by name
		if q := p.site.queues.Find(name); isChanged(q, p.undo.Limits[name]) {
			p.note("the queue %s is kept, since the site has changed it", name)
		} else if q.Values != nil {
			p.deleteUnlessBusy("queue", name, func() { kept.Queues = client.SortedSet(kept.Queues, name) })
		}
	}
	p.undoResources(kept)
	if client.Exists(undoFile(p.conf)) {
		p.step("forget what set-up had added", "", func(context.Context) error {
			if len(kept.Resources)+len(kept.Queues) == 0 {
				return os.Remove(undoFile(p.conf))
			}
			return p.saveUndoRecord(func(m *undoRecord) { *m = *kept })
		})
	}
}

// putBack leaves alone a server's attribute that the site has changed since.
func (p *planner) putBack(attribute string, c change) {
	directive := fmt.Sprintf("set server %s=%q", attribute, c.Before)
	if c.Before == "" {
		directive = "unset server " + attribute
	}
	if slices.Equal(client.Items(p.site.server.Values[attribute]), client.Items(c.After)) {
		p.qmgr("put "+attribute+" back", directive, nil)
	}
}

// isChanged compares a queue with the attributes that set-up gave it, where those are known.
func isChanged(q client.Record, given map[string]string) bool {
	for name, value := range q.Values {
		isState := strings.HasPrefix(name, "resources_assigned.") ||
			slices.Contains([]string{"queue_type", "total_jobs", "state_count", "hasnodes", "enabled", "started"}, name)
		if given != nil && !isState && !strings.EqualFold(given[name], value) {
			return true
		}
	}
	return false
}

func (p *planner) deleteUnlessBusy(kind, name string, keep func()) {
	directive := "delete " + kind + " " + name
	p.step("delete the "+kind+" "+name, text.Command("qmgr", "-c", directive), func(ctx context.Context) error {
		err := p.conf.Qmgr(ctx, directive)
		if !client.Says(err, "busy") {
			return err
		}
		p.note("the %s %s is kept, since a job, or one in the history, has asked for it or used it; run this again later", kind, name)
		keep()
		return nil
	})
}

// usedBySite reports whether the server or a queue that stays has a setting for a resource. Deleting it would delete that.
func (p *planner) usedBySite(name string) bool {
	for _, r := range append(client.Records{p.site.server}, p.site.queues...) {
		isOurs := slices.Contains(p.undo.Queues, r.Name) && !isChanged(r, p.undo.Limits[r.Name])
		for attribute := range r.Values {
			group, resource, _ := strings.Cut(attribute, ".")
			isClosure := p.undo.Closed && r.Name == p.site.server.Name && group == "resources_available"
			if resource == name && group != "resources_assigned" && !isOurs && !isClosure {
				return true
			}
		}
	}
	return false
}

// undoResources has the scheduler go on heeding a resource that stays. Otherwise a job that asks for it would start anywhere.
func (p *planner) undoResources(kept *undoRecord) {
	count := p.names.Count()
	for _, vnode := range slices.Sorted(maps.Keys(p.undo.Counts)) {
		if v := p.site.vnodes.Find(vnode); v.Values != nil && v.Available(count) != p.undo.Counts[vnode] {
			directive := fmt.Sprintf("set node %s resources_available.%s=%s", vnode, count, p.undo.Counts[vnode])
			p.qmgr("put the site's own count back", directive, nil)
		}
	}
	for _, name := range p.undo.Resources {
		switch keep := func() { kept.Resources = append(kept.Resources, name) }; {
		case p.site.defined.Find(name).Values == nil:
		case p.usedBySite(name):
			p.note("the resource %s is kept, since the site has set a limit or a default for it", name)
			keep()
		default:
			p.deleteUnlessBusy("resource", name, keep)
		}
	}
	if slices.Contains(p.undo.Resources, count) {
		p.step("if "+count+" is kept, have jobs that ask for it wait", "", func(ctx context.Context) error {
			limit := p.site.server.Available(count)
			if !slices.Contains(kept.Resources, count) || limit != "" && !p.undo.Closed {
				return nil
			}
			kept.Closed = true
			p.note("jobs that ask for %s wait; to start them anyway, run: qmgr -c 'unset server resources_available.%[1]s'", count)
			return p.conf.Qmgr(ctx, "set server resources_available."+count+"=0")
		})
	}
	isAdded := func(name string) bool { return slices.Contains(p.undo.Scheduled, name) }
	if slices.ContainsFunc(p.site.scheduled, isAdded) {
		p.editScheduled("take "+strings.Join(p.undo.Scheduled, ", ")+", unless kept, from", nil, func(names []string) []string {
			kept.Scheduled = slices.DeleteFunc(slices.Clone(kept.Resources), func(name string) bool { return !isAdded(name) })
			return slices.DeleteFunc(names, func(name string) bool { return isAdded(name) && !slices.Contains(kept.Scheduled, name) })
		})
	}
}
