package pbs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// The options by which the MoM hook and cron call the prolog.
const (
	hookOption   = "--pbs-hook"
	sensorOption = "--pbs-sensor"
)

// What a prologue's status means to the MoM.
const (
	statusOK      = 0
	statusAbort   = 1
	statusRequeue = 2
)

// Calls reports whether a command line, program included, comes from PBS.
func Calls(args []string) bool {
	return len(args) == 2 && (args[1] == hookOption || args[1] == sensorOption) || len(args) >= 4 && isJobID(args[1])
}

// Prolog serves a command line that Calls accepts, and returns the status to end with.
func Prolog(ctx context.Context, args []string) int {
	var err error
	switch args[1] {
	case hookOption:
		err = answerHook(ctx, os.Stdin, os.Stdout, os.Stderr)
	case sensorOption:
		err = sense(ctx)
	default:
		if err = classic(ctx, args, (*mom).prologue); err != nil {
			err = fmt.Errorf("job %s is not started: %w", args[1], err)
		}
	}
	report(os.Stderr, err)
	return exitStatus(err)
}

// Epilog releases a job's GPUs. Its status is that of the site's own epilogue.
func Epilog(ctx context.Context, args []string) int {
	err := classic(ctx, args, (*mom).classicEpilogue)
	if site, ok := errors.AsType[siteError](err); ok {
		return exitStatus(site)
	}
	report(os.Stderr, err)
	return statusOK
}

// siteError is the failure of a script that the site had before.
type siteError struct{ error }

// exitStatus is the one place that chooses a script's status.
func exitStatus(err error) int {
	if site, ok := errors.AsType[siteError](err); ok {
		if exit, ok := errors.AsType[*run.ExitError](site.error); ok && exit.Status > 0 {
			return exit.Status
		}
	}
	switch {
	case err == nil:
		return statusOK
	case errors.Is(err, errRequest):
		return statusAbort
	}
	return statusRequeue
}

func report(log io.Writer, err error) {
	if err != nil {
		syslog.Warn(err.Error())
		fmt.Fprintln(log, "gpulease:", text.Plain(err.Error()))
	}
}
