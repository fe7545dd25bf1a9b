package mom

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
)

// CgroupsHook ships with PBS. With its devices controller on, it assigns the resource ngpus.
const (
	CgroupsHook     = "pbs_cgroups"
	cgroupsResource = "ngpus"
)

// Cgroups is the configuration of that hook. The zero value stands for a disabled one.
type Cgroups struct {
	Enabled     bool
	PerNUMANode bool     `json:"vnode_per_numa_node"`
	Exclude     []string `json:"exclude_hosts"`
	Only        []string `json:"run_only_on_hosts"`
	Controllers struct {
		Devices struct {
			// Enabled is a boolean or, since release 20, a condition in a string.
			Enabled json.RawMessage   `json:"enabled"`
			Exclude []string          `json:"exclude_hosts"`
			Allow   []json.RawMessage `json:"allow"`
		} `json:"devices"`
	} `json:"cgroup"`
}

// ParseCgroups takes what it can: a value of another type leaves the rest readable.
func ParseCgroups(content string) Cgroups {
	c := Cgroups{Enabled: true}
	_ = json.Unmarshal([]byte(content), &c)
	return c
}

// CgroupsHook is that hook as it runs on this host.
func (m *Host) CgroupsHook() Cgroups {
	if m.Hooks().Find(CgroupsHook).Values == nil {
		return Cgroups{}
	}
	c := ParseCgroups(client.ReadText(m.Priv("hooks", CgroupsHook+".CF")))
	if slices.Contains(c.Exclude, m.Vnode) || len(c.Only) > 0 && !slices.Contains(c.Only, m.Vnode) {
		return Cgroups{}
	}
	if slices.Contains(c.Controllers.Devices.Exclude, m.Vnode) {
		c.Controllers.Devices.Enabled = nil
	}
	return c
}

func (c Cgroups) devices() bool {
	setting := string(c.Controllers.Devices.Enabled)
	return setting != "" && setting != "false"
}

// Assigns reports whether that hook chooses the GPUs, so that we follow it.
func (c Cgroups) Assigns(r place.Resources) bool { return c.devices() && r == cgroupsResource }

func (c Cgroups) allowsEveryGPU() bool {
	return slices.ContainsFunc(c.Controllers.Devices.Allow, func(rule json.RawMessage) bool {
		return slices.ContainsFunc([]string{`"a *:* `, `"c *:* `, `"c 195:* `}, func(wide string) bool {
			return strings.HasPrefix(string(rule), wide)
		})
	})
}

// Conflict names a combination in which GPU jobs cannot work, and its fix.
func (c Cgroups) Conflict(r place.Resources, splitNodes bool) (problem, fix string) {
	switch {
	case c.Enabled && r == cgroupsResource && !c.devices():
		return "pbs_cgroups has its devices controller off, and so rejects every job that asks for ngpus",
			`set resource = "gpu" in gpulease.toml, or enable "devices" in the configuration of pbs_cgroups`
	case c.devices() && r != cgroupsResource && !c.allowsEveryGPU():
		return "pbs_cgroups denies every GPU to a job that does not ask for ngpus",
			`set resource = "ngpus" in gpulease.toml, or add "c 195:* rwm" to the allow list of pbs_cgroups`
	case c.Assigns(r) && splitNodes:
		return "pbs_cgroups gives no GPU to a job on a vnode named like host[gpu]",
			`set resource = "gpu" in gpulease.toml, and add "c 195:* rwm" to the allow list of pbs_cgroups`
	}
	return "", ""
}

// FollowCgroups limits a request to the GPUs that pbs_cgroups has granted, if it assigns them.
func (m *Host) FollowCgroups(job *hook.Job) error {
	if job.Request.Count == 0 {
		return nil
	}
	granted := client.Items(client.ParseSettings(client.ReadText(m.Path("aux", job.Job+".env")))[ledger.VisibleVariable])
	c := m.CgroupsHook()
	if len(granted) > 0 && c.Assigns(m.Names) {
		// Where it hides the other GPUs, only a UUID is sure to name the right one.
		job.Request.Only, job.UUIDs = granted, true
		return nil
	}
	if c.Controllers.Devices.Enabled != nil && c.Controllers.Devices.Enabled[0] == '"' {
		return nil // its condition may well leave this host out
	}
	if problem, fix := c.Conflict(m.Names, false); problem != "" {
		return fmt.Errorf("%s; %s", problem, fix)
	}
	if c.Assigns(m.Names) {
		return errors.New("pbs_cgroups has granted the job no GPU; its hook must come first, and knows no vnode named like host[gpu]")
	}
	return nil
}
