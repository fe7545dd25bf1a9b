package pbs

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	setupFix   = "on the server, run: gpulease setup pbs --apply"
	classicFix = "on the server and on this host, run: gpulease setup pbs --classic --apply"
)

// examination is one run of the doctor's PBS checks.
type examination struct {
	Tree   install.Tree
	Config config.Config
	*doctor.Findings
	conf  Conf
	names resources
}

// Doctor checks the server's set-up as far as this host and user can see it, and this host's MoM.
func (c Conf) Doctor(ctx context.Context, cfg config.Config) doctor.Findings {
	tree, _ := install.Find() // the configuration was found through it
	x := examination{tree, cfg, &doctor.Findings{}, c, resources(cfg.Resource)}
	server, err := c.list(ctx, "server")
	var vnodes records
	if err == nil {
		vnodes, err = c.vnodes(ctx)
	}
	if err != nil || len(server) == 0 {
		x.Fault("PBS server", fmt.Sprint("it does not answer: ", err), "start it, and check PBS_SERVER in pbs.conf")
	} else {
		x.OK("PBS server", server[0].name+", release "+server[0].values["pbs_version"])
		if period := number(server[0].values[cycleAttribute]); period > cycleSeconds {
			x.Warn("PBS server", fmt.Sprintf("a GPU that comes back may stay idle for %d s, its %s", period, cycleAttribute), setupFix)
		}
		x.resources(ctx)
		x.hosts(vnodes)
	}
	if !c.privileged() {
		x.Warn("PBS hooks", "only root can see hooks and scripts", "run gpulease doctor as root")
		return *x.Findings
	}
	if c.isServer() && len(server) > 0 {
		x.scheduler()
		x.serverHooks(ctx, vnodes)
	}
	if c.isMoM() {
		x.mom(server, vnodes)
	}
	return *x.Findings
}

func (x examination) resources(ctx context.Context) {
	defined, _, err := x.conf.definedResources(ctx)
	if err != nil {
		x.Warn("PBS resources", "they cannot be listed: "+err.Error(), "run gpulease doctor as root on the server")
		return
	}
	before := len(*x.Findings)
	for _, d := range x.names.definitions() {
		if have := defined.find(d.name); have.values["type"] != d.kind || d.lacksFlags(have) {
			x.Fault("PBS resources", fmt.Sprintf("%s is not defined with type=%s and flag=%s", d.name, d.kind, d.flags), setupFix)
		}
	}
	if len(*x.Findings) == before {
		x.OK("PBS resources", x.names.count()+" is counted on each host")
	}
}

func (x examination) scheduler() {
	scheduled, _, _ := scheduledResources(readText(x.conf.schedConfig()))
	if missing := unscheduled(x.names.definitions(), scheduled); len(missing) > 0 {
		x.Fault("PBS scheduler", "it ignores "+strings.Join(missing, ", ")+", and so starts jobs on hosts that lack the GPUs", setupFix)
	} else {
		x.OK("PBS scheduler", "it heeds "+x.names.count())
	}
}

// hosts compares what each host offers with what it has reported.
func (x examination) hosts(vnodes records) {
	offered := map[string]int{}
	for _, v := range vnodes {
		offered[install.ShortHost(cmp.Or(v.available("host"), v.name))] += number(v.available(x.names.count()))
	}
	sound := 0
	for _, h := range hostsOf(vnodes, x.names) {
		switch has := len(h.GPUs) + h.Omitted; {
		case strings.HasPrefix(h.Problem, "PBS has it"):
			x.Warn("PBS hosts", h.Name+": "+h.Problem, "see pbsnodes "+h.Name)
		case h.Problem != "":
			x.Fault("PBS hosts", h.Name+": "+h.Problem, "run gpulease doctor on "+h.Name)
		case offered[h.Name] > has:
			x.Fault("PBS hosts", fmt.Sprintf("%s offers %s, but has %d", h.Name, text.Count(offered[h.Name], "GPU"), has),
				"unset resources_available."+x.names.count()+" on its vnodes; the host publishes the true count")
		default:
			sound++
		}
	}
	if sound > 0 {
		x.OK("PBS hosts", text.Count(sound, "host")+" with GPUs report")
	} else {
		x.Warn("PBS hosts", "none reports a GPU", "wait for the first report, or run gpulease doctor on a GPU host")
	}
}

func (x examination) serverHooks(ctx context.Context, vnodes records) {
	hooks, err := x.conf.list(ctx, "hook")
	if err != nil {
		x.Warn("PBS hook", "hooks cannot be listed: "+err.Error(), "run gpulease doctor as root on the server")
		return
	}
	ours := hooks.find(hookName)
	if hooks.find(cgroupsHook).is("enabled") {
		split := slices.ContainsFunc(vnodes, func(v record) bool { return strings.HasSuffix(v.name, "[gpu]") })
		x.cgroups(parseCgroups(x.conf.exportHook(ctx, cgroupsHook, "config")), split)
	}
	for _, h := range hooks {
		if h.name != hookName && h.name != cgroupsHook && h.is("enabled") &&
			strings.Contains(x.conf.exportHook(ctx, h.name, "python"), "CUDA_VISIBLE_DEVICES") {
			x.Warn("PBS hook", "the hook "+h.name+" also deals with CUDA_VISIBLE_DEVICES", "if it assigns GPUs, run: qmgr -c 'set hook "+h.name+" enabled=false'")
		}
	}
	switch {
	case ours.values == nil && len(hostsOf(vnodes, x.names)) > 0:
		x.OK("PBS hook", "there is none, so each host needs the classic scripts")
	case !ours.is("enabled"):
		x.Fault("PBS hook", "it is not installed, or disabled", setupFix)
	default:
		x.hook(ours, x.conf.exportHook(ctx, hookName, "python"), hooks)
	}
}

func (x examination) cgroups(c cgroups, split bool) {
	if problem, fix := c.conflict(x.names, split); problem != "" {
		x.Fault(cgroupsHook, problem, fix)
	} else if c.assigns(x.names) {
		x.OK(cgroupsHook, "it chooses the GPUs, and gpulease follows")
	} else {
		x.OK(cgroupsHook, "it leaves the GPUs to gpulease")
	}
}

// hook judges the hook as the server or a MoM has it.
func (x examination) hook(ours record, source string, all records) {
	events, alarm := items(ours.values["event"]), ours.alarm()
	rival := all.find(cgroupsHook)
	switch {
	case source != hookFile(x.Tree, x.names):
		x.Fault("PBS hook", "its script is of another release, place or resource", setupFix)
	case slices.ContainsFunc(items(hookEvents), func(e string) bool { return !slices.Contains(events, e) }):
		x.Fault("PBS hook", "it lacks some of the events "+hookEvents, setupFix)
	case ours.values["user"] == "pbsuser":
		x.Fault("PBS hook", "it does not run as root", setupFix)
	case rival.values != nil && rival.values["enabled"] != "false" && number(rival.values["order"]) >= number(ours.values["order"]):
		x.Fault("PBS hook", "it must run after "+cgroupsHook, "qmgr -c 'set hook "+cgroupsHook+" order=100'; "+setupFix)
	case alarm < alarmFor(x.Config):
		x.Fault("PBS hook", fmt.Sprintf("its alarm of %v does not cover this host's deadlines", alarm),
			fmt.Sprintf("qmgr -c 'set hook %s alarm=%s'", hookName, seconds(alarmFor(x.Config))))
	default:
		x.OK("PBS hook", "it is installed and current")
	}
}

func (x examination) mom(server, vnodes records) {
	m := &mom{home: home(x.conf.MoMHome), conf: x.conf, vnode: cmp.Or(x.conf.NodeName, install.Host())}
	hooks, period, silent := m.hooks(), time.Minute, "start cron, which runs "+cronFile
	switch ours := hooks.find(hookName); {
	case ours.values != nil:
		period, silent = time.Duration(number(cmp.Or(ours.values["freq"], "120")))*time.Second, "start the MoM, and look for gpulease in "+m.path("mom_logs")
		if !x.conf.isServer() {
			x.hook(ours, readText(m.priv("hooks", hookName+".PY")), hooks)
		}
	case isOurs(m.priv("prologue")) || strings.Contains(readText(m.priv("prologue")), x.Tree.Libexec("prolog")):
		x.scripts(m, hooks)
		here := slices.DeleteFunc(slices.Clone(vnodes), func(v record) bool { return install.ShortHost(v.values["Mom"]) != install.Host() })
		if len(server) > 0 && len(missingOperators(server[0], here)) > 0 {
			x.Fault("PBS scripts", "root on this host may not publish its GPU count, so refused jobs end up held", classicFix)
		}
	default:
		x.Fault("PBS MoM", "it has neither the hook nor the classic scripts", setupFix)
		return
	}
	if c := m.cgroups(); c.enabled && !x.conf.isServer() {
		x.cgroups(c, exists(m.vnodeFile()))
	}
	if last := m.readNotes().Time; last.IsZero() {
		x.Warn("PBS sensor", "this host has not reported yet", silent)
	} else if age := time.Since(last); age > 3*period+x.Config.Probe.Timeout.Duration {
		x.Fault("PBS sensor", "this host last reported "+text.Age(age)+" ago", silent)
	} else {
		x.OK("PBS sensor", "this host reported "+text.Age(age)+" ago")
	}
	if len(server) > 0 && !server[0].is("flatuid") && !x.conf.isServer() {
		x.Warn("PBS submit rights", "flatuid is off, so qwrap may be unable to rename or resubmit a job from this host",
			"list the host in the server's /etc/hosts.equiv, or run: qmgr -c 'set server flatuid=true'")
	}
}

func (x examination) scripts(m *mom, hooks records) {
	before := len(*x.Findings)
	if rival := hooks.hookOn("execjob_prologue"); rival != "" {
		x.Fault("PBS scripts", "the hook "+rival+" switches the prologue off", setupFix)
	}
	if rival := hooks.hookOn("execjob_epilogue"); rival != "" {
		x.Warn("PBS scripts", "the hook "+rival+" switches the epilogue off", setupFix)
	}
	for _, s := range scripts() {
		if err := checkScript(m.priv(s.name)); err != nil {
			x.Fault("PBS scripts", err.Error(), classicFix)
		}
	}
	if m.scriptAlarm() < alarmFor(x.Config) {
		x.Fault("PBS scripts", fmt.Sprintf("the MoM's %s of %v does not cover this host's deadlines", alarmKeyword, m.scriptAlarm()), classicFix)
	}
	if _, err := os.Stat(snippets(x.Tree)[0].name); err != nil {
		x.Fault("PBS scripts", "without the profile snippet, jobs do not learn their GPUs", classicFix)
	}
	if len(*x.Findings) == before {
		x.OK("PBS scripts", "the prologue, the epilogue and the profile snippet are installed")
	}
}
