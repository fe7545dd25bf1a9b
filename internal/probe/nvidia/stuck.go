package nvidia

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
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

func (p Prober) refuseBehindStuck() error {
	if pid := cmp.Or(p.recordedStuck(), p.stuckChild()); pid != 0 {
		return fmt.Errorf("an earlier probe (pid %d) is stuck in the NVIDIA driver; "+
			"a driver that is only slow needs persistence mode; "+
			"if the probe does not end, read the kernel log, then reset the GPU or reboot", pid)
	}
	return nil
}

func (p Prober) recordStuck(pid int) {
	stuck, err := proc.Stat(pid)
	if err != nil || p.StateDir == "" {
		return
	}
	if os.Geteuid() == 0 && files.MakeDir(p.StateDir) != nil { // root would refuse one that a user made
		return
	}
	_ = files.Replace(filepath.Join(p.StateDir, fmt.Sprintf(stuckFormat, pid, stuck.Start, proc.BootID())), nil)
}

// recordedStuck returns the pid of a recorded probe that still lives, and drops other records.
func (p Prober) recordedStuck() int {
	entries, _ := os.ReadDir(p.StateDir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), stuckPrefix) {
			continue
		}
		var id proc.ID
		var boot string
		if _, err := fmt.Sscanf(entry.Name(), stuckFormat, &id.PID, &id.Start, &boot); err == nil && boot == proc.BootID() && id.Alive() {
			return id.PID
		}
		_ = os.Remove(filepath.Join(p.StateDir, entry.Name()))
	}
	return 0
}

// stuckChild returns the pid of a probe of our own that was killed and lives on.
func (p Prober) stuckChild() int {
	var info unix.Siginfo
	if errors.Is(unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil), unix.ECHILD) {
		return 0 // no child at all, which spares reading /proc
	}
	self := os.Getpid()
	for _, child := range proc.All() {
		if child.Parent == self && p.isProbe(child.Name) && killed(child.PID) {
			return child.PID
		}
	}
	return 0
}

// isProbe compares by prefix, since the kernel cuts a process's name to 15 bytes.
func (p Prober) isProbe(name string) bool {
	smi := cmp.Or(string(p.Config.NvidiaSMI), "nvidia-smi")
	return strings.HasPrefix(filepath.Base(p.Helper), name) || strings.HasPrefix(filepath.Base(smi), name)
}

// killed reports whether SIGKILL is pending for a process.
func killed(pid int) bool {
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	_, line, _ := strings.Cut(string(status), "\nShdPnd:")
	var pending uint64
	_, _ = fmt.Sscanf(line, "%x", &pending)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}
