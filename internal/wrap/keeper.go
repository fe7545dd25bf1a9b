package wrap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

const (
	keeperOrders = "%d,%d,%d,%d,%t"
	keeperPoll   = 25 * time.Millisecond // before Linux 5.3, which has no pidfd
	// nameGrace is how long a job keeps its name after its command. A job that ends
	// within it is accounted under the name of its GPU.
	nameGrace = 5 * time.Second
)

// keep goes on without a keeper where none can be started.
func (w Wrapper) keep(ctx context.Context, pid int, gates []int, pipe *os.File, grant Grant) {
	defer pipe.Close()
	if err := w.startKeeper(ctx, pid, gates, pipe, grant); err != nil {
		w.warn("the claim ends early if the command closes its descriptors, since no keeper could be started: %v", err)
	}
}

// startKeeper starts a process that holds the gates until the command ends. A shell starts
// it and ends, so that it is no child for the command to wait for. It ignores signals from its start.
// The last of gates is the end of pipe that the command inherits.
func (w Wrapper) startKeeper(ctx context.Context, pid int, gates []int, pipe *os.File, grant Grant) error {
	const script = `trap '' HUP INT QUIT TERM USR1 USR2 TSTP; "$@" &`
	self, err := os.Executable()
	command, statErr := proc.Stat(pid)
	qwrap, ownErr := proc.Stat(os.Getpid()) // the same, unless it checks the GPUs afterwards
	null, nullErr := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	own, bindErr := w.Gates.Bind(claim.KeeperGate())
	usageGate, usageErr := w.Gates.Bind(claim.UsageGate(grant.claim.Ticket))
	if err := errors.Join(err, statErr, ownErr, nullErr, bindErr, usageErr); err != nil {
		return err
	}
	defer null.Close()
	defer own.Close()
	defer usageGate.Close()
	orders := fmt.Sprintf(keeperOrders, pid, command.Start, qwrap.PID, qwrap.Start, grant.named && !w.job().Whole)
	args := []string{"-c", script, "sh", self, claim.KeeperFlag, orders}
	for _, fd := range gates[:len(gates)-1] {
		args = append(args, strconv.Itoa(fd))
	}
	for _, file := range []*os.File{pipe, own, usageGate} {
		fd, err := inherit(file)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		args = append(args, strconv.Itoa(fd))
	}
	duties, err := json.Marshal(w.duties(grant))
	if err != nil {
		return err
	}
	_, err = run.Command{
		Path: "/bin/sh", Args: args, Env: append(slices.Clip(w.Environ), "GOMAXPROCS=1", dutiesVariable+"="+string(duties)), Dir: "/",
		Stdout: null, Stderr: os.Stderr, Timeout: time.Minute,
	}.Output(ctx)
	return err
}

// Keep is the keeper. args are those after KeeperFlag. Of w it needs neither Node nor Options.
func (w Wrapper) Keep(ctx context.Context, args []string) error {
	var command, qwrap proc.ID
	var rename bool
	_, err := fmt.Sscanf(strings.Join(args, " "), keeperOrders, &command.PID, &command.Start, &qwrap.PID, &qwrap.Start, &rename)
	if err != nil {
		return exit(StatusUsage, "%s is for qwrap's own use", claim.KeeperFlag)
	}
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGPIPE, unix.SIGTTOU)
	_, _ = unix.Setsid()
	gates, pipe := adopt(args[1:])
	errorStream := followErrors(command.PID)
	w.Log = &Log{Out: errorStream}
	watcher := &watcher{Wrapper: w}
	hasDuties := json.Unmarshal([]byte(w.getenv(dutiesVariable)), &watcher.duties) == nil // not from an earlier release
	for _, gate := range gates {
		claim.Serve(gate, claim.Answers{Number: func() (int, bool) { return proc.WithSocket(gate.Name()), true }, Details: watcher.details})
	}
	var usageGate []*os.File
	if hasDuties {
		gates, usageGate = gates[:len(gates)-1], gates[len(gates)-1:]
		watcher.start(ctx, gates[0].Name())
	}
	await(command)
	errorStream.release()
	await(qwrap)
	if !hasEnded(pipe, 0) { // a process that the command has started holds on
		claim.CloseAll(gates[len(gates)-1:])
		hasEnded(pipe, -1)
	}
	watcher.end()
	claim.CloseAll(gates)
	watcher.finish(ctx)
	claim.CloseAll(usageGate)
	if !rename {
		return nil
	}
	w.Node, err = node.Open()
	if err != nil {
		return err
	}
	return w.dropName(ctx)
}

// adopt opens the named descriptors: a pipe, and the gates, each named by its inode, with the claim's first and the keeper's own last.
// It closes the others, such as a pipe whose reader waits for the command to close it.
// A qwrap of an earlier release passes no pipe, for which it returns -1.
func adopt(numbers []string) (gates []*os.File, pipe int) {
	for _, fd := range proc.Inherited() {
		if slices.Contains(numbers, strconv.Itoa(fd)) {
			unix.CloseOnExec(fd) // or a hung probe, or the site's mail program, would hold the GPUs
		} else {
			_ = unix.Close(fd)
		}
	}
	pipe = -1
	for _, number := range numbers {
		var info unix.Stat_t
		switch fd, _ := strconv.Atoi(number); {
		case fd <= 2 || unix.Fstat(fd, &info) != nil:
		case info.Mode&unix.S_IFMT == unix.S_IFIFO:
			pipe = fd
		default:
			gates = append(gates, os.NewFile(uintptr(fd), strconv.FormatUint(info.Ino, 10)))
		}
	}
	return gates, pipe
}

// hasEnded waits for up to a number of milliseconds, or for ever if that is -1, until a pipe has no writer.
func hasEnded(pipe, limit int) bool {
	for pipe >= 0 {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(pipe)}}, limit)
		if !errors.Is(err, unix.EINTR) {
			return ready > 0 || err != nil
		}
	}
	return true
}

// await returns when a process has ended.
func await(process proc.ID) {
	// The descriptor is opened first, so that it is known to be of this very process.
	fd, err := unix.PidfdOpen(process.PID, 0)
	for process.Alive() {
		if err != nil {
			time.Sleep(keeperPoll)
		} else if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1); ready > 0 {
			return
		}
	}
}

// dropName takes a GPU out of the name of a job that goes on without it.
func (w Wrapper) dropName(ctx context.Context) error {
	s := &search{Wrapper: w, job: w.job()}
	if s.job == nil {
		return nil
	}
	// One keeper will do for a job that runs many short commands.
	turn, err := w.Gates.Bind(claim.RenameLock(s.job.ID))
	if err != nil {
		return err
	}
	time.Sleep(nameGrace)
	_ = turn.Close()
	p, err := s.Probe(ctx, probe.Occupancy)
	if err != nil {
		return err
	}
	s.cards = p.GPUs
	defer s.job.lock()()
	_, err = s.rename(ctx)
	return err
}
