package setup

import (
	"context"
	_ "embed"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

const submitHook = "gpulease_submit"

//go:embed submit.py
var submitSource string

// hostKinds lists the distinct kinds of host. complete is unset while a host with GPUs has not named its own.
func (at site) hostKinds() (all []string, complete bool) {
	named := map[string]bool{}
	for _, v := range at.vnodes {
		if kinds := v.Available(at.names.Kinds()); kinds != "" {
			all, named[hostName(v)] = client.SortedSet(all, kinds), true
		}
	}
	return all, !slices.ContainsFunc(at.vnodes, func(v client.Record) bool {
		return client.Number(v.Available(at.names.Count())) > 0 && !named[hostName(v)]
	})
}

// counters lists those for each size and capability in the cluster, and those that tell a mixed host's kinds apart.
func (at site) counters() []place.Counter {
	counters := []place.Counter{place.Whole}
	hosts, _ := at.hostKinds()
	for _, host := range hosts {
		stocks := place.ParseStocks(host)
		counters = append(counters, stocks.Counters()...)
		for _, kind := range stocks.Kinds() {
			counters = append(counters, place.SizeCounter(kind.Device()), place.CapabilityCounter(kind.Device()))
		}
	}
	slices.Sort(counters)
	return slices.DeleteFunc(slices.Compact(counters), func(c place.Counter) bool {
		return at.names.Counter(c.Name(at.names.Count())) == ""
	})
}

func (at site) counterDefinitions() (all []definition) {
	for _, c := range at.counters() {
		all = append(all, definition{c.Name(at.names.Count()), "long", "nh", true})
	}
	return all
}

// submitFile is the script of the submission hook. It is empty where the kinds of some hosts are unknown,
// since the hook would then keep jobs from those.
func (at site) submitFile(tree install.Tree) string {
	hosts, complete := at.hostKinds()
	if !complete || len(hosts) == 0 {
		return ""
	}
	var counters []string
	for _, c := range at.counters() {
		counters = append(counters, string(c))
	}
	return strings.NewReplacer(
		`"@PROGRAM@"`, strconv.QuoteToASCII(tree.Bin("gpulease")), `"@RESOURCE@"`, strconv.Quote(at.names.Count()),
		`"@COUNTERS@"`, strconv.QuoteToASCII(strings.Join(counters, " ")), `"@HOSTS@"`, strconv.QuoteToASCII(strings.Join(hosts, " ")),
	).Replace(submitSource)
}

// awaitHosts surveys the site until each host that is up has a value for a resource, or a problem. It gives up in silence.
func (p *planner) awaitHosts(ctx context.Context, resource string) (err error) {
	deadline := time.Now().Add(3*p.Config.Probe.Interval.Duration + 15*time.Second)
	for ; err == nil && time.Now().Before(deadline); time.Sleep(500 * time.Millisecond) {
		p.site.vnodes, err = p.conf.Vnodes(ctx)
		waiting := map[string]bool{}
		for name, f := range factsByHost(p.site.vnodes, p.names) {
			waiting[name] = f.digest == "" || status.ParseDigest(name, f.digest).Problem == ""
		}
		for _, v := range p.site.vnodes {
			waiting[hostName(v)] = waiting[hostName(v)] && v.Available(resource) == "" && outOfService(v) == ""
		}
		if !slices.Contains(slices.Collect(maps.Values(waiting)), true) {
			break
		}
	}
	return err
}

// planKinds follows the other steps, since only the hosts know their kinds.
func (p *planner) planKinds(ctx context.Context, applied bool) (err error) {
	if applied && !p.site.cgroups.Assigns(p.names) {
		err = p.awaitHosts(ctx, p.names.Kinds())
	}
	if err == nil {
		p.site, err = survey(ctx, p.conf, p.names)
	}
	source := p.site.submitFile(p.Tree)
	if err != nil || source == "" {
		p.removeHook(submitHook)
		return err
	}
	needed := p.site.counterDefinitions()
	p.define(needed)
	if len(p.steps) > 0 {
		last := needed[0].name
		for _, d := range needed {
			if p.site.defined.Find(d.name).Values == nil {
				last = d.name
			}
		}
		p.step("wait for the hosts to publish them", "", func(ctx context.Context) error { return p.awaitHosts(ctx, last) })
	}
	if err := p.schedule(needed); err != nil {
		return err
	}
	have := p.site.hooks.Find(submitHook)
	if have.Values == nil {
		p.qmgr("create the hook that checks GPU requests", "create hook "+submitHook+" enabled=false", nil)
	}
	if p.site.sources[submitHook] != source {
		p.step("import its script, which calls "+p.Tree.Bin("gpulease"), "", func(ctx context.Context) error {
			return importHook(ctx, p.conf, submitHook, source)
		})
	}
	p.setAttributes("enable it", "hook", submitHook, have,
		[]attribute{{"event", "queuejob"}, {"order", strconv.Itoa(hookOrder)}, {"enabled", "true"}}, nil)
	return nil
}
