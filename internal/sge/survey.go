package sge

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// parallelCalls is how many qconf calls run at once where one is needed for each host.
const parallelCalls = 4

// site is the part of a cluster's configuration that concerns some queues.
type site struct {
	complexes complexes
	global    settings
	queues    []settings // those named
	others    []settings // the rest
	hosts     []execHost // of those named
}

func (c Client) readSite(ctx context.Context, all []settings, named []string) (at site, err error) {
	var known []string
	for _, queue := range all {
		if known = append(known, queue.get("qname")); slices.Contains(named, queue.get("qname")) {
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
	if at.complexes, err = c.complexes(ctx); err != nil {
		return at, err
	}
	if at.global, err = c.show(ctx, "-sconf", "global"); err != nil {
		return at, err
	}
	hostNames, err := c.queueHosts(ctx, named)
	if err == nil {
		at.hosts, err = c.execHosts(ctx, hostNames)
	}
	return at, err
}

// execHost is what the qmaster knows of an execution host.
type execHost struct {
	name       string
	capacities settings // complex_values
	load       settings // load_values
	local      settings // its own configuration; nil if it has none
}

// execHosts reads the named hosts, with their configurations.
func (c Client) execHosts(ctx context.Context, hostNames []string) ([]execHost, error) {
	configured, err := c.words(ctx, "qconf", "-sconfl")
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
			entry, err := c.show(ctx, "-se", name)
			hosts[i] = execHost{name: name, capacities: parsePairs(entry.get("complex_values")), load: parsePairs(entry.get("load_values"))}
			if err == nil && hasOwn[install.ShortHost(name)] {
				hosts[i].local, err = c.show(ctx, "-sconf", name)
				hosts[i].local = append(settings{}, hosts[i].local...)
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
func (h execHost) effective(global settings, name string) string {
	if value := h.local.get(name); value != "" {
		return value
	}
	return global.get(name)
}

// hasOldLauncher reports whether a host's sensor is of a release whose launcher is a shell script.
func hasOldLauncher(h execHost, n names) bool {
	return h.load.get(n.state) != "" && h.load.get(n.launcher) == ""
}

// sensors lists the programs of a load_sensor setting.
func sensors(setting string) []string {
	if isNone(setting) {
		return nil
	}
	return strings.FieldsFunc(setting, func(r rune) bool { return r == ',' || r == ' ' })
}

func isOurSensor(path string) bool { return isOurs(path, "loadsensor") }

// queueHosts lists the hosts of the queues, with host groups expanded.
func (c Client) queueHosts(ctx context.Context, queues []string) ([]string, error) {
	if len(queues) == 0 {
		return nil, nil
	}
	instances, err := c.words(ctx, "qselect", "-q", strings.Join(queues, ","))
	if err != nil {
		return nil, fmt.Errorf("no host is found in %s; give it a hostlist: %w", strings.Join(queues, ", "), err)
	}
	for i, instance := range instances {
		_, instances[i], _ = strings.Cut(instance, "@")
	}
	slices.Sort(instances)
	return slices.Compact(instances), nil
}

// queues reads every cluster queue.
func (c Client) queues(ctx context.Context) ([]settings, error) {
	queueNames, err := c.words(ctx, "qconf", "-sql")
	var all []settings
	for _, name := range queueNames {
		queue, showErr := c.show(ctx, "-sq", name)
		all, err = append(all, queue), errors.Join(err, showErr)
	}
	return all, err
}

// isManaged reports whether a queue runs our prolog on any host.
func isManaged(queue settings) bool {
	return slices.ContainsFunc(parseOverrides(queue.get("prolog")), func(s setting) bool {
		_, ours := parseSetting(s.value)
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
func readReport(name string, load settings, n names, every time.Duration, now time.Time) hostReport {
	r := hostReport{Host: status.Host{Name: name, GPUs: []status.Brief{}}, up: !isNone(strings.Trim(load.get("load_avg"), "-"))}
	total, _ := strconv.ParseFloat(load.get(n.total), 64)
	stamp, _ := strconv.ParseFloat(load.get(n.time), 64)
	const clockSlack = time.Minute
	switch silence := now.Sub(time.Unix(int64(stamp), 0)); {
	case !r.up:
		r.Problem = "its execd does not report"
	case load.get(n.state) == "":
		r.Problem = "its load sensor does not report"
	case silence > 3*every+clockSlack:
		r.Problem = fmt.Sprintf("its load sensor has been silent for %v, or its clock is wrong", silence.Round(time.Second))
	default:
		r.Host, r.reporting, r.total = status.ParseDigest(name, load.get(n.state)), true, int(total)
	}
	return r
}

// loads returns every host's load values in one call.
func (c Client) loads(ctx context.Context, n names) (map[string]settings, error) {
	out, err := c.Run(ctx, "qhost", "-xml", "-F", strings.Join([]string{n.gpu, n.total, n.state, n.time}, ","))
	if err != nil {
		return nil, err
	}
	return parseLoads(out)
}

func parseLoads(data []byte) (map[string]settings, error) {
	var doc struct {
		Hosts []struct {
			Name   string `xml:"name,attr"`
			Values []struct {
				Name  string `xml:"name,attr"`
				Value string `xml:",chardata"`
			} `xml:",any"`
		} `xml:"host"`
	}
	err := decodeXML(data, &doc)
	loads := map[string]settings{}
	for _, host := range doc.Hosts {
		for _, v := range host.Values {
			loads[host.Name] = append(loads[host.Name], setting{v.Name, v.Value})
		}
	}
	delete(loads, "global")
	return loads, err
}
