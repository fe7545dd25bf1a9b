package qwrap

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Resubmit implements wrap.Scheduler.
func (s *Scheduler) Resubmit(ctx context.Context) (string, error) {
	conf, job, err := s.own(ctx)
	if err != nil {
		return "", err
	}
	// The job's first process still has the variables as they were submitted, which qstat garbles.
	submitted := proc.Environ(leader().PID)
	if id, _ := proc.Lookup(submitted, "PBS_JOBID"); id != s.id() {
		submitted = s.Environ
	}
	environ, names := submitEnviron(parseVariables(job.Values["Variable_List"]), submitted)
	environ = append(environ, triesVariable+"="+strconv.Itoa(s.tries), "PBS_CONF_FILE="+client.ConfFile())
	workdir := s.env("PBS_O_WORKDIR")
	if client.Exists(workdir) {
		environ = append(environ, "PWD="+workdir)
	} else {
		workdir = ""
	}

	args := append(copyOptions(job, s.env("PBS_O_QUEUE"), workdir), passVariables(environ, names)...)
	if s.until.After(time.Now()) {
		args = append(args, "-a", s.until.Format(client.TimeLayout))
	}
	if program := xmlTexts(job.Values["executable"]); len(program) > 0 {
		args = slices.Concat(args, []string{"--"}, program, xmlTexts(job.Values["argument_list"]))
	} else {
		args = append(args, s.script(conf))
	}
	qsub := conf.Command("qsub", args...)
	qsub.Env, qsub.Dir = environ, workdir
	out, err := qsub.Output(ctx)
	return strings.TrimSpace(string(out)), err
}

// copyOptions writes a job's attributes as options. Its Submit_arguments cannot serve, since
// they have lost their quoting. -f keeps qsub from leaving a process behind in the job, and
// -C from reading the script's directives, which the attributes include.
func copyOptions(job client.Record, queue, workdir string) []string {
	args := []string{"-f", "-C", "", "-q", cmp.Or(queue, job.Values["queue"])}
	for _, option := range []struct{ flag, attribute string }{
		{"-N", "Job_Name"}, {"-A", "Account_Name"}, {"-j", "Join_Path"}, {"-k", "Keep_Files"}, {"-m", "Mail_Points"},
		{"-M", "Mail_Users"}, {"-p", "Priority"}, {"-P", "project"}, {"-R", "Remove_Files"},
		{"-S", "Shell_Path_List"}, {"-u", "User_List"},
	} {
		if value := job.Values[option.attribute]; value != "" {
			args = append(args, option.flag, value)
		}
	}
	if !job.Is("Rerunable") {
		args = append(args, "-r", "n")
	}
	for _, name := range []string{"group_list", "sandbox", "umask"} {
		if value := job.Values[name]; value != "" {
			args = append(args, "-W", name+"="+value)
		}
	}
	sequence, _, _ := strings.Cut(job.Name, ".")
	for _, stream := range []struct{ letter, attribute string }{{"o", "Output_Path"}, {"e", "Error_Path"}} {
		path := job.Values[stream.attribute]
		if strings.HasSuffix(path, "."+stream.letter+sequence) { // PBS chose the name, and does so again
			path = path[:strings.LastIndex(path, "/")+1]
			if workdir != "" && strings.HasSuffix(path, ":"+workdir+"/") {
				continue
			}
		}
		if path != "" {
			args = append(args, "-"+stream.letter, path)
		}
	}
	// The server adds up these from the chunks, and refuses them beside a select.
	summed := []string{"nodect", "nodes", "ncpus", "mem", "vmem", "mpiprocs", "ompthreads", "host", "vnode", "arch"}
	for _, chunk := range client.Split(job.Values["Resource_List.select"]+"+"+job.Values["schedselect"], '+') {
		for _, field := range client.Split(chunk, ':') {
			name, _, _ := strings.Cut(field, "=")
			summed = append(summed, name)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(job.Values)) {
		if name, ok := strings.CutPrefix(key, "Resource_List."); ok && !slices.Contains(summed, name) {
			args = append(args, "-l", name+"="+job.Values[key])
		}
	}
	return args
}

// parseVariables splits a Variable_List into NAME=value entries.
func parseVariables(list string) []string {
	var all []string
	var entry strings.Builder
	for i := 0; i < len(list); i++ {
		switch {
		case list[i] == '\\' && i+1 < len(list):
			i++
			entry.WriteByte(list[i])
		case list[i] == ',':
			all = append(all, entry.String())
			entry.Reset()
		default:
			entry.WriteByte(list[i])
		}
	}
	return append(all, entry.String())
}

// submitEnviron rebuilds the environment of the first qsub, and names what that passed on.
func submitEnviron(listed, inJob []string) (environ, names []string) {
	for _, name := range []string{"HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"} {
		if value, found := proc.Lookup(inJob, "PBS_O_"+name); found {
			environ = append(environ, name+"="+value)
		}
	}
	for _, entry := range inJob {
		name, _, _ := strings.Cut(entry, "=")
		ours := name == "TMPDIR" || strings.HasPrefix(name, "PBS_") || strings.HasPrefix(name, "GPULEASE_")
		if _, passed := proc.Lookup(listed, name); passed && !ours {
			environ, names = append(environ, entry), append(names, name)
		}
	}
	return environ, names
}

// passVariables prefers -v, which adds nothing to the job, unless that would garble a value.
func passVariables(environ, names []string) []string {
	if slices.ContainsFunc(environ, func(entry string) bool { return strings.ContainsAny(entry, "%\"'\\,\n") }) {
		return []string{"-V", "-v", triesVariable}
	}
	return []string{"-v", strings.Join(client.SortedSet(names, triesVariable), ",")}
}

// xmlTexts returns what stands between the tags of "<a>one</a><a>two</a>".
func xmlTexts(s string) (texts []string) {
	for {
		_, rest, _ := strings.Cut(s, ">")
		content, rest, ok := strings.Cut(rest, "</")
		if !ok {
			return texts
		}
		_, s, _ = strings.Cut(rest, ">")
		texts = append(texts, strings.NewReplacer("&lt;", "<", "&gt;", ">", "&quot;", `"`, "&apos;", "'", "&amp;", "&").Replace(content))
	}
}
