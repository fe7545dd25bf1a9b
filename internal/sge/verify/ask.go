package verify

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// Ask decides on a job by what the qmaster says of the hosts. queues is the job's -q, or empty.
// It leaves alone a job that could also run where gpulease is not set up.
func (c Cluster) Ask(ctx context.Context, commands client.Client, job Job, queues string) (Verdict, error) {
	if c.Complexes.Find(c.Names.Kinds) == nil || !c.needsHosts(job) {
		return Verdict{}, nil
	}
	loads, err := commands.Loads(ctx, c.Names.Kinds, c.Names.Found)
	if err != nil {
		return Verdict{}, err
	}
	allowed, ours := allowedHosts(ctx, commands, queues, job.Hard.Get("hostname")), map[string]bool{}
	for host, values := range loads {
		if values.Get(c.Names.Kinds) != "" && (allowed == nil || allowed[install.ShortHost(host)]) {
			ours[install.ShortHost(host)] = true
			c.Hosts = append(c.Hosts, place.ParseStocks(cmp.Or(values.Get(c.Names.Found), values.Get(c.Names.Kinds))))
		}
	}
	v := c.Decide(job)
	if v.Refusal == "" && v.Hard == nil {
		return v, nil
	}
	isOther := func(host string) bool { return !ours[host] && (allowed == nil || allowed[host]) }
	elsewhere, err := c.servedElsewhere(ctx, commands, job, isOther)
	if elsewhere || len(ours) == 0 || err != nil {
		return Verdict{}, err
	}
	return v, nil
}

// allowedHosts returns the short names of the hosts that a job's -q and -l h allow, or nil for all.
func allowedHosts(ctx context.Context, c client.Client, queues, hostname string) (hosts map[string]bool) {
	var args []string
	if queues != "" {
		args = append(args, "-q", queues)
	}
	if hostname != "" {
		args = append(args, "-l", "hostname="+hostname)
	}
	if args == nil {
		return nil
	}
	instances, err := c.Words(ctx, "qselect", args...)
	if err != nil {
		return nil
	}
	hosts = map[string]bool{}
	for _, instance := range instances {
		_, host, _ := strings.Cut(instance, "@")
		hosts[install.ShortHost(host)] = true
	}
	return hosts
}

// servedElsewhere reports whether a queue on another host has a value for each of our complexes that the job names.
func (c Cluster) servedElsewhere(ctx context.Context, commands client.Client, job Job, isOther func(host string) bool) (bool, error) {
	named := []string{c.Names.GPU}
	for _, r := range job.Hard {
		if strings.HasPrefix(r.Name, c.Names.GPU+"_") {
			named = append(named, r.Name)
		}
	}
	out, err := commands.Run(ctx, "qstat", "-xml", "-s", "h", "-F", strings.Join(named, ","))
	if err != nil {
		return false, err
	}
	var doc struct {
		Queues []struct {
			Name      string   `xml:"name"`
			Resources []string `xml:"resource"`
		} `xml:"queue_info>Queue-List"`
	}
	err = client.DecodeXML(out, &doc)
	for _, q := range doc.Queues {
		if _, host, _ := strings.Cut(q.Name, "@"); isOther(install.ShortHost(host)) && len(q.Resources) >= len(slices.Compact(named)) {
			return true, err
		}
	}
	return false, err
}
