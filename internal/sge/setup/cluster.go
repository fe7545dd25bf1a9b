package setup

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/waiting"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/why"
)

// Cluster describes every GPU host and the waiting GPU jobs.
func Cluster(ctx context.Context, c client.Client, cfg config.Config) (status.Cluster, error) {
	jobs := waiting.List(ctx, c, cfg)
	hosts, complexes, err := readGPUHosts(ctx, c, cfg)
	if err != nil {
		return status.Cluster{}, err
	}
	waiters, err := jobs.Waiters(ctx, hosts, complexes)
	return status.Cluster{Hosts: hosts, Waiting: waiters}, err
}

// Why says why a job waits.
func Why(ctx context.Context, c client.Client, cfg config.Config, job string) (why.Report, error) {
	jobs := waiting.List(ctx, c, cfg)
	hosts, complexes, err := readGPUHosts(ctx, c, cfg)
	if err != nil {
		return why.Report{}, err
	}
	return jobs.Why(ctx, hosts, complexes, job)
}

func readGPUHosts(ctx context.Context, c client.Client, cfg config.Config) ([]status.Host, client.Complexes, error) {
	n := client.ComplexNames(cfg.Resource)
	all, err := c.Complexes(ctx)
	if err != nil {
		return nil, nil, err
	}
	if all.Find(n.State) == nil {
		return nil, nil, fmt.Errorf("there is no complex %s; run gpulease setup sge", n.State)
	}
	global, err := c.Show(ctx, "-sconf", "global")
	if err != nil {
		return nil, nil, err
	}
	loads, err := readLoads(ctx, c, n, all)
	if err != nil {
		return nil, nil, err
	}
	return gpuHosts(loads, n, reportTime(global.Get("load_report_time")), time.Now()), all, nil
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

// countGPUs is how many GPUs a listed job asks for.
func countGPUs(job client.Listed, cfg config.Config, resource client.ComplexEntry) int {
	return job.Request(cfg, resource).Count
}
