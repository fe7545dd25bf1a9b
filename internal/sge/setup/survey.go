package setup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// parallelCalls is how many qconf calls run at once where one is needed for each host.
const parallelCalls = 4

// site is the part of a cluster's configuration that concerns some queues.
type site struct {
	complexes client.Complexes
	global    client.Settings
	queues    []client.Settings // those named
	others    []client.Settings // the rest
	hosts     []execHost        // of those named
}

func readSite(ctx context.Context, c client.Client, all []client.Settings, named []string) (at site, err error) {
	var known []string
	for _, queue := range all {
		if known = append(known, queue.Get("qname")); slices.Contains(named, queue.Get("qname")) {
			at.queues = append(at.queues, queue)
		} else {
			at.others = append(at.others, queue)
		}
	}
	for _, name := range named {
		if !slices.Contains(known, name) {
			return at, fmt.Errorf("there is no cluster queue %q; choose from: %s", name, strings.Join(known, ", "))
		}
	}
	if at.complexes, err = c.Complexes(ctx); err != nil {
		return at, err
	}
	if at.global, err = c.Show(ctx, "-sconf", "global"); err != nil {
		return at, err
	}
	hostNames, err := readQueueHosts(ctx, c, named)
	if err == nil {
		at.hosts, err = readExecHosts(ctx, c, hostNames)
	}
	return at, err
}

// execHost is what the qmaster knows of an execution host.
type execHost struct {
	name       string
	capacities client.Settings // complex_values
	load       client.Settings // load_values
	local      client.Settings // its own configuration; nil if it has none
}

// readExecHosts reads the named hosts, with their configurations.
func readExecHosts(ctx context.Context, c client.Client, hostNames []string) ([]execHost, error) {
	configured, err := c.Words(ctx, "qconf", "-sconfl")
	if err != nil {
		return nil, err
	}
	hasOwn := map[string]bool{}
	for _, name := range configured {
		hasOwn[install.ShortHost(name)] = true
	}
	hosts, errs := make([]execHost, len(hostNames)), make([]error, len(hostNames))
	turns := make(chan struct{}, parallelCalls)
	var all sync.WaitGroup
	for i, name := range hostNames {
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			entry, err := c.Show(ctx, "-se", name)
			hosts[i] = execHost{name: name, capacities: parsePairs(entry.Get("complex_values")), load: parsePairs(entry.Get("load_values"))}
			if err == nil && hasOwn[install.ShortHost(name)] {
				hosts[i].local, err = c.Show(ctx, "-sconf", name)
				hosts[i].local = append(client.Settings{}, hosts[i].local...)
			}
			errs[i] = err
		})
	}
	all.Wait()
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
		return nil, errs[i]
	}
	return hosts, nil
}

// effective is a configuration value as it holds on the host.
func (h execHost) effective(global client.Settings, name string) string {
	if value := h.local.Get(name); value != "" {
		return value
	}
	return global.Get(name)
}

// hasOldLauncher reports whether a host's sensor is of a release whose launcher is a shell script.
func hasOldLauncher(h execHost, n client.Names) bool {
	return h.load.Get(n.State) != "" && h.load.Get(n.Launcher) == ""
}

// sensors lists the programs of a load_sensor setting.
func sensors(setting string) []string {
	if client.IsNone(setting) {
		return nil
	}
	return strings.FieldsFunc(setting, func(r rune) bool { return r == ',' || r == ' ' })
}

func isOurSensor(path string) bool { return client.IsOurs(path, "loadsensor") }

// readQueueHosts lists the hosts of the queues, with host groups expanded.
func readQueueHosts(ctx context.Context, c client.Client, queues []string) ([]string, error) {
	if len(queues) == 0 {
		return nil, nil
	}
	instances, err := c.Words(ctx, "qselect", "-q", strings.Join(queues, ","))
	if err != nil {
		return nil, fmt.Errorf("no host is found in %s; give it a hostlist: %w", strings.Join(queues, ", "), err)
	}
	for i, instance := range instances {
		_, instances[i], _ = strings.Cut(instance, "@")
	}
	slices.Sort(instances)
	return slices.Compact(instances), nil
}

// readQueues reads every cluster queue.
func readQueues(ctx context.Context, c client.Client) ([]client.Settings, error) {
	queueNames, err := c.Words(ctx, "qconf", "-sql")
	var all []client.Settings
	for _, name := range queueNames {
		queue, showErr := c.Show(ctx, "-sq", name)
		all, err = append(all, queue), errors.Join(err, showErr)
	}
	return all, err
}

// isManaged reports whether a queue runs our prolog on any host.
func isManaged(queue client.Settings) bool {
	return slices.ContainsFunc(parseOverrides(queue.Get("prolog")), func(s client.Setting) bool {
		_, ours := client.ParseHookLine(s.Value)
		return ours
	})
}

// reportTime reads load_report_time: seconds, or hours:minutes:seconds.
func reportTime(value string) time.Duration {
	seconds := 0
	for part := range strings.SplitSeq(value, ":") {
		n, _ := strconv.Atoi(part)
		seconds = seconds*60 + n
	}
	return time.Duration(seconds) * time.Second
}

// hostReport is what a host's sensor last said.
type hostReport struct {
	status.Host
	up, reporting bool
	total         int
}

// readReport judges a host's load values. every is the time between its reports.
// The qmaster keeps a silent sensor's last values, so only their time stamp shows it.
func readReport(name string, load client.Settings, n client.Names, every time.Duration, now time.Time) hostReport {
	r := hostReport{Host: status.Host{Name: name, GPUs: []status.Brief{}}, up: !client.IsNone(strings.Trim(load.Get("load_avg"), "-"))}
	total, _ := strconv.ParseFloat(load.Get(n.Total), 64)
	stamp, _ := strconv.ParseFloat(load.Get(n.Time), 64)
	const clockSlack = time.Minute
	switch silence := now.Sub(time.Unix(int64(stamp), 0)); {
	case !r.up:
		r.Problem = "its execd does not report"
	case load.Get(n.State) == "":
		r.Problem = "its load sensor does not report"
	case silence > 3*every+clockSlack:
		r.Problem = fmt.Sprintf("its load sensor has been silent for %v, or its clock is wrong", silence.Round(time.Second))
	default:
		r.Host, r.reporting, r.total = status.ParseDigest(name, load.Get(n.State)), true, int(total)
	}
	return r
}

// readLoads returns every host's load values in one call.
func readLoads(ctx context.Context, c client.Client, n client.Names) (map[string]client.Settings, error) {
	out, err := c.Run(ctx, "qhost", "-xml", "-F", strings.Join([]string{n.GPU, n.Total, n.State, n.Time}, ","))
	if err != nil {
		return nil, err
	}
	return parseLoads(out)
}

func parseLoads(data []byte) (map[string]client.Settings, error) {
	var doc struct {
		Hosts []struct {
			Name   string `xml:"name,attr"`
			Values []struct {
				Name  string `xml:"name,attr"`
				Value string `xml:",chardata"`
			} `xml:",any"`
		} `xml:"host"`
	}
	err := client.DecodeXML(data, &doc)
	loads := map[string]client.Settings{}
	for _, host := range doc.Hosts {
		for _, v := range host.Values {
			loads[host.Name] = append(loads[host.Name], client.Setting{Name: v.Name, Value: v.Value})
		}
	}
	delete(loads, "global")
	return loads, err
}
