package job

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// rename makes the job's name tell the truth about its GPUs. If that fails, the job runs all the same.
func (j *jobHook) rename(ctx context.Context, l ledger.Lease) {
	name := j.NewName(l)
	if name == "" {
		return
	}
	// The tasks of an array have one name between them, so it can only be freed of a wrong GPU.
	if len(l.GPUs) > 0 && proc.Getenv(j.spool.config(), "ja_task_id") != "0" {
		_, name = place.SplitName(name)
	}
	if strings.IndexAny(name, "0123456789") == 0 { // Grid Engine would take it for a job's number
		name = "job-" + name
	}
	if name == l.Name {
		return
	}
	if err := j.alterName(ctx, name); err != nil {
		line := text.Plain(fmt.Sprintf("the job is not renamed to %s; is this a submit host? %v", name, err))
		l.Logf(syslog.Warn, "%s", line)
		fmt.Fprintln(j.Log, "gpulease:", line)
		return
	}
	_ = j.RecordName(ctx, l, name)
}

func (j *jobHook) alterName(ctx context.Context, name string) error {
	c, err := j.client()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, alterTimeout)
	defer cancel()
	_, err = c.Run(ctx, "qalter", "-N", name, strconv.FormatInt(j.spool.Job, 10))
	return err
}
