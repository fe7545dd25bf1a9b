package setup

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// severity says what set-up and doctor do about a finding.
type severity int

const (
	warning  severity = iota // both mention it
	fault                    // set-up mentions it, and doctor fails
	obstacle                 // set-up refuses, and doctor fails
)

// everyPlace, in a fix, stands for all places of the finding.
const everyPlace = "\x00"

// finding is something at a site that set-up cannot adopt as it is.
type finding struct {
	severity
	text, fix string
	places    []string // hosts, queue instances, or a topic
}

func (f finding) topic() string { return text.SomeOf(f.places) }

func (f finding) fullFix() string {
	return strings.ReplaceAll(f.fix, everyPlace, strings.Join(f.places, " "))
}

type findings []finding

// add merges what is found in several places.
func (all *findings) add(s severity, place, text, fix string) {
	i := slices.IndexFunc(*all, func(f finding) bool { return f.text == text && f.fix == fix })
	if i < 0 {
		*all = append(*all, finding{s, text, fix, []string{place}})
	} else if !slices.Contains((*all)[i].places, place) {
		(*all)[i].places = append((*all)[i].places, place)
	}
}

// refusal is an error that lists the obstacles, or nil.
func (all findings) refusal() error {
	var list strings.Builder
	for _, f := range all {
		if f.severity == obstacle {
			fmt.Fprintf(&list, "\n  %s: %s\n    fix: %s", f.topic(), text.Plain(f.text), text.Plain(f.fullFix()))
		}
	}
	if list.Len() == 0 {
		return nil
	}
	return fmt.Errorf("some jobs would not run as they do now:%s\nfix that and run the same command again, "+
		"or add --force to go ahead as it is", &list)
}

func (all findings) forDoctor() (list doctor.Findings) {
	for _, f := range all {
		if f.severity == warning {
			list.Warn(f.topic(), f.text, f.fullFix())
		} else {
			list.Fault(f.topic(), f.text, f.fullFix())
		}
	}
	return list
}

// review finds what does not go with gpulease. Checks that need a host's GPUs wait for its report.
func review(at site, replace bool) (f findings) {
	f.checkComplexes(at)
	f.checkStarter(at)
	for _, h := range at.hosts {
		f.checkOtherCounters(at, h)
		f.checkLabels(at, h)
		f.checkCapacity(at, h)
		f.checkQueueCapacities(at, h)
		if at.isMapped() {
			f.checkMap(at, h)
		}
		f.checkScripts(at, h, replace)
		f.checkAccess(at, h)
		f.checkSystemd(at, h)
		f.checkQueues(at, h)
		f.checkSlots(at, h)
		f.checkSuspension(at, h)
	}
	return f
}

func (f *findings) checkScripts(at site, h execHost, replace bool) {
	for _, c := range siteCommands(at, h, replace) {
		switch s := at.scripts[c.command]; {
		case s.chooser != "":
			f.add(obstacle, "scripts", fmt.Sprintf("%s runs %s, which assigns GPUs too, so two jobs could get one", c.place, s.chooser),
				c.remove)
		case s.unreadable:
			f.add(warning, "scripts",
				fmt.Sprintf("%s is %s, which cannot be read here, so it is not known whether it assigns GPUs", c.place, c.command),
				"run gpulease doctor as root on a host that has the file")
		}
	}
	// Until our sensor runs, a load value with one of our names can only be another's.
	sensors := h.sensors(at.global)
	reported := !slices.ContainsFunc(sensors, isOurSensor) && h.load.Get(at.names.State) == "" &&
		slices.ContainsFunc(append(at.names.Reported(), at.names.GPU), func(name string) bool { return h.load.Get(name) != "" })
	known := slices.DeleteFunc(slices.Clone(sensors), func(path string) bool { return !at.scripts[path].reportsGPU })
	if len(known) == 0 && reported {
		known = sensors
	}
	if len(known) > 0 {
		f.add(obstacle, h.name, fmt.Sprintf("the load sensor %s reports %s or another value of gpulease's sensor, "+
			"and one would hide the other", strings.Join(known, " or "), at.names.GPU),
			"take those values out of the script, or the script out of load_sensor: qconf -mconf [HOST]")
	}
}

// checkStarter finds an installation that the sensor, as root, can use, but a job's owner cannot.
func (f *findings) checkStarter(at site) {
	for _, q := range at.chosenQueues() {
		if at.privatePath != "" && usesStarter(at, q) {
			f.add(obstacle, q.name, "the starter runs as the job's owner, who may not use "+at.privatePath+", so no job could start",
				"chmod o+rx "+at.privatePath+", or install gpulease elsewhere")
		}
	}
}

const allowSubmission = "for host in " + everyPlace + "; do qconf -as $host; done"

// checkAccess finds a host whose prolog could not learn what a job asks for.
func (f *findings) checkAccess(at site, h execHost) {
	if !readsJobFiles(at.product) && h.isBarred() {
		f.add(obstacle, h.name,
			"on "+at.product+" the prolog must ask qstat, which only a submit or admin host may, so no job could start",
			allowSubmission)
	}
}

// readsJobFiles reports whether the prolog knows the format of a product's job files.
func readsJobFiles(product string) bool {
	return strings.HasPrefix(product, "SGE 8.1.") || strings.HasPrefix(product, "OCS 9.0.") || strings.HasPrefix(product, "OCS 9.1.")
}

// checkSystemd finds a host whose jobs would leave the cgroup that confines them. Only its execd knows
// whether it has found systemd, so the host of the survey stands for it.
func (f *findings) checkSystemd(at site, h execHost) {
	canUse := (strings.HasPrefix(at.product, "OCS ") || strings.HasPrefix(at.product, "GCS ")) && !strings.Contains(at.product, " 9.0.")
	isOff := slices.ContainsFunc(parseList(strings.ToLower(h.configured(at.global, "execd_params"))), func(param string) bool {
		return param == "enable_systemd=false" || param == "enable_systemd=0"
	})
	if !h.config.Confine.Enabled || !canUse || isOff {
		return
	}
	level := warning
	if at.hasSystemd {
		level = obstacle
	}
	f.add(level, h.name, "under systemd, "+at.product+" moves each job out of the cgroup that confines it, so the prolog would start none",
		"add ENABLE_SYSTEMD=false to execd_params with qconf -mconf [HOST], or turn [confine] off")
}

// reviewJobs finds the jobs that set-up would change under their owners.
func reviewJobs(at site, jobs []client.Listed, wanted client.ComplexEntry) (f findings) {
	rebooked := at.resource() != nil && at.resource().Consumption() != wanted.Consumption()
	for _, job := range jobs {
		if !job.AsksFor(at.names.GPU) {
			continue
		}
		if rebooked && job.Slots > 1 && at.resource().Consumption() != client.NotConsumed {
			f.add(obstacle, "job "+job.ID, "--per would change how many GPUs this parallel job is booked",
				"wait for it to end, or leave --per out")
		}
		h, runs := at.hostOf(job)
		if runs && h.isNew() && h.config.GPUs.LegacyLocks == "" {
			f.add(warning, "job "+job.ID, "it runs with no lease, so its GPU looks free whenever it is not using it",
				"set gpus.legacy_locks if it holds a lock; otherwise hold new GPU jobs until it has ended")
		}
	}
	return f
}

// hostOf finds the host of a running job among ours.
func (at site) hostOf(job client.Listed) (execHost, bool) {
	_, name, _ := strings.Cut(job.Queue, "@")
	i := slices.IndexFunc(at.hosts, func(h execHost) bool { return h.is(name) })
	if i < 0 {
		return execHost{}, false
	}
	return at.hosts[i], true
}
