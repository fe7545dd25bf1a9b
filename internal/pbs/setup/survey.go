package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
)

// site is a PBS server's configuration. Set-up and doctor both work from it.
type site struct {
	names                   place.Resources
	server                  client.Record
	vnodes, queues, defined client.Records
	inFile                  bool  // the resources are defined in a file, as before release 13
	resourcesErr            error // why they cannot be listed

	// isWhole is set for root on the server, who alone can read the rest.
	isWhole   bool
	hooks     client.Records
	sources   map[string]string // the scripts of our hook and of the enabled ones
	cgroups   mom.Cgroups
	scheduled []string          // the resources that the scheduler heeds
	policy    map[string]string // its other settings
	undo      undoRecord
}

// survey reads as much of the site as this host and user can see.
func survey(ctx context.Context, c client.Conf, r place.Resources) (at site, err error) {
	at = site{names: r, isWhole: c.IsServer() && c.Privileged(), sources: map[string]string{}}
	servers, err := c.List(ctx, "server")
	if err == nil && len(servers) > 0 {
		at.vnodes, err = c.Vnodes(ctx)
	}
	if err != nil || len(servers) == 0 {
		return at, fmt.Errorf("the PBS server does not answer: %w", cmp.Or(err, errors.New("qmgr lists nothing")))
	}
	at.server = servers[0]
	at.defined, at.inFile, at.resourcesErr = definedResources(ctx, c)
	at.queues, err = c.List(ctx, "queue @default")
	if !at.isWhole {
		return at, nil
	}
	if err == nil {
		at.hooks, err = c.List(ctx, "hook")
	}
	if err == nil {
		at.undo, err = readUndoRecord(c)
	}
	for _, h := range at.hooks {
		if h.Name == mom.CgroupsHook && h.Is("enabled") {
			at.cgroups = mom.ParseCgroups(exportHook(ctx, c, h.Name, "config"))
		} else if h.Name == client.HookName || h.Name == submitHook || h.Is("enabled") {
			at.sources[h.Name] = exportHook(ctx, c, h.Name, "python")
		}
	}
	schedConfig := client.ReadText(c.SchedConfig())
	at.scheduled, _, _ = scheduledResources(schedConfig)
	at.policy = parsePolicy(schedConfig)
	schedulers, _ := c.List(ctx, "sched") // where later releases keep the same
	for name, value := range schedulers.Find("default").Values {
		at.policy[name] = value
	}
	return at, cmp.Or(err, at.resourcesErr)
}

// parsePolicy reads the lines of a sched_config, such as `preempt_order: "SCR"`.
func parsePolicy(schedConfig string) map[string]string {
	policy := map[string]string{}
	for _, match := range regexp.MustCompile(`(?m)^\s*(\w+)\s*:\s*"?([^"\n]*)`).FindAllStringSubmatch(schedConfig, -1) {
		policy[match[1]] = match[2]
	}
	return policy
}

// hasHook assumes the default where hooks cannot be listed.
func (at site) hasHook() bool { return at.hooks.Find(client.HookName).Values != nil || !at.isWhole }

// isSetUp reports whether gpulease serves the site already.
func (at site) isSetUp() bool {
	return at.hooks.Find(client.HookName).Values != nil ||
		slices.ContainsFunc(at.vnodes, func(v client.Record) bool { return v.Available(at.names.State()) != "" })
}

// release reads 23 from "23.06.06", and 10 from "PBSPro_10.4.0". It is 0 if unknown.
func release(r client.Record) int {
	return client.Number(regexp.MustCompile(`\d+`).FindString(r.Values["pbs_version"]))
}
