package wrap

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

const (
	worstNice = 19
	// firstGate is above the descriptors that scripts redirect, and below the 64 at which
	// the kernel stops a threaded process for milliseconds to grow its table.
	firstGate = 40
)

// launch becomes the command, so that its terminal, signals and status need no passing on.
// The command inherits the gates, and a keeper holds them too in case it closes them.
func (w Wrapper) launch(ctx context.Context, path string, grant Grant) error {
	runtime.LockOSThread() // the nice value and the signal mask belong to a thread
	args := w.arguments(grant.Assignment)
	environ := grant.Assignment.Variables(w.Tree,
		claim.Variable+"="+string(grant.claim.Ticket)+"/"+w.job().id(), withinVariable+"="+ledger.List(grant.within).String(),
	).Apply(w.commandEnviron(grant.Assignment))
	proc.LowerPriority(0, grant.Assignment.Nice)
	// The keeper sees from the end of this pipe that the last process with the gates has ended.
	watched, held, err := os.Pipe()
	if err != nil {
		return err
	}
	grant.Gates = append(grant.Gates, held)
	defer runtime.KeepAlive(grant.Gates)
	var gates []int
	for _, gate := range grant.Gates {
		fd, err := inherit(gate)
		if err != nil {
			return err
		}
		gates = append(gates, fd)
	}
	if w.Check || w.detached != nil {
		return w.runAsChild(ctx, path, args, environ, grant, gates, watched)
	}
	w.keep(ctx, os.Getpid(), gates, watched, grant)
	return Exec(path, args, environ)
}

// inherit returns a copy of a gate that programs inherit.
func inherit(gate *os.File) (int, error) {
	fd, err := unix.FcntlInt(gate.Fd(), unix.F_DUPFD, firstGate)
	if err != nil { // the limit on open files is that low
		fd, err = unix.FcntlInt(gate.Fd(), unix.F_DUPFD, 3)
	}
	return fd, os.NewSyscallError("pass a gate on", err)
}

// findCommand searches as a shell does.
func findCommand(name string) (string, error) {
	path, err := exec.LookPath(name)
	switch {
	case err == nil || errors.Is(err, exec.ErrDot):
		return path, nil
	case errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist):
		return "", exit(statusNotFound, "%s: command not found", name)
	}
	return "", exit(statusCannot, "%s cannot be run: %w", name, errors.Unwrap(err))
}

// Exec replaces this process with a program, which inherits what this process did.
func Exec(path string, args, environ []string) error {
	runtime.LockOSThread()
	restoreSignals(0)
	return start(path, args, func(path string, args []string) error { return syscall.Exec(path, args, environ) })
}

// start hands a script without a #! line to the shell, as execvp does.
func start(path string, args []string, how func(path string, args []string) error) error {
	err := run.AsExecvp(path, args[1:], func(program string, rest []string) error {
		if program != path {
			return how(program, append([]string{"sh"}, rest...))
		}
		return how(path, args)
	})
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return exit(statusNotFound, "%s cannot be run: it or its interpreter is missing; check its #! line, also for a DOS line end", path)
	}
	return exit(statusCannot, "%s cannot be run: %w", path, err)
}

// arguments is the command with its placeholders filled in.
func (w Wrapper) arguments(a ledger.Assignment) []string {
	if w.Literal || len(a.Visible) == 0 {
		return w.Command
	}
	return fill(w.Command, a)
}

// commandEnviron is the environment with the NAME=VALUE words, which no other program gets.
func (w Wrapper) commandEnviron(a ledger.Assignment) []string {
	w.Command = append([]string{"env"}, w.Variables...)
	environ := w.Environ
	for _, variable := range w.arguments(a)[1:] {
		name, _, _ := strings.Cut(variable, "=")
		environ = append(slices.DeleteFunc(slices.Clone(environ), func(old string) bool { return strings.HasPrefix(old, name+"=") }), variable)
	}
	return environ
}

// fill replaces {gpu}, {gpus} and {uuids}. CUDA numbers the visible devices from 0, whichever they are.
// ${gpu} is a shell's variable, and stays.
func fill(command []string, a ledger.Assignment) []string {
	replacer := strings.NewReplacer("${gpu}", "${gpu}", "${gpus}", "${gpus}", "${uuids}", "${uuids}",
		"{gpu}", "0", "{gpus}", ledger.Counting(len(a.Visible)).String(), "{uuids}", a.ContainerNames().String())
	filled := slices.Clone(command)
	for i := 1; i < len(filled); i++ {
		filled[i] = replacer.Replace(filled[i])
	}
	return filled
}
