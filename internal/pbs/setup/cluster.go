package setup

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// Cluster asks the server for every host's GPUs and for the jobs that wait for some.
func Cluster(ctx context.Context, c client.Conf, cfg config.Config) (status.Cluster, error) {
	r := place.Resources(cfg.Resource)
	vnodes, err := c.Vnodes(ctx)
	if err != nil {
		return status.Cluster{}, err
	}
	if c.Dialect == client.TORQUE {
		return torqueCluster(ctx, c, vnodes)
	}
	jobs, err := gpuJobs(ctx, c, r, "-s", "QWB")
	return status.Cluster{Hosts: hostsOf(vnodes, r), Waiting: waitersOf(jobs, r)}, err
}

// gpuJobs lists the jobs that ask for GPUs or a share. options are further ones for qselect.
func gpuJobs(ctx context.Context, c client.Conf, r place.Resources, options ...string) (client.Records, error) {
	ids, err := c.Call(ctx, "qselect", append(options, "-l", r.Count()+".gt.0")...)
	if err != nil {
		return nil, err
	}
	shares, _ := c.Call(ctx, "qselect", append(options, "-l", r.Share()+".gt.0")...) // an earlier set-up has not defined it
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

func waitersOf(jobs client.Records, r place.Resources) []status.Waiter {
	waiters := []status.Waiter{}
	for _, job := range jobs {
		if strings.HasPrefix(job.Values["array_state_count"], "Queued:0 ") {
			continue
		}
		waiters = append(waiters, waiterOf(job, max(client.Number(job.Values["Resource_List."+r.Count()]), 1)))
	}
	return waiters
}

func waiterOf(job client.Record, count int) status.Waiter {
	holder := status.Holder{Job: job.Name, JobName: job.Values["Job_Name"], User: job.Owner(), Since: job.Time("qtime")}
	return status.Waiter{Holder: holder, Count: count}
}
