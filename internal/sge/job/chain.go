package job

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// chainTimeout is far above what a prolog takes. Grid Engine itself would wait for ever.
const chainTimeout = time.Hour

// siteError is the failure of the site's own prolog or epilog, whose verdict stands.
type siteError struct{ *run.ExitError }

// runChained runs the queue's earlier command as the shepherd would: as the user before
// its "@", or else as the job's owner, with the job's variables, directory and log.
func (j *jobHook) runChained(ctx context.Context, ownerUID int) error {
	if len(j.line.Old) == 0 || j.line.Relation == client.Replaced {
		return nil
	}
	path, user := j.line.Old[0], strconv.Itoa(ownerUID)
	if before, after, found := strings.Cut(path, "@"); found && !strings.Contains(before, "/") {
		user, path = before, after
	}
	account, err := proc.FindAccount(user)
	if err != nil {
		return err
	}
	variables, err := j.spool.environment(j.record.Dialect)
	if err != nil {
		return err
	}
	execd := proc.Environ(j.shepherd.PID)
	if account.UID == ownerUID {
		variables = append(execd, variables...)
	} else {
		variables = append(forAnotherUser(variables, execd), j.trustedVariables()...)
	}
	for name, link := range map[string]string{"STDOUT": "fd/1", "STDERR": "fd/2", "CWD": "cwd"} {
		if target, err := os.Readlink("/proc/self/" + link); err == nil {
			variables = append(variables, "SGE_"+name+"_PATH="+target)
		}
	}
	err = run.AsExecvp(path, j.line.Old[1:], func(path string, args []string) error {
		_, err := run.Command{
			Path: path, Args: args, Env: variables, As: account.Credential(),
			Stdout: os.Stdout, Stderr: os.Stderr, Timeout: chainTimeout,
		}.Output(ctx)
		return err
	})
	if exit, ok := errors.AsType[*run.ExitError](err); ok {
		return siteError{exit}
	}
	if err != nil {
		return fmt.Errorf("the site's own hook: %w", err)
	}
	return nil
}
