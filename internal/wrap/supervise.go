package wrap

import (
	"context"
	"errors"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/node"
)

// supervise runs the command as a child, tests its GPUs afterwards, and ends as it ended.
// The two stay in one process group, so the terminal and a scheduler signal both.
func (w Wrapper) supervise(ctx context.Context, path string, args, environ []string, grant Grant, gates []int) error {
	restoreSignals(syscall.SIGCHLD)
	signals := notify(syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGXCPU)
	var pid int
	err := start(path, args, func(path string, args []string) (err error) {
		pid, err = syscall.ForkExec(path, args, &syscall.ProcAttr{Env: environ, Files: []uintptr{0, 1, 2}})
		return err
	})
	if err != nil {
		return err
	}
	w.keep(ctx, pid, gates, grant.named)
	for _, fd := range gates {
		_ = unix.Close(fd) // the test must not inherit them
	}

	ended := make(chan syscall.WaitStatus)
	go func() {
		var status syscall.WaitStatus
		for _, err := syscall.Wait4(pid, &status, 0, nil); errors.Is(err, syscall.EINTR); {
			_, err = syscall.Wait4(pid, &status, 0, nil)
		}
		ended <- status
	}()
	for inJob := w.job() != nil; ; {
		select {
		case sig := <-signals:
			if !sentToGroup(sig, inJob) {
				_ = syscall.Kill(pid, sig.(syscall.Signal))
			}
		case status := <-ended:
			check := w.newCheck()
			checkUntilSignal(ctx, check, grant, node.After)
			w.conclude(ctx, check, grant.cards)
			claim.CloseAll(grant.Gates)
			return endLike(status)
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
