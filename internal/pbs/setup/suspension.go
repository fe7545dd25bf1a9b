package setup

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// releasedAttribute lists what a suspended job gives back. Unset, that is everything, although the job keeps its GPUs.
// A host cannot make up for it with a lower count: the scheduler would then never resume the job.
const releasedAttribute = "restrict_res_to_release_on_suspend"

func (at site) canKeepGPUs() bool { return release(at.server) >= 18 }

// keepsGPUs reports whether the server counts a suspended job's GPUs as taken.
func (at site) keepsGPUs() bool {
	released := client.Items(at.server.Values[releasedAttribute])
	return len(released) > 0 && !slices.Contains(released, at.names.Count())
}

// wantedReleased is all that a suspended job gave back before set-up, but for its GPUs.
func (at site) wantedReleased(before string) []string {
	released := client.Items(before)
	if len(released) == 0 {
		builtIn := []string{"ncpus", "mem", "vmem", "mpiprocs", "hbmem", "naccelerators", "accelerator_memory"}
		released = slices.DeleteFunc(slices.Clone(at.scheduled), func(name string) bool {
			return !slices.Contains(builtIn, name) && !strings.ContainsAny(at.defined.Find(name).Values["flag"], "nfq")
		})
	}
	released = slices.DeleteFunc(released, func(name string) bool {
		return name == at.names.Count() || name == at.names.Share() || at.names.Counter(name) != ""
	})
	if len(released) == 0 {
		return []string{"ncpus"}
	}
	return released
}

// planSuspension also takes in the resources that the site has added since the last set-up.
func (p *planner) planSuspension() {
	now := strings.Join(client.Items(p.site.server.Values[releasedAttribute]), ",")
	before := now
	if p.undo.Released != nil && p.undo.Released.After == now {
		before = p.undo.Released.Before
	}
	if after := strings.Join(p.site.wantedReleased(before), ","); after != now && p.site.canKeepGPUs() {
		p.qmgr("count a suspended job's GPUs as taken", fmt.Sprintf("set server %s=%q", releasedAttribute, after),
			func(m *undoRecord) { m.Released = &change{before, after} })
	}
}

// checkPreemption says what becomes of an urgent job that needs a GPU.
func checkPreemption(f *doctor.Findings, at site) {
	var express []string
	for _, q := range at.queues {
		if client.Number(q.Values["Priority"]) >= client.Number(cmp.Or(at.policy["preempt_queue_prio"], "150")) {
			express = append(express, q.Name)
		}
	}
	order := cmp.Or(at.policy["preempt_order"], "SCR")
	suspends := slices.ContainsFunc(strings.Fields(order), func(methods string) bool { return strings.HasPrefix(methods, "S") })
	if !at.isWhole || len(express) == 0 || strings.HasPrefix(strings.ToLower(at.policy["preemptive_sched"]), "false") {
		return
	}
	switch topic := "queue " + text.SomeOf(express); {
	case !suspends:
		f.OK(topic, "an urgent job can take the GPUs of another, by preempt_order="+order)
	case at.canKeepGPUs():
		f.Warn(topic, "an urgent job waits for a free GPU, since preemption suspends first, and a suspended job keeps its GPUs",
			"to requeue the other job instead, run: qmgr -c 'set sched preempt_order=R'")
	default:
		f.Fault(topic, "an urgent job and the one that it suspends go round in circles, since a suspended job keeps its GPUs",
			`set preempt_order: "R" in sched_config, which requeues the other job instead`)
	}
}
