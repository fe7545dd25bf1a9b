package setup

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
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
			scripts[command] = judgeScript(readSources(strings.ReplaceAll(command, "$sge_root", sgeRoot)), at.names)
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

// source is a file of a command, without its comments.
type source struct{ path, code string }

// readSources reads a command's program, and the scripts that its arguments or any of them name.
// It returns nothing if the program cannot be read.
func readSources(command string) (sources []source) {
	const mostFiles, sizeLimit = 50, 16 << 20
	pathPattern, comment := regexp.MustCompile(`/[\w.+/-]+`), regexp.MustCompile(`(?m)(^|\s)#.*`)
	paths := pathPattern.FindAllString(command, -1)
	for i := 0; i < len(paths) && len(sources) < mostFiles; i++ {
		var data []byte
		if isCode(paths[i]) || i == 0 {
			data, _ = files.Read(paths[i], sizeLimit)
		}
		if data == nil && i == 0 {
			return nil
		}
		if bytes.IndexByte(data, 0) >= 0 {
			if i == 0 { // of a compiled program, keep the strings
				sources = append(sources,
					source{paths[i], string(bytes.Join(regexp.MustCompile(`[ -~]{8,}`).FindAll(data, -1), []byte("\n")))})
			}
			continue
		}
		if data == nil {
			continue
		}
		code := comment.ReplaceAllString(string(data), "")
		sources = append(sources, source{paths[i], code})
		for _, named := range pathPattern.FindAllString(code, -1) {
			for _, path := range []string{named, filepath.Join(filepath.Dir(paths[i]), named)} { // the second for $dir/name
				if !slices.Contains(paths, path) {
					paths = append(paths, path)
				}
			}
		}
	}
	return sources
}

// isCode tells a script from the logs, locks and devices that scripts also name.
func isCode(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Size() < 1<<20 &&
		(info.Mode()&0o111 != 0 || slices.Contains([]string{".sh", ".bash", ".csh", ".py", ".pl"}, filepath.Ext(path)))
}

func judgeScript(sources []source, n client.Names) script {
	s := script{unreadable: len(sources) == 0}
	reports := regexp.MustCompile(`:(` + regexp.QuoteMeta(n.GPU) + `|` + strings.Join(n.Reported(), "|") + `):`)
	ends := regexp.MustCompile(`\bqdel\b|\bqmod\b.* -r`)
	for _, file := range sources {
		if choosesGPUs(file.code) {
			s.chooser = cmp.Or(s.chooser, file.path)
		}
		s.reportsGPU = s.reportsGPU || reports.MatchString(file.code)
		s.endsJob = s.endsJob || ends.MatchString(file.code)
	}
	return s
}

// choosesGPUs reports whether code takes the locks of sge-gpuprolog and its kin, hands out
// device files, or sets a variable that selects GPUs. To hide all, or to pass one on, is no choice.
func choosesGPUs(code string) bool {
	if regexp.MustCompile(`lock-gpu|lock_device|\b(chown|chgrp|setfacl)\b.*/dev/nvidia[\d$"{]`).MatchString(code) {
		return true
	}
	const variable = `((?:CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|SGE_GPU)`
	// The last form is for csh, setenv(3) and dictionaries.
	assignment := regexp.MustCompile(`(?:(?:^|[^\w${^/]|ENV\{)` + variable + `["'\]}]*\s*=|` +
		`(?:setenv|putenv)[\s("']+` + variable + `["',\s])([^;>\n]*)`)
	for _, match := range assignment.FindAllStringSubmatch(code, -1) {
		name, value := match[1]+match[2], strings.Trim(match[3], "\"' \t\r)")
		hides := slices.Contains([]string{"", "-1", "none", "void", "NoDevFiles"}, value)
		if !hides && !strings.HasPrefix(value, "=") && !strings.Contains(value, name) {
			return true
		}
	}
	return false
}
