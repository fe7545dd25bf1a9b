// Package waiting gathers what Grid Engine knows of the jobs that wait, for package why.
// The number of its calls to the qmaster does not grow with the hosts or the jobs.
package waiting

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/why"
)

const (
	// mostDetails is of how many jobs qstat -j is asked, and mostLookups of how many lists and environments qconf is.
	mostDetails, mostLookups = 100, 32
	// extrasTime bounds the calls that only add to an answer.
	extrasTime = 5 * time.Second
)

// Jobs is a listing of every user's jobs, which may still be under way.
type Jobs struct {
	client client.Client
	config config.Config
	names  client.Names

	done   sync.WaitGroup
	listed []client.Listed
	quotas []quotaSet
	err    error
}

// List begins a listing. It is the slowest call on a full cluster, so the caller reads the hosts meanwhile.
func List(ctx context.Context, c client.Client, cfg config.Config) *Jobs {
	j := &Jobs{client: c, config: cfg, names: client.ComplexNames(cfg.Resource)}
	j.done.Go(func() {
		sets, _ := c.Show(ctx, "-srqs") // it fails where there is none
		j.quotas = parseQuotas(sets, j.names)
		var options []string
		if slices.ContainsFunc(j.quotas, quotaSet.namesProjects) {
			options = []string{"-ext"}
		}
		j.listed, j.err = c.Jobs(ctx, options...)
	})
	return j
}

// Waiters lists the jobs that wait for GPUs, each with its reason.
func (j *Jobs) Waiters(ctx context.Context, hosts []status.Host, complexes client.Complexes) ([]status.Waiter, error) {
	j.done.Wait()
	if j.err != nil {
		return nil, j.err
	}
	f := j.facts(hosts, complexes, "")
	if len(f.waiting) == 0 {
		return []status.Waiter{}, nil
	}
	err := j.gather(ctx, f)
	return f.cluster().Waiters(), err
}

// facts is all that the qmaster has said.
type facts struct {
	now       time.Time
	config    config.Config
	names     client.Names
	complexes client.Complexes
	gpuHosts  []status.Host
	running   []client.Listed
	waiting   []client.Listed // those for GPUs, and the one that is asked about

	queues       queues
	quotas       []quotaSet
	use          []quotaUse
	lists        lists
	environments map[string]string // each one's allocation_rule
	mostJobs     int               // that a user may run at once, or 0
	delayed      map[string]bool
	details      map[string]client.Pending

	// asked is the job that a user asks about, if any. The rest is known only of that.
	asked    string
	holds    []holdList
	selected map[string]bool // the queue instances that take its user and its environment; nil for all
	remark   why.Remark
}

func (j *Jobs) facts(hosts []status.Host, complexes client.Complexes, asked string) *facts {
	f := &facts{now: time.Now(), config: j.config, names: j.names, complexes: complexes, gpuHosts: hosts, quotas: j.quotas, asked: asked}
	resource := complexes.Find(j.names.GPU)
	for _, job := range j.listed {
		if job.Queue != "" {
			f.running = append(f.running, job)
		} else if job.ID == asked || job.Request(j.config, resource).Count > 0 {
			f.waiting = append(f.waiting, job)
		}
	}
	return f
}

// gather makes the remaining calls, side by side. Only the queues are needed; the others make answers more exact.
func (j *Jobs) gather(ctx context.Context, f *facts) (err error) {
	var calls sync.WaitGroup
	calls.Go(func() { f.queues, err = readQueues(ctx, j.client, f.resourceNames()) })
	extras, cancel := context.WithTimeout(ctx, extrasTime)
	defer cancel()
	calls.Go(func() { f.use = readQuotaUse(extras, j.client, f.quotas) })
	calls.Go(func() { j.lookUp(extras, f) })
	calls.Go(func() { j.readDetails(extras, f) })
	calls.Wait()
	return err
}

// lookUp reads the scheduler's limit, and the host groups, access lists and parallel environments that are named.
func (j *Jobs) lookUp(ctx context.Context, f *facts) {
	scheduler, _ := j.client.Show(ctx, "-ssconf")
	f.mostJobs, _ = strconv.Atoi(scheduler.Get("maxujobs"))
	f.lists, f.environments = lists{hosts: map[string][]string{}, users: map[string][]string{}}, map[string]string{}
	seen := map[[2]string]bool{}
	isNew := func(what, name string) bool {
		key := [2]string{what, name}
		if seen[key] || len(seen) == mostLookups || name == "" || strings.ContainsAny(name, patternMarks) {
			return false
		}
		seen[key] = true
		return true
	}
	addGroup := func(name string) {
		if strings.HasPrefix(name, "@") && isNew("group", name) {
			f.lists.readHostGroup(ctx, j.client, name)
		}
	}
	for _, job := range f.askedFirst() {
		if isNew("environment", job.Parallel.Name) {
			environment, _ := j.client.Show(ctx, "-sp", job.Parallel.Name)
			f.environments[job.Parallel.Name] = environment.Get("allocation_rule")
		}
		for _, queue := range job.Queues {
			_, host, _ := strings.Cut(queue, "@")
			addGroup(host)
		}
	}
	for _, set := range f.quotas {
		for _, r := range set {
			for _, entry := range r.filters[byHost].entries {
				addGroup(strings.TrimPrefix(entry, "!"))
			}
			for _, entry := range r.filters[byUser].entries {
				name := strings.TrimPrefix(entry, "!")
				if strings.HasPrefix(name, "@") && isNew("users", name) {
					f.lists.readUsers(ctx, j.client, name)
				}
			}
		}
	}
}

// askedFirst is the waiting jobs in the order in which they get what is bounded.
func (f *facts) askedFirst() []client.Listed {
	i := slices.IndexFunc(f.waiting, func(job client.Listed) bool { return job.ID == f.asked })
	if i < 0 {
		return f.waiting
	}
	return append([]client.Listed{f.waiting[i]}, f.waiting...)
}

// readDetails is for the jobs that have failed, been sent back or been delayed, and for arrays that have begun.
func (j *Jobs) readDetails(ctx context.Context, f *facts) {
	f.delayed, f.details = map[string]bool{}, map[string]client.Pending{}
	delayed, _ := j.client.Jobs(ctx, "-s", "ha")
	for _, job := range delayed {
		f.delayed[job.ID] = true
	}
	begun := map[string]bool{}
	for _, job := range f.running {
		begun[job.ID] = true
	}
	var ids []string
	for _, job := range f.askedFirst() {
		wanted := job.ID == f.asked || strings.ContainsAny(job.State, "ER") || f.delayed[job.ID] || begun[job.ID]
		if wanted && len(ids) < mostDetails && !slices.Contains(ids, job.ID) {
			ids = append(ids, job.ID)
		}
	}
	if len(ids) == 0 {
		return
	}
	details, _ := j.client.Pending(ctx, ids...)
	for _, d := range details {
		f.details[d.ID] = d
	}
}
