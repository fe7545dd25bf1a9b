package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/sys/files"
)

// A raised count starts no scheduling cycle, and the default leaves ten minutes between two.
// A hook cannot ask for one: scheduler_restart_cycle() makes the server of OpenPBS 23 wait
// for the end of a cycle that an idle scheduler never begins, and no job starts again.
const (
	cycleAttribute = "scheduler_iteration"
	cycleSeconds   = 30
)

// definition is a resource that gpulease needs.
type definition struct {
	name, kind, flags string
	// scheduled says that the scheduler must heed it.
	scheduled bool
}

func definitions(r client.Resources) []definition {
	return []definition{
		{r.Count(), "long", "nh", true},
		{r.Memory(), "size", "h", true},
		{r.Model(), "string_array", "h", true},
		{r.Capability(), "float", "h", true},
		{r.State(), "string", "h", false},
	}
}

func (d definition) lacksFlags(have client.Record) bool {
	flags := have.Values["flag"]
	if d.flags == "nh" && strings.Contains(flags, "f") { // counted on the first vnode only; a site's choice
		flags += "n"
	}
	return strings.ContainsFunc(d.flags, func(flag rune) bool { return !strings.ContainsRune(flags, flag) })
}

// definedResources also reports a server before release 13, which keeps them in a file that qmgr does not know.
func definedResources(ctx context.Context, c client.Conf) (defined client.Records, inFile bool, err error) {
	if defined, err = c.List(ctx, "resource"); !client.Says(err, "Illegal object type", "Syntax error") {
		return defined, false, err
	}
	return parseResourcedef(client.ReadText(resourcedef(c))), true, nil
}

func resourcedef(c client.Conf) string { return filepath.Join(c.Home, "server_priv/resourcedef") }

func parseResourcedef(content string) (defined client.Records) {
	for line := range strings.Lines(content) {
		if words := strings.Fields(line); len(words) > 0 {
			defined = append(defined, client.Record{Name: words[0], Values: client.ParseSettings(strings.Join(words[1:], "\n"))})
		}
	}
	return defined
}

func exportHook(ctx context.Context, c client.Conf, name, kind string) string {
	out, _ := c.Call(ctx, "qmgr", "-c", fmt.Sprintf("export hook %s application/x-%s default", name, kind))
	return out
}

func (p *planner) planServer(ctx context.Context) (err error) {
	if p.undo, err = readUndoRecord(p.conf); err != nil {
		return err
	}
	server, err := p.conf.List(ctx, "server")
	if err != nil || len(server) == 0 {
		return fmt.Errorf("the PBS server does not answer; start it: %w", cmp.Or(err, errors.New("qmgr lists nothing")))
	}
	hooks, err := p.conf.List(ctx, "hook")
	if err != nil {
		return err
	}
	defined, inFile, err := definedResources(ctx, p.conf)
	if err != nil {
		return err
	}
	if p.Undo {
		return p.undoServer(ctx, server[0], hooks, defined, inFile)
	}
	if hooks.Find(mom.CgroupsHook).Is("enabled") {
		if problem, fix := mom.ParseCgroups(exportHook(ctx, p.conf, mom.CgroupsHook, "config")).Conflict(p.names, p.Split != nil); problem != "" {
			return fmt.Errorf("%s; %s", problem, fix)
		}
	}
	needed := definitions(p.names)
	if p.Split != nil {
		needed = append(needed, kindDefinition())
	}
	if err := p.define(needed, defined, inFile); err != nil {
		return err
	}
	if inFile && len(p.steps) > 0 {
		p.notes = append(p.notes, "this server reads resources only as it starts: restart it (qterm -t quick; pbs_server), then run this again")
		return nil
	}
	if err := p.schedule(needed); err != nil {
		return err
	}
	if before := server[0].Values[cycleAttribute]; client.Number(before) > cycleSeconds {
		p.qmgr("have the scheduler notice soon when a GPU is back", fmt.Sprintf("set server %s=%d", cycleAttribute, cycleSeconds),
			func(m *undoRecord) { m.Cycle = before })
	}
	if p.Classic {
		err = p.prepareForScripts(ctx, server[0], hooks)
	} else {
		p.installHook(ctx, hooks.Find(client.HookName))
	}
	if err != nil || p.Split == nil {
		return err
	}
	return p.planQueues(ctx, server[0])
}

func (p *planner) define(needed []definition, defined client.Records, inFile bool) error {
	for _, d := range needed {
		have, remember := defined.Find(d.name), func(m *undoRecord) { m.Resources = client.SortedSet(m.Resources, d.name) }
		switch {
		case have.Values == nil && inFile:
			line := fmt.Sprintf("%s type=%s flag=%s", d.name, d.kind, d.flags)
			p.step(fmt.Sprintf("add %q to %s", line, resourcedef(p.conf)), "", func(context.Context) error {
				return rewrite(resourcedef(p.conf), withLine(client.ReadText(resourcedef(p.conf)), line))
			})
		case have.Values == nil:
			p.qmgr("define the resource "+d.name, fmt.Sprintf("create resource %s type=%s,flag=%s", d.name, d.kind, d.flags), remember)
		case have.Values["type"] != d.kind || d.lacksFlags(have) && inFile:
			return fmt.Errorf("the resource %s exists, but not with type=%s and flag=%s; delete it, or choose another name with resource in %s",
				d.name, d.kind, d.flags, p.Tree.Config())
		case d.lacksFlags(have):
			flags := slices.Compact(slices.Sorted(slices.Values([]byte(have.Values["flag"] + d.flags))))
			p.qmgr("make "+d.name+" a resource of hosts", fmt.Sprintf("set resource %s flag=%s", d.name, flags), nil)
		}
	}
	return nil
}

func withLine(content, line string) string {
	if content != "" && !strings.HasSuffix(content, "\n") {
		content += "\n"
	}
	return content + line + "\n"
}

// scheduledResources returns the names in the scheduler's last "resources:" line, and where they stand.
func scheduledResources(schedConfig string) (names []string, start, end int) {
	offset := 0
	for line := range strings.Lines(schedConfig) {
		key, value, _ := strings.Cut(line, ":")
		if parts := strings.SplitN(value, `"`, 3); strings.TrimSpace(key) == "resources" && len(parts) == 3 {
			start = offset + len(key) + len(parts[0]) + len(`:"`)
			names, end = client.Items(parts[1]), start+len(parts[1])
		}
		offset += len(line)
	}
	return names, start, end
}

func (p *planner) editScheduled(what string, remember func(*undoRecord), edit func(names []string) []string) {
	p.step(fmt.Sprintf(`%s the "resources:" line of %s, and send the scheduler SIGHUP`, what, p.conf.SchedConfig()), "", func(context.Context) error {
		data, err := files.Read(p.conf.SchedConfig(), client.FileLimit)
		if err = errors.Join(err, p.saveUndoRecord(remember)); err != nil {
			return err
		}
		content := string(data)
		names, start, end := scheduledResources(content)
		if err := rewrite(p.conf.SchedConfig(), content[:start]+strings.Join(edit(names), ", ")+content[end:]); err != nil {
			return err
		}
		return reload(filepath.Join(p.conf.Home, "sched_priv/sched.lock"), "pbs_sched")
	})
}

// unscheduled lists the resources that the scheduler would ignore.
func unscheduled(needed []definition, scheduled []string) (missing []string) {
	for _, d := range needed {
		if d.scheduled && !slices.Contains(scheduled, d.name) {
			missing = append(missing, d.name)
		}
	}
	return missing
}

func (p *planner) schedule(needed []definition) error {
	scheduled, _, end := scheduledResources(client.ReadText(p.conf.SchedConfig()))
	if end == 0 {
		return fmt.Errorf(`%s has no "resources:" line; add one, such as: resources: "ncpus, mem, arch, host, vnode"`, p.conf.SchedConfig())
	}
	if missing := unscheduled(needed, scheduled); len(missing) > 0 {
		p.editScheduled("add "+strings.Join(missing, ", ")+" to",
			func(m *undoRecord) { m.Scheduled = client.SortedSet(m.Scheduled, missing...) },
			func(names []string) []string { return append(names, missing...) })
	}
	return nil
}

func (p *planner) installHook(ctx context.Context, have client.Record) {
	if have.Values == nil {
		p.qmgr("create the MoM hook", "create hook "+client.HookName+" enabled=false", nil)
		p.notes = append(p.notes, fmt.Sprintf("every execution host needs gpulease under %s; a host without it takes no GPU job", p.Tree.Prefix))
	}
	if source := hookFile(p.Tree, p.names); have.Values == nil || exportHook(ctx, p.conf, client.HookName, "python") != source {
		p.step("import the hook's script, which calls "+p.Tree.Libexec("prolog"), "", func(ctx context.Context) error {
			qmgr := p.conf.Command("qmgr", "-c", "import hook "+client.HookName+" application/x-python default -")
			qmgr.Stdin = []byte(source)
			_, err := qmgr.Output(ctx)
			return err
		})
	}
	p.setAttributes("set the hook's events and deadlines", "hook", client.HookName, have, hookAttributes(p.Config))
	p.setAttributes("enable the hook", "hook", client.HookName, have, []attribute{{"enabled", "true"}})
}

func (p *planner) removeHook(hooks client.Records) {
	if hooks.Find(client.HookName).Values != nil {
		p.qmgr("delete the MoM hook", "delete hook "+client.HookName, nil)
	}
}

// prepareForScripts lets each host publish its count and forgive a refused job its try.
func (p *planner) prepareForScripts(ctx context.Context, server client.Record, hooks client.Records) error {
	if rival := hooks.HookOn("execjob_prologue"); rival != "" {
		return fmt.Errorf("the hook %s keeps every MoM from running a prologue script; leave out --classic", rival)
	}
	if rival := hooks.HookOn("execjob_epilogue"); rival != "" {
		p.notes = append(p.notes, "the hook "+rival+" switches epilogue scripts off: GPUs come back by themselves, but jobs get no summary and no check afterwards")
	}
	p.removeHook(hooks)
	vnodes, err := p.conf.Vnodes(ctx)
	if missing := missingOperators(server, vnodes); len(missing) > 0 {
		p.qmgr("let root on each execution host publish its GPU count", fmt.Sprintf("set server operators += %q", strings.Join(missing, ",")),
			func(m *undoRecord) { m.Operators = client.SortedSet(m.Operators, missing...) })
	}
	if !p.conf.IsMoM() || len(vnodes) > 1 {
		p.notes = append(p.notes, "run the same command on each execution host, which installs the scripts there")
	}
	return err
}

func missingOperators(server client.Record, vnodes client.Records) (missing []string) {
	known := map[string]bool{}
	for _, entry := range client.Items(server.Values["operators"] + "," + server.Values["managers"]) {
		known[entry] = true
	}
	for _, v := range vnodes {
		for _, host := range client.Items(v.Values["Mom"]) {
			if entry := "root@" + host; !known[entry] && !known["root@*"] && host != server.Values["server_host"] {
				known[entry], missing = true, append(missing, entry)
			}
		}
	}
	return missing
}
