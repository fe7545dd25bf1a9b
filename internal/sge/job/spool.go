package job

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Spool is a job's directory on an execution host: EXECD/active_jobs/JOB.TASK.
// Its name is the job's identity. A submitter can forge JOB_ID and $job_id, but not this.
type Spool struct {
	Dir       string
	Job, Task int64
}

// ParseSpool reads a job and a task from the name of their directory.
func ParseSpool(dir string) (Spool, error) {
	s := Spool{Dir: dir}
	job, task, _ := strings.Cut(filepath.Base(dir), ".")
	var jobErr, taskErr error
	s.Job, jobErr = strconv.ParseInt(job, 10, 64)
	s.Task, taskErr = strconv.ParseInt(task, 10, 64)
	if jobErr != nil || taskErr != nil || filepath.Base(filepath.Dir(dir)) != client.ActiveJobs {
		return Spool{}, fmt.Errorf("%s is no job's spool directory", dir)
	}
	return s, nil
}

// findShepherd returns the hook's shepherd, which is its parent or its launcher's,
// and the directory that the shepherd works in.
func findShepherd() (proc.Process, Spool, error) {
	for pid, depth := os.Getppid(), 0; depth < 3; depth++ {
		p, err := proc.Stat(pid)
		if err != nil {
			break
		}
		// The launcher works in the job's own directory, whose name the submitter chooses.
		if dir, err := proc.Cwd(pid); err == nil && IsShepherd(p) {
			s, err := ParseSpool(dir)
			return p, s, err
		}
		pid = p.Parent
	}
	return proc.Process{}, Spool{}, errors.New("no sge_shepherd started this hook as root; see gpulease setup sge")
}

// IsShepherd reports whether a process has the name of an sge_shepherd.
func IsShepherd(p proc.Process) bool { return strings.HasPrefix(p.Name, "sge_shepherd") }

// ID is JOB.TASK.
func (s Spool) ID() string { return filepath.Base(s.Dir) }

// Execd is the spool directory of the execd.
func (s Spool) Execd() string { return filepath.Dir(filepath.Dir(s.Dir)) }

// receipt is where a lease's copy lies, or the glob for all of them. It is outside the job's
// directory, which the execd removes even when the job has left processes behind.
func receipt(execd, job, run string) string {
	return filepath.Join(execd, "gpulease-lease-"+job+"-"+run+".json")
}

// config returns the lines of the shepherd's settings. A submitter can add to them.
func (s Spool) config() []string { return readConfig(s.Dir) }

func readConfig(dir string) []string {
	data, _ := files.Read(filepath.Join(dir, "config"), client.SpoolLimit)
	return strings.Split(string(data), "\n")
}

// MarksOf reads the extra group that the shepherd in dir gives its processes. A newline in
// a job's argument can add a line to "config", but then the shepherd too takes the last one.
func MarksOf(dir string, shepherd proc.ID) ledger.Marks {
	t := ledger.Marks{Since: shepherd.Start}
	value := proc.Getenv(readConfig(dir), "add_grp_id")
	if group, err := strconv.Atoi(value); err == nil && group > 0 {
		t.Groups = []int{group}
	}
	return t
}

// escaping returns how a dialect writes a value into the job's file of variables, and how it reads one.
func escaping(d jobfile.Dialect) (write, read *strings.Replacer) {
	if d.IsOpenCluster() {
		return strings.NewReplacer("\n", `\n`), strings.NewReplacer(`\n`, "\n")
	}
	return strings.NewReplacer(`\`, `\\`, "\n", `\n`), strings.NewReplacer(`\\`, `\`, `\n`, "\n")
}

// export gives the job variables. The last line for a name wins, so they beat -v and -V.
func (s Spool) export(variables ledger.Variables, d jobfile.Dialect) error {
	environ, err := s.environment(d)
	if err != nil {
		return err
	}
	variables = variables.For(environ)
	if err := s.removeVariables(variables.Remove); err != nil {
		return err
	}
	write, _ := escaping(d)
	var lines strings.Builder
	for _, v := range variables.Set {
		lines.WriteString(write.Replace(v) + "\n")
	}
	return s.append("environment", lines.String())
}

// removeVariables rewrites the job's file of variables only if it has one of the names.
func (s Spool) removeVariables(names []string) error {
	if len(names) == 0 {
		return nil
	}
	data, err := files.Read(filepath.Join(s.Dir, "environment"), client.SpoolLimit)
	lines := strings.Split(string(data), "\n")
	if kept := (ledger.Variables{Remove: names}).Apply(lines); len(kept) < len(lines) {
		return WriteTo(s.Dir, "environment", strings.Join(kept, "\n"))
	}
	return err
}

// environment returns the job's variables. All are the submitter's to choose.
func (s Spool) environment(d jobfile.Dialect) ([]string, error) {
	data, err := files.Read(filepath.Join(s.Dir, "environment"), client.SpoolLimit)
	_, read := escaping(d)
	var variables []string
	for line := range strings.SplitSeq(string(data), "\n") {
		if strings.Contains(line, "=") {
			variables = append(variables, read.Replace(line))
		}
	}
	return variables, err
}

func (s Spool) append(name, content string) error {
	path := filepath.Join(s.Dir, name)
	return files.AsOwner(path, func() error {
		f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|syscall.O_NOFOLLOW, 0)
		if err != nil {
			return err
		}
		_, err = f.WriteString(content)
		return errors.Join(err, f.Close())
	})
}

// WriteTo replaces a file in a spool directory, as the directory's owner.
func WriteTo(dir, name, content string) error {
	return files.AsOwner(dir, func() error { return files.Replace(filepath.Join(dir, name), []byte(content)) })
}
