package job

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// rerunStatus is the Exit_status of a job that a hook has rejected after asking for a rerun.
const rerunStatus = "-16"

// refuse sends a job back so that it is neither held nor tried here again at once.
func refuse(ctx context.Context, m *mom.Host, e event, job hook.Job, cause error, a *answer) {
	subjob, gpus := client.IsSubjob(e["id"]), job.Request.Count > 0
	if gpus {
		a.publish(sensor.Settings(m, sensor.AfterRefusal(ctx, m, job.Request, cause, subjob && e.attempts().Repeated())))
	}
	// No offer keeps away a job that this host could never serve. The check at submission leaves few of those.
	refusal, _ := errors.AsType[*place.Refusal](cause)
	if refusal != nil && refusal.Lasting() && e.primary() && !subjob && m.RefusedBefore(job.Job, hook.Unfit) {
		cause = fmt.Errorf("%w. So the job is held; change its request with qalter, and release it with qrls", cause)
		a.add("hold")
	}
	a.explain(m, cause)
	mayRetry := gpus || !subjob // else nothing but the hold would stop it
	if mayRetry {
		a.retry(e)
	}
	// At launch, a bare rejection would delete the job. On a sister, it would tell the first host nothing.
	if e["event"] == "launch" || mayRetry && !e.primary() {
		a.add("rerun")
	}
	a.add("reject", cause.Error())
}

// retry takes this try off the job's count, and delays a job that keeps coming back.
func (a *answer) retry(e event) {
	if !client.IsSubjob(e["id"]) && e.attempts().Repeated() {
		a.add("delay", strconv.Itoa(int(mom.RetryDelay.Seconds())))
	}
	a.add("run_count", strconv.Itoa(e.attempts().RunCountWithoutThis()))
}

// explain shows the cause of a refusal in qstat -f, as alt_id. The server takes no comment from a MoM.
func (a *answer) explain(m *mom.Host, cause error) {
	line := fmt.Sprintf("gpulease: not started on %s at %s: %v", m.Vnode, time.Now().Format(time.DateTime), cause)
	a.add("reason", strings.NewReplacer(`"`, "'", `\`, "/").Replace(text.Cut(line, 900)))
}

// afterSistersRefusal runs in the first host's epilogue, since the server keeps no run_count from a sister.
func afterSistersRefusal(ctx context.Context, e event, a *answer) {
	if e["Exit_status"] != rerunStatus || !strings.Contains(e["exec_host2"], "+") || !e.hasGPUs() {
		return
	}
	a.retry(e)
	if e.cannotBeSentAway() {
		select {
		case <-time.After(mom.RetryDelay):
		case <-ctx.Done():
		}
	}
}

// abort is all that a sister hears when another host has refused the job.
func abort(ctx context.Context, m *mom.Host, e event) {
	stored, _ := m.ReadLedger(ctx)
	l := stored.Find(e["id"], e.run())
	if l == nil || e.primary() {
		return
	}
	var err error
	if len(l.Marks.Sessions) == 0 && time.Since(l.Started) < joinGrace+m.Hooks().Find(client.HookName).Alarm() {
		err = m.Cancel(ctx, *l)
	} else {
		err = m.Release(ctx, l.Job, l.Run)
	}
	if err != nil {
		e.logf("not released yet: %v", err)
	}
}
