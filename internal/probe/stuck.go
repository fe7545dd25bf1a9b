package probe

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// A probe that outlives SIGKILL is inside a hung driver, and any later one would join it.
//
// Other processes learn of it from an empty file, stuck-probe.1.PID.START.BOOT, in which 1 is
// the format. A name needs no lock and no disk block. The process that started the probe
// needs no file: it finds the probe among its own children.
const (
	stuckPrefix = "stuck-probe.1."
	stuckFormat = stuckPrefix + "%d.%d.%s"
)

// Stuck keeps track of a host's stuck probes.
type Stuck struct {
	StateDir string
	Programs []string // the paths of those that probe
}

// Find returns the pid of a stuck probe, or 0.
func (s Stuck) Find() int { return cmp.Or(s.Recorded(), s.child()) }

// Record notes the probe behind an error, if it could not be killed.
func (s Stuck) Record(err error) {
	timeout, ok := errors.AsType[*run.TimeoutError](err)
	if !ok || timeout.Stuck == 0 {
		return
	}
	pid := timeout.Stuck
	stuck, err := proc.Stat(pid)
	if err != nil || s.StateDir == "" {
		return
	}
	if os.Geteuid() == 0 && files.MakeDir(s.StateDir) != nil { // root would refuse one that a user made
		return
	}
	_ = files.Replace(filepath.Join(s.StateDir, fmt.Sprintf(stuckFormat, pid, stuck.Start, proc.BootID())), nil)
}

// Recorded returns the pid of a recorded probe that still lives, and drops other records.
func (s Stuck) Recorded() int {
	entries, _ := os.ReadDir(s.StateDir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), stuckPrefix) {
			continue
		}
		var id proc.ID
		var boot string
		if _, err := fmt.Sscanf(entry.Name(), stuckFormat, &id.PID, &id.Start, &boot); err == nil && boot == proc.BootID() && id.Alive() {
			return id.PID
		}
		_ = os.Remove(filepath.Join(s.StateDir, entry.Name()))
	}
	return 0
}

// child returns the pid of a probe of our own that was killed and lives on.
func (s Stuck) child() int {
	var info unix.Siginfo
	if errors.Is(unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil), unix.ECHILD) {
		return 0 // no child at all, which spares reading /proc
	}
	self := os.Getpid()
	for _, child := range proc.All() {
		if child.Parent == self && s.isProbe(child.Name) && killed(child.PID) {
			return child.PID
		}
	}
	return 0
}

// isProbe compares by prefix, since the kernel cuts a process's name to 15 bytes.
func (s Stuck) isProbe(name string) bool {
	return slices.ContainsFunc(s.Programs, func(path string) bool { return strings.HasPrefix(filepath.Base(path), name) })
}

// killed reports whether SIGKILL is pending for a process.
func killed(pid int) bool {
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	_, line, _ := strings.Cut(string(status), "\nShdPnd:")
	var pending uint64
	_, _ = fmt.Sscanf(line, "%x", &pending)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}
