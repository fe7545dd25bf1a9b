package why

import (
	"fmt"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// How many units a forecast may look at: for all jobs of a table, and for one that a user asks about.
const (
	tableSteps = 2_000_000
	jobSteps   = 50_000_000
)

// Waiters lists the jobs that wait for GPUs, for the cluster view.
func (c Cluster) Waiters() []status.Waiter {
	waiters := []status.Waiter{}
	for i, answer := range c.explain(tableSteps) {
		if job := c.Waiting[i]; job.GPUs > 0 {
			waiters = append(waiters, status.Waiter{
				Holder: status.Holder{Job: job.ID, JobName: job.Name, User: job.User, Since: job.Submitted},
				Count:  job.GPUs, Reason: answer.Short, LatestStart: answer.LatestStart,
			})
		}
	}
	return waiters
}

// Explain has an answer for each of the waiting jobs, in their order.
func (c Cluster) Explain() []Answer { return c.explain(jobSteps) }

func (c Cluster) explain(steps int) []Answer {
	p := newPool(c)
	answers, demands := make([]Answer, len(c.Waiting)), make([]*demand, len(c.Waiting))
	byKey, all := map[demandKey]*demand{}, []*demand{}
	for i := range c.Waiting {
		job := &c.Waiting[i]
		if job.Stop != nil && job.Stop.Kind == Unexamined {
			answers[i] = job.Stop.answer(c.Now)
			continue
		}
		key := keyOf(job)
		if byKey[key] == nil {
			byKey[key] = p.examine(job)
			all = append(all, byKey[key])
			for _, other := range all {
				byKey[key].meet(other)
			}
		}
		d := byKey[key]
		answers[i] = d.explain(job, c.Now)
		if job.Stop == nil && job.Remark.Kind < Quota && job.Request.Count > 0 && (d.state == taken || d.state == free) {
			d.queue(job)
			demands[i] = d
		}
	}
	f := forecast{p, steps} // it changes the pool, so it comes last
	for i, d := range demands {
		if d == nil {
			continue
		}
		if start := f.start(&c.Waiting[i], d); start != unknownTime && start > 0 {
			answers[i].LatestStart = c.Now.Add(start).Round(time.Second)
		}
	}
	return answers
}

// explain gives the most lasting of a job's reasons.
func (d *demand) explain(job *Job, now time.Time) Answer {
	a := d.answer
	switch stop := job.Stop; {
	case stop != nil && stop.Kind == Failed:
		a = stop.answer(now)
		if d.state == never {
			a.Short = "in error: " + d.answer.Short
		}
		return a
	case d.state == never && stop != nil && stop.Kind == Held:
		a.Short, a.Advice = "held; "+a.Short, a.Advice+" The job is also held. After a change, release it: "+stop.Command
		return a
	case d.state == never:
		return a
	case stop != nil:
		a = stop.answer(now)
	case job.Remark.Kind >= Quota:
		a = job.Remark.answer()
	case d.state == free && job.SentBack != nil:
		a = Answer{Advice: "The scheduler tries it again by itself. If this goes on, ask an administrator to run gpulease doctor there."}
	case d.state == free && job.Remark.Text != "":
		a = job.Remark.answer()
		a.Reason = d.whereFree(Open, Booked) + ". " + a.Reason
	case d.state == free && d.ahead > 0:
		a.Short = "behind " + d.whoIsAhead()
		a.Reason = fmt.Sprintf("%s, but it is behind %s, for which the scheduler may keep them.", d.whereFree(Open, Booked), d.whoIsAhead())
		a.Advice = shorterLimit
	case d.state == taken && d.ahead > 0:
		a.Short = "behind " + text.Count(d.ahead, "job") + "; " + a.Short
		a.Reason += " It is also behind " + d.whoIsAhead() + "."
	}
	return job.SentBack.before(a)
}

const shorterLimit = "A shorter time limit may let it start in between."

func (d *demand) whoIsAhead() string {
	first := "job " + d.first.ID + " of " + d.first.User
	if d.ahead == 1 {
		return first
	}
	return first + " and " + text.Count(d.ahead-1, "other")
}

// before puts a host's refusal, if there is one, in front of the present reason.
func (r *Refusal) before(a Answer) Answer {
	if r == nil {
		return a
	}
	short := "sent back by " + r.Host
	if a.Short == "" {
		a.Short = short + ": " + text.Cut(r.Cause, shortText)
	} else {
		a.Short = short + "; " + a.Short
	}
	a.Reason = strings.TrimSpace("It was " + short + ": " + sentence(r.Cause) + " " + a.Reason)
	return a
}

// shortText is how much of a scheduler's or a host's own words a table shows.
const shortText = 80

func sentence(s string) string { return strings.TrimRight(s, ". ") + "." }

func (r Remark) answer() Answer {
	a := Answer{Short: text.Cut(r.Text, shortText), Reason: "The scheduler says: " + sentence(r.Text)}
	switch r.Kind {
	case Behind:
		a.Short, a.Reason, a.Advice = "behind other jobs", "It is behind other jobs. "+a.Reason, shorterLimit
	case Quota:
		a = overQuota(r.Text)
	case NotTried:
		a.Advice = "Use another queue, or ask an administrator."
	case Other:
		a.Advice = "Wait, or change that part of its request with qalter."
	}
	return a
}

func (s Stop) answer(now time.Time) Answer {
	switch s.Kind {
	case Failed:
		a := Answer{"in error", "It is in error.", "Fix the cause, and then run: " + s.Command, time.Time{}}
		if s.Text != "" {
			a.Short, a.Reason = "in error: "+text.Cut(s.Text, shortText), "It is in error: "+sentence(s.Text)
		}
		return a
	case Held:
		held := strings.TrimSpace("held " + s.Text)
		return Answer{Short: text.Cut(held, shortText), Reason: "It is " + sentence(held), Advice: "To release it: " + s.Command}
	case Dependent:
		return Answer{Short: "depends on " + s.Text, Reason: "It depends on " + s.Text + ".", Advice: "To start without that: " + s.Command}
	case Delayed:
		when := "a later time"
		if !s.Until.IsZero() {
			when = text.Moment(s.Until, now)
		}
		return Answer{Short: "not before " + when, Reason: "It may not start before " + when + ".", Advice: "To drop that: " + s.Command}
	case TaskLimit:
		return Answer{
			Short: "at the array's limit of " + s.Text, Reason: "The array has reached its own limit of " + s.Text + " at a time.",
			Advice: "To raise that: " + s.Command,
		}
	case InReservation:
		return Answer{
			Short: "waits for reservation " + s.Text, Reason: "It waits for the start of reservation " + s.Text + ", or for room in that.",
			Advice: "To see it: " + s.Command,
		}
	}
	return Answer{Short: "see " + s.Command}
}
