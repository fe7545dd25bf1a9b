package waiting

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// What a rule can filter by.
const (
	byUser = iota
	byProject
	byEnvironment
	byQueue
	byHost
	filterCount
)

// quotaSet is the rules of a resource quota set. Only the first that matches a job holds for it.
type quotaSet []*rule

type rule struct {
	name    string // as qquota shows it: SET/NAME, or SET/NUMBER
	filters [filterCount]filter
	limits  client.Settings
}

// filter lets everything pass if it has no entries. With each, written as braces, every member has the limit for itself.
type filter struct {
	entries []string
	each    bool
}

// ownQuota names the set that counts kinds on mixed hosts. To be over that is to wait for a GPU.
func ownQuota(n client.Names) string { return "gpulease_" + n.GPU }

// parseQuotas reads qconf -srqs, and returns the site's sets that are enabled.
func parseQuotas(lines client.Settings, n client.Names) (sets []quotaSet) {
	name, enabled, set := "", true, quotaSet(nil)
	for _, line := range lines {
		switch line.Name {
		case "name":
			name = line.Value
		case "enabled":
			enabled = parseNumber(line.Value) != 0
		case "limit":
			set = append(set, parseRule(name, len(set)+1, line.Value))
		case "}":
			if enabled && name != ownQuota(n) {
				sets = append(sets, set)
			}
			name, enabled, set = "", true, nil
		}
	}
	return sets
}

// parseRule reads a line such as: name rest users {*,!bob} hosts @big to gpu=3,slots=10.
func parseRule(set string, number int, line string) *rule {
	r, words := &rule{name: set + "/" + strconv.Itoa(number)}, strings.Fields(strings.ReplaceAll(line, ", ", ","))
	for i := 0; i+1 < len(words); i += 2 {
		keyword, value := words[i], words[i+1]
		switch by := slices.Index([]string{"users", "projects", "pes", "queues", "hosts"}, keyword); {
		case by >= 0:
			r.filters[by] = filter{strings.Split(strings.Trim(value, "{}"), ","), value[0] == '{'}
		case keyword == "name":
			r.name = set + "/" + value
		case keyword == "to":
			r.limits = client.ParsePairs(value)
		}
	}
	return r
}

func (s quotaSet) namesProjects() bool {
	return slices.ContainsFunc(s, func(r *rule) bool { return len(r.filters[byProject].entries) > 0 })
}

// passes applies a filter, given a test for one entry. An entry with ! excludes, whatever the others say.
func (f filter) passes(has func(entry string) match) match {
	included, excluded, includes := no, no, false
	for _, entry := range f.entries {
		if name, negated := strings.CutPrefix(entry, "!"); negated {
			excluded = max(excluded, has(name))
		} else {
			included, includes = max(included, has(entry)), true
		}
	}
	if !includes {
		included = yes
	}
	return min(included, yes-excluded)
}

// passesName is for a project or an environment, which a job may lack. No pattern matches then.
func (f filter) passesName(name string) match {
	if len(f.entries) > 0 && strings.ContainsAny(name, patternMarks) {
		return unknown
	}
	return f.passes(func(entry string) match { return matchOf(name != "" && matches(entry, name)) })
}

// quotaUse is a line of qquota, which lists only what is in use.
type quotaUse struct {
	Rule        string `xml:"name,attr"`
	User        string `xml:"users"`
	Project     string `xml:"projects"`
	Environment string `xml:"pes"`
	Queue       string `xml:"queues"`
	Host        string `xml:"hosts"`
	Limits      []struct {
		Resource string `xml:"resource,attr"`
		Limit    string `xml:"limit,attr"`
		Used     string `xml:"value,attr"`
	} `xml:"limit"`
}

func (u quotaUse) members() [filterCount]string {
	return [filterCount]string{u.User, u.Project, u.Environment, u.Queue, install.ShortHost(u.Host)}
}

func readQuotaUse(ctx context.Context, c client.Client, sets []quotaSet) []quotaUse {
	var resources []string
	for _, r := range slices.Concat(sets...) {
		for _, limit := range r.limits {
			resources = append(resources, limit.Name)
		}
	}
	if len(resources) == 0 {
		return nil
	}
	out, _ := c.Run(ctx, "qquota", "-xml", "-u", "*", "-l", strings.Join(slices.Compact(slices.Sorted(slices.Values(resources))), ","))
	return parseQuotaUse(out)
}

func parseQuotaUse(data []byte) []quotaUse {
	var doc struct {
		Rules []quotaUse `xml:"qquota_rule"`
	}
	_ = client.DecodeXML(data, &doc) // then only a job that asks for more than a whole quota is seen to be over it
	return doc.Rules
}

// account is whose use of what is added up under a rule.
type account struct {
	rule     *rule
	resource string
	members  [filterCount]string
}

func (r *rule) account(resource string, members [filterCount]string) account {
	for by, f := range r.filters {
		if !f.each {
			members[by] = ""
		}
	}
	return account{r, resource, members}
}

type balance struct{ limit, used string }

// over describes a limit that an amount would exceed, or is empty. It leaves out a formula that qquota has not worked out.
func (b balance) over(a account, amount float64) string {
	if b.limit == "" || b.limit[0] == '$' || parseNumber(b.used)+amount <= parseNumber(b.limit)*(1+1e-9) {
		return ""
	}
	return "rule " + a.rule.name + " allows " + a.resource + "=" + b.limit + ", with " + cmp.Or(b.used, "0") + " in use"
}
