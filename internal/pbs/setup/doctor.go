package setup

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
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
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
	conf  client.Conf
	names client.Resources
}

// Doctor checks the server's set-up as far as this host and user can see it, and this host's MoM.
func Doctor(ctx context.Context, c client.Conf, cfg config.Config) doctor.Findings {
	tree, _ := install.Find() // the configuration was found through it
	x := examination{tree, cfg, &doctor.Findings{}, c, client.Resources(cfg.Resource)}
	server, err := c.List(ctx, "server")
	var vnodes client.Records
	if err == nil {
		vnodes, err = c.Vnodes(ctx)
	}
	if err != nil || len(server) == 0 {
		x.Fault("PBS server", fmt.Sprint("it does not answer: ", err), "start it, and check PBS_SERVER in pbs.conf")
	} else {
		x.OK("PBS server", server[0].Name+", release "+server[0].Values["pbs_version"])
		if period := client.Number(server[0].Values[cycleAttribute]); period > cycleSeconds {
			x.Warn("PBS server", fmt.Sprintf("a GPU that comes back may stay idle for %d s, its %s", period, cycleAttribute), setupFix)
		}
		x.resources(ctx)
		x.hosts(vnodes)
	}
	if !c.Privileged() {
		x.Warn("PBS hooks", "only root can see hooks and scripts", "run gpulease doctor as root")
		return *x.Findings
	}
	if c.IsServer() && len(server) > 0 {
		x.scheduler()
		x.serverHooks(ctx, vnodes)
	}
	if c.IsMoM() {
		x.mom(server, vnodes)
	}
	return *x.Findings
}

func (x examination) resources(ctx context.Context) {
	defined, _, err := definedResources(ctx, x.conf)
	if err != nil {
		x.Warn("PBS resources", "they cannot be listed: "+err.Error(), "run gpulease doctor as root on the server")
		return
	}
	before := len(*x.Findings)
	for _, d := range definitions(x.names) {
		if have := defined.Find(d.name); have.Values["type"] != d.kind || d.lacksFlags(have) {
			x.Fault("PBS resources", fmt.Sprintf("%s is not defined with type=%s and flag=%s", d.name, d.kind, d.flags), setupFix)
		}
	}
	if len(*x.Findings) == before {
		x.OK("PBS resources", x.names.Count()+" is counted on each host")
	}
}

func (x examination) scheduler() {
	scheduled, _, _ := scheduledResources(client.ReadText(x.conf.SchedConfig()))
	if missing := unscheduled(definitions(x.names), scheduled); len(missing) > 0 {
		x.Fault("PBS scheduler", "it ignores "+strings.Join(missing, ", ")+", and so starts jobs on hosts that lack the GPUs", setupFix)
	} else {
		x.OK("PBS scheduler", "it heeds "+x.names.Count())
	}
}

// hosts compares what each host offers with what it has reported.
func (x examination) hosts(vnodes client.Records) {
	offered := map[string]int{}
	for _, v := range vnodes {
		offered[install.ShortHost(cmp.Or(v.Available("host"), v.Name))] += client.Number(v.Available(x.names.Count()))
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
				"unset resources_available."+x.names.Count()+" on its vnodes; the host publishes the true count")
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

func (x examination) serverHooks(ctx context.Context, vnodes client.Records) {
	hooks, err := x.conf.List(ctx, "hook")
	if err != nil {
		x.Warn("PBS hook", "hooks cannot be listed: "+err.Error(), "run gpulease doctor as root on the server")
		return
	}
	ours := hooks.Find(client.HookName)
	if hooks.Find(mom.CgroupsHook).Is("enabled") {
		split := slices.ContainsFunc(vnodes, func(v client.Record) bool { return strings.HasSuffix(v.Name, "[gpu]") })
		x.cgroups(mom.ParseCgroups(exportHook(ctx, x.conf, mom.CgroupsHook, "config")), split)
	}
	for _, h := range hooks {
		if h.Name != client.HookName && h.Name != mom.CgroupsHook && h.Is("enabled") &&
			strings.Contains(exportHook(ctx, x.conf, h.Name, "python"), "CUDA_VISIBLE_DEVICES") {
			x.Warn("PBS hook", "the hook "+h.Name+" also deals with CUDA_VISIBLE_DEVICES", "if it assigns GPUs, run: qmgr -c 'set hook "+h.Name+" enabled=false'")
		}
	}
	switch {
	case ours.Values == nil && len(hostsOf(vnodes, x.names)) > 0:
		x.OK("PBS hook", "there is none, so each host needs the classic scripts")
	case !ours.Is("enabled"):
		x.Fault("PBS hook", "it is not installed, or disabled", setupFix)
	default:
		x.hook(ours, exportHook(ctx, x.conf, client.HookName, "python"), hooks)
	}
}

func (x examination) cgroups(c mom.Cgroups, split bool) {
	if problem, fix := c.Conflict(x.names, split); problem != "" {
		x.Fault(mom.CgroupsHook, problem, fix)
	} else if c.Assigns(x.names) {
		x.OK(mom.CgroupsHook, "it chooses the GPUs, and gpulease follows")
	} else {
		x.OK(mom.CgroupsHook, "it leaves the GPUs to gpulease")
	}
}

// hook judges the hook as the server or a MoM has it.
func (x examination) hook(ours client.Record, source string, all client.Records) {
	events, alarm := client.Items(ours.Values["event"]), ours.Alarm()
	rival := all.Find(mom.CgroupsHook)
	switch {
	case source != hookFile(x.Tree, x.names):
		x.Fault("PBS hook", "its script is of another release, place or resource", setupFix)
	case slices.ContainsFunc(client.Items(hookEvents), func(e string) bool { return !slices.Contains(events, e) }):
		x.Fault("PBS hook", "it lacks some of the events "+hookEvents, setupFix)
	case ours.Values["user"] == "pbsuser":
		x.Fault("PBS hook", "it does not run as root", setupFix)
	case rival.Values != nil && rival.Values["enabled"] != "false" && client.Number(rival.Values["order"]) >= client.Number(ours.Values["order"]):
		x.Fault("PBS hook", "it must run after "+mom.CgroupsHook, "qmgr -c 'set hook "+mom.CgroupsHook+" order=100'; "+setupFix)
	case alarm < alarmFor(x.Config):
		x.Fault("PBS hook", fmt.Sprintf("its alarm of %v does not cover this host's deadlines", alarm),
			fmt.Sprintf("qmgr -c 'set hook %s alarm=%s'", client.HookName, seconds(alarmFor(x.Config))))
	default:
		x.OK("PBS hook", "it is installed and current")
	}
}

func (x examination) mom(server, vnodes client.Records) {
	m := &mom.Host{Home: client.Home(x.conf.MoMHome), Conf: x.conf, Vnode: cmp.Or(x.conf.NodeName, install.Host())}
	hooks, period, silent := m.Hooks(), time.Minute, "start cron, which runs "+cronFile
	switch ours := hooks.Find(client.HookName); {
	case ours.Values != nil:
		period, silent = time.Duration(client.Number(cmp.Or(ours.Values["freq"], "120")))*time.Second, "start the MoM, and look for gpulease in "+m.Path("mom_logs")
		if !x.conf.IsServer() {
			x.hook(ours, client.ReadText(m.Priv("hooks", client.HookName+".PY")), hooks)
		}
	case mom.IsOurs(m.Priv("prologue")) || strings.Contains(client.ReadText(m.Priv("prologue")), x.Tree.Libexec("prolog")):
		x.scripts(m, hooks)
		here := slices.DeleteFunc(slices.Clone(vnodes), func(v client.Record) bool { return install.ShortHost(v.Values["Mom"]) != install.Host() })
		if len(server) > 0 && len(missingOperators(server[0], here)) > 0 {
			x.Fault("PBS scripts", "root on this host may not publish its GPU count, so refused jobs end up held", classicFix)
		}
	default:
		x.Fault("PBS MoM", "it has neither the hook nor the classic scripts", setupFix)
		return
	}
	if c := m.CgroupsHook(); c.Enabled && !x.conf.IsServer() {
		x.cgroups(c, client.Exists(m.VnodeFile()))
	}
	if last := hook.ReadNotes(m.Home.NotesFile()).Time; last.IsZero() {
		x.Warn("PBS sensor", "this host has not reported yet", silent)
	} else if age := time.Since(last); age > 3*period+x.Config.Probe.Timeout.Duration {
		x.Fault("PBS sensor", "this host last reported "+text.Age(age)+" ago", silent)
	} else {
		x.OK("PBS sensor", "this host reported "+text.Age(age)+" ago")
	}
	if len(server) > 0 && !server[0].Is("flatuid") && !x.conf.IsServer() {
		x.Warn("PBS submit rights", "flatuid is off, so qwrap may be unable to rename or resubmit a job from this host",
			"list the host in the server's /etc/hosts.equiv, or run: qmgr -c 'set server flatuid=true'")
	}
}

func (x examination) scripts(m *mom.Host, hooks client.Records) {
	before := len(*x.Findings)
	if rival := hooks.HookOn("execjob_prologue"); rival != "" {
		x.Fault("PBS scripts", "the hook "+rival+" switches the prologue off", setupFix)
	}
	if rival := hooks.HookOn("execjob_epilogue"); rival != "" {
		x.Warn("PBS scripts", "the hook "+rival+" switches the epilogue off", setupFix)
	}
	for _, s := range scripts() {
		if err := mom.CheckScript(m.Priv(s.name)); err != nil {
			x.Fault("PBS scripts", err.Error(), classicFix)
		}
	}
	if m.ScriptAlarm() < alarmFor(x.Config) {
		x.Fault("PBS scripts", fmt.Sprintf("the MoM's %s of %v does not cover this host's deadlines", client.AlarmKeyword, m.ScriptAlarm()), classicFix)
	}
	if _, err := os.Stat(snippets(x.Tree)[0].name); err != nil {
		x.Fault("PBS scripts", "without the profile snippet, jobs do not learn their GPUs", classicFix)
	}
	if len(*x.Findings) == before {
		x.OK("PBS scripts", "the prologue, the epilogue and the profile snippet are installed")
	}
}
