package setup

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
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

func definitions(r place.Resources) []definition {
	return []definition{
		{r.Count(), "long", "nh", true},
		{r.Memory(), "size", "h", true},
		{r.Model(), "string_array", "h", true},
		{r.Capability(), "float", "h", true},
		{r.State(), "string", "h", false},
		{r.Kinds(), "string", "h", false},
		{r.Orders(), "string", "h", false},
		{r.Share(), "size", "nh", true},
		{place.Whole.Name(r.Count()), "long", "nh", true},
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
	defined, err = c.List(ctx, "resource")
	if !client.Says(err, "Illegal object type", "Syntax error") {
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

func (p *planner) planServer() error {
	needed := definitions(p.names)
	if p.Split != nil {
		needed = append(needed, kindDefinition())
	}
	rest := needed
	p.removeHook(trialHook) // of a run that was interrupted
	if !p.Classic && !p.site.inFile && !p.site.hasHook() && len(p.site.vnodes) > 0 {
		state := slices.IndexFunc(needed, func(d definition) bool { return d.name == p.names.State() })
		p.define(needed[state : state+1])
		p.planTrial()
		rest = slices.Delete(slices.Clone(needed), state, state+1)
	}
	p.define(rest)
	if p.site.inFile && len(p.steps) > 0 {
		p.note("this server reads resources only as it starts: restart it (qterm -t quick; pbs_server), then run this again")
		return nil
	}
	if err := p.schedule(needed); err != nil {
		return err
	}
	if before := p.site.server.Values[cycleAttribute]; client.Number(before) > cycleSeconds {
		p.qmgr("have the scheduler notice soon when a GPU is back", fmt.Sprintf("set server %s=%d", cycleAttribute, cycleSeconds),
			func(m *undoRecord) { m.Cycle = before })
	}
	p.planSuspension()
	p.rememberCounts()
	if p.Classic {
		p.prepareForScripts()
	} else {
		p.installHook()
		p.planRenaming()
	}
	p.planReopening()
	if p.Split == nil {
		return nil
	}
	return p.planQueues()
}

// planReopening lets the jobs start that an undo has kept waiting. One that came before the hook would get no GPU.
func (p *planner) planReopening() {
	if !p.undo.Closed || p.site.server.Available(p.names.Count()) != "0" {
		return
	}
	if !p.Classic {
		p.step("wait for the hook to reach the hosts", "", func(ctx context.Context) error { return p.awaitHosts(ctx, p.names.State()) })
	}
	p.qmgr("let GPU jobs start again", "unset server resources_available."+p.names.Count(), func(m *undoRecord) { m.Closed = false })
}

// rememberCounts keeps the counts that the site has set, which the hosts will overwrite.
func (p *planner) rememberCounts() {
	counts := map[string]string{}
	for _, v := range p.site.vnodes {
		if count := v.Available(p.names.Count()); count != "" {
			counts[v.Name] = count
		}
	}
	if len(counts) > 0 && p.undo.Counts == nil && !p.site.isSetUp() && !slices.Contains(p.undo.Resources, p.names.Count()) {
		p.step("remember the site's own counts of "+p.names.Count()+", for an undo", "", func(context.Context) error {
			return p.saveUndoRecord(func(m *undoRecord) { m.Counts = counts })
		})
	}
}

// define leaves a resource of the wrong kind to the review.
func (p *planner) define(needed []definition) {
	for _, d := range needed {
		have, remember := p.site.defined.Find(d.name), func(m *undoRecord) { m.Resources = client.SortedSet(m.Resources, d.name) }
		switch {
		case have.Values == nil && p.site.inFile:
			line := fmt.Sprintf("%s type=%s flag=%s", d.name, d.kind, d.flags)
			p.step(fmt.Sprintf("add %q to %s", line, resourcedef(p.conf)), "", func(context.Context) error {
				return rewrite(resourcedef(p.conf), withLine(client.ReadText(resourcedef(p.conf)), line))
			})
		case have.Values == nil:
			p.qmgr("define the resource "+d.name, fmt.Sprintf("create resource %s type=%s,flag=%s", d.name, d.kind, d.flags), remember)
		case d.lacksFlags(have):
			flags := slices.Compact(slices.Sorted(slices.Values([]byte(have.Values["flag"] + d.flags))))
			p.qmgr("make "+d.name+" a resource of hosts", fmt.Sprintf("set resource %s flag=%s", d.name, flags), nil)
		}
	}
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
	what = fmt.Sprintf(`%s the "resources:" line of %s, and send the scheduler SIGHUP`, what, p.conf.SchedConfig())
	p.step(what, "", func(context.Context) error {
		data, err := files.Read(p.conf.SchedConfig(), client.FileLimit)
		if err := errors.Join(err, p.saveUndoRecord(remember)); err != nil {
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
		return fmt.Errorf(`%s has no "resources:" line; add one, such as: resources: "ncpus, mem, arch, host, vnode"`,
			p.conf.SchedConfig())
	}
	if missing := unscheduled(needed, scheduled); len(missing) > 0 {
		p.editScheduled("add "+strings.Join(missing, ", ")+" to",
			func(m *undoRecord) { m.Scheduled = client.SortedSet(m.Scheduled, missing...) },
			func(names []string) []string { return append(names, missing...) })
	}
	return nil
}

func (p *planner) installHook() {
	p.defineTotals()
	have := p.site.hooks.Find(client.HookName)
	if have.Values == nil {
		p.qmgr("create the MoM hook", "create hook "+client.HookName+" enabled=false", nil)
		p.note("every execution host needs gpulease under %s; a host without it takes no GPU job", p.Tree.Prefix)
	}
	if source := hookFile(p.Tree, p.names, forJobs); p.site.sources[client.HookName] != source {
		p.step("import the hook's script, which calls "+p.Tree.Libexec("prolog"), "", func(ctx context.Context) error {
			return importHook(ctx, p.conf, client.HookName, source)
		})
	}
	p.setAttributes("set the hook's events and deadlines", "hook", client.HookName, have, hookAttributes(p.Config), nil)
	p.setAttributes("enable the hook", "hook", client.HookName, have, []attribute{{"enabled", "true"}}, nil)
}

func importHook(ctx context.Context, c client.Conf, name, source string) error {
	qmgr := c.Command("qmgr", "-c", "import hook "+name+" application/x-python default -")
	qmgr.Stdin = []byte(source)
	_, err := qmgr.Output(ctx)
	return err
}

func (p *planner) removeHook(name string) {
	if p.site.hooks.Find(name).Values != nil {
		p.qmgr("delete the hook "+name, "delete hook "+name, nil)
	}
}

// prepareForScripts lets each host publish its count, and take a refused job's try off its run_count.
func (p *planner) prepareForScripts() {
	p.removeHook(client.HookName)
	p.removeHook(submitHook)
	p.addOperators("publish its GPU count")
	if !p.conf.IsMoM() || len(p.site.vnodes) > 1 {
		p.note("run the same command on each execution host, which installs the scripts there")
	}
}

// planRenaming gives the hosts more rights only where the site has asked for names, or for an end to idle jobs.
// Without flatuid, the server may not trust a job's owner on an execution host.
func (p *planner) planRenaming() {
	switch {
	case p.site.server.Is("flatuid"):
	case p.Config.Idle.EndAfter.Duration > 0:
		p.addOperators("end idle jobs")
	case !p.Config.Job.NameConvention:
	case p.Config.Job.NameAfterGPUs:
		p.addOperators("rename jobs")
	case len(missingOperators(p.site.server, p.site.vnodes)) > 0:
		p.note("flatuid is off, so a job named G0-train may keep that name on another GPU. " +
			"Fix: list the execution hosts in the server's /etc/hosts.equiv, or make root on each an operator")
	}
}

func (p *planner) addOperators(purpose string) {
	if missing := missingOperators(p.site.server, p.site.vnodes); len(missing) > 0 {
		p.qmgr("let root on each host "+purpose, fmt.Sprintf("set server operators += %q", strings.Join(missing, ",")),
			func(m *undoRecord) { m.Operators = client.SortedSet(m.Operators, missing...) })
	}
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
