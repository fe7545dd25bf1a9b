package setup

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
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Doctor checks the cluster's side of gpulease, from the qmaster alone.
func Doctor(ctx context.Context, c client.Client, cfg config.Config) (f doctor.Findings) {
	at, submitHosts, err := examine(ctx, c)
	if err != nil {
		f.Fault("qmaster", err.Error(), "see that it runs, and that this host may ask it: qconf -as "+install.Host())
		return f
	}
	n := client.ComplexNames(cfg.Resource)
	if len(at.queues) == 0 {
		f.Fault("hooks", "no queue runs gpulease's prolog, so jobs get GPUs only through qwrap",
			"unless that is meant: gpulease setup sge --queue QUEUE --apply")
		return f
	}
	var queueNames []string
	for _, queue := range at.queues {
		queueNames = append(queueNames, queue.Get("qname"))
	}
	again := "gpulease setup sge --queue " + strings.Join(queueNames, ",") + " --apply"
	checkComplexes(&f, at.complexes, n, again)
	for _, queue := range at.queues {
		checkHooks(&f, queue, at.complexes.Find(n.GPU).ByDefault(), again)
	}
	checkHosts(&f, at, n, submitHosts, again, time.Now())
	for _, queue := range at.others {
		hostNames, _ := readQueueHosts(ctx, c, []string{queue.Get("qname")})
		checkOtherQueue(&f, queue, hostNames, at, n)
	}
	return f
}

// examine reads the managed queues and their hosts.
func examine(ctx context.Context, c client.Client) (at site, submitHosts []string, err error) {
	all, err := readQueues(ctx, c)
	if err != nil {
		return at, nil, err
	}
	var managed []string
	for _, queue := range all {
		if isManaged(queue) {
			managed = append(managed, queue.Get("qname"))
		}
	}
	if at, err = readSite(ctx, c, all, managed); err != nil {
		return at, nil, err
	}
	submitHosts, err = c.Words(ctx, "qconf", "-ss")
	return at, submitHosts, err
}

func checkComplexes(f *doctor.Findings, have client.Complexes, n client.Names, again string) {
	_, missing, err := wantedComplexes(have, n, "")
	resource := have.Find(n.GPU)
	switch {
	case err != nil:
		f.Fault("complexes", err.Error(), "qconf -mc")
	case resource != nil && resource.Consumption() == client.NotConsumed:
		f.Fault("complexes", n.GPU+" is not a consumable, so the scheduler does not count GPUs", again)
	case len(missing) > 0:
		f.Fault("complexes", "these are missing: "+strings.Join(missing, "; "), again)
	case resource.Consumption() == client.PerSlot:
		f.OK("complexes", fmt.Sprintf("%s is booked per slot: -l %[1]s=2 -pe smp 4 takes 8 GPUs, and waits for ever if no host has 8", n.GPU))
	case resource.Consumption() == client.PerJob:
		f.OK("complexes", n.GPU+" is booked per job: a parallel job gets GPUs on its first host only (--per slot gives them on each)")
	default:
		f.OK("complexes", n.GPU+" is booked once on each host")
	}
}

func checkHooks(f *doctor.Findings, queue client.Settings, byDefault client.Charge, again string) {
	before := len(*f)
	where := func(s client.Setting) string { return strings.TrimSuffix(queue.Get("qname")+"@"+s.Name, "@") }
	for _, hook := range []string{"prolog", "epilog"} {
		for _, s := range parseOverrides(queue.Get(hook)) {
			switch line, ours := client.ParseHookLine(s.Value); {
			case !ours:
				f.Fault("hooks", fmt.Sprintf("the %s of %s is not gpulease's: %s", hook, where(s), s.Value), again)
			case !client.StartsSafely(s.Value):
				f.Fault("hooks", fmt.Sprintf("the %s of %s does not start with root@ and the launcher, so a submitter's variables can act on a program that is not theirs", hook, where(s)), again)
			case rival(line) != "":
				f.Fault("hooks", fmt.Sprintf("the %s of %s also runs %s, which assigns GPUs too", hook, where(s), rival(line)), again+" --replace")
			case hook == "prolog" && line.ByDefault != byDefault:
				f.Warn("hooks", "the complex's default has changed since set-up, so jobs in "+where(s)+" must ask the qmaster for it", again)
			}
		}
	}
	for _, s := range parseOverrides(queue.Get("starter_method")) {
		if !client.IsOurs(s.Value, client.Starter) {
			f.Warn("hooks", "the starter_method of "+where(s)+" is not gpulease's, so the tasks of parallel jobs get no assignment", again)
		}
	}
	if len(*f) == before {
		f.OK("hooks", queue.Get("qname")+" runs the prolog, the epilog and the starter")
	}
}

func checkHosts(f *doctor.Findings, at site, n client.Names, submitHosts []string, again string, now time.Time) {
	submits := map[string]bool{}
	for _, name := range submitHosts {
		submits[install.ShortHost(name)] = true
	}
	sound, total := 0, 0
	var barred []string
	for _, host := range at.hosts {
		r := readReport(host.name, host.load, n, reportTime(host.effective(at.global, "load_report_time")), now)
		amount, _, _ := strings.Cut(host.capacities.Get(n.GPU), "(") // a resource map lists its ids
		switch capacity, err := strconv.ParseFloat(amount, 64); {
		case !slices.ContainsFunc(sensors(host.effective(at.global, "load_sensor")), isOurSensor):
			f.Fault(host.name, "it does not run the load sensor", again)
		case r.Problem != "":
			f.Fault(host.name, r.Problem, "run gpulease doctor there, and read its execd's messages file and syslog")
		case hasOldLauncher(host, n):
			f.Fault(host.name, "its launcher is the shell script of an earlier release, which a submitter's variables can act on", "install this release there")
		case err != nil:
			f.Fault(host.name, "it has no "+n.GPU+" in complex_values, so any number of GPU jobs can start there", again)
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
func checkOtherQueue(f *doctor.Findings, queue client.Settings, hostNames []string, at site, n client.Names) {
	i := slices.IndexFunc(at.hosts, func(h execHost) bool {
		_, shared := slices.BinarySearch(hostNames, h.name)
		return shared && !slices.Contains([]string{"", "0"}, h.capacities.Get(n.GPU))
	})
	if i < 0 {
		return
	}
	name := queue.Get("qname")
	fix := "gpulease setup sge --queue " + name + " --apply"
	if path := rival(wantedLine(at, "prolog", at.hosts[i].name, parseOverrides(queue.Get("prolog")), false)); path != "" {
		f.Fault("hooks", fmt.Sprintf("%s runs %s on %s, which assigns the same GPUs", name, path, at.hosts[i].name), fix+" --replace")
		return
	}
	f.Fault("hooks", fmt.Sprintf("%s has no hooks, so its jobs on %s see every GPU", name, at.hosts[i].name), fix)
}
