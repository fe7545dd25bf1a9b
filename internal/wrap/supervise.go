package wrap

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/node"
)

// runAsChild runs the command as a child, tests its GPUs afterwards if asked to, and ends as it ended.
func (w Wrapper) runAsChild(ctx context.Context, path string, args, environ []string, grant Grant, gates []int, pipe *os.File) error {
	status, err := w.supervise(path, args, environ, func(pid int) {
		w.keep(ctx, pid, gates, pipe, grant)
		for _, fd := range gates {
			_ = unix.Close(fd) // the test must not inherit them
		}
	})
	if err != nil {
		return err
	}
	if w.Check {
		check := w.newCheck()
		checkUntilSignal(ctx, check, grant, node.After)
		w.conclude(ctx, check, grant.cards)
	}
	claim.CloseAll(grant.Gates)
	if w.detached != nil && status.Signaled() { // its status has yet to be stored
		return &Exit{Status: 128 + int(status.Signal())}
	}
	return endLike(status)
}

// RunAsInit is for a container's first process, which the kernel shields from signals and gives every orphan,
// the keeper among them. A command in that place would not end when told to, and might wait for the keeper.
// So qwrap stays there, and runs again as its own child.
func (w Wrapper) RunAsInit(args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	status, err := w.supervise(self, args, w.Environ, func(int) {})
	return cmp.Or(err, endLike(status))
}

// supervise runs a program as a child, passes signals on to it, and returns how it ended.
// The two stay in one process group, so the terminal and a scheduler signal both.
func (w Wrapper) supervise(path string, args, environ []string, started func(pid int)) (syscall.WaitStatus, error) {
	restoreSignals(syscall.SIGCHLD)
	signals := notify(syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGXCPU)
	var pid int
	err := start(path, args, func(path string, args []string) (err error) {
		pid, err = syscall.ForkExec(path, args, &syscall.ProcAttr{Env: environ, Files: []uintptr{0, 1, 2}})
		return err
	})
	if err != nil {
		return 0, err
	}
	started(pid)
	ended := make(chan syscall.WaitStatus)
	go func() {
		for {
			var status syscall.WaitStatus
			if child, err := syscall.Wait4(-1, &status, 0, nil); child == pid || errors.Is(err, syscall.ECHILD) {
				ended <- status
				return
			}
		}
	}()
	for inJob := w.job() != nil; ; {
		select {
		case sig := <-signals:
			if !sentToGroup(sig, inJob) {
				_ = syscall.Kill(pid, sig.(syscall.Signal))
			}
		case status := <-ended:
			return status, nil
		}
	}
}

// sentToGroup reports whether the command has most likely had this signal already.
func sentToGroup(sig os.Signal, inJob bool) bool {
	switch sig {
	case syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGXCPU:
		return inJob
	case syscall.SIGINT, syscall.SIGQUIT:
		terminal, err := os.Open("/dev/tty")
		if err != nil {
			return false
		}
		defer terminal.Close()
		group, err := unix.IoctlGetUint32(int(terminal.Fd()), unix.TIOCGPGRP)
		return err == nil && int(group) == syscall.Getpgrp()
	}
	return false
}

// endLike ends with a child's status. A Go program cannot die of every signal, but a shell can.
func endLike(status syscall.WaitStatus) error {
	if !status.Signaled() {
		return &Exit{Status: status.ExitStatus()}
	}
	sig := int(status.Signal())
	_ = syscall.Exec("/bin/sh", []string{"sh", "-c", "ulimit -c 0; kill -" + strconv.Itoa(sig) + " $$; exit " + strconv.Itoa(128+sig)}, nil)
	return &Exit{Status: 128 + sig}
}
