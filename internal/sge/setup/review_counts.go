package setup

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/rival"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// checkComplexes finds complexes that have our names but cannot serve.
func (f *findings) checkComplexes(at site) {
	ofKinds, _ := withKindComplexes(nil, at)
	for _, wanted := range append(at.names.Definitions(client.PerJob), ofKinds...) {
		name := wanted.Name()
		for _, have := range at.complexes {
			switch {
			case have.Name() == name && !compatibleTypes(have.Type(), wanted.Type()):
				f.add(obstacle, "complexes",
					fmt.Sprintf("%s exists with type %s, and gpulease needs %s", name, have.Type(), wanted.Type()),
					"rename it, or set another resource in gpulease.toml")
			case have.Name() != name && have.Shortcut() == name && name == at.names.GPU && isCount(have.Type()):
				f.add(obstacle, "complexes", fmt.Sprintf("%s is the shortcut of %s", name, have.Name()), useResource(have.Name()))
			case have.Name() != name && have.Shortcut() == name:
				f.add(obstacle, "complexes", fmt.Sprintf("%s is the shortcut of %s, and gpulease needs that name", name, have.Name()),
					"change the shortcut with qconf -mc, or set another resource in gpulease.toml")
			}
		}
	}
	if len(at.hosts) == 0 {
		f.add(obstacle, "complexes", at.names.GPU+" is FORCED or has a default, but no host of these queues has a capacity for it",
			"on each GPU host: qconf -mattr exechost complex_values "+at.names.GPU+"=N HOST")
	}
	if at.resource().Requestable() == "NO" && at.resource().ByDefault().Amount == 0 {
		f.add(fault, "complexes", at.names.GPU+" is not requestable, so no job can ask for a GPU", "make it YES with qconf -mc")
	}
}

func useResource(name string) string {
	return fmt.Sprintf("set resource = %q in gpulease.toml on every host", name)
}

// checkOtherCounters finds other complexes by which jobs ask for the host's GPUs. Our hooks would hide every GPU from those jobs.
func (f *findings) checkOtherCounters(at site, h execHost) {
	n := at.names
	for _, c := range at.complexes {
		name, counts := c.Name(), isCount(c.Type()) && c.Consumption() != client.NotConsumed
		if name == n.GPU || name == "slots" || c.Shortcut() == n.GPU || slices.Contains(n.Reported(), name) ||
			n.Counter(name) != "" || name == n.Share && h.capacities.Get(n.Kinds) != "" || n.IsLimit(name) {
			continue
		}
		named := rival.IsGPUName(name) || rival.IsGPUName(c.Shortcut())
		switch {
		case counts && named && (h.offers(name) || isPositive(at.globalCapacities.Get(name)) || isPositive(h.load.Get(name))):
			fix := useResource(name)
			if h.offers(n.GPU) {
				fix = fmt.Sprintf("count GPUs under one name; or have jobs ask for %s as well, by a JSV for instance, and add --force",
					n.GPU)
			}
			// Beside our own count it may be a quota, and then a site that forced set-up is healthy.
			f.add(unlessSetUp(h), h.name, fmt.Sprintf("GPUs are counted as %s, and a job that asks only for that gets no GPU", name), fix)
		case !at.isUncounted(h):
		case named && c.Requestable() != "NO" && (c.Type() == "BOOL" || isCount(c.Type())) && h.offers(name):
			f.add(obstacle, h.name,
				fmt.Sprintf("jobs find GPUs by %s, which counts nothing, and a job that asks only for that gets no GPU", name),
				fmt.Sprintf("have jobs ask for -l %s=1 as well and add --force, or list their queue in sge.slot_queues", n.GPU))
		case counts && h.report.total > 0 && amount(h.capacities.Get(name)) == float64(h.report.total):
			f.add(warning, h.name,
				fmt.Sprintf("the capacity of %s is the number of GPUs, but a job that asks only for that gets no GPU", name),
				"if it counts GPUs, undo this set-up and "+useResource(name))
		}
	}
}

// unlessSetUp is the severity of what may be meant, once set-up has been forced past it.
func unlessSetUp(h execHost) severity {
	if h.isNew() {
		return obstacle
	}
	return warning
}

// isUncounted reports whether the host's jobs have so far used its GPUs without booking them in a way that we read.
func (at site) isUncounted(h execHost) bool {
	return h.isNew() && !h.offers(at.names.GPU) && !slices.ContainsFunc(h.queues, h.isSlotQueue)
}

// checkLabels finds values set by hand for the complexes that the sensor reports. The scheduler
// goes by the label, and the prolog by the card, so a job that asks for the label is sent back for ever.
func (f *findings) checkLabels(at site, h execHost) {
	own := at.ownValues(h)
	for _, name := range at.names.Reported() {
		check := func(kind, place, value string) {
			isTrue := name == at.names.Model && len(h.report.GPUs) > 0 &&
				!slices.ContainsFunc(h.report.GPUs, func(g status.Brief) bool { return !strings.EqualFold(g.Model, value) })
			if value != "" && !isTrue {
				f.add(obstacle, place, fmt.Sprintf("%s=%s is set by hand, "+
					"but gpulease reports %[1]s itself and matches requests for it against the cards", name, value),
					fmt.Sprintf("move the label to a complex of another name, or have jobs ask for what the sensor reports; then: "+
						"qconf -dattr %s complex_values %s=%s %s",
						kind, name, value, everyPlace))
			}
		}
		check("exechost", "global", at.globalCapacities.Get(name))
		if own[name] == "" {
			check("exechost", h.name, h.capacities.Get(name))
		}
		for _, q := range h.queues {
			check("queue", q.name, h.queueValue(q, name))
		}
	}
}

// checkCapacity finds a host whose capacity cannot become the number of its GPUs without harm.
func (f *findings) checkCapacity(at site, h execHost) {
	name, total := at.names.GPU, h.report.total
	capacity := h.capacities.Get(name)
	switch {
	case (at.isForced() || at.resource().ByDefault().Amount > 0) && capacity == "0" && h.report.reporting && total == 0:
		f.add(warning, h.name,
			fmt.Sprintf("there is no GPU, but a capacity for %s, which is FORCED or has a default, so ordinary jobs stay away", name),
			fmt.Sprintf("qconf -dattr exechost complex_values %s=0 %s; then run set-up again", name, everyPlace))
	case h.isNew() && h.report.reporting && amount(capacity) > float64(total) && !at.isMapped():
		f.add(obstacle, h.name, fmt.Sprintf("%s=%s counts more than the %s found, but each unit will be a whole GPU, "+
			"so requests would mean more than they do now", name, capacity, text.Count(total, "GPU")),
			fmt.Sprintf("have jobs ask for whole GPUs, then: qconf -mattr exechost complex_values %s=%d %s", name, total, everyPlace))
	}
	if at.resource().Type() == "DOUBLE" && h.isNew() {
		f.add(warning, "complexes", name+" is a DOUBLE, but a part of a GPU is rounded up, so jobs that share a GPU now will take turns",
			"have jobs ask for whole GPUs")
	}
}

// checkQueueCapacities looks at a host where only queues count GPUs. The sensor's load value,
// like a capacity on the host, would let GPU jobs into every queue that has no count.
func (f *findings) checkQueueCapacities(at site, h execHost) {
	name := at.names.GPU
	counting := h.queuesWith(name)
	if h.capacities.Get(name) != "" || len(counting) == 0 {
		return
	}
	for _, q := range h.queues {
		value := h.queueValue(q, name)
		switch {
		case value == "":
			fix := fmt.Sprintf("qconf -mattr queue complex_values %s=0 %s", name, everyPlace)
			if at.isForced() {
				fix = fmt.Sprintf("make %s YES instead of FORCED with qconf -mc, then: %s", name, fix)
			}
			f.add(obstacle, q.at(h.name), fmt.Sprintf("only %s has a capacity for %s, but once the host reports its GPUs, "+
				"GPU jobs can come to this queue too", counting[0].name, name), fix)
		case h.report.reporting && amount(value) > float64(h.report.total) && (h.isNew() || at.preempts(h)):
			f.add(obstacle, q.at(h.name),
				fmt.Sprintf("%s=%s counts more than the %s found", name, value, text.Count(h.report.total, "GPU")),
				fmt.Sprintf("qconf -mattr queue complex_values %s=%d %s", name, h.report.total, everyPlace))
		}
	}
}

// checkMap compares a host's resource map with its GPUs. Set-up never writes a map.
func (f *findings) checkMap(at site, h execHost) {
	if !h.report.reporting || h.report.Omitted > 0 {
		return
	}
	var labels []string
	for _, g := range h.report.GPUs {
		if !g.Excluded && !g.Shared {
			labels = append(labels, g.Label)
		}
	}
	capacity := h.capacities.Get(at.names.GPU)
	right := fmt.Sprintf("%s=%d(%s)", at.names.GPU, len(labels), strings.Join(labels, " "))
	if len(labels) == 0 {
		right = at.names.GPU + "=0"
	}
	fix := "qconf -mattr exechost complex_values " + text.Quote(right) + " " + everyPlace
	if strings.Contains(right, ":") {
		fix = "write the map with the UUIDs that gpulease status --json gives there"
	}
	if !h.offers(at.names.GPU) && len(labels) > 0 {
		f.add(fault, h.name,
			fmt.Sprintf("there is no map for %s, so no job can have the %s here", at.names.GPU, text.Count(len(labels), "GPU")), fix)
	}
	var seen []string
	for _, id := range client.MapIDs(capacity) {
		devices := client.DeviceNames([]string{id})
		if len(devices) == 0 {
			f.add(obstacle, h.name, fmt.Sprintf("the id %s in the map of %s is no UUID and ends in no index", id, at.names.GPU), fix)
			return
		}
		device := devices[0]
		isUUID := strings.Contains(device, "-") // the report has none to compare
		if !isUUID && !slices.Contains(labels, device) {
			f.add(obstacle, h.name, fmt.Sprintf("the id %s in the map of %s names GPU %s, which is not there or is excluded, "+
				"so the map counts a GPU that no job can have", id, at.names.GPU, device), fix)
		} else if slices.Contains(seen, device) {
			f.add(obstacle, h.name,
				fmt.Sprintf("the map of %s names GPU %s more than once, but a GPU serves one job at a time", at.names.GPU, device), fix)
		}
		seen = append(seen, device)
	}
	if len(seen) > 0 && len(seen) < len(labels) && h.isBarred() {
		f.add(obstacle, h.name, "its map leaves out a GPU, but only a submit or admin host can read its map, so a job could get that GPU",
			"exclude the GPU in gpulease.toml, or: "+allowSubmission)
	}
	if len(seen) == 0 && amount(capacity) > 0 {
		f.add(obstacle, h.name, fmt.Sprintf("%s=%s lists no ids", at.names.GPU, capacity), fix)
	}
}
