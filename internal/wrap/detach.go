package wrap

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// A detached command has a directory of its user's, named by its id. A second qwrap, in a session of its own,
// waits in line, runs the command as its child, and keeps the state up to date.
const (
	// settleTime is how long --detach waits to hear that the command is in line.
	settleTime = 5 * time.Second
	// settleFD is the pipe that the second qwrap closes then.
	settleFD = 3
)

// detached is the state of a detached command. Its methods may be called on nil, for one that is not.
type detached struct {
	Version int          `json:"version"`
	Command string       `json:"command"`
	Note    string       `json:"note,omitempty"`
	Arrival claim.Ticket `json:"arrival"`
	Queued  time.Time    `json:"queued"`

	Boot    string       `json:"boot,omitempty"`
	Process proc.ID      `json:"process,omitzero"`
	Claim   claim.Ticket `json:"claim,omitempty"`
	GPUs    ledger.List  `json:"gpus,omitempty"`
	Started time.Time    `json:"started,omitzero"`

	Ended     time.Time `json:"ended,omitzero"`
	Status    int       `json:"status"`
	Cancelled bool      `json:"cancelled,omitempty"`

	dir  string
	pipe *os.File
}

func (d *detached) id() string  { return filepath.Base(d.dir) }
func (d *detached) log() string { return filepath.Join(d.dir, "log") }

func (d *detached) save() error {
	data, err := json.Marshal(d)
	return cmp.Or(err, files.Replace(filepath.Join(d.dir, "state.json"), data))
}

func readDetached(dir string) (*detached, error) {
	d := &detached{dir: dir}
	data, err := files.Read(filepath.Join(dir, "state.json"), 1<<20)
	return d, cmp.Or(err, json.Unmarshal(data, d))
}

// newDetached makes a directory with the next free id.
func (w Wrapper) newDetached() (*detached, error) {
	parent, err := w.MakeUserDir(w.Environ)
	if err != nil {
		return nil, err
	}
	d := &detached{
		Version: 1, Command: text.Cut(text.Command(slices.Concat(w.Variables, w.Command)...), 4000), Note: w.Note,
		Arrival: claim.NewTicket(), Queued: time.Now(),
	}
	for id := slices.Max(append(slices.Collect(maps.Keys(w.detachedDirs())), 0)) + 1; ; id++ {
		d.dir = filepath.Join(parent, strconv.Itoa(id))
		if err := os.Mkdir(d.dir, 0o700); !errors.Is(err, fs.ErrExist) {
			return d, cmp.Or(err, d.save())
		}
	}
}

// detach starts the second qwrap, and prints the id.
func (w Wrapper) detach() error {
	if j := w.job(); j != nil {
		return exit(StatusUsage, "--detach cannot outlive job %s; leave it out, or submit another job", j.ID)
	}
	d, err := w.newDetached()
	if err != nil {
		return &Exit{StatusUsage, fmt.Errorf("the command's log cannot be made: %w", err)}
	}
	self, selfErr := os.Executable()
	log, logErr := os.OpenFile(d.log(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	settled, pipe, pipeErr := os.Pipe()
	if err := errors.Join(selfErr, logErr, pipeErr); err != nil {
		return err
	}
	for _, fd := range proc.Inherited() {
		unix.CloseOnExec(fd) // or an ssh session would wait for it
	}
	second := exec.Command(self, append([]string{claim.DetachedFlag, d.dir}, os.Args[1:]...)...)
	second.Stdout, second.Stderr, second.ExtraFiles, second.Env = log, log, []*os.File{pipe}, w.Environ
	second.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(second.Start(), pipe.Close(), settled.SetReadDeadline(time.Now().Add(settleTime))); err != nil {
		return err
	}
	_, _ = settled.Read(make([]byte, 1))
	if now, _ := readDetached(d.dir); now.Started.IsZero() && !now.Ended.IsZero() {
		reason, _ := files.Read(d.log(), 1<<20)
		_ = os.RemoveAll(d.dir)
		lines := strings.Split(strings.TrimSpace(string(reason)), "\n")
		return exit(now.Status, "%s", strings.TrimPrefix(lines[len(lines)-1], "qwrap: "))
	}
	fmt.Fprintln(w.Out, d.id())
	w.warn("command %s runs in the background, as process %d; its log is %s", d.id(), second.Process.Pid, d.log())
	if logoutKills("/etc/systemd") {
		w.warn("this host ends all processes at logout; ask root to set KillUserProcesses=no in /etc/systemd/logind.conf")
	}
	return nil
}

// logoutKills reads the setting of systemd-logind.
func logoutKills(dir string) (kills bool) {
	more, _ := filepath.Glob(filepath.Join(dir, "logind.conf.d", "*.conf"))
	for _, path := range append([]string{filepath.Join(dir, "logind.conf")}, more...) {
		data, _ := files.Read(path, 1<<20)
		if value, set := proc.Lookup(strings.Fields(string(data)), "KillUserProcesses"); set {
			kills = slices.Contains([]string{"yes", "true", "on", "1"}, strings.ToLower(value))
		}
	}
	return kills
}

// RunDetached is the second qwrap. run is given the wrapper to go on with.
func (w Wrapper) RunDetached(dir string, run func(Wrapper) error) error {
	d, err := readDetached(dir)
	self, statErr := proc.Stat(os.Getpid())
	if err != nil || statErr != nil {
		return exit(StatusUsage, "%s is for qwrap's own use", claim.DetachedFlag)
	}
	unix.CloseOnExec(settleFD)
	d.Boot, d.Process, d.pipe, w.detached = proc.BootID(), self.ID, os.NewFile(settleFD, "pipe"), d
	err = d.save()
	if err == nil {
		err = run(w)
	}
	if err != nil && err.Error() != "" {
		w.warn("%v", err)
	}
	d.Ended, d.Status = time.Now(), Status(err)
	return cmp.Or[error](d.save(), &Exit{Status: d.Status})
}

// ticket was drawn before --detach returned, so that a user's commands keep their order.
func (d *detached) ticket() claim.Ticket {
	if d == nil {
		return claim.NewTicket()
	}
	return d.Arrival
}

// settle lets --detach return.
func (d *detached) settle() {
	if d != nil {
		_ = d.pipe.Close()
	}
}

func (d *detached) start(grant Grant) {
	if d != nil {
		d.Claim, d.GPUs, d.Started = grant.claim.Ticket, grant.Assignment.Labels, time.Now()
		_ = d.save()
		d.settle()
	}
}
