package setup

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// hookSteps points the queues' epilog, prolog and starter_method at us, for all hosts and
// in each override. The prolog records the earlier starter, so it goes in before ours does.
func (s Setup) hookSteps(at site, byDefault client.Charge) (steps []plan.Step, err error) {
	for _, queue := range at.queues {
		starters := parseOverrides(queue.Get("starter_method"))
		for _, hook := range []string{"epilog", "prolog"} {
			have := parseOverrides(queue.Get(hook))
			for _, scope := range scopes(at, hook, have, starters) {
				line := wantedLine(at, hook, scope, have, s.Replace)
				if hook == "prolog" {
					line.ByDefault = byDefault
					if method := cmp.Or(starters.Get(scope), starters.Get("")); !client.IsOurs(method, client.Starter) {
						line.Starter = strings.TrimPrefix(method, client.None)
					}
					if path := rival(line); path != "" {
						return nil, fmt.Errorf("the prolog %s of %s assigns GPUs too; set legacy_locks in the configuration, then add --replace (see \"Switching from sge-gpuprolog\" in the manual)",
							path, queue.Get("qname"))
					}
				}
				if wanted := line.Format(s.Tree, hook); have.Get(scope) != wanted {
					steps = append(steps, s.queueStep(queue, scope, hook, wanted))
				}
			}
		}
		for _, method := range starters {
			if wanted := s.Tree.Libexec(client.Starter); method.Value != wanted {
				steps = append(steps, s.queueStep(queue, method.Name, "starter_method", wanted))
			}
		}
	}
	return steps, nil
}

// scopes lists where a hook needs a line of its own: "" for the whole queue, and each host
// or group that has its own hook, in the queue or in its configuration, or its own starter.
func scopes(at site, hook string, have, starters client.Settings) (all []string) {
	add := func(scope string) {
		if !slices.Contains(all, scope) {
			all = append(all, scope)
		}
	}
	for _, s := range have {
		add(s.Name)
	}
	if hook == "prolog" {
		for _, s := range starters {
			add(s.Name)
		}
	}
	if client.IsNone(have.Get("")) {
		for _, host := range at.hosts {
			if host.local.Get(hook) != "" {
				add(host.name)
			}
		}
	}
	return all
}

// wantedLine keeps what ran in a scope before: a queue's hook hides the configuration's.
func wantedLine(at site, hook, scope string, have client.Settings, replace bool) client.HookLine {
	setting := cmp.Or(have.Get(scope), have.Get(""))
	line, ours := client.ParseHookLine(setting)
	switch {
	case ours:
	case !client.IsNone(setting):
		line = client.HookLine{Relation: client.Chained, Old: strings.Fields(setting)}
	default:
		var host execHost
		if i := slices.IndexFunc(at.hosts, func(h execHost) bool { return install.ShortHost(h.name) == install.ShortHost(scope) }); i >= 0 {
			host = at.hosts[i]
		}
		if setting = host.effective(at.global, hook); !client.IsNone(setting) {
			line = client.HookLine{Relation: client.Inherited, Old: strings.Fields(setting)}
		}
	}
	if replace && line.Relation == client.Inherited {
		line.Old = nil
	} else if replace {
		line.Relation = client.Replaced
	}
	return line
}

// rival returns the path of a chained script that assigns GPUs by lock directories.
// It can tell only where the script is readable on this host.
func rival(line client.HookLine) string {
	if len(line.Old) == 0 || line.Relation == client.Replaced {
		return ""
	}
	path := line.Old[0][strings.Index(line.Old[0], "@")+1:]
	script, _ := files.Read(path, 1<<20)
	if bytes.Contains(script, []byte("lock-gpu")) || bytes.Contains(script, []byte("lock_device")) {
		return path
	}
	return ""
}

func (s Setup) queueStep(queue client.Settings, scope, name, value string) plan.Step {
	target := strings.TrimSuffix(queue.Get("qname")+"@"+scope, "@")
	if value == "" {
		return qconfStep(s.Client, fmt.Sprintf("let %s have the queue's %s", target, name), "-purge", "queue", name, target)
	}
	return qconfStep(s.Client, fmt.Sprintf("set the %s of %s", name, target), "-mattr", "queue", name, value, target)
}

// unhookSteps restores what hookSteps changed, from what the hook lines record.
func (s Setup) unhookSteps(queue client.Settings) (steps []plan.Step) {
	prologs := parseOverrides(queue.Get("prolog"))
	for _, method := range parseOverrides(queue.Get("starter_method")) {
		if client.IsOurs(method.Value, client.Starter) {
			line, _ := client.ParseHookLine(cmp.Or(prologs.Get(method.Name), prologs.Get("")))
			steps = append(steps, s.queueStep(queue, method.Name, "starter_method", cmp.Or(line.Starter, client.None)))
		}
	}
	for _, hook := range []string{"prolog", "epilog"} {
		var forAll string
		for _, have := range parseOverrides(queue.Get(hook)) {
			line, ours := client.ParseHookLine(have.Value)
			old := have.Value
			if ours && (len(line.Old) == 0 || line.Relation == client.Inherited) {
				old = client.None
			} else if ours {
				old = strings.Join(line.Old, " ")
			}
			if have.Name == "" {
				forAll = old
			} else if old == forAll {
				old = ""
			}
			if ours {
				steps = append(steps, s.queueStep(queue, have.Name, hook, old))
			}
		}
	}
	return steps
}
