package waiting

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/why"
)

// holdList is the jobs that have one kind of hold.
type holdList struct {
	letter, who string
	jobs        []client.Listed
}

// Why answers for a job that is given by its number or its name, or for the tasks after a dot.
func (j *Jobs) Why(ctx context.Context, hosts []status.Host, complexes client.Complexes, typed string) (why.Report, error) {
	j.done.Wait()
	if j.err != nil {
		return why.Report{}, j.err
	}
	id, isAsked, err := find(j.listed, typed)
	if err != nil {
		return why.Report{}, err
	}
	f := j.facts(hosts, complexes, id)
	if i := slices.IndexFunc(f.waiting, isAsked); i >= 0 {
		j.askAbout(ctx, f, f.waiting[i])
		if err := j.gather(ctx, f); err != nil {
			return why.Report{}, err
		}
	}
	c := f.cluster()
	report := c.Report(func(i int) bool { return isAsked(f.waiting[i]) })
	report.ID = id
	for i, job := range f.running {
		if isAsked(job) {
			c.Running[i].ID = shownID(job)
			report.Running = append(report.Running, c.Running[i])
		}
	}
	return report, nil
}

// find returns a job's number, and a test for the rows of qstat that are meant.
func find(listed []client.Listed, typed string) (id string, isAsked func(client.Listed) bool, err error) {
	id, tasks, _ := strings.Cut(typed, ".")
	if strings.Trim(id, "0123456789") != "" { // no name begins with a digit
		var ids []string
		for _, job := range listed {
			if job.Name == typed {
				ids = append(ids, job.ID)
			}
		}
		ids = slices.Compact(slices.Sorted(slices.Values(ids)))
		if len(ids) > 1 {
			return "", nil, fmt.Errorf("the jobs %s have that name; give one of these numbers", text.SomeOf(ids))
		}
		id, tasks = strings.Join(ids, ""), ""
	}
	isAsked = func(job client.Listed) bool {
		return job.ID == id && (tasks == "" || parseTasks(job.Tasks).has(parseTasks(tasks).first()))
	}
	switch {
	case slices.ContainsFunc(listed, isAsked):
		return id, isAsked, nil
	case slices.ContainsFunc(listed, func(job client.Listed) bool { return job.ID == id }):
		return "", nil, fmt.Errorf("job %s has no task %s that waits or runs; try gpulease why %[1]s", id, tasks)
	}
	return "", nil, fmt.Errorf("no job %s waits or runs; qstat -u '*' lists those that do, and qacct -j those that have ended", typed)
}

// askAbout makes the calls that are worth their time for a single job.
func (j *Jobs) askAbout(ctx context.Context, f *facts, job client.Listed) {
	ctx, cancel := context.WithTimeout(ctx, 2*extrasTime)
	defer cancel()
	if slices.ContainsFunc(f.waiting, func(row client.Listed) bool { return row.ID == job.ID && strings.Contains(row.State, "h") }) {
		f.holds = []holdList{{letter: "s", who: "by a manager"}, {letter: "o", who: "by an operator"}, {letter: "u", who: "by a user hold"}}
		for i := range f.holds {
			f.holds[i].jobs, _ = j.client.Jobs(ctx, "-s", "h"+f.holds[i].letter)
		}
	}
	options := []string{"-U", job.Owner}
	if job.Parallel.Name != "" {
		options = append(options, "-pe", job.Parallel.Name)
	}
	if instances, err := j.client.Words(ctx, "qselect", options...); err == nil {
		f.selected = map[string]bool{}
		for _, instance := range instances {
			f.selected[instance] = true
		}
	}
	// This changes nothing, but only the job's owner and managers may ask.
	out, _ := j.client.Run(ctx, "qalter", "-w", "p", job.ID)
	f.remark = parseVerification(string(out), f.names)
}

// parseVerification reads lines such as: Job 9 (-l gpu=1) cannot run at host "node1" because it offers only hl:mem_free=22G.
func parseVerification(out string, n client.Names) why.Remark {
	const shown = 3
	if !strings.Contains(out, "no suitable queues") {
		return why.Remark{}
	}
	var causes, gpuCauses []string
	onlyQuotas := true
	for line := range strings.Lines(out) {
		_, cause, found := strings.Cut(strings.TrimSpace(line), "cannot run ")
		if !found || strings.Contains(cause, "hard queue list") {
			continue
		}
		cause = "it cannot run " + cause
		if strings.Contains(cause, ":"+n.GPU) || strings.Contains(cause, `"`+ownQuota(n)+"/") {
			gpuCauses, onlyQuotas = append(gpuCauses, cause), false
			continue
		}
		causes, onlyQuotas = append(causes, cause), onlyQuotas && strings.Contains(cause, "exceeds limit")
	}
	if len(causes) == 0 {
		causes = gpuCauses
	}
	causes = slices.Compact(causes)
	remark := why.Remark{Text: strings.Join(causes[:min(shown, len(causes))], "; ")}
	if len(causes) > shown {
		remark.Text += "; and " + strconv.Itoa(len(causes)-shown) + " more"
	}
	if onlyQuotas && len(causes) > 0 {
		remark.Kind = why.Quota
	}
	return remark
}
