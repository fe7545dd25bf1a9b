package setup

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// Cluster asks the server for every host's GPUs and for the jobs that wait for some.
func Cluster(ctx context.Context, c client.Conf, cfg config.Config) (status.Cluster, error) {
	r := client.Resources(cfg.Resource)
	vnodes, err := c.Vnodes(ctx)
	if err != nil {
		return status.Cluster{}, err
	}
	ids, err := c.Call(ctx, "qselect", "-s", "QWB", "-l", r.Count()+".gt.0")
	if err != nil {
		return status.Cluster{}, err
	}
	jobs, err := c.Jobs(ctx, strings.Fields(ids)...)
	return status.Cluster{Hosts: hostsOf(vnodes, r), Waiting: waitersOf(jobs, r)}, err
}

// hostsOf joins each host's vnodes, and leaves out hosts that have nothing to do with GPUs.
func hostsOf(vnodes client.Records, r client.Resources) []status.Host {
	type facts struct {
		digest, state string
		gpus          bool
	}
	byName := map[string]facts{}
	for _, v := range vnodes {
		name := install.ShortHost(cmp.Or(v.Available("host"), v.Values["Mom"], v.Name))
		f, gpus := byName[name], client.Number(v.Available(r.Count())) > 0
		f.digest, f.gpus = cmp.Or(f.digest, v.Available(r.State())), f.gpus || gpus
		for _, state := range client.Items(v.Values["state"]) {
			if slices.Contains([]string{"down", "offline", "state-unknown"}, state) && (gpus || v.Available(r.State()) != "") {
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

func waitersOf(jobs client.Records, r client.Resources) []status.Waiter {
	waiters := []status.Waiter{}
	for _, job := range jobs {
		if strings.HasPrefix(job.Values["array_state_count"], "Queued:0 ") {
			continue
		}
		since, _ := time.ParseInLocation(time.ANSIC, job.Values["qtime"], time.Local)
		waiters = append(waiters, status.Waiter{
			Holder: status.Holder{Job: job.Name, JobName: job.Values["Job_Name"], User: job.Owner(), Since: since},
			Count:  client.Number(job.Values["Resource_List."+r.Count()]),
		})
	}
	return waiters
}
