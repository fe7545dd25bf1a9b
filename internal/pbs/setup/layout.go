package setup

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
)

// Layout splits each node into a CPU vnode and a GPU vnode with one core for each GPU.
type Layout struct {
	Cores, GPUs int
	// GPUMemoryMiB is the main memory of the GPU vnode. If 0, the memory is divided like the cores.
	GPUMemoryMiB int64
}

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

func (l Layout) queues(r place.Resources) []queue {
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
		{routingQueue, "route", limits(0, l.GPUs, max(l.Cores-l.GPUs, l.GPUs),
			attribute{"route_destinations", cpuQueue + "," + gpuQueue})},
	}
}

func (l Layout) vnodes(host string, r place.Resources, cpuMemory, gpuMemory int64) string {
	var b strings.Builder
	b.WriteString("$configversion 2\n")
	set := func(vnode, resource, value string) {
		fmt.Fprintf(&b, "%s%s: resources_available.%s = %s\n", host, vnode, resource, value)
	}
	set("", "ncpus", "0")
	set("", "mem", "0")
	set("[cpu]", "ncpus", strconv.Itoa(l.Cores-l.GPUs))
	set("[cpu]", "mem", fmt.Sprintf("%dmb", cpuMemory))
	set("[cpu]", kindResource, "cpu")
	set("[gpu]", "ncpus", strconv.Itoa(l.GPUs))
	set("[gpu]", "mem", fmt.Sprintf("%dmb", gpuMemory))
	set("[gpu]", r.Count(), strconv.Itoa(l.GPUs))
	set("[gpu]", kindResource, "gpu")
	return b.String()
}

func (p *planner) defineVnodes(h client.Home) error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	// Whole GiB, since the total varies a little from one kernel to the next.
	memory := int64(uint64(info.Totalram) * uint64(info.Unit) >> 30 << 10) //nolint:unconvert // 32 bits on 386
	gpuMemory, node := cmp.Or(p.Split.GPUMemoryMiB, memory*int64(p.Split.GPUs)/int64(p.Split.Cores)), p.conf.Node()
	if gpuMemory >= memory {
		return fmt.Errorf("--gpu-vnode-mem leaves none of this host's %d MiB to CPU jobs; give a smaller size", memory)
	}
	p.note("jobs with GPUs share %d MiB of this host's memory, and other jobs %d MiB; a job that asks for more never starts here. "+
		"--gpu-vnode-mem changes that", gpuMemory, memory-gpuMemory)
	if content := p.Split.vnodes(node, p.names, memory-gpuMemory, gpuMemory); client.ReadText(h.VnodeFile()) != content {
		p.write(fmt.Sprintf("define the vnodes %s[cpu] and %[1]s[gpu] in", node), h.VnodeFile(), content)
		p.note("restart this host's MoM while it is idle, so that it reads its vnodes")
	}
	return nil
}

func (p *planner) removeVnodes(h client.Home) {
	if client.Exists(h.VnodeFile()) {
		p.remove(h.VnodeFile())
		p.note("restart this host's MoM while it is idle, then run on the server: qmgr -c 'delete node %s[cpu],%[1]s[gpu]'", p.conf.Node())
	}
}

func (p *planner) planQueues() error {
	for _, q := range p.Split.queues(p.names) {
		have := p.site.queues.Find(q.name)
		if have.Values == nil {
			p.qmgr("create the queue "+q.name, fmt.Sprintf("create queue %s queue_type=%s", q.name, q.kind),
				func(m *undoRecord) { m.Queues = client.SortedSet(m.Queues, q.name) })
		} else if !slices.Contains(p.undo.Queues, q.name) {
			return fmt.Errorf("the site has a queue %s of its own; delete it, or leave out --split-nodes and build the layout by hand",
				q.name)
		}
		p.setAttributes("set the limits of "+q.name, "queue", q.name, have, q.attributes, func(m *undoRecord) {
			if m.Limits == nil {
				m.Limits = map[string]map[string]string{}
			}
			m.Limits[q.name] = map[string]string{}
			for _, a := range q.attributes {
				m.Limits[q.name][a.name] = a.value
			}
		})
	}
	if before := p.site.server.Values["default_queue"]; before != routingQueue {
		p.qmgr("route every job by its request", "set server default_queue="+routingQueue, func(m *undoRecord) {
			m.DefaultQueue = &before
		})
		p.note("run the same command on each execution host, which defines its vnodes; until then, jobs wait")
	}
	return nil
}
