// Package run starts other programs, always with a deadline that holds.
package run

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// SystemPath is the PATH of programs that hooks start. A job's own PATH is never used.
const SystemPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

const (
	defaultLimit = 64 << 20
	stderrLimit  = 4 << 10
	killGrace    = 200 * time.Millisecond
)

// Command is a program to run in a process group of its own.
type Command struct {
	Path    string
	Args    []string
	Env     []string // nil inherits ours
	Dir     string
	Stdin   []byte
	Timeout time.Duration
	Limit   int64 // bytes of standard output; 64 MiB if zero

	// Stdout and Stderr, when set, receive the program's output, which is then not returned.
	Stdout, Stderr io.Writer
	// As names another user to run as.
	As *syscall.Credential
}

// ExitError reports a program that ended by itself, but not with status 0.
type ExitError struct {
	Name   string
	Status int            // -1 after a signal
	Signal syscall.Signal // 0 after an exit
	Stderr string
}

func (e *ExitError) Error() string {
	msg := fmt.Sprintf("%s ended with status %d", e.Name, e.Status)
	if e.Signal != 0 {
		msg = fmt.Sprintf("%s died of signal %d (%v)", e.Name, int(e.Signal), e.Signal)
	}
	if e.Stderr != "" {
		msg += ": " + text.Plain(text.Cut(strings.Join(strings.Fields(e.Stderr), " "), 300))
	}
	return msg
}

// TimeoutError reports a program that was killed at its deadline.
type TimeoutError struct {
	Name  string
	After time.Duration
	// Stuck is the pid of a program that outlived SIGKILL, as one does inside a hung driver.
	Stuck int
}

func (e *TimeoutError) Error() string {
	return fmt.Sprintf("%s gave no answer in %v", e.Name, e.After)
}

// Output runs the command and returns its standard output, also beside an ExitError.
// At the deadline it kills the process group and returns, whether or not that worked:
// exec.CommandContext would go on waiting for a process that cannot die.
func (c Command) Output(ctx context.Context) ([]byte, error) {
	name := filepath.Base(c.Path)
	stdout := &Head{Limit: cmp.Or(c.Limit, defaultLimit), fatal: true}
	stderr := &Head{Limit: stderrLimit}
	cmd := exec.Command(c.Path, c.Args...)
	cmd.Env, cmd.Dir = c.Env, c.Dir
	cmd.Stdout, cmd.Stderr = cmp.Or[io.Writer](c.Stdout, stdout), cmp.Or[io.Writer](c.Stderr, stderr)
	if c.Stdin != nil {
		cmd.Stdin = bytes.NewReader(c.Stdin)
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Credential: c.As}
	cmd.WaitDelay = killGrace // a background child may keep the pipes open
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()

	limited, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	started := time.Now()
	select {
	case err := <-done:
		if stdout.overflowed() {
			return nil, fmt.Errorf("output of %s is %w: the limit is %d KiB", name, files.ErrTooLarge, stdout.Limit>>10)
		}
		if exit, ok := errors.AsType[*exec.ExitError](err); ok {
			failure := &ExitError{Name: name, Status: exit.ExitCode(), Stderr: string(stderr.Bytes())}
			if status := exit.Sys().(syscall.WaitStatus); status.Signaled() {
				failure.Signal = status.Signal()
			}
			return stdout.Bytes(), failure
		}
		if errors.Is(err, exec.ErrWaitDelay) {
			err = nil
		}
		return stdout.Bytes(), err
	case <-limited.Done():
	}
	timeout := &TimeoutError{Name: name, After: time.Since(started).Round(100 * time.Millisecond)}
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	select {
	case <-done:
	case <-time.After(2 * killGrace):
		timeout.Stuck = cmd.Process.Pid
	}
	return nil, timeout
}

// Find returns the first of dirs, then of SystemPath, that holds the program.
func Find(name string, dirs ...string) (string, error) {
	for _, dir := range append(dirs, filepath.SplitList(SystemPath)...) {
		if filepath.IsAbs(dir) {
			if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
				return path, nil
			}
		}
	}
	return "", fmt.Errorf("%s: %w", name, exec.ErrNotFound)
}

// AsExecvp calls start, and once more with the shell for a script that has no #! line. args leaves out the program's name.
func AsExecvp(path string, args []string, start func(path string, args []string) error) error {
	err := start(path, args)
	if errors.Is(err, syscall.ENOEXEC) {
		return start("/bin/sh", append([]string{path}, args...))
	}
	return err
}

// Head keeps the first Limit bytes, and may be used from several goroutines.
// When fatal, it fails on more, which closes the pipe.
type Head struct {
	mu    sync.Mutex
	data  []byte
	Limit int64
	fatal bool
	over  bool
}

func (c *Head) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	room := int(c.Limit) - len(c.data)
	c.data = append(c.data, p[:min(room, len(p))]...)
	if len(p) > room && c.fatal {
		c.over = true
		return 0, files.ErrTooLarge
	}
	return len(p), nil
}

// Bytes is what has been kept.
func (c *Head) Bytes() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.data
}

func (c *Head) overflowed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.over
}
