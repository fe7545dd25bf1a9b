package waiting

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/why"
)

// cluster has a Run for each of f.running, and a Job for each of f.waiting.
func (f *facts) cluster() why.Cluster {
	c := why.Cluster{Now: f.now, Complete: true}
	sites := newSites(f)
	c.Hosts = sites.hosts
	limits, ofUser, ofJob := map[string]time.Duration{}, map[string]int{}, map[string]int{}
	for _, q := range f.queues.instances {
		limits[q.name] = q.limit
	}
	resource := f.complexes.Find(f.names.GPU)
	for _, job := range f.running {
		_, host, _ := strings.Cut(job.Queue, "@")
		c.Running = append(c.Running, why.Run{
			ID: job.ID + "." + cmp.Or(job.Tasks, "1"), User: job.Owner, Host: host, Request: f.layOut(job, resource).request,
			Since: parseTime(job.Started), Limit: shorter(ownLimit(job), limits[job.Queue]), Suspended: strings.ContainsAny(job.State, "sST"),
		})
		ofUser[job.Owner]++
		ofJob[job.ID]++
	}
	for _, listed := range f.waiting {
		l := f.layOut(listed, resource)
		job := why.Job{
			ID: shownID(listed), Name: listed.Name, User: listed.Owner, Submitted: parseTime(cmp.Or(listed.Submitted, listed.TaskSubmitted)),
			Tasks: parseTasks(listed.Tasks).count(), GPUs: l.gpus, Request: l.request, Parts: l.parts, Apart: l.apart,
			Stop: f.stop(listed, ofJob[listed.ID]), SentBack: f.sentBack(listed),
		}
		if a := sites.access(listed, l); a != nil {
			job.Access, job.Limit = &a.Access, shorter(ownLimit(listed), a.limit)
		} else if job.Stop == nil {
			job.Stop = &why.Stop{Kind: why.Unexamined, Command: "gpulease why " + listed.ID}
		}
		if listed.ID == f.asked {
			job.Remark = f.remark
		}
		if f.mostJobs > 0 && ofUser[job.User] >= f.mostJobs {
			job.Remark = why.Remark{Kind: why.Quota, Text: "a user may run " + text.Count(f.mostJobs, "job") + " at a time (maxujobs)"}
		}
		c.Waiting = append(c.Waiting, job)
	}
	return c
}

func shownID(job client.Listed) string { return strings.TrimSuffix(job.ID+"."+job.Tasks, ".") }

// layout is how a job spreads over hosts.
type layout struct {
	gpus    int           // in all
	request place.Request // of one part
	parts   int
	apart   bool
	slots   int // the fewest on a host that has a part
}

func (f *facts) layOut(job client.Listed, resource client.ComplexEntry) layout {
	r, slots := job.Request(f.config, resource), max(job.Slots, 1)
	l := layout{gpus: r.Count, request: r, parts: 1, slots: slots}
	rule := f.environments[job.Parallel.Name]
	if slots == 1 || rule == "$pe_slots" {
		return l
	}
	each, _ := strconv.Atoi(rule)
	l.slots = min(max(each, 1), slots)
	job.Slots = l.slots
	if part := job.Request(f.config, resource).Count; part > 0 && part < r.Count {
		l.request.Count, l.parts, l.apart = part, r.Count/part, each > 0
	}
	return l
}

// stop is nil for a job that the scheduler tries. running is how many of its tasks run.
func (f *facts) stop(job client.Listed, running int) *why.Stop {
	d, tasks := f.details[job.ID], parseTasks(job.Tasks)
	target := job.ID
	if job.Tasks != "" && !strings.Contains(job.Tasks, ",") {
		target = shownID(job)
	}
	hold := slices.IndexFunc(f.holds, func(h holdList) bool {
		return slices.ContainsFunc(h.jobs, func(held client.Listed) bool { return held.ID == job.ID && parseTasks(held.Tasks).has(tasks.first()) })
	})
	held := strings.Contains(job.State, "h")
	switch {
	case strings.Contains(job.State, "E"):
		return &why.Stop{Kind: why.Failed, Text: errorOf(d, tasks), Command: "qmod -cj " + target}
	case held && hold >= 0 && f.holds[hold].letter != "u":
		return &why.Stop{Kind: why.Held, Text: f.holds[hold].who, Command: "ask an administrator for qrls -h " + f.holds[hold].letter + " " + target}
	case held && hold < 0 && len(job.After) > 0:
		return &why.Stop{Kind: why.Dependent, Text: "the end of " + jobList(job.After), Command: "qalter -hold_jid 0 " + job.ID}
	case held && hold < 0 && len(job.TasksAfter) > 0:
		return &why.Stop{Kind: why.Dependent, Text: "the tasks of " + jobList(job.TasksAfter), Command: "qalter -hold_jid_ad 0 " + job.ID}
	case held && strings.HasPrefix(d.Note(), client.HeldAtSubmission):
		return &why.Stop{Kind: why.Held, Text: "since its submission, when no host could serve it", Command: "qrls " + target}
	case held:
		return &why.Stop{Kind: why.Held, Command: "qrls " + target}
	case f.delayed[job.ID]:
		return &why.Stop{Kind: why.Delayed, Until: d.NotBefore(), Command: "qalter -a $(date +%m%d%H%M) " + job.ID}
	case d.TaskLimit > 0 && running >= d.TaskLimit:
		return &why.Stop{Kind: why.TaskLimit, Text: text.Count(d.TaskLimit, "task"), Command: fmt.Sprint("qalter -tc ", d.TaskLimit+1, " ", job.ID)}
	case d.Reservation > 0:
		return &why.Stop{Kind: why.InReservation, Text: strconv.Itoa(d.Reservation), Command: fmt.Sprint("qrstat -ar ", d.Reservation)}
	}
	return nil
}

func jobList(ids []string) string {
	if len(ids) == 1 {
		return "job " + ids[0]
	}
	return "jobs " + text.SomeOf(ids)
}

// errorOf prefers our own line among a failed task's. The others begin with a time and "[UID:PID]: ".
func errorOf(d client.Pending, tasks taskRanges) (found string) {
	for _, task := range d.Tasks.Items {
		for _, message := range task.Errors.Items {
			if !tasks.has(task.Number) {
				continue
			}
			if r := why.ParseRefusal(message.Text); r != nil {
				return "it was sent back by " + r.Host + ": " + r.Cause
			}
			_, line, stamped := strings.Cut(message.Text, "]: ")
			if !stamped {
				line = message.Text
			}
			found = cmp.Or(found, strings.TrimPrefix(strings.TrimSpace(line), "error: "))
		}
	}
	return found
}

// sentBack reads the prolog's note. An array has one for all its tasks, so the state must agree.
func (f *facts) sentBack(job client.Listed) *why.Refusal {
	if !strings.Contains(job.State, "R") {
		return nil
	}
	return why.ParseRefusal(f.details[job.ID].Note())
}

func parseTime(value string) time.Time {
	t, _ := time.ParseInLocation("2006-01-02T15:04:05", value, time.Local)
	return t
}

// parseSeconds reads a TIME: seconds, or [[days:]hours:]minutes:seconds, of which any may be empty.
func parseSeconds(value string) (seconds float64) {
	parts := strings.Split(value, ":")
	for i, unit := range []float64{1, 60, 3600, 86400}[:min(len(parts), 4)] {
		n, _ := strconv.ParseFloat(parts[len(parts)-1-i], 64) // it reads "infinity" too
		seconds += n * unit
	}
	return seconds
}

// asLimit is 0 for no limit.
func asLimit(seconds float64) time.Duration {
	if seconds > 0 && seconds < math.MaxInt32 {
		return time.Duration(seconds * float64(time.Second))
	}
	return 0
}

func ownLimit(job client.Listed) time.Duration {
	if i := slices.IndexFunc(job.Requests, func(r client.ListedRequest) bool { return r.Name == timeLimit }); i >= 0 {
		return asLimit(parseSeconds(job.Requests[i].Value))
	}
	return 0
}

// shorter takes 0 for no limit.
func shorter(a, b time.Duration) time.Duration {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
