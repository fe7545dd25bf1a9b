package setup

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// mixedReportTime is the load_report_time of a mixed host, on which only a load value tells what is free.
const mixedReportTime = "00:00:01"

// uncounted is a counter's capacity on a host where queues count the GPUs, so that an urgent job can arrive.
const uncounted = 1000

// withKindComplexes adds the complexes that only some clusters need, and lists the lines that it changed.
func withKindComplexes(have client.Complexes, at site) (wanted client.Complexes, changed []string) {
	var entries client.Complexes
	for _, h := range at.hosts {
		if len(h.report.stocks.Shared()) > 0 {
			entries = append(entries, client.Consumable(at.names.Share, "MEMORY", client.PerJob))
		}
		for _, counter := range h.report.stocks.Counters() {
			entries = append(entries, client.Consumable(counter.Name(at.names.GPU), "DOUBLE", have.Find(at.names.GPU).Consumption()),
				client.LoadValue(at.names.Limit(counter, h.report.stocks)))
		}
	}
	return withComplexes(have, entries)
}

// kindValues is what set-up puts into the complex_values of a host with these units, beside their number.
// Verification and reservations go by these, since they ignore load values.
func (at site) kindValues(h execHost, stocks place.Stocks, complexes client.Complexes) map[string]string {
	n := at.names
	values := map[string]string{n.Kinds: stocks.String()}
	if len(stocks) == 0 {
		return values
	}
	var memory, shareMiB int64
	var capability float64
	for _, s := range stocks {
		d := s.Kind.Device()
		memory, capability, shareMiB = max(memory, d.NominalMiB()), max(capability, d.Capability), shareMiB+int64(s.Count)*s.ShareMiB
	}
	values[n.Memory], values[n.Capability] = gpu.Size(memory), fmt.Sprint(capability)
	if kinds := stocks.Kinds(); len(kinds) == 1 { // a mixed host's sensor names each model in turn
		values[n.Model] = kinds[0].Device().Model()
	}
	if shareMiB > 0 {
		values[n.Share] = gpu.Size(shareMiB)
	}
	for _, counter := range n.Counters(complexes) {
		switch count := stocks.CountOf(counter); {
		case count > 0 && at.preempts(h):
			values[counter.Name(n.GPU)] = strconv.Itoa(uncounted)
		case count > 0:
			values[counter.Name(n.GPU)] = strconv.Itoa(count)
		}
	}
	return values
}

// ownValues picks those of a host's complex_values that set-up has put there, and that the site has not changed.
func (at site) ownValues(h execHost) map[string]string {
	kinds := h.capacities.Get(at.names.Kinds)
	if kinds == "" {
		return nil
	}
	values := at.kindValues(h, place.ParseStocks(kinds), at.complexes)
	maps.DeleteFunc(values, func(name, value string) bool { return !sameValue(h.capacities.Get(name), value) })
	return values
}

func sameValue(a, b string) bool {
	x, notNumber := strconv.ParseFloat(a, 64)
	y, otherNotNumber := strconv.ParseFloat(b, 64)
	return a == b || notNumber == nil && otherNotNumber == nil && x == y
}

// valueChanges lists the values that a host lacks, and those of ours that no longer hold.
func (at site) valueChanges(h execHost, complexes client.Complexes) (set, remove client.Settings) {
	if !h.report.knowsKinds || h.report.Problem != "" {
		return nil, nil
	}
	own, wanted := at.ownValues(h), at.kindValues(h, h.report.stocks, complexes)
	for name, value := range wanted {
		have := h.capacities.Get(name)
		if isLabel := name == at.names.Model && have != "" && own[name] == ""; !sameValue(have, value) && !isLabel {
			set = set.With(name, value)
		}
	}
	for name, value := range own {
		if wanted[name] == "" {
			remove = remove.With(name, value)
		}
	}
	return set, remove
}

func (at site) reportsTooRarely(h execHost) bool {
	return h.report.stocks.Mixed() && reportTime(h.configured(at.global, "load_report_time")) > time.Second
}

// kindSteps tells the scheduler what each host has.
func (s Setup) kindSteps(at site, complexes client.Complexes) (steps []plan.Step) {
	sets, removals := map[string][]string{}, map[string][]string{}
	for _, h := range at.hosts {
		set, remove := at.valueChanges(h, complexes)
		sets[set.SortedPairs()], removals[remove.SortedPairs()] = append(sets[set.SortedPairs()],
			h.name), append(removals[remove.SortedPairs()], h.name)
	}
	steps = slices.Concat(s.valueSteps("remove what no longer holds from", "-dattr", removals),
		s.valueSteps("name the kinds of GPU on", "-mattr", sets))
	steps = append(steps, s.quotaSteps(at, at.wantedQuota(complexes))...)
	before := len(steps)
	for _, h := range at.hosts {
		if at.reportsTooRarely(h) {
			if sensors := s.wantedSensors(at, h); sensors != "" { // an earlier step has set them
				h.local = h.local.With("load_sensor", sensors)
			}
			what := fmt.Sprintf("on %s, whose GPUs differ or take shares, set load_report_time %s", h.name, mixedReportTime)
			steps = append(steps, s.configStep(what, h, h.local.With("load_report_time", mixedReportTime)))
		}
	}
	if len(steps) > before {
		steps = append(steps, s.rereadStep())
	}
	return steps
}

// valueSteps has one step for each list of values. hosts holds the hosts' names by that list.
func (s Setup) valueSteps(what, option string, hosts map[string][]string) (steps []plan.Step) {
	for _, list := range slices.Sorted(maps.Keys(hosts)) {
		if list != "" {
			args := append([]string{option, "exechost", "complex_values", list}, hosts[list]...)
			steps = append(steps, qconfStep(s.Client, what+" "+text.Count(len(hosts[list]), "host"), args...))
		}
	}
	return steps
}

// restoreKinds plans to take away our values, and the short load_report_time.
func (u *undoPlan) restoreKinds(at site, record undoRecord) {
	u.values, u.reportTimes = map[string]client.Settings{}, map[string]string{}
	for _, h := range at.hosts {
		for name, value := range at.ownValues(h) {
			if name != at.names.Model || !strings.EqualFold(record.Labels[h.name], value) {
				u.values[h.name] = u.values[h.name].With(name, cmp.Or(h.capacities.Get(name), value))
			}
		}
		u.values[h.name] = u.values[h.name].With(at.names.Orders, h.capacities.Get(at.names.Orders))
		if was, changed := record.ReportTimes[h.name]; changed && h.local.Get("load_report_time") == mixedReportTime {
			u.reportTimes[h.name] = was
		}
	}
}
