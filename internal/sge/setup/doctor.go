package setup

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Doctor checks the cluster's side of gpulease: that set-up is complete, and that the site still goes with it.
func Doctor(ctx context.Context, c client.Client, cfg config.Config) (f doctor.Findings) {
	tree, err := install.Find()
	if err != nil {
		f.Fault("installation", err.Error(), "mount /proc")
		return f
	}
	at, err := survey(ctx, c, tree, cfg.Resource, queue.isManaged)
	if err != nil {
		f.Fault("qmaster", err.Error(), "see that it runs, and that this host may ask it: qconf -as "+install.Host())
		return f
	}
	return diagnose(at)
}

func diagnose(at site) (f doctor.Findings) {
	var queueNames []string
	for _, q := range at.chosenQueues() {
		queueNames = append(queueNames, q.name)
	}
	if len(queueNames) == 0 {
		f.Fault("hooks", "no queue runs gpulease's prolog, so jobs get GPUs only through qwrap",
			"unless that is meant: gpulease setup sge --queue QUEUE --apply")
		return f
	}
	again := "gpulease setup sge --queue " + strings.Join(queueNames, ",") + " --apply"
	diagnoseComplexes(&f, at, again)
	for _, q := range at.chosenQueues() {
		diagnoseHooks(&f, at, q, again)
	}
	diagnoseHosts(&f, at, again)
	if !maps.Equal(at.quota, at.wantedQuota(at.complexes)) {
		f.Fault("kinds", "the resource quota set "+quotaName(at.names)+" does not fit the mixed hosts, so jobs are sent back", again)
	}
	if (!at.jsv.isNamed() || at.jsv.script == "") && slices.ContainsFunc(at.hosts, func(h execHost) bool { return h.config.SGE.JSV }) {
		f.Warn("submission", "qsub on this host does not check GPU requests, so a job may wait for a GPU that no host has",
			"on this host: "+again)
	}
	return append(f, review(at, false).forDoctor()...)
}

func diagnoseComplexes(f *doctor.Findings, at site, again string) {
	_, missing := wantedComplexes(at.complexes, at.names, "")
	name, resource := at.names.GPU, at.resource()
	switch {
	case resource != nil && resource.Consumption() == client.NotConsumed:
		f.Fault("complexes", name+" is not a consumable, so the scheduler does not count GPUs", again)
	case len(missing) > 0:
		f.Fault("complexes", "these are missing: "+strings.Join(missing, "; "), again)
	case resource.Consumption() == client.PerSlot:
		f.OK("complexes",
			fmt.Sprintf("%s is booked per slot: -l %[1]s=2 -pe smp 4 takes 8 GPUs, and waits for ever if no host has 8", name))
	case resource.Consumption() == client.PerJob:
		f.OK("complexes", name+" is booked per job: a parallel job gets GPUs on its first host only (--per slot gives them on each)")
	default:
		f.OK("complexes", name+" is booked once on each host")
	}
}

func diagnoseHooks(f *doctor.Findings, at site, q queue, again string) {
	before := len(*f)
	for _, hook := range []string{"prolog", "epilog"} {
		for _, s := range q.overrides(hook) {
			switch line, ours := client.ParseHookLine(s.Value); {
			case at.isLeftOut(s.Name):
			case !ours:
				f.Fault("hooks", fmt.Sprintf("the %s of %s is not gpulease's: %s", hook, q.at(s.Name), s.Value), again)
			case !client.StartsSafely(s.Value):
				f.Fault("hooks", fmt.Sprintf("the %s of %s does not start with root@ and the launcher, "+
					"so a submitter's variables can act on a program that is not theirs", hook, q.at(s.Name)), again)
			case hook == "prolog" && line.ByDefault != at.resource().ByDefault():
				f.Warn("hooks", "the complex's default has changed since set-up, so jobs in "+q.at(s.Name)+" must ask the qmaster for it",
					again)
			}
		}
	}
	runs, purpose := "the prolog and the epilog", starterPurpose(at, q)
	for _, s := range q.overrides(starterMethod) {
		if isOurStarter(s.Value) {
			runs = "the prolog, the epilog and the starter"
		} else if purpose != "" && !at.isLeftOut(s.Name) {
			f.Warn("hooks", "the starter_method of "+q.at(s.Name)+" is not gpulease's, which is needed to "+purpose, again)
		}
	}
	if len(*f) == before {
		f.OK("hooks", q.name+" runs "+runs)
	}
}

func diagnoseHosts(f *doctor.Findings, at site, again string) {
	healthy, total := 0, 0
	var barred []string
	complexes, _ := withKindComplexes(at.complexes, at)
	for _, h := range at.hosts {
		r, capacity := h.report, h.capacities.Get(at.names.GPU)
		set, remove := at.valueChanges(h, complexes)
		switch {
		case !slices.ContainsFunc(h.sensors(at.global), isOurSensor):
			f.Fault(h.name, "it does not run the load sensor", again)
		case r.Problem != "":
			f.Fault(h.name, r.Problem, "run gpulease doctor there, and read its execd's messages file and syslog")
		case h.hasOldLauncher(at.names):
			f.Fault(h.name, "its launcher is the shell script of an earlier release, which a submitter's variables can act on",
				"install this release there")
		case capacity == "" && (at.needsCapacity(h) || !h.counts(at.names.GPU)):
			f.Fault(h.name, "it has no "+at.names.GPU+" in complex_values, so more GPU jobs can be sent there than it has GPUs", again)
		case at.needsCapacity(h) && amount(capacity) != float64(r.total):
			f.Fault(h.name, fmt.Sprintf("its capacity is %s, but it has %s", capacity, text.Count(r.total, "GPU")),
				again+" (to keep GPUs back, exclude or drain them)")
		case len(set)+len(remove) > 0:
			f.Fault(h.name, "its complex_values do not name the kinds of GPU that it has", again)
		case at.reportsTooRarely(h):
			f.Fault(h.name, "its GPUs differ or take shares, but it reports rarely, so jobs wait or are sent back", again)
		default:
			healthy, total = healthy+1, total+r.total
		}
		for _, g := range r.GPUs {
			if g.State == gpu.Unavailable && !g.Excluded {
				f.Warn(h.name, "GPU "+g.Label+" is out of service: "+g.Reason, "run gpulease status on "+h.name+" for the whole reason")
			}
		}
		if !h.isSubmit {
			barred = append(barred, h.name)
		}
	}
	for _, h := range at.leftOut {
		if !h.isNew() || slices.ContainsFunc(h.sensors(at.global), isOurSensor) {
			f.Fault(h.name,
				"it counts no GPUs, and "+at.names.GPU+" is FORCED or has a default, so our hooks or sensor keep ordinary jobs away",
				"give it a capacity if it has GPUs; then: "+again)
		}
	}
	if len(at.leftOut) > 0 {
		f.OK("hosts", leftOutRemark(at))
	}
	if healthy > 0 {
		f.OK("hosts", fmt.Sprintf("on %s the sensor reports: %s", text.Count(healthy, "host"), text.Count(total, "GPU")))
	}
	if len(barred) > 0 {
		f.Warn("submit hosts", "on "+text.Count(len(barred), "host")+
			", jobs cannot be renamed, resubmitted or ended when idle, drain --host does not work, "+
			"and qstat -j cannot show why a job was sent back",
			"qconf -as "+strings.Join(barred, ","))
	}
}

func leftOutRemark(at site) string {
	var names []string
	for _, h := range at.leftOut {
		names = append(names, h.name)
	}
	return fmt.Sprintf("%s is FORCED or has a default, so hosts with no capacity for it are left out: %s. If one has GPUs, "+
		"give it a capacity and run set-up again",
		at.names.GPU, text.SomeOf(names))
}
