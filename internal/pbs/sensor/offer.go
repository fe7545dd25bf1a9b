// Package sensor tells PBS what a host can offer.
package sensor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
)

// Offer is what a host tells the scheduler.
type Offer struct {
	// Usable includes the GPUs that jobs hold, since the scheduler subtracts those itself.
	Usable     int
	MemoryMiB  int64
	Capability float64
	Models     []string
	Digest     string
	view       node.View // nil beside a problem
}

func offerOf(m *mom.Host, view node.View, report status.Report, problem error) Offer {
	problem = cmp.Or(m.Broken, problem)
	if problem != nil {
		return Offer{Digest: status.ProblemDigest(problem.Error(), time.Now())}
	}
	counts, best := view.Count(), view.Best()
	stored, _ := m.Store.Read()
	var names []string
	for _, u := range view.Where(func(u node.Unit) bool { return slices.Contains(best.Models, u.Model()) }) {
		names = client.SortedSet(names, client.NamesOf(u.Device)...)
	}
	return Offer{
		Usable: counts.Free + counts.Booked, MemoryMiB: best.MemoryMiB, Capability: best.Capability,
		Models: names, Digest: report.Digest(status.InOneResource(), stored.LastOrder(), time.Now())[0], view: view,
	}
}

// GPUVnode is a vnode to which the MoM's definitions give GPUs.
type GPUVnode struct {
	Name     string
	capacity int
}

// parseVnodes reads lines such as "node1[gpu]: resources_available.gpu = 4". A later one wins.
func parseVnodes(definitions string, r place.Resources) []GPUVnode {
	var vnodes []GPUVnode
	for line := range strings.Lines(definitions) {
		name, setting, _ := strings.Cut(line, ":")
		key, value, _ := strings.Cut(setting, "=")
		name = strings.TrimSpace(name)
		if strings.TrimSpace(key) == "resources_available."+r.Count() && !strings.HasPrefix(name, "#") {
			vnodes = slices.DeleteFunc(vnodes, func(v GPUVnode) bool { return v.Name == name })
			if n, _ := client.ParseCount(strings.TrimSpace(value)); n > 0 {
				vnodes = append(vnodes, GPUVnode{name, n})
			}
		}
	}
	return vnodes
}

// GPUVnodes lists the vnodes on which this host offers its GPUs.
func GPUVnodes(m *mom.Host) []GPUVnode {
	var definitions strings.Builder
	entries, _ := os.ReadDir(m.Priv("config.d"))
	for _, entry := range entries {
		definitions.WriteString(client.ReadText(m.Priv("config.d", entry.Name())) + "\n")
	}
	if vnodes := parseVnodes(definitions.String(), m.Names); len(vnodes) > 0 {
		return vnodes
	}
	if c := m.CgroupsHook(); c.Assigns(m.Names) && c.PerNUMANode {
		return nil // it makes the vnodes, and gives each its count
	}
	return []GPUVnode{{m.Vnode, client.CountLimit}}
}

// Setting is one value of a vnode's resources_available.
type Setting struct{ Vnode, Resource, Kind, Value string }

// settings fills the vnodes with usable GPUs, in order.
func (o Offer) settings(r place.Resources, natural string, vnodes []GPUVnode) []Setting {
	all, left := []Setting{{natural, r.State(), "string", o.Digest}}, o.Usable
	for _, v := range vnodes {
		n := min(left, v.capacity)
		left -= n
		all = append(all,
			Setting{v.Name, r.Count(), "long", strconv.Itoa(n)},
			Setting{v.Name, r.Memory(), "size", fmt.Sprintf("%dmb", o.MemoryMiB)},
			Setting{v.Name, r.Capability(), "float", strconv.FormatFloat(o.Capability, 'f', -1, 64)},
			Setting{v.Name, r.Model(), "string_array", cmp.Or(strings.Join(o.Models, ","), "none")})
	}
	return all
}

// Settings turns an offer into values for this host's vnodes.
func Settings(m *mom.Host, o Offer) []Setting {
	return append(o.settings(m.Names, m.Vnode, GPUVnodes(m)), o.kindSettings(m, m.Defined())...)
}

// Round sweeps the host, and returns what it can offer.
func Round(ctx context.Context, m *mom.Host) Offer {
	m.FollowOrders(ctx)
	m.EndJob = m.DeleteJob
	swept, err := m.Sweep(ctx)
	stocks, _ := swept.View.Stocks()
	m.SaveNotes(hook.Notes{Time: time.Now(), Mixed: stocks.Mixed()}, err)
	return offerOf(m, swept.View, swept.Report, err)
}

// Current is the offer of a round, without the sweep.
func Current(ctx context.Context, m *mom.Host) Offer {
	view, facts, err := m.View(ctx)
	return offerOf(m, view, status.Describe(m.Node, view, facts), err)
}

// AfterRefusal is the offer that sends a refused job elsewhere, until the next round. It comes without the sweep, for
// which a MoM would have to wait. With shutOut it is too small for that job whatever the truth.
func AfterRefusal(ctx context.Context, m *mom.Host, request place.Request, cause error, shutOut bool) Offer {
	if !mom.IsShortage(cause) && !errors.Is(cause, mom.ErrRequest) {
		return offerOf(m, nil, status.Report{}, cause)
	}
	o := Current(ctx, m)
	// The server may take a suspended job's GPUs for free. A round must offer them, or that job could never be resumed.
	o.Usable = max(o.Usable-len(o.view.Where(isSuspended)), 0)
	if shutOut && request.ShareMiB > 0 {
		o.view = nil
	} else if shutOut {
		o.Usable = min(o.Usable, max(request.Count-1, 0))
	}
	return o
}

func isSuspended(u node.Unit) bool {
	return slices.ContainsFunc(u.Holders, func(h node.Holder) bool { return h.Booked && h.Lease.State == ledger.Suspended })
}
