package wrap

import (
	"context"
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

// KeeperFlag, as the first argument, makes qwrap a keeper.
const KeeperFlag = "--keeper"

const (
	keeperOrders = "%d,%d,%d,%d,%t"
	keeperPoll   = 25 * time.Millisecond // before Linux 5.3, which has no pidfd
	// nameGrace is how long a job keeps its name after its command. A job that ends
	// within it is accounted under the name of its GPU.
	nameGrace = 5 * time.Second
)

// keep goes on without a keeper where none can be started.
func (w Wrapper) keep(ctx context.Context, pid int, gates []int, named bool) {
	if err := w.startKeeper(ctx, pid, gates, named); err != nil {
		w.warn("the claim ends early if the command closes its descriptors, since no keeper could be started: %v", err)
	}
}

// startKeeper starts a process that holds the gates until the command ends. A shell starts
// it and ends, so that it is no child for the command to wait for, and deaf from its first moment.
func (w Wrapper) startKeeper(ctx context.Context, pid int, gates []int, named bool) error {
	const script = `trap '' HUP INT QUIT TERM USR1 USR2 TSTP; "$@" &`
	self, err := os.Executable()
	command, statErr := proc.Stat(pid)
	qwrap, ownErr := proc.Stat(os.Getpid()) // the same, unless it checks the GPUs afterwards
	null, nullErr := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	own, bindErr := w.Gates.Bind(claim.KeeperGate())
	if err = errors.Join(err, statErr, ownErr, nullErr, bindErr); err != nil {
		return err
	}
	defer null.Close()
	defer own.Close()
	ownFD, err := inherit(own)
	if err != nil {
		return err
	}
	defer unix.Close(ownFD)
	orders := fmt.Sprintf(keeperOrders, pid, command.Start, qwrap.PID, qwrap.Start, named && !w.job().Whole)
	args := []string{"-c", script, "sh", self, KeeperFlag, orders}
	for _, fd := range append(slices.Clip(gates), ownFD) {
		args = append(args, strconv.Itoa(fd))
	}
	_, err = run.Command{
		Path: "/bin/sh", Args: args, Env: append(slices.Clip(w.Environ), "GOMAXPROCS=1"), Dir: "/",
		Stdout: null, Stderr: null, Timeout: time.Minute,
	}.Output(ctx)
	return err
}

// Keep is the keeper. args are those after KeeperFlag. Of w it needs neither Node nor Options.
func (w Wrapper) Keep(ctx context.Context, args []string) error {
	var command, qwrap proc.ID
	var rename bool
	_, err := fmt.Sscanf(strings.Join(args, " "), keeperOrders, &command.PID, &command.Start, &qwrap.PID, &qwrap.Start, &rename)
	if err != nil {
		return exit(StatusUsage, "%s is for qwrap's own use", KeeperFlag)
	}
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM)
	_, _ = unix.Setsid()
	gates := adopt(args[1:])
	for _, gate := range gates {
		go attend(gate)
	}
	await(command)
	await(qwrap)
	claim.CloseAll(gates)
	if !rename {
		return nil
	}
	if w.Node, err = node.Open(); err != nil {
		return err
	}
	return w.dropName(ctx)
}

// adopt opens the gates among the inherited descriptors and closes the rest, such as a pipe
// whose reader waits for the command to close it.
func adopt(numbers []string) (gates []*os.File) {
	open, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range open {
		fd, _ := strconv.Atoi(entry.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		inherited := err == nil && fd > 2 && flags&unix.FD_CLOEXEC == 0 // unlike the runtime's own
		if inherited && !slices.Contains(numbers, entry.Name()) {
			_ = unix.Close(fd)
		}
	}
	for _, number := range numbers {
		if fd, err := strconv.Atoi(number); err == nil && fd > 2 {
			gates = append(gates, os.NewFile(uintptr(fd), "gate"))
		}
	}
	return gates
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
	turn, err := w.Gates.Bind("name/" + claim.ShortJob(s.job.ID))
	if err != nil {
		return err
	}
	time.Sleep(nameGrace)
	_ = turn.Close()
	if s.cards, err = s.Cards(ctx, probe.Occupancy); err != nil {
		return err
	}
	defer s.job.lock()()
	_, err = s.job.rename(ctx, s.devices())
	return err
}
