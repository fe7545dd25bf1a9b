package wrap

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
)

// lockPatience covers another qwrap's calls to a slow scheduler.
const lockPatience = 90 * time.Second

// job is the job that qwrap runs in. id and alias may be called on nil, for none.
type job struct {
	Job
	scheduler Scheduler
	gates     claim.Gates

	asked   bool
	details Details
	err     error
}

func (w Wrapper) job() *job {
	for _, scheduler := range w.Schedulers {
		if found, inside := scheduler.Job(); inside {
			return &job{Job: found, scheduler: scheduler, gates: w.Gates}
		}
	}
	return nil
}

func (j *job) id() string {
	if j == nil {
		return ""
	}
	return j.ID
}

func (j *job) alias() string {
	if j == nil {
		return ""
	}
	return j.Alias
}

// ask returns the server's word on the job, and asks only once.
func (j *job) ask(ctx context.Context) (Details, error) {
	if !j.asked {
		j.details, j.err = j.scheduler.Details(ctx)
		j.asked = true
	}
	return j.details, j.err
}

// name returns the job's name, and whether qwrap gave it. A host that cannot ask cannot rename.
func (j *job) name(ctx context.Context) (name string, given bool) {
	details, err := j.ask(ctx)
	if err != nil {
		return j.Name, false
	}
	return details.Name, details.Given
}

// lock keeps the job's other qwraps from changing its name or fate meanwhile.
func (j *job) lock() (unlock func()) {
	for deadline := time.Now().Add(lockPatience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		name := claim.JobLock(j.ID)
		gate, err := j.gates.Bind(name)
		if err == nil {
			return func() { _ = gate.Close() }
		}
		if holder, gone := j.gates.Peer(name); !errors.Is(err, claim.ErrTaken) || gone == nil && holder.UID != os.Geteuid() {
			break
		}
	}
	return func() {}
}

// A job's work runs exactly once because its run has one fate: either a qwrap has started
// a command in it, or it has left its work to a copy or a later run. The fate is the target
// of a symbolic link: fateRan, or the status that the job's qwraps end with.
const fateRan = "ran"

func (j *job) fateFile() string {
	return filepath.Join(j.Scratch, ".qwrap-"+strings.ReplaceAll(j.ID+"-"+j.Run, "/", "-"))
}

func (j *job) fate() string {
	if j.Scratch == "" {
		return ""
	}
	fate, _ := os.Readlink(j.fateFile())
	return fate
}

func (j *job) setFate(fate string) {
	if j.Scratch != "" && j.fate() != fate {
		_ = os.Remove(j.fateFile())
		_ = os.Symlink(fate, j.fateFile())
	}
}

// left returns an error if an earlier qwrap has passed the job's work on.
func (j *job) left() error {
	if status, err := strconv.Atoi(j.fate()); err == nil {
		return exit(status, "job %s has left its work to a later try, so this command does not run; put || exit after the first qwrap",
			j.ID)
	}
	return nil
}
