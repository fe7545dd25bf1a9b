package classic

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// What a prologue's status means to the MoM.
const (
	statusOK      = 0
	statusAbort   = 1
	statusRequeue = 2
)

// Prolog serves as the MoM's prologue, and returns the status to end with. args begins with the script's path.
func Prolog(ctx context.Context, args []string) int {
	err := runScript(ctx, args, script.prologue)
	if err != nil {
		err = fmt.Errorf("job %s is not started: %w", args[1], err)
	}
	syslog.Report(os.Stderr, err)
	return exitStatus(err)
}

// Epilog releases a job's GPUs. Its status is that of the site's own epilogue.
func Epilog(ctx context.Context, args []string) int {
	err := runScript(ctx, args, script.epilogue)
	if site, ok := errors.AsType[siteError](err); ok {
		return exitStatus(site)
	}
	syslog.Report(os.Stderr, err)
	return statusOK
}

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
	case errors.Is(err, mom.ErrRequest):
		return statusAbort
	}
	return statusRequeue
}

// siteError is the failure of a script that the site had before.
type siteError struct{ error }
