package sge

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// hookSteps points the queues' epilog, prolog and starter_method at us, for all hosts and
// in each override. The prolog records the earlier starter, so it goes in before ours does.
func (s Setup) hookSteps(at site, byDefault charge) (steps []plan.Step, err error) {
	for _, queue := range at.queues {
		starters := parseOverrides(queue.get("starter_method"))
		for _, hook := range []string{"epilog", "prolog"} {
			have := parseOverrides(queue.get(hook))
			for _, scope := range scopes(at, hook, have, starters) {
				line := wantedLine(at, hook, scope, have, s.Replace)
				if hook == "prolog" {
					line.byDefault = byDefault
					if method := cmp.Or(starters.get(scope), starters.get("")); !isOurs(method, starter) {
						line.starter = strings.TrimPrefix(method, none)
					}
					if path := rival(line); path != "" {
						return nil, fmt.Errorf("the prolog %s of %s assigns GPUs too; set legacy_locks in the configuration, then add --replace (see \"Switching from sge-gpuprolog\" in the manual)",
							path, queue.get("qname"))
					}
				}
				if wanted := line.format(s.Tree, hook); have.get(scope) != wanted {
					steps = append(steps, s.queueStep(queue, scope, hook, wanted))
				}
			}
		}
		for _, method := range starters {
			if wanted := s.Tree.Libexec(starter); method.value != wanted {
				steps = append(steps, s.queueStep(queue, method.name, "starter_method", wanted))
			}
		}
	}
	return steps, nil
}

// scopes lists where a hook needs a line of its own: "" for the whole queue, and each host
// or group that has its own hook, in the queue or in its configuration, or its own starter.
func scopes(at site, hook string, have, starters settings) (all []string) {
	add := func(scope string) {
		if !slices.Contains(all, scope) {
			all = append(all, scope)
		}
	}
	for _, s := range have {
		add(s.name)
	}
	if hook == "prolog" {
		for _, s := range starters {
			add(s.name)
		}
	}
	if isNone(have.get("")) {
		for _, host := range at.hosts {
			if host.local.get(hook) != "" {
				add(host.name)
			}
		}
	}
	return all
}

// wantedLine keeps what ran in a scope before: a queue's hook hides the configuration's.
func wantedLine(at site, hook, scope string, have settings, replace bool) hookLine {
	setting := cmp.Or(have.get(scope), have.get(""))
	line, ours := parseSetting(setting)
	switch {
	case ours:
	case !isNone(setting):
		line = hookLine{relation: chained, old: strings.Fields(setting)}
	default:
		var host execHost
		if i := slices.IndexFunc(at.hosts, func(h execHost) bool { return install.ShortHost(h.name) == install.ShortHost(scope) }); i >= 0 {
			host = at.hosts[i]
		}
		if setting = host.effective(at.global, hook); !isNone(setting) {
			line = hookLine{relation: inherited, old: strings.Fields(setting)}
		}
	}
	if replace && line.relation == inherited {
		line.old = nil
	} else if replace {
		line.relation = replaced
	}
	return line
}

// rival returns the path of a chained script that assigns GPUs by lock directories.
// It can tell only where the script is readable on this host.
func rival(line hookLine) string {
	if len(line.old) == 0 || line.relation == replaced {
		return ""
	}
	path := line.old[0][strings.Index(line.old[0], "@")+1:]
	script, _ := files.Read(path, 1<<20)
	if bytes.Contains(script, []byte("lock-gpu")) || bytes.Contains(script, []byte("lock_device")) {
		return path
	}
	return ""
}

func (s Setup) queueStep(queue settings, scope, name, value string) plan.Step {
	target := strings.TrimSuffix(queue.get("qname")+"@"+scope, "@")
	if value == "" {
		return s.Client.change(fmt.Sprintf("let %s have the queue's %s", target, name), "-purge", "queue", name, target)
	}
	return s.Client.change(fmt.Sprintf("set the %s of %s", name, target), "-mattr", "queue", name, value, target)
}

// unhookSteps restores what hookSteps changed, from what the hook lines record.
func (s Setup) unhookSteps(queue settings) (steps []plan.Step) {
	prologs := parseOverrides(queue.get("prolog"))
	for _, method := range parseOverrides(queue.get("starter_method")) {
		if isOurs(method.value, starter) {
			line, _ := parseSetting(cmp.Or(prologs.get(method.name), prologs.get("")))
			steps = append(steps, s.queueStep(queue, method.name, "starter_method", cmp.Or(line.starter, none)))
		}
	}
	for _, hook := range []string{"prolog", "epilog"} {
		var forAll string
		for _, have := range parseOverrides(queue.get(hook)) {
			line, ours := parseSetting(have.value)
			old := have.value
			if ours && (len(line.old) == 0 || line.relation == inherited) {
				old = none
			} else if ours {
				old = strings.Join(line.old, " ")
			}
			if have.name == "" {
				forAll = old
			} else if old == forAll {
				old = ""
			}
			if ours {
				steps = append(steps, s.queueStep(queue, have.name, hook, old))
			}
		}
	}
	return steps
}
