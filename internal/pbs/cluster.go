package pbs

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// Cluster asks the server for every host's GPUs and for the jobs that wait for some.
func (c Conf) Cluster(ctx context.Context, cfg config.Config) (status.Cluster, error) {
	r := resources(cfg.Resource)
	vnodes, err := c.vnodes(ctx)
	if err != nil {
		return status.Cluster{}, err
	}
	ids, err := c.call(ctx, "qselect", "-s", "QWB", "-l", r.count()+".gt.0")
	if err != nil {
		return status.Cluster{}, err
	}
	jobs, err := c.jobs(ctx, strings.Fields(ids)...)
	return status.Cluster{Hosts: hostsOf(vnodes, r), Waiting: waitersOf(jobs, r)}, err
}

// hostsOf joins each host's vnodes, and leaves out hosts that have nothing to do with GPUs.
func hostsOf(vnodes records, r resources) []status.Host {
	type facts struct {
		digest, state string
		gpus          bool
	}
	byName := map[string]facts{}
	for _, v := range vnodes {
		name := install.ShortHost(cmp.Or(v.available("host"), v.values["Mom"], v.name))
		f, gpus := byName[name], number(v.available(r.count())) > 0
		f.digest, f.gpus = cmp.Or(f.digest, v.available(r.state())), f.gpus || gpus
		for _, state := range items(v.values["state"]) {
			if slices.Contains([]string{"down", "offline", "state-unknown"}, state) && (gpus || v.available(r.state()) != "") {
				f.state = cmp.Or(f.state, state)
			}
		}
		byName[name] = f
	}
	hosts := []status.Host{}
	for name, f := range byName {
		host := status.Host{Name: name, GPUs: []status.Brief{}}
		if f.digest != "" {
			host = status.ParseDigest(name, f.digest)
		} else if f.gpus {
			host.Problem = "it has never reported its GPUs; run gpulease doctor there"
		}
		if host.Problem == "" && len(host.GPUs) == 0 {
			continue
		}
		if f.state != "" {
			host.Problem = "PBS has it as " + f.state
		}
		hosts = append(hosts, host)
	}
	slices.SortFunc(hosts, func(a, b status.Host) int { return strings.Compare(a.Name, b.Name) })
	return hosts
}

func waitersOf(jobs records, r resources) []status.Waiter {
	waiters := []status.Waiter{}
	for _, job := range jobs {
		if strings.HasPrefix(job.values["array_state_count"], "Queued:0 ") {
			continue
		}
		since, _ := time.ParseInLocation(time.ANSIC, job.values["qtime"], time.Local)
		waiters = append(waiters, status.Waiter{
			Holder: status.Holder{Job: job.name, JobName: job.values["Job_Name"], User: job.owner(), Since: since},
			Count:  number(job.values["Resource_List."+r.count()]),
		})
	}
	return waiters
}
