package why

import (
	"fmt"
	"io"
	"time"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// Report is what `gpulease why` prints about one job. An array can have tasks in several states.
type Report struct {
	Now     time.Time
	Running []Run
	Waiting []Job
	Answers []Answer // for Waiting
	// State is set for a job that neither waits nor runs: "has ended".
	ID, State string
}

// Report answers for those of the waiting jobs that pass a test, by their place in Waiting.
func (c Cluster) Report(asked func(int) bool) Report {
	r := Report{Now: c.Now}
	for i, answer := range c.Explain() {
		if asked(i) {
			r.Waiting, r.Answers = append(r.Waiting, c.Waiting[i]), append(r.Answers, answer)
		}
	}
	return r
}

// Print writes a paragraph for each state.
func (r Report) Print(w io.Writer) {
	line := func(format string, args ...any) { fmt.Fprintln(w, text.Plain(fmt.Sprintf(format, args...))) }
	if r.State != "" {
		line("Job %s does not wait: it %s.", r.ID, r.State)
	}
	switch {
	case len(r.Running) == 1:
		line("Job %s of %s does not wait: it %s.", r.Running[0].ID, r.Running[0].User, r.Running[0].describe(r.Now))
	case len(r.Running) > 1:
		line("%d tasks of job %s have started.", len(r.Running), r.ID)
	}
	for i, job := range r.Waiting {
		if i > 0 || len(r.Running) > 0 {
			line("")
		}
		waits := "waits"
		if !job.Submitted.IsZero() {
			waits = "has waited for " + text.Age(r.Now.Sub(job.Submitted))
		}
		a := r.Answers[i]
		line("Job %s of %s %s.", job.ID, job.User, waits)
		line("%s", a.Reason)
		if !a.LatestStart.IsZero() {
			line("By the time limits it starts at %s at the latest (in %s), unless another job overtakes it.",
				text.Moment(a.LatestStart, r.Now), text.Age(a.LatestStart.Sub(r.Now)))
		}
		line("%s", a.Advice)
	}
}

func (r Run) describe(now time.Time) string {
	switch {
	case r.Suspended:
		return "is suspended on " + r.Host
	case r.Since.IsZero():
		return "is running on " + r.Host
	}
	return "has been running on " + r.Host + " for " + text.Age(now.Sub(r.Since))
}
