package setup

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/waiting"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/why"
)

// Cluster asks the server for every host's GPUs and for the jobs that wait for some.
func Cluster(ctx context.Context, c client.Conf, cfg config.Config) (status.Cluster, error) {
	r := place.Resources(cfg.Resource)
	hosts, jobs, err := readCluster(ctx, c, r)
	return clusterView(hosts, jobs, r), err
}

func clusterView(hosts []why.Host, jobs client.Records, r place.Resources) status.Cluster {
	view := status.Cluster{Hosts: []status.Host{}, Waiting: waiting.Cluster(hosts, jobs, r, time.Now()).Waiters()}
	for _, h := range hosts {
		view.Hosts = append(view.Hosts, h.Host)
	}
	return view
}

// Why says why a job waits.
func Why(ctx context.Context, c client.Conf, cfg config.Config, typed string) (why.Report, error) {
	asked, err := c.Jobs(ctx, typed)
	if err != nil && !client.Says(err, "illegally formed") {
		return why.Report{}, err
	}
	if len(asked) == 0 {
		return why.Report{}, fmt.Errorf("no job %s waits or runs; qstat lists those that do, and qstat -x those that have ended", typed)
	}
	r, id := place.Resources(cfg.Resource), asked[0].Name
	if asked[0].Values["job_state"] == "Q" && c.RecordOf(id) != id { // a subjob waits as its array does
		return Why(ctx, c, cfg, c.RecordOf(id))
	}
	hosts, jobs, err := readCluster(ctx, c, r)
	if jobs.Find(id).Values == nil {
		jobs = append(jobs, asked[0])
	}
	cluster := waiting.Cluster(hosts, jobs, r, time.Now())
	report := cluster.Report(func(i int) bool { return cluster.Waiting[i].ID == id })
	report.ID, report.Running = id, slices.DeleteFunc(cluster.Running, func(run why.Run) bool { return run.ID != id })
	if len(report.Running)+len(report.Waiting) == 0 {
		report.State = "has started or ended"
	}
	return report, err
}

func readCluster(ctx context.Context, c client.Conf, r place.Resources) ([]why.Host, client.Records, error) {
	vnodes, err := c.Vnodes(ctx)
	if err != nil {
		return nil, nil, err
	}
	if c.Dialect == client.TORQUE {
		out, err := c.Call(ctx, "qstat", "-f", "-t")
		jobs := client.ParseRecords(out)
		return torqueHosts(vnodes, jobs), jobs, err
	}
	jobs, err := gpuJobs(ctx, c, r)
	return hostsWithKinds(vnodes, r), jobs, err
}

func hostsWithKinds(vnodes client.Records, r place.Resources) (hosts []why.Host) {
	kinds := map[string]string{}
	for _, v := range vnodes {
		kinds[hostName(v)] = cmp.Or(kinds[hostName(v)], v.Available(r.Kinds()))
	}
	for _, h := range hostsOf(vnodes, r) {
		hosts = append(hosts, why.Host{Host: h, Stocks: place.ParseStocks(kinds[h.Name])})
	}
	return hosts
}

// gpuJobs lists the jobs that ask for GPUs or a share.
func gpuJobs(ctx context.Context, c client.Conf, r place.Resources) (client.Records, error) {
	ids, err := c.Call(ctx, "qselect", "-l", r.Count()+".gt.0")
	if err != nil {
		return nil, err
	}
	shares, _ := c.Call(ctx, "qselect", "-l", r.Share()+".gt.0") // an earlier set-up has not defined it
	whole := strings.Fields(ids)
	others := slices.DeleteFunc(strings.Fields(shares), func(id string) bool { return slices.Contains(whole, id) })
	return c.Jobs(ctx, append(whole, others...)...)
}

// hostName is that of the host to which a vnode belongs.
func hostName(v client.Record) string {
	return install.ShortHost(cmp.Or(v.Available("host"), v.Values["Mom"], v.Name))
}

// outOfService returns a vnode's state if it takes no jobs.
func outOfService(v client.Record) string {
	for _, state := range client.Items(v.Values["state"]) {
		if slices.Contains([]string{"down", "offline", "state-unknown"}, state) {
			return state
		}
	}
	return ""
}

// hostFacts is what a host's vnodes say together.
type hostFacts struct {
	digest  string
	offered int
	state   string // if its GPUs are out of service
}

func factsByHost(vnodes client.Records, r place.Resources) map[string]hostFacts {
	byName := map[string]hostFacts{}
	for _, v := range vnodes {
		f, count := byName[hostName(v)], client.Number(v.Available(r.Count()))
		f.digest, f.offered = cmp.Or(f.digest, v.Available(r.State())), f.offered+count
		if count > 0 || v.Available(r.State()) != "" {
			f.state = cmp.Or(f.state, outOfService(v))
		}
		byName[hostName(v)] = f
	}
	return byName
}

// hostsOf joins each host's vnodes, and leaves out hosts that have nothing to do with GPUs.
func hostsOf(vnodes client.Records, r place.Resources) []status.Host {
	hosts := []status.Host{}
	for name, f := range factsByHost(vnodes, r) {
		host := status.Host{Name: name, GPUs: []status.Brief{}}
		if f.digest != "" {
			host = status.ParseDigest(name, f.digest)
		} else if f.offered > 0 {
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
