package setup

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// Layout splits each node into a CPU vnode and a GPU vnode with one core for each GPU.
type Layout struct{ Cores, GPUs int }

const (
	kindResource = "vnode_kind"
	cpuQueue     = "cpuq"
	gpuQueue     = "gpuq"
	routingQueue = "submit"
)

// Users cannot ask for a resource with the flag r, so that no CPU job takes a GPU's core.
func kindDefinition() definition { return definition{kindResource, "string", "hr", true} }

type queue struct {
	name, kind string
	attributes []attribute
}

func (l Layout) queues(r client.Resources) []queue {
	limits := func(leastGPUs, mostGPUs, cores int, more ...attribute) []attribute {
		return slices.Concat([]attribute{
			{"resources_min." + r.Count(), strconv.Itoa(leastGPUs)},
			{"resources_max." + r.Count(), strconv.Itoa(mostGPUs)},
			// Without a default, a job that names no GPU would get the maximum.
			{"resources_default." + r.Count(), "0"},
			{"resources_max.ncpus", strconv.Itoa(cores)},
			{"resources_max.nodect", "1"},
		}, more, []attribute{{"enabled", "true"}, {"started", "true"}})
	}
	side := func(kind string) []attribute {
		return []attribute{{"default_chunk." + kindResource, kind}, {"resources_default.place", "pack"}, {"from_route_only", "true"}}
	}
	return []queue{
		{cpuQueue, "execution", limits(0, 0, l.Cores-l.GPUs, side("cpu")...)},
		{gpuQueue, "execution", limits(1, l.GPUs, l.GPUs, side("gpu")...)},
		// The CPU queue comes first, since a job that names no GPU passes every minimum. The limits
		// are repeated here, since the qsub of OpenPBS 23 does not report a script that no destination takes.
		{routingQueue, "route", limits(0, l.GPUs, max(l.Cores-l.GPUs, l.GPUs), attribute{"route_destinations", cpuQueue + "," + gpuQueue})},
	}
}

// vnodes shares the memory out like the cores.
func (l Layout) vnodes(host string, r client.Resources, memoryMiB uint64) string {
	gpuMemory := memoryMiB * uint64(l.GPUs) / uint64(l.Cores)
	var b strings.Builder
	b.WriteString("$configversion 2\n")
	set := func(vnode, resource, value string) {
		fmt.Fprintf(&b, "%s%s: resources_available.%s = %s\n", host, vnode, resource, value)
	}
	set("", "ncpus", "0")
	set("", "mem", "0")
	set("[cpu]", "ncpus", strconv.Itoa(l.Cores-l.GPUs))
	set("[cpu]", "mem", fmt.Sprintf("%dmb", memoryMiB-gpuMemory))
	set("[cpu]", kindResource, "cpu")
	set("[gpu]", "ncpus", strconv.Itoa(l.GPUs))
	set("[gpu]", "mem", fmt.Sprintf("%dmb", gpuMemory))
	set("[gpu]", r.Count(), strconv.Itoa(l.GPUs))
	set("[gpu]", kindResource, "gpu")
	return b.String()
}

func (p *planner) vnode() string { return cmp.Or(p.conf.NodeName, install.Host()) }

func (p *planner) defineVnodes(h client.Home) error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	// Whole GiB, since the total varies a little from one kernel to the next.
	memoryMiB := uint64(info.Totalram) * uint64(info.Unit) >> 30 << 10 //nolint:unconvert // 32 bits on 386
	if content := p.Split.vnodes(p.vnode(), p.names, memoryMiB); client.ReadText(h.VnodeFile()) != content {
		p.write(fmt.Sprintf("define the vnodes %s[cpu] and %[1]s[gpu] in", p.vnode()), h.VnodeFile(), content)
		p.notes = append(p.notes, "restart this host's MoM while it is idle, so that it reads its vnodes")
	}
	return nil
}

func (p *planner) removeVnodes(h client.Home) {
	if client.Exists(h.VnodeFile()) {
		p.remove(h.VnodeFile())
		p.notes = append(p.notes, fmt.Sprintf("restart this host's MoM while it is idle, then run on the server: qmgr -c 'delete node %s[cpu],%[1]s[gpu]'", p.vnode()))
	}
}

func (p *planner) planQueues(ctx context.Context, server client.Record) error {
	existing, err := p.conf.List(ctx, "queue @default")
	if err != nil {
		return err
	}
	for _, q := range p.Split.queues(p.names) {
		have := existing.Find(q.name)
		if have.Values == nil {
			p.qmgr("create the queue "+q.name, fmt.Sprintf("create queue %s queue_type=%s", q.name, q.kind),
				func(m *undoRecord) { m.Queues = client.SortedSet(m.Queues, q.name) })
		} else if !slices.Contains(p.undo.Queues, q.name) {
			return fmt.Errorf("the site has a queue %s of its own; delete it, or leave out --split-nodes and build the layout by hand", q.name)
		}
		p.setAttributes("set the limits of "+q.name, "queue", q.name, have, q.attributes)
	}
	if before := server.Values["default_queue"]; before != routingQueue {
		p.qmgr("route every job by its request", "set server default_queue="+routingQueue, func(m *undoRecord) { m.DefaultQueue = &before })
		p.notes = append(p.notes, "run the same command on each execution host, which defines its vnodes; until then, jobs wait")
	}
	return nil
}

func (p *planner) undoQueues(ctx context.Context, server client.Record) error {
	if before := p.undo.DefaultQueue; before != nil && server.Values["default_queue"] == routingQueue {
		directive := "set server default_queue=" + *before
		if *before == "" {
			directive = "unset server default_queue"
		}
		p.qmgr("put the default queue back", directive, nil)
	}
	existing, err := p.conf.List(ctx, "queue @default")
	for _, name := range slices.Backward(p.undo.Queues) { // the routing queue is last by name
		if existing.Find(name).Values != nil {
			p.qmgr("delete the queue "+name+", which must be empty", "delete queue "+name, nil)
		}
	}
	return err
}
