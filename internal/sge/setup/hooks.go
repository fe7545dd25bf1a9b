package setup

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
)

const starterMethod = "starter_method"

// hookSteps points a queue's epilog, prolog and starter_method at us. The prolog records the
// earlier starter, so it goes in before ours does. A host that is down may lack our programs, and keeps what it has.
func (s Setup) hookSteps(at site, q queue, byDefault client.Charge) (steps []plan.Step) {
	hosts, starters := at.withLeftOut().hostsOf(q), q.overrides(starterMethod)
	useStarter := usesStarter(at, q)
	wantedValue := func(name, have, inherited, starter string) string {
		if name == starterMethod {
			return s.Tree.Libexec(client.Starter)
		}
		line := wantedLine(have, inherited, s.Replace)
		if name == "prolog" {
			line.ByDefault, line.Starter = byDefault, ""
			if useStarter {
				line.Starter = siteStarter(starter, have)
			}
		}
		return line.Format(s.Tree, name)
	}
	for _, name := range []string{"epilog", "prolog", starterMethod} {
		if name == starterMethod && !useStarter {
			continue
		}
		have := q.overrides(name)
		var wanted client.Settings
		for _, scope := range have {
			value := wantedValue(name, scope.Value, at.global.Get(name), cmp.Or(starters.Get(scope.Name), starters.Get("")))
			wanted = append(wanted, client.Setting{Name: scope.Name, Value: value})
		}
		// A host's own configuration, or a starter in another scope, can call for a line of its own.
		for _, h := range hosts {
			value := h.resolve(have)
			if at.isLeftOut(h.name) {
				value = earlierValue(value, h.setting(q, "prolog"))
			} else if h.report.up || isOurHook(h.setting(q, "prolog")) {
				value = wantedValue(name, value, h.configured(at.global, name), h.resolve(starters))
			}
			if h.resolve(wanted) != value {
				wanted = slices.DeleteFunc(wanted, func(s client.Setting) bool { return h.is(s.Name) })
				wanted = append(wanted, client.Setting{Name: h.name, Value: value})
			}
		}
		for _, scope := range slices.Backward(wanted) { // the line for all hosts comes last
			if have.Get(scope.Name) != scope.Value {
				steps = append(steps, s.queueStep(q, scope.Name, name, scope.Value))
			}
		}
	}
	return steps
}

// usesStarter reports whether a queue needs our starter, or has it. A host's own configuration file may be the reason.
func usesStarter(at site, q queue) bool {
	return starterPurpose(at, q) != "" || slices.ContainsFunc(q.overrides(starterMethod), func(s client.Setting) bool {
		return isOurStarter(s.Value)
	})
}

// starterPurpose says why a queue needs our starter, or nothing if it does not.
func starterPurpose(at site, q queue) string {
	for _, h := range at.hostsOf(q) {
		if slices.ContainsFunc(parseList(h.setting(q, "pe_list")), func(name string) bool { return hasTasks(at.environments[name]) }) {
			return "give the tasks of parallel jobs their GPUs"
		}
		if h.config.Job.CPUNice.Value != 0 {
			return "apply job.cpu_nice"
		}
	}
	return ""
}

func isOurStarter(method string) bool { return client.IsOurs(method, client.Starter) }

// siteStarter is the site's own starter_method, or "". Once ours has its place, the prolog's line names it.
func siteStarter(method, prolog string) string {
	if isOurStarter(method) {
		line, _ := client.ParseHookLine(prolog)
		return line.Starter
	}
	if client.IsNone(method) {
		return ""
	}
	return method
}

// wantedLine keeps what ran before: the queue's hook or, without one, that of the configuration.
func wantedLine(setting, inherited string, replace bool) client.HookLine {
	line, ours := client.ParseHookLine(setting)
	switch {
	case ours:
	case !client.IsNone(setting):
		line = client.HookLine{Relation: client.Chained, Old: strings.Fields(setting)}
	case !client.IsNone(inherited):
		line = client.HookLine{Relation: client.Inherited, Old: strings.Fields(inherited)}
	}
	if replace && line.Relation == client.Inherited {
		line.Old = nil
	} else if replace {
		line.Relation = client.Replaced
	}
	return line
}

// queueStep sets a queue's value in a scope. An empty value removes the scope's own.
func (s Setup) queueStep(q queue, scope, name, value string) plan.Step {
	if value == "" {
		return qconfStep(s.Client, fmt.Sprintf("let %s have the queue's %s", q.at(scope), name), "-purge", "queue", name, q.at(scope))
	}
	return qconfStep(s.Client, fmt.Sprintf("set the %s of %s", name, q.at(scope)), "-mattr", "queue", name, value, q.at(scope))
}

// unhookSteps restores what hookSteps changed, from what the hook lines record. Other values are the site's, and stay.
func (s Setup) unhookSteps(at site, q queue) (steps []plan.Step) {
	hosts := at.hostsOf(q)
	for _, name := range []string{starterMethod, "prolog", "epilog"} {
		have := q.overrides(name)
		var restored client.Settings
		for _, scope := range have {
			value := earlierValue(scope.Value, prologIn(q, scope.Name, hosts))
			restored = append(restored, client.Setting{Name: scope.Name, Value: value})
		}
		if slices.Equal(restored, have) {
			continue
		}
		for i, scope := range restored {
			// A host's own line goes if it only repeats what the host gets anyway.
			others := slices.Delete(slices.Clone(restored), i, i+1)
			if slices.ContainsFunc(hosts, func(h execHost) bool { return h.is(scope.Name) && h.resolve(others) == scope.Value }) {
				steps = append(steps, s.queueStep(q, scope.Name, name, ""))
			} else if scope != have[i] {
				steps = append(steps, s.queueStep(q, scope.Name, name, scope.Value))
			}
		}
	}
	return steps
}

// earlierValue is the setting that a hook line or our starter took the place of. Any other is returned as it is.
func earlierValue(setting, prolog string) string {
	line, ours := client.ParseHookLine(setting)
	switch {
	case isOurStarter(setting):
		return cmp.Or(siteStarter(setting, prolog), client.None)
	case !ours:
		return setting
	case len(line.Old) == 0 || line.Relation == client.Inherited:
		return client.None
	}
	return strings.Join(line.Old, " ")
}

// prologIn is the prolog line that records the earlier starter of a scope.
func prologIn(q queue, scope string, hosts []execHost) string {
	prologs := q.overrides("prolog")
	if line := prologs.Get(scope); line != "" {
		return line
	}
	for _, h := range hosts {
		inGroup := slices.Contains(h.groups, scope) && q.overrides(starterMethod).Get(h.name) == ""
		if h.is(scope) || inGroup && isOurHook(h.resolve(prologs)) {
			return h.resolve(prologs)
		}
	}
	return prologs.Get("")
}
