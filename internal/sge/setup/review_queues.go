package setup

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/rival"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// checkQueues finds the jobs on a GPU host that our hooks would not reach.
func (f *findings) checkQueues(at site, h execHost) {
	if h.report.total == 0 && !h.offers(at.names.GPU) {
		return
	}
	for _, q := range h.queues {
		if !q.chosen && !q.isManaged() {
			f.add(fault, h.name, q.name+" has no hooks, so its jobs see every GPU", "gpulease setup sge --queue "+q.name+" --apply")
		}
		for _, name := range parseList(h.setting(q, "pe_list")) {
			pe := at.environments[name]
			spans := q.chosen && pe.Get("allocation_rule") != "$pe_slots" && len(q.hosts) > 1
			switch how := at.resource().Consumption(); {
			case spans && how == client.PerSlot && !hasTasks(pe):
				f.add(warning, "parallel environments",
					name+" spans hosts without control_slaves, so on a job's other hosts its processes see every GPU",
					"if GPU jobs use it: qconf -mattr pe control_slaves TRUE "+name)
			case spans && how == client.PerJob && hasTasks(pe) && h.isNew() && h.offers(at.names.GPU):
				f.add(warning, "parallel environments",
					name+" spans hosts, but "+at.names.GPU+" is booked per job, so a job's tasks will see GPUs on its first host only",
					"if they need them on each host, add --per slot")
			}
		}
	}
}

// hasTasks reports whether a parallel environment lets jobs start tasks with qrsh -inherit.
func hasTasks(pe client.Settings) bool { return strings.EqualFold(pe.Get("control_slaves"), "true") }

// checkSlots compares the slots that stand for GPUs, or seem to, with the GPUs.
func (f *findings) checkSlots(at site, h execHost) {
	if !h.report.reporting {
		return
	}
	total, sum := float64(h.report.total), 0.0
	gpus := text.Count(h.report.total, "GPU")
	var sharing []string
	for _, q := range h.queues {
		slots := h.slots(q)
		setSlots := fmt.Sprintf("qconf -mattr queue slots %g %s", total, everyPlace)
		switch {
		case !q.chosen && !q.isManaged():
		case h.isSlotQueue(q) && slots > total:
			f.add(obstacle, q.at(h.name), fmt.Sprintf("each slot is a GPU, but there are %g slots and %s, "+
				"so the other jobs are sent back again and again", slots, gpus), setSlots)
		case h.isSlotQueue(q):
			if !slices.ContainsFunc(at.subordinations(h), func(s subordination) bool { return s.low.name == q.name }) {
				sum, sharing = sum+slots, append(sharing, q.name)
			}
		case at.isUncounted(h) && total > 0 && (rival.IsGPUName(q.name) || slots == total):
			level := warning
			if rival.IsGPUName(q.name) && slots == total {
				level = obstacle
			}
			f.add(level, q.at(h.name), fmt.Sprintf("jobs seem to get GPUs by choosing this queue, "+
				"but one that does not ask for -l %s=1 will see none", at.names.GPU),
				fmt.Sprintf("if each slot is a GPU, set slot_queues = [%q] under [sge] in gpulease.toml; otherwise have jobs ask", q.name))
		}
	}
	switch {
	case sum > total && !h.limitsSlots():
		f.add(warning, h.name, fmt.Sprintf("%s together have %g slots for %s, so jobs are sent back when they all fill",
			strings.Join(sharing, " and "), sum, gpus),
			fmt.Sprintf("limit them together, with a resource quota or: qconf -mattr exechost complex_values slots=%g %s", total,
				everyPlace))
	case len(sharing) > 0 && sum < total:
		f.add(warning, h.name,
			fmt.Sprintf("each slot of %s is a GPU, but there are only %g slots for %s", strings.Join(sharing, " and "), sum, gpus),
			"unless other jobs use the rest, raise the slots with qconf -mq")
	}
}

// subordination is a queue that suspends another on a host.
type subordination struct {
	high, low queue
	requeues  bool // a suspended job can leave the host, and its GPUs
	slotwise  bool
	prompt    bool // the first job of the high queue starts the suspension
}

// subordinations reads the subordinate_list of each queue: low.q=1,other.q or slots=2(low.q:0:sr,other.q).
func (at site) subordinations(h execHost) (all []subordination) {
	for _, high := range h.queues {
		list := h.setting(high, "subordinate_list")
		_, inner, slotwise := strings.Cut(strings.TrimSuffix(list, ")"), "(")
		if slotwise {
			list = inner
		}
		for _, entry := range parseList(list) {
			name, threshold, _ := strings.Cut(entry, "=")
			name, _, _ = strings.Cut(name, ":")
			i := slices.IndexFunc(h.queues, func(q queue) bool { return q.name == name })
			if i < 0 {
				continue
			}
			all = append(all, subordination{
				high: high, low: h.queues[i], requeues: at.requeuesOnSuspension(h, h.queues[i]),
				slotwise: slotwise, prompt: threshold == "1" || threshold == "" && h.setting(high, "slots") == "1",
			})
		}
	}
	return all
}

func (at site) requeuesOnSuspension(h execHost, q queue) bool {
	method := h.setting(q, "suspend_method")
	return method == "SIGKILL" || method == "SIGTERM" || at.scripts[method].endsJob ||
		slices.ContainsFunc(parseList(h.setting(q, "ckpt_list")), func(name string) bool {
			return strings.Contains(at.checkpoints[name].Get("when"), "x")
		})
}

// preempts reports whether a queue takes the host's GPUs from another by requeueing its jobs.
// That needs a count in each queue and none on the host, where the urgent job would wait for the other's booking.
func (at site) preempts(h execHost) bool {
	name := at.names.GPU
	return h.capacities.Get(name) == "" && slices.ContainsFunc(at.subordinations(h), func(s subordination) bool {
		return s.requeues && isPositive(h.queueValue(s.high, name)) && isPositive(h.queueValue(s.low, name))
	})
}

// checkSuspension finds a subordination that cannot win a GPU. A suspended job keeps its own.
func (f *findings) checkSuspension(at site, h execHost) {
	if h.report.total == 0 {
		return
	}
	const example = "; see the example preemption"
	name := at.names.GPU
	takesGPUs := func(q queue) bool { return h.isSlotQueue(q) || h.queueValue(q, name) != "0" }
	for _, s := range at.subordinations(h) {
		if !takesGPUs(s.high) || !takesGPUs(s.low) {
			continue
		}
		pair := s.high.name + " suspends its subordinate " + s.low.name
		// Without one count for both queues, the scheduler sends a job although the GPUs are held.
		sendsAnyway := (h.isSlotQueue(s.high) || h.isSlotQueue(s.low)) && !h.limitsSlots() || at.preempts(h)
		wholeQueue := fmt.Sprintf("qconf -rattr queue subordinate_list %s=1 %s", s.low.name, s.high.name)
		switch {
		case sendsAnyway && !s.requeues:
			f.add(fault, h.name, pair+", but a suspended job keeps its GPUs, so the urgent job is sent back and both go round in circles",
				"have "+s.low.name+" requeue its jobs, by a checkpoint environment with \"when x\""+example)
		case sendsAnyway && s.slotwise:
			f.add(fault, h.name, pair+" slot by slot, so a requeued job is sent to its free slot again, and goes round in circles",
				wholeQueue)
		case sendsAnyway && !s.prompt:
			f.add(fault, h.name, pair+" only when more slots are filled, "+
				"so an urgent job that finds the GPUs held is sent back again and again", wholeQueue)
		case sendsAnyway && len(wantedLine(h.setting(s.high, "prolog"), "", false).Old) == 0:
			f.add(warning, h.name, pair+", but does not wait for the requeued jobs to end, so an urgent job is sent back if they are slow",
				"give "+s.high.name+" a prolog that waits"+example)
		case !sendsAnyway:
			f.add(warning, h.name, pair+", but that wins no GPU: an urgent job waits until one is free",
				"if it should take one, count GPUs in each queue and requeue the other's jobs"+example)
		}
	}
}
