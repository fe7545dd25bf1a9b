package setup

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/rival"
	"github.com/gpulease/gpulease/internal/sge/client"
)

// siteCommand is a program of the site's own that Grid Engine runs on a host.
type siteCommand struct {
	command string
	place   string // the setting that names it
	remove  string // how to take it out
}

// siteCommands lists the programs that would run on a host beside ours. replace is the --replace option.
func siteCommands(at site, h execHost, replace bool) (all []siteCommand) {
	add := func(command, place, remove string) {
		if !client.IsNone(command) && command != "builtin" {
			all = append(all, siteCommand{command, place, remove})
		}
	}
	for _, q := range h.queues {
		for _, hook := range []string{"prolog", "epilog"} {
			line := wantedLine(h.setting(q, hook), h.configured(at.global, hook), replace && q.chosen)
			if line.Relation != client.Replaced {
				add(strings.Join(line.Old, " "), "the "+hook+" of "+q.name,
					"set gpus.legacy_locks if it takes locks, and run set-up with --queue "+q.name+" --replace")
			}
		}
		add(siteStarter(h.setting(q, "starter_method"), h.setting(q, "prolog")), "the starter_method of "+q.name,
			"take that part out of the script, or the script out of the queue: qconf -mq "+q.name)
		for _, name := range parseList(h.setting(q, "pe_list")) {
			for _, key := range []string{"start_proc_args", "stop_proc_args"} {
				add(at.environments[name].Get(key), "the "+key+" of the parallel environment "+name,
					"take that part out of the script, or the script out of the environment: qconf -mp "+name)
			}
		}
	}
	const inConfiguration = "take that part out of the script, or the script out of the configuration: qconf -mconf [HOST]"
	for _, key := range []string{"shepherd_cmd", "rsh_daemon", "rlogin_daemon", "qlogin_daemon"} {
		add(h.configured(at.global, key), "the "+key, inConfiguration)
	}
	for _, sensor := range slices.DeleteFunc(h.sensors(at.global), isOurSensor) {
		add(sensor, "the load_sensor", inConfiguration)
	}
	return all
}

// script is what a command's files show, as far as this host can read them.
type script struct {
	unreadable bool
	chooser    string // the file that gives GPUs to jobs, if any
	reportsGPU bool   // it prints a load value that is ours
	endsJob    bool   // it requeues or deletes a job
}

// readScripts reads every command of the site's, and every suspend_method.
func readScripts(at site, sgeRoot string) map[string]script {
	scripts := map[string]script{}
	read := func(command string) {
		if _, known := scripts[command]; !known {
			scripts[command] = judgeScript(rival.ReadSources(strings.ReplaceAll(command, "$sge_root", sgeRoot)), at.names)
		}
	}
	for _, h := range at.hosts {
		for _, c := range siteCommands(at, h, false) {
			read(c.command)
		}
		for _, q := range h.queues {
			read(h.setting(q, "suspend_method"))
		}
	}
	return scripts
}

func judgeScript(sources []rival.Source, n client.Names) script {
	s := script{unreadable: len(sources) == 0}
	reports := regexp.MustCompile(`:(` + regexp.QuoteMeta(n.GPU) + `|` + strings.Join(n.Reported(), "|") + `):`)
	ends := regexp.MustCompile(`\bqdel\b|\bqmod\b.* -r`)
	for _, file := range sources {
		if rival.ChoosesGPUs(file.Code) {
			s.chooser = cmp.Or(s.chooser, file.Path)
		}
		s.reportsGPU = s.reportsGPU || reports.MatchString(file.Code)
		s.endsJob = s.endsJob || ends.MatchString(file.Code)
	}
	return s
}
