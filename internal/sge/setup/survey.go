package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// parallelCalls is how many qconf calls run at once where one is needed for each host.
const parallelCalls = 4

// survey reads all that set-up and doctor decide on, and changes nothing.
func survey(ctx context.Context, c client.Client, tree install.Tree, resource config.Name, choose func(queue) bool) (site, error) {
	r := &reader{ctx: ctx, client: c}
	at := site{
		names:            client.ComplexNames(resource),
		complexes:        client.ParseComplexes([]byte(r.text("-sc"))),
		global:           r.settings("-sconf", "global"),
		globalCapacities: client.ParsePairs(r.settings("-se", "global").Get("complex_values")),
		environments:     r.objects("-spl", "-sp"),
		checkpoints:      r.objects("-sckptl", "-sckpt"),
		queues:           r.queues(),
	}
	if slices.Contains(r.list("-srqsl"), quotaName(at.names)) {
		at.quota = parseQuota(r.settings("-srqs", quotaName(at.names)))
	}
	at.product, _, _ = strings.Cut(r.text("-help"), "\n")
	_, noSystemd := os.Stat("/run/systemd/system")
	at.hasSystemd = noSystemd == nil
	var reached []string
	for i, q := range at.queues {
		at.queues[i].chosen = choose(q)
		if at.queues[i].chosen {
			reached = append(reached, q.hosts...)
		}
	}
	slices.Sort(reached)
	at.hosts = r.hosts(slices.Compact(reached))
	groups, submitHosts, adminHosts := r.groups(at.queues), r.hostSet("-ss"), r.hostSet("-sh")
	source, err := config.Read(tree.Config())
	if err != nil || r.err != nil {
		return at, cmp.Or(r.err, err)
	}

	for i := range at.hosts {
		h, short := &at.hosts[i], install.ShortHost(at.hosts[i].name)
		h.groups, h.isSubmit, h.isAdmin = groups[short], submitHosts[short], adminHosts[short]
		h.queues = slices.DeleteFunc(slices.Clone(at.queues), func(q queue) bool { return !q.reaches(h.name) })
		h.report = at.judge(*h, h.load)
		h.config, err = config.Parse(source, tree.Config(), short)
		if err != nil {
			return at, err
		}
	}
	root, _ := cellOf(c)
	at.scripts = readScripts(at, root)
	at.jsv = readJSV(c, tree, at)
	at.privatePath = privatePart(tree.Libexec(client.Starter))
	return at.leaveOut(), nil
}

// privatePart returns the script, or the directory above it, that keeps other users from running it.
func privatePart(script string) string {
	needed := os.FileMode(0o005)
	for path := script; path != filepath.Dir(path); path = filepath.Dir(path) {
		info, err := os.Stat(path)
		if err == nil && info.Mode()&needed != needed {
			return path
		}
		needed = 0o001
	}
	return ""
}

// judge reads load values as the host's present report.
func (at site) judge(h execHost, load client.Settings) hostReport {
	return readReport(h.name, load, at.names, reportTime(h.configured(at.global, "load_report_time")), time.Now())
}

// cellOf returns SGE_ROOT and SGE_CELL.
func cellOf(c client.Client) (root, cell string) {
	root, _ = proc.Lookup(c.Environ, "SGE_ROOT")
	cell, _ = proc.Lookup(c.Environ, "SGE_CELL")
	const debianRoot = "/var/lib/gridengine" // its commands are wrappers that need no variables
	return cmp.Or(root, debianRoot), cmp.Or(cell, "default")
}

// reader runs qconf until a call fails. It keeps that error, and later calls return nothing.
type reader struct {
	ctx    context.Context
	client client.Client
	err    error
}

func (r *reader) text(args ...string) string {
	var out []byte
	if r.err == nil {
		out, r.err = r.client.Run(r.ctx, "qconf", args...)
	}
	return string(out)
}

func (r *reader) settings(args ...string) client.Settings {
	return client.ParseSettings([]byte(r.text(args...)))
}

func (r *reader) list(args ...string) (words []string) {
	if r.err == nil {
		words, r.err = r.client.Words(r.ctx, "qconf", args...)
	}
	return words
}

func (r *reader) hostSet(option string) map[string]bool {
	set := map[string]bool{}
	for _, name := range r.list(option) {
		set[install.ShortHost(name)] = true
	}
	return set
}

func (r *reader) objects(listOption, showOption string) map[string]client.Settings {
	all := map[string]client.Settings{}
	for _, name := range r.list(listOption) {
		all[name] = r.settings(showOption, name)
	}
	return all
}

// queues reads every cluster queue, with its host groups expanded.
func (r *reader) queues() (all []queue) {
	names := r.list("-sql")
	if len(names) == 0 {
		return nil
	}
	instances, err := r.client.Words(r.ctx, "qselect")
	if err != nil {
		r.err = fmt.Errorf("no queue has a host; give one a hostlist: %w", err)
	}
	hosts := map[string][]string{}
	for _, instance := range instances {
		name, host, _ := strings.Cut(instance, "@")
		hosts[name] = append(hosts[name], host)
	}
	for _, name := range names {
		all = append(all, queue{name: name, settings: r.settings("-sq", name), hosts: slices.Sorted(slices.Values(hosts[name]))})
	}
	return all
}

// groups lists, by short host name, the host groups for which any queue has a value of its own.
func (r *reader) groups(queues []queue) map[string][]string {
	groups, known := map[string][]string{}, map[string]bool{}
	for _, q := range queues {
		for _, setting := range q.settings {
			for _, s := range parseOverrides(setting.Value) {
				if !strings.HasPrefix(s.Name, "@") || known[s.Name] {
					continue
				}
				known[s.Name] = true
				for _, host := range r.list("-shgrp_resolved", s.Name) {
					groups[install.ShortHost(host)] = append(groups[install.ShortHost(host)], s.Name)
				}
			}
		}
	}
	return groups
}

// hosts reads the named execution hosts, with their configurations.
func (r *reader) hosts(names []string) []execHost {
	hasOwn := r.hostSet("-sconfl")
	hosts, errs := make([]execHost, len(names)), make([]error, len(names))
	turns := make(chan struct{}, parallelCalls)
	var all sync.WaitGroup
	for i, name := range names {
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			own := *r
			entry := own.settings("-se", name)
			hosts[i] = execHost{name: name, capacities: client.ParsePairs(entry.Get("complex_values")),
				load: client.ParsePairs(entry.Get("load_values"))}
			if hasOwn[install.ShortHost(name)] {
				hosts[i].local = append(client.Settings{}, own.settings("-sconf", name)...)
			}
			errs[i] = own.err
		})
	}
	all.Wait()
	r.err = cmp.Or(r.err, cmp.Or(errs...))
	return hosts
}

// checkQueueNames fails for a name that is no cluster queue, and for queues without hosts.
func checkQueueNames(at site, named []string) error {
	var known []string
	for _, q := range at.queues {
		known = append(known, q.name)
	}
	for _, name := range named {
		if !slices.Contains(known, name) {
			return fmt.Errorf("there is no cluster queue %q; choose from: %s", name, strings.Join(known, ", "))
		}
	}
	if len(at.hosts)+len(at.leftOut) == 0 {
		return errors.New("no host is found in " + strings.Join(named, ", ") + "; give it a hostlist")
	}
	return nil
}
