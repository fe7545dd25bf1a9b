package setup

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/status"
)

// Cluster describes every GPU host and the waiting GPU jobs, in four calls to the qmaster.
func Cluster(ctx context.Context, c client.Client, cfg config.Config) (status.Cluster, error) {
	n := client.ComplexNames(cfg.Resource)
	all, err := c.Complexes(ctx)
	if err != nil {
		return status.Cluster{}, err
	}
	if all.Find(n.State) == nil {
		return status.Cluster{}, fmt.Errorf("there is no complex %s; run gpulease setup sge", n.State)
	}
	global, err := c.Show(ctx, "-sconf", "global")
	if err != nil {
		return status.Cluster{}, err
	}
	loads, err := readLoads(ctx, c, n, all)
	if err != nil {
		return status.Cluster{}, err
	}
	jobs, err := c.Jobs(ctx, "-s", "p")
	return status.Cluster{
		Hosts:   gpuHosts(loads, n, reportTime(global.Get("load_report_time")), time.Now()),
		Waiting: waitingJobs(jobs, cfg, all.Find(n.GPU)),
	}, err
}

// gpuHosts leaves out the hosts that neither report GPUs nor have a capacity.
func gpuHosts(loads map[string]client.Settings, n client.Names, every time.Duration, now time.Time) []status.Host {
	hosts := []status.Host{}
	for _, name := range slices.Sorted(maps.Keys(loads)) {
		r := readReport(name, loads[name], n, every, now)
		if len(r.GPUs) > 0 || r.Problem != "" && loads[name].Get(n.GPU) != "" {
			hosts = append(hosts, r.Host)
		}
	}
	return hosts
}

func waitingJobs(jobs []client.Listed, cfg config.Config, resource client.ComplexEntry) []status.Waiter {
	waiters := []status.Waiter{}
	for _, job := range jobs {
		count := countGPUs(job, cfg, resource)
		if count == 0 {
			continue
		}
		holder := status.Holder{Job: strings.TrimSuffix(job.ID+"."+job.Tasks, "."), JobName: job.Name, User: job.Owner}
		holder.Since, _ = time.ParseInLocation("2006-01-02T15:04:05", cmp.Or(job.Submitted, job.TaskSubmitted), time.Local)
		waiters = append(waiters, status.Waiter{Holder: holder, Count: count})
	}
	return waiters
}

// countGPUs is how many GPUs a listed job asks for.
func countGPUs(job client.Listed, cfg config.Config, resource client.ComplexEntry) int {
	queue := job.Queue
	if queue == "" && len(job.Queues) == 1 {
		queue = job.Queues[0]
	}
	// As if it got one host. qstat does not show whether the job's own task takes a slot.
	b := client.Booking{Master: true, Queues: []jobfile.Queue{{Name: queue, Slots: job.Slots}}}
	b.Environment.JobIsFirstTask = true
	for scope, requests := range [][]client.ListedRequest{
		jobfile.AllTasks: job.Requests, jobfile.MasterTask: job.MasterRequests, jobfile.SlaveTasks: job.SlaveRequests,
	} {
		for _, r := range requests {
			b.Requests = append(b.Requests, jobfile.Request{
				Name: r.Name, Amount: client.ParseAmount(r.Value), Consumable: int(resource.Consumption()), Scope: jobfile.Scope(scope),
			})
		}
	}
	request, _ := b.Request(cfg, func() (client.Charge, error) { return resource.ByDefault(), nil })
	return request.Count
}
