package setup

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
)

// On a mixed host, a job that would take any kind is booked against no counter, so the counters' capacities say too much.
// A load value alone would not do, since it does not fall as jobs start. A resource quota set takes the limit from a
// load value and the use from the scheduler's own books, which is exact.

func quotaName(n client.Names) string { return "gpulease_" + n.GPU }

// wantedQuota has a rule for each host, by its name. Hosts that are down or not among the site's keep theirs.
func (at site) wantedQuota(complexes client.Complexes) map[string]string {
	rules := at.quotaWithout(func(h execHost) bool { return h.report.knowsKinds })
	for _, h := range at.hosts {
		var limits client.Settings
		for _, counter := range at.names.Counters(complexes) {
			if limit := at.names.Limit(counter, h.report.stocks); limit != "" && h.report.stocks.CountOf(counter) > 0 {
				limits = limits.With(counter.Name(at.names.GPU), "$"+limit)
			}
		}
		if len(limits) > 0 && !at.preempts(h) {
			rules[h.name] = limits.SortedPairs()
		}
	}
	return rules
}

func (at site) quotaWithout(drop func(execHost) bool) map[string]string {
	rules := map[string]string{}
	maps.Copy(rules, at.quota)
	for _, h := range at.hosts {
		if drop(h) {
			delete(rules, h.name)
		}
	}
	return rules
}

// parseQuota reads the lines "hosts {HOST} to LIMITS" of our set.
func parseQuota(set client.Settings) map[string]string {
	rules := map[string]string{}
	for line := range strings.Lines(set.Values("limit")) {
		if fields := strings.Fields(line); len(fields) >= 4 {
			rules[strings.Trim(fields[1], "{}")] = client.ParsePairs(strings.Join(fields[3:], "")).SortedPairs()
		}
	}
	return rules
}

// quotaSteps brings our set to these rules. A set cannot be empty, so it is removed then.
func (s Setup) quotaSteps(at site, rules map[string]string) []plan.Step {
	name := quotaName(at.names)
	switch {
	case maps.Equal(rules, at.quota):
		return nil
	case len(rules) == 0:
		return []plan.Step{qconfStep(s.Client, "remove the resource quota set", "-drqs", name)}
	}
	set := "{\nname " + name + "\ndescription \"Written by gpulease setup sge\"\nenabled TRUE\n"
	for _, host := range slices.Sorted(maps.Keys(rules)) {
		set += fmt.Sprintf("limit hosts {%s} to %s\n", host, rules[host])
	}
	set += "}\n"
	what := "count each kind on mixed hosts, in a resource quota set"
	return []plan.Step{{What: what, Command: "qconf -arqs\n" + set, Do: func(ctx context.Context) error {
		if len(at.quota) > 0 { // -Mrqs without a name would replace all of the site's sets
			if _, err := s.Client.Run(ctx, "qconf", "-drqs", name); err != nil {
				return err
			}
		}
		return loadFile(ctx, s.Client, "-Arqs", name, set)
	}}}
}
