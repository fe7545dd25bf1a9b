// Command qwrap runs a command on GPUs of its own, with or without a scheduler.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"

	"github.com/gpulease/gpulease/internal/node"
	pbsqwrap "github.com/gpulease/gpulease/internal/pbs/qwrap"
	sgeqwrap "github.com/gpulease/gpulease/internal/sge/qwrap"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/wrap"
	"github.com/gpulease/gpulease/internal/wrap/cli"
)

func main() {
	runtime.LockOSThread() // the command inherits from one thread, which should be the first
	err := run(context.Background(), os.Args[1:], os.Environ(), os.Stdout, os.Stderr)
	if err != nil && err.Error() != "" {
		fmt.Fprintln(os.Stderr, "qwrap:", text.Plain(err.Error()))
	}
	os.Exit(wrap.Status(err))
}

func run(ctx context.Context, args, environ []string, stdout, stderr io.Writer) error {
	w := wrap.Wrapper{Environ: environ, Log: &wrap.Log{Out: stderr}, Schedulers: []wrap.Scheduler{
		sgeqwrap.Scheduler{Environ: environ},
		&pbsqwrap.Scheduler{Environ: environ},
	}}
	if len(args) > 0 && args[0] == wrap.KeeperFlag {
		return w.Keep(ctx, args[1:])
	}
	if len(args) > 0 && args[0] == sgeqwrap.StartFlag {
		return sgeqwrap.Scheduler{Environ: environ}.StartScript(args[1:])
	}
	if os.Getpid() == 1 {
		return w.RunAsInit(os.Args)
	}
	in, err := cli.Parse(args, stdout)
	switch {
	case errors.Is(err, cli.ErrDone):
		return nil
	case err != nil:
		return &wrap.Exit{Status: wrap.StatusUsage, Err: fmt.Errorf("%w (see qwrap --help)", err)}
	case in.Submit:
		return wrap.Submit(ctx, w.Schedulers, in.Flags, in.Command)
	}
	w.Options = in.Options
	w.Node, err = node.Open()
	if err != nil {
		return &wrap.Exit{Status: wrap.StatusUsage, Err: err}
	}
	if !in.Inside {
		return w.Run(ctx)
	}
	if !w.Inside() {
		return &wrap.Exit{Status: 1}
	}
	return nil
}
