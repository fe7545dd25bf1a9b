package sge

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Doctor checks the cluster's side of gpulease, from the qmaster alone.
func (c Client) Doctor(ctx context.Context, cfg config.Config) (f doctor.Findings) {
	at, submitHosts, err := c.examine(ctx)
	if err != nil {
		f.Fault("qmaster", err.Error(), "see that it runs, and that this host may ask it: qconf -as "+install.Host())
		return f
	}
	n := complexNames(cfg.Resource)
	if len(at.queues) == 0 {
		f.Fault("hooks", "no queue runs gpulease's prolog, so jobs get GPUs only through qwrap",
			"unless that is meant: gpulease setup sge --queue QUEUE --apply")
		return f
	}
	var queueNames []string
	for _, queue := range at.queues {
		queueNames = append(queueNames, queue.get("qname"))
	}
	again := "gpulease setup sge --queue " + strings.Join(queueNames, ",") + " --apply"
	checkComplexes(&f, at.complexes, n, again)
	for _, queue := range at.queues {
		checkHooks(&f, queue, at.complexes.find(n.gpu).byDefault(), again)
	}
	checkHosts(&f, at, n, submitHosts, again, time.Now())
	for _, queue := range at.others {
		hostNames, _ := c.queueHosts(ctx, []string{queue.get("qname")})
		checkOtherQueue(&f, queue, hostNames, at, n)
	}
	return f
}

// examine reads the managed queues and their hosts.
func (c Client) examine(ctx context.Context) (at site, submitHosts []string, err error) {
	all, err := c.queues(ctx)
	if err != nil {
		return at, nil, err
	}
	var managed []string
	for _, queue := range all {
		if isManaged(queue) {
			managed = append(managed, queue.get("qname"))
		}
	}
	if at, err = c.readSite(ctx, all, managed); err != nil {
		return at, nil, err
	}
	submitHosts, err = c.words(ctx, "qconf", "-ss")
	return at, submitHosts, err
}

func checkComplexes(f *doctor.Findings, have complexes, n names, again string) {
	_, missing, err := wantedComplexes(have, n, "")
	resource := have.find(n.gpu)
	switch {
	case err != nil:
		f.Fault("complexes", err.Error(), "qconf -mc")
	case resource != nil && resource.consumption() == notConsumed:
		f.Fault("complexes", n.gpu+" is not a consumable, so the scheduler does not count GPUs", again)
	case len(missing) > 0:
		f.Fault("complexes", "these are missing: "+strings.Join(missing, "; "), again)
	case resource.consumption() == perSlot:
		f.OK("complexes", fmt.Sprintf("%s is booked per slot: -l %[1]s=2 -pe smp 4 takes 8 GPUs, and waits for ever if no host has 8", n.gpu))
	case resource.consumption() == perJob:
		f.OK("complexes", n.gpu+" is booked per job: a parallel job gets GPUs on its first host only (--per slot gives them on each)")
	default:
		f.OK("complexes", n.gpu+" is booked once on each host")
	}
}

func checkHooks(f *doctor.Findings, queue settings, byDefault charge, again string) {
	before := len(*f)
	where := func(s setting) string { return strings.TrimSuffix(queue.get("qname")+"@"+s.name, "@") }
	for _, hook := range []string{"prolog", "epilog"} {
		for _, s := range parseOverrides(queue.get(hook)) {
			switch line, ours := parseSetting(s.value); {
			case !ours:
				f.Fault("hooks", fmt.Sprintf("the %s of %s is not gpulease's: %s", hook, where(s), s.value), again)
			case !startsSafely(s.value):
				f.Fault("hooks", fmt.Sprintf("the %s of %s does not start with root@ and the launcher, so a submitter's variables can act on a program that is not theirs", hook, where(s)), again)
			case rival(line) != "":
				f.Fault("hooks", fmt.Sprintf("the %s of %s also runs %s, which assigns GPUs too", hook, where(s), rival(line)), again+" --replace")
			case hook == "prolog" && line.byDefault != byDefault:
				f.Warn("hooks", "the complex's default has changed since set-up, so jobs in "+where(s)+" must ask the qmaster for it", again)
			}
		}
	}
	for _, s := range parseOverrides(queue.get("starter_method")) {
		if !isOurs(s.value, starter) {
			f.Warn("hooks", "the starter_method of "+where(s)+" is not gpulease's, so the tasks of parallel jobs get no assignment", again)
		}
	}
	if len(*f) == before {
		f.OK("hooks", queue.get("qname")+" runs the prolog, the epilog and the starter")
	}
}

func checkHosts(f *doctor.Findings, at site, n names, submitHosts []string, again string, now time.Time) {
	submits := map[string]bool{}
	for _, name := range submitHosts {
		submits[install.ShortHost(name)] = true
	}
	sound, total := 0, 0
	var barred []string
	for _, host := range at.hosts {
		r := readReport(host.name, host.load, n, reportTime(host.effective(at.global, "load_report_time")), now)
		amount, _, _ := strings.Cut(host.capacities.get(n.gpu), "(") // a resource map lists its ids
		switch capacity, err := strconv.ParseFloat(amount, 64); {
		case !slices.ContainsFunc(sensors(host.effective(at.global, "load_sensor")), isOurSensor):
			f.Fault(host.name, "it does not run the load sensor", again)
		case r.Problem != "":
			f.Fault(host.name, r.Problem, "run gpulease doctor there, and read its execd's messages file and syslog")
		case hasOldLauncher(host, n):
			f.Fault(host.name, "its launcher is the shell script of an earlier release, which a submitter's variables can act on", "install this release there")
		case err != nil:
			f.Fault(host.name, "it has no "+n.gpu+" in complex_values, so any number of GPU jobs can start there", again)
		case capacity != float64(r.total):
			f.Fault(host.name, fmt.Sprintf("its capacity is %g, but it has %s", capacity, text.Count(r.total, "GPU")), again+" (to keep GPUs back, exclude or drain them)")
		default:
			sound, total = sound+1, total+r.total
		}
		for _, g := range r.GPUs {
			if g.State == gpu.Unavailable && !strings.HasPrefix(g.Reason, "excluded") {
				f.Warn(host.name, "GPU "+g.Label+" is out of service: "+g.Reason, "run gpulease status there for the whole reason")
			}
		}
		if !submits[install.ShortHost(host.name)] {
			barred = append(barred, host.name)
		}
	}
	if sound > 0 {
		f.OK("hosts", fmt.Sprintf("on %s the sensor reports and the capacity is right: %s", text.Count(sound, "host"), text.Count(total, "GPU")))
	}
	if len(barred) > 0 {
		f.Warn("submit hosts", "qwrap cannot rename or resubmit jobs on "+text.Count(len(barred), "host")+"; a prolog there may also be unable to ask qstat",
			"qconf -as "+strings.Join(barred, ","))
	}
}

// checkOtherQueue finds a queue that reaches our GPU hosts without our hooks.
func checkOtherQueue(f *doctor.Findings, queue settings, hostNames []string, at site, n names) {
	i := slices.IndexFunc(at.hosts, func(h execHost) bool {
		_, shared := slices.BinarySearch(hostNames, h.name)
		return shared && !slices.Contains([]string{"", "0"}, h.capacities.get(n.gpu))
	})
	if i < 0 {
		return
	}
	name := queue.get("qname")
	fix := "gpulease setup sge --queue " + name + " --apply"
	if path := rival(wantedLine(at, "prolog", at.hosts[i].name, parseOverrides(queue.get("prolog")), false)); path != "" {
		f.Fault("hooks", fmt.Sprintf("%s runs %s on %s, which assigns the same GPUs", name, path, at.hosts[i].name), fix+" --replace")
		return
	}
	f.Fault("hooks", fmt.Sprintf("%s has no hooks, so its jobs on %s see every GPU", name, at.hosts[i].name), fix)
}
