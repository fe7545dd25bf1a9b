package setup

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/rival"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// choice is how gpulease is, or is to be, set up.
type choice struct{ classic, split bool }

// review finds what does not go with gpulease. On a fault, set-up refuses and doctor fails. Both mention a warning.
func review(at site, c choice) (f doctor.Findings) {
	checkDefinitions(&f, at)
	checkOtherCounters(&f, at)
	checkLabels(&f, at)
	checkQueues(&f, at)
	checkHooks(&f, at, c)
	checkPreemption(&f, at)
	if c.split {
		checkSplit(&f, at)
	}
	return f
}

// offered lists, for each resource, the vnodes, queues or server that have some of it.
func (at site) offered() map[string][]string {
	places := map[string][]string{}
	for _, r := range slices.Concat(at.vnodes, at.queues, client.Records{at.server}) {
		for attribute, value := range r.Values {
			name, ok := strings.CutPrefix(attribute, "resources_available.")
			if ok && !slices.Contains([]string{"0", "0kb", "false"}, strings.ToLower(value)) {
				places[name] = append(places[name], r.Name)
			}
		}
	}
	return places
}

// isUncounted reports whether jobs have so far used GPUs without asking for our resource.
func (at site) isUncounted() bool { return !at.isSetUp() && len(at.offered()[at.names.Count()]) == 0 }

// checkDefinitions finds resources that have our names but cannot serve.
func checkDefinitions(f *doctor.Findings, at site) {
	for _, d := range definitions(at.names) {
		have := at.defined.Find(d.name)
		// New flags would change the meaning of a request that the scheduler heeds.
		isFixed := at.inFile || slices.Contains(at.scheduled, d.name)
		if have.Values != nil && (have.Values["type"] != d.kind || d.lacksFlags(have) && isFixed) {
			f.Fault("resources", fmt.Sprintf("the resource %s exists, but not with type=%s and flag=%s", d.name, d.kind, d.flags),
				"rename or delete it, or set another resource in gpulease.toml")
		}
	}
}

// checkOtherCounters finds other resources by which jobs ask for GPUs. We would hide every GPU from those jobs.
func checkOtherCounters(f *doctor.Findings, at site) {
	offered, count := at.offered(), at.names.Count()
	for _, name := range slices.Sorted(maps.Keys(offered)) {
		have := at.defined.Find(name).Values
		if !rival.IsGPUName(name) || at.names.Counter(name) != "" ||
			slices.ContainsFunc(definitions(at.names), func(d definition) bool { return d.name == name }) {
			continue
		}
		counts := name == "ngpus" || name == "naccelerators" || // which some releases have built in
			(have["type"] == "long" || have["type"] == "float") && strings.ContainsAny(have["flag"], "nfq")
		text, where := fmt.Sprintf("GPUs are counted as %s, and a job that asks only for that gets no GPU",
			name), text.SomeOf(offered[name])
		switch {
		case counts && at.isSetUp(): // it may be a quota beside our own count
			f.Warn(where, text, fmt.Sprintf("have jobs ask for %s as well, or undo the set-up and set resource = %q in gpulease.toml",
				count, name))
		case counts && len(offered[count]) > 0:
			f.Fault(where, text, fmt.Sprintf("count GPUs under one name; or have jobs ask for %s as well, and add --force", count))
		case counts:
			f.Fault(where, text, fmt.Sprintf("set resource = %q in gpulease.toml on every host", name))
		case have != nil && at.isUncounted():
			f.Fault(where, fmt.Sprintf("jobs find GPUs by %s, which counts nothing, and a job that asks only for that gets no GPU", name),
				fmt.Sprintf("have jobs ask for -l %s=1 as well, and add --force", count))
		}
	}
}

// checkLabels finds values set by hand for the resources that the hosts will publish.
func checkLabels(f *doctor.Findings, at site) {
	for _, name := range []string{at.names.Model(), at.names.Memory(), at.names.Capability()} {
		var places []string
		for _, r := range slices.Concat(at.vnodes, at.queues, client.Records{at.server}) {
			_, isVnode := r.Values["state"]
			isOurs := isVnode && (at.isSetUp() || slices.Contains(at.undo.Resources, name))
			if r.Available(name) != "" && !isOurs {
				places = append(places, r.Name)
			}
		}
		if len(places) > 0 {
			f.Fault(text.SomeOf(places), name+" is set by hand, but gpulease publishes it and matches requests for it against the cards",
				"move the label to a resource of another name, and unset resources_available."+name+" there with qmgr")
		}
	}
}

// checkQueues finds limits that hand out GPUs unasked, and jobs that would lose theirs.
func checkQueues(f *doctor.Findings, at site) {
	count := at.names.Count()
	for _, q := range at.queues {
		setting := func(name string) string { return cmp.Or(q.Values[name+"."+count], at.server.Values[name+"."+count]) }
		most, byDefault, inChunks := setting("resources_max"), setting("resources_default"), setting("default_chunk")
		topic, isExecution := "queue "+q.Name, strings.EqualFold(q.Values["queue_type"], "execution")
		switch unasked := fmt.Sprintf("a job that names no GPU gets resources_max.%s, which is %s", count, most); {
		case !isExecution:
		case byDefault == "" && client.Number(most) > 0 && client.IsReservation(q.Name):
			f.Warn(topic, unasked, fmt.Sprintf("add -l %s=0 to such jobs, or run: qmgr -c 'set server resources_default.%[1]s=0'", count))
		case byDefault == "" && client.Number(most) > 0:
			f.Fault(topic, unasked,
				fmt.Sprintf("qmgr -c 'set queue %s resources_default.%s=0', or give it the number that such jobs need", q.Name, count))
		case client.Number(byDefault) > 0 && inChunks == "":
			report := f.Fault
			if at.isSetUp() {
				report = f.Warn
			}
			report(topic, fmt.Sprintf("its default of %s=%s gives no GPU to a job with -l select= or -l nodes=", count, byDefault),
				fmt.Sprintf("qmgr -c 'set queue %s default_chunk.%s=%s'", q.Name, count, byDefault))
		case rival.IsGPUName(q.Name) && at.isUncounted() && inChunks == "" && !slices.Contains(at.undo.Queues, q.Name) &&
			!at.countsOther():
			f.Fault(topic, "its name suggests that its jobs use GPUs without asking for them, and they would see none",
				fmt.Sprintf("add --force, and then run: qmgr -c 'set queue %s default_chunk.%s=1'", q.Name, count))
		}
	}
}

// countsOther reports whether the site has a resource of its own for GPUs, for which there is a better fix.
func (at site) countsOther() bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(at.offered())), rival.IsGPUName)
}

func checkHooks(f *doctor.Findings, at site, c choice) {
	checkCgroups(f, at.cgroups, at.names, c.split)
	for _, name := range slices.Sorted(maps.Keys(at.sources)) {
		if name != client.HookName && rival.ChoosesGPUs(rival.WithoutComments(at.sources[name])) {
			f.Fault("hook "+name, "it assigns GPUs too, so two jobs could get one",
				"take that part out of its script, or run: qmgr -c 'set hook "+name+" enabled=false'")
		}
	}
	if c.classic {
		checkScriptsRun(f, at.hooks)
		return
	}
	var old []string
	for _, r := range append(client.Records{at.server}, at.vnodes...) {
		if n := release(r); n > 0 && n < 13 {
			old = append(old, hostName(r))
		}
	}
	if len(old) > 0 && !at.isSetUp() {
		f.Fault(text.SomeOf(client.SortedSet(old)), "its PBS is older than release 13, and has no execjob_launch hook", "add --classic")
	}
}

func checkCgroups(f *doctor.Findings, c mom.Cgroups, r place.Resources, split bool) {
	switch problem, fix := c.Conflict(r, split); {
	case !c.Enabled:
	case problem != "":
		f.Fault(mom.CgroupsHook, problem, fix)
	case c.Assigns(r):
		f.OK(mom.CgroupsHook, "it chooses the GPUs, and gpulease follows")
	default:
		f.OK(mom.CgroupsHook, "it leaves the GPUs to gpulease")
	}
}

// checkScriptsRun finds the hooks that keep a MoM from running the classic scripts.
func checkScriptsRun(f *doctor.Findings, hooks client.Records) {
	const fix = "use the hook: leave out --classic"
	if name := hooks.HookOn("execjob_prologue"); name != "" {
		f.Fault("hook "+name, "it keeps every MoM from running a prologue script", fix)
	}
	if name := hooks.HookOn("execjob_epilogue"); name != "" {
		f.Warn("hook "+name, "it switches epilogue scripts off: GPUs come back, but jobs get no summary and no check afterwards", fix)
	}
}

// checkSplit finds the ways round the two halves of a node.
func checkSplit(f *doctor.Findings, at site) {
	var whole []string
	for _, v := range at.vnodes {
		cores, isSplit := v.Available("ncpus"), at.vnodes.Find(v.Name+"[gpu]").Values != nil
		isByHand := !strings.Contains(v.Name, "[") && v.Values["pcpus"] != "" && cores != v.Values["pcpus"]
		if client.Number(cores) > 0 && (isSplit || isByHand && !at.isSetUp()) {
			whole = append(whole, v.Name)
		}
	}
	if len(whole) > 0 {
		f.Fault(text.SomeOf(whole), "ncpus was set with qmgr, and so stays beside the cores of the two vnodes",
			fmt.Sprintf("qmgr -c 'unset node %s resources_available.ncpus'", strings.Join(whole, ",")))
	}
	for _, q := range at.queues {
		isOurs := slices.Contains([]string{cpuQueue, gpuQueue}, q.Name) || client.IsReservation(q.Name)
		if !isOurs && q.Is("enabled") && strings.EqualFold(q.Values["queue_type"], "execution") &&
			q.Values["default_chunk."+kindResource] == "" {
			f.Warn("queue "+q.Name, "its jobs can take the cores that are meant to drive the GPUs",
				fmt.Sprintf("after set-up, run: qmgr -c 'set queue %s default_chunk.%s=cpu'", q.Name, kindResource))
		}
	}
}
