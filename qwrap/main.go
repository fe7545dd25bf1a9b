// Command qwrap runs a command on GPUs of its own, with or without a scheduler.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"

	"github.com/gpulease/gpulease/internal/claim"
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
	w := wrap.Wrapper{Environ: environ, Out: stdout, Log: &wrap.Log{Out: stderr}, Schedulers: []wrap.Scheduler{
		sgeqwrap.Scheduler{Environ: environ},
		&pbsqwrap.Scheduler{Environ: environ},
	}}
	if len(args) > 0 && args[0] == claim.KeeperFlag {
		return w.Keep(ctx, args[1:])
	}
	if len(args) > 0 && args[0] == sgeqwrap.StartFlag {
		return sgeqwrap.Scheduler{Environ: environ}.StartScript(args[1:])
	}
	if os.Getpid() == 1 {
		return w.RunAsInit(os.Args)
	}
	if len(args) > 1 && args[0] == claim.DetachedFlag {
		return w.RunDetached(args[1], func(w wrap.Wrapper) error { return obey(ctx, w, args[2:]) })
	}
	return obey(ctx, w, args)
}

// obey does what a user's command line says.
func obey(ctx context.Context, w wrap.Wrapper, args []string) error {
	in, err := cli.Parse(args, w.Out)
	switch {
	case errors.Is(err, cli.ErrDone):
		return nil
	case err != nil:
		return &wrap.Exit{Status: wrap.StatusUsage, Err: fmt.Errorf("%w (see qwrap --help)", err)}
	}
	w.Options = in.Options
	w.Node, err = node.Open()
	switch {
	case err != nil:
		return &wrap.Exit{Status: wrap.StatusUsage, Err: err}
	case in.Submit:
		return w.Submit(ctx, in.Flags)
	case in.Manage != nil:
		return in.Manage(w)
	case !in.Inside:
		return w.Run(ctx)
	case !w.Inside():
		return &wrap.Exit{Status: 1}
	}
	return nil
}
