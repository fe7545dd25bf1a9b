package claim

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

const markPeriod = 30 * time.Minute

// HooksGate names the gate of MarkHooks for this period.
func HooksGate() string { return fmt.Sprint("hooks/", int64(proc.Uptime()/markPeriod)) }

// MarkHooks tells every reader that this host must have a ledger. No file could, since a container may hide
// any. The gate outlasts a periodic hook, or a sensor that dies, in a sleep process that ends after two periods.
func (g Gates) MarkHooks() error {
	gate, err := g.Bind(HooksGate())
	if errors.Is(err, ErrTaken) {
		return nil
	}
	if err != nil {
		return err
	}
	defer gate.Close()
	path, err := run.Find("sleep")
	if err != nil {
		return err
	}
	for _, fd := range proc.Inherited() {
		unix.CloseOnExec(fd) // or it could keep a scheduler's port or lock
	}
	sleep := exec.Command(path, fmt.Sprint(2*markPeriod.Seconds()))
	sleep.Env, sleep.Dir, sleep.ExtraFiles, sleep.SysProcAttr = []string{}, "/", []*os.File{gate}, &syscall.SysProcAttr{Setsid: true}
	if err := sleep.Start(); err != nil {
		return err
	}
	go func() { _ = sleep.Wait() }()
	return nil
}

// HooksRun reports whether MarkHooks was called in the last period.
func (l List) HooksRun() bool {
	for name := range l {
		if strings.HasPrefix(name, "hooks/") {
			return true
		}
	}
	return false
}
