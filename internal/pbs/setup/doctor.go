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
	"github.com/gpulease/gpulease/internal/place"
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
	names place.Resources
}

// Doctor checks the server's set-up as far as this host and user can see it, and this host's MoM.
func Doctor(ctx context.Context, c client.Conf, cfg config.Config) doctor.Findings {
	tree, _ := install.Find() // the configuration was found through it
	x := examination{tree, cfg, &doctor.Findings{}, c, place.Resources(cfg.Resource)}
	if c.Dialect == client.TORQUE {
		x.torque(ctx)
		return *x.Findings
	}
	at, err := survey(ctx, c, x.names)
	if err != nil {
		x.Fault("PBS server", err.Error(), "start it, and check PBS_SERVER in pbs.conf")
	} else {
		x.server(at)
	}
	if !c.Privileged() {
		x.Warn("PBS hooks", "only root can see hooks and scripts", "run gpulease doctor as root")
	} else if c.IsMoM() {
		x.mom(at)
	}
	return *x.Findings
}

func (x examination) server(at site) {
	x.OK("PBS server", at.server.Name+", release "+at.server.Values["pbs_version"])
	if period := client.Number(at.server.Values[cycleAttribute]); period > cycleSeconds {
		x.Warn("PBS server", fmt.Sprintf("a GPU that comes back may stay idle for %d s, its %s", period, cycleAttribute), setupFix)
	}
	x.resources(at)
	x.hosts(at.vnodes)
	if at.canKeepGPUs() && !at.keepsGPUs() {
		x.Fault("suspension", "PBS takes a suspended job's GPUs for free, so the jobs that it sends to them go round in circles", setupFix)
	}
	isSplit := slices.ContainsFunc(at.vnodes, func(v client.Record) bool { return strings.HasSuffix(v.Name, "[gpu]") })
	*x.Findings = append(*x.Findings, review(at, choice{classic: at.isSetUp() && !at.hasHook(), split: isSplit})...)
	if at.isWhole {
		x.scheduler(at)
		x.serverHook(at)
		if wanted := at.submitFile(x.Tree); at.hasHook() && wanted != "" && at.sources[submitHook] != wanted {
			x.Fault("PBS hooks", "the check of GPU requests is missing, or knows other kinds of GPU than the hosts have", setupFix)
		}
	}
}

func (x examination) resources(at site) {
	if at.resourcesErr != nil {
		x.Warn("PBS resources", "they cannot be listed: "+at.resourcesErr.Error(), "run gpulease doctor as root on the server")
		return
	}
	before := len(*x.Findings)
	for _, d := range definitions(x.names) {
		if have := at.defined.Find(d.name); have.Values["type"] != d.kind || d.lacksFlags(have) {
			x.Fault("PBS resources", fmt.Sprintf("%s is not defined with type=%s and flag=%s", d.name, d.kind, d.flags), setupFix)
		}
	}
	if len(*x.Findings) == before {
		x.OK("PBS resources", x.names.Count()+" is counted on each host")
	}
}

func (x examination) scheduler(at site) {
	if missing := unscheduled(definitions(x.names), at.scheduled); len(missing) > 0 {
		x.Fault("PBS scheduler", "it ignores "+strings.Join(missing, ", ")+", and so starts jobs on hosts that lack the GPUs", setupFix)
	} else {
		x.OK("PBS scheduler", "it heeds "+x.names.Count())
	}
}

// hosts compares what each host offers with what it has reported.
func (x examination) hosts(vnodes client.Records) {
	facts, healthy := factsByHost(vnodes, x.names), 0
	for _, h := range hostsOf(vnodes, x.names) {
		switch has := len(h.GPUs) + h.Omitted; {
		case facts[h.Name].state != "":
			x.Warn("PBS hosts", h.Name+": "+h.Problem, "see pbsnodes "+h.Name)
		case h.Problem != "":
			x.Fault("PBS hosts", h.Name+": "+h.Problem, "run gpulease doctor on "+h.Name)
		case facts[h.Name].offered > has:
			x.Fault("PBS hosts", fmt.Sprintf("%s offers %s, but has %d", h.Name, text.Count(facts[h.Name].offered, "GPU"), has),
				"unset resources_available."+x.names.Count()+" on its vnodes; the host publishes the true count")
		default:
			healthy++
		}
	}
	if healthy > 0 {
		x.OK("PBS hosts", text.Count(healthy, "host")+" with GPUs report")
	} else {
		x.Warn("PBS hosts", "none reports a GPU", "wait for the first report, or run gpulease doctor on a GPU host")
	}
}

func (x examination) serverHook(at site) {
	switch ours := at.hooks.Find(client.HookName); {
	case ours.Values == nil && len(hostsOf(at.vnodes, x.names)) > 0 && at.isSetUp():
		x.OK("PBS hook", "there is none, so each host needs the classic scripts")
	case !ours.Is("enabled"):
		x.Fault("PBS hook", "it is not installed, or disabled", setupFix)
	default:
		x.hook(ours, at.sources[client.HookName], at.hooks)
	}
}

// hook judges the hook as the server or a MoM has it.
func (x examination) hook(ours client.Record, source string, all client.Records) {
	events, alarm := client.Items(ours.Values["event"]), ours.Alarm()
	cgroups := all.Find(mom.CgroupsHook)
	hasCgroups := cgroups.Values != nil && cgroups.Values["enabled"] != "false"
	switch {
	case source != hookFile(x.Tree, x.names, forJobs):
		x.Fault("PBS hook", "its script is of another release, place or resource", setupFix)
	case slices.ContainsFunc(client.Items(hookEvents), func(e string) bool { return !slices.Contains(events, e) }):
		x.Fault("PBS hook", "it lacks some of the events "+hookEvents, setupFix)
	case ours.Values["user"] == "pbsuser":
		x.Fault("PBS hook", "it does not run as root", setupFix)
	case hasCgroups && client.Number(cgroups.Values["order"]) >= client.Number(ours.Values["order"]):
		x.Fault("PBS hook", "it must run after "+mom.CgroupsHook, "qmgr -c 'set hook "+mom.CgroupsHook+" order=100'; "+setupFix)
	case alarm < alarmFor(x.Config):
		x.Fault("PBS hook", fmt.Sprintf("its alarm of %v does not cover this host's deadlines", alarm),
			fmt.Sprintf("qmgr -c 'set hook %s alarm=%s'", client.HookName, seconds(alarmFor(x.Config))))
	default:
		x.OK("PBS hook", "it is installed and current")
	}
}

func (x examination) mom(at site) {
	m := &mom.Host{Home: x.conf.MoMHome, Conf: x.conf, Vnode: x.conf.Node()}
	hooks, hasServer := m.Hooks(), at.server.Values != nil
	switch ours := hooks.Find(client.HookName); {
	case ours.Values != nil:
		if !x.conf.IsServer() {
			x.hook(ours, client.ReadText(m.Priv("hooks", client.HookName+".PY")), hooks)
		}
		period := time.Duration(client.Number(cmp.Or(ours.Values["freq"], "120"))) * time.Second
		x.sensor(period, "start the MoM, and look for gpulease in "+m.Path("mom_logs"))
	case x.isInstalled(script{"prologue", "prolog"}):
		if !x.conf.IsServer() {
			checkScriptsRun(x.Findings, hooks)
		}
		x.scripts(classicFix)
		here := slices.DeleteFunc(slices.Clone(at.vnodes), func(v client.Record) bool {
			return install.ShortHost(v.Values["Mom"]) != install.Host()
		})
		if hasServer && len(missingOperators(at.server, here)) > 0 {
			x.Fault("PBS scripts", "root on this host may not publish its GPU count, so refused jobs end up held", classicFix)
		}
	default:
		x.Fault("PBS MoM", "it has neither the hook nor the classic scripts", setupFix)
	}
	checkScripts(x.Findings, x.conf)
	if !x.conf.IsServer() {
		checkCgroups(x.Findings, m.CgroupsHook(), x.names, client.Exists(m.VnodeFile()))
	}
	if hasServer && !at.server.Is("flatuid") && !x.conf.IsServer() {
		x.Warn("PBS submit rights", "flatuid is off, so the hook may be unable to rename a job from this host, and qwrap to resubmit one",
			"list the host in the server's /etc/hosts.equiv, or run: qmgr -c 'set server flatuid=true'")
	}
}

// sensor checks that the periodic round runs.
func (x examination) sensor(period time.Duration, fix string) {
	topic, last := string(x.conf.Dialect)+" sensor", hook.ReadNotes(x.conf.MoMHome.NotesFile()).Time
	switch age := time.Since(last); {
	case last.IsZero():
		x.Warn(topic, "this host has not reported yet", fix)
	case age > 3*period+x.Config.Probe.Timeout.Duration:
		x.Fault(topic, "this host last reported "+text.Age(age)+" ago", fix)
	default:
		x.OK(topic, "this host reported "+text.Age(age)+" ago")
	}
}

// isInstalled also knows a script of the site's that calls our program.
func (x examination) isInstalled(s script) bool {
	path := x.conf.MoMHome.Priv(s.name)
	return mom.IsOurs(path) || strings.Contains(client.ReadText(path), x.Tree.Libexec(s.program))
}

func (x examination) scripts(fix string) {
	topic, before := string(x.conf.Dialect)+" scripts", len(*x.Findings)
	for _, s := range scripts(x.conf.Dialect) {
		path := x.conf.MoMHome.Priv(s.name)
		if !x.isInstalled(s) {
			x.Fault(topic, path+" does not run gpulease's "+s.program, fix)
		} else if err := mom.CheckScript(path); err != nil {
			x.Fault(topic, err.Error(), fix)
		}
	}
	if alarm := mom.ScriptAlarm(x.conf); alarm < alarmFor(x.Config) {
		x.Fault(topic, fmt.Sprintf("the MoM's %s of %v does not cover this host's deadlines", client.AlarmKeyword, alarm), fix)
	}
	for _, s := range snippets(x.Tree) {
		if _, err := os.Stat(s.path); err != nil {
			x.Fault(topic, "without "+s.path+", some jobs do not learn their GPUs", fix)
		}
	}
	if len(*x.Findings) == before {
		x.OK(topic, "the prologue, the epilogue and the profile snippet are installed")
	}
	x.sensor(time.Minute, "start cron, which runs "+cronFile+"; if that is missing, "+fix)
}
