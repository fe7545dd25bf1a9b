package pbs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// offer is what a host tells the scheduler.
type offer struct {
	// Usable includes the GPUs that jobs hold, since the scheduler subtracts those itself.
	Usable     int
	MemoryMiB  int64
	Capability float64
	Models     []string
	Digest     string
}

func (m *mom) offerOf(view node.View, report status.Report, problem error) offer {
	if problem = cmp.Or(m.broken, problem); problem != nil {
		return offer{Digest: status.ProblemDigest(problem.Error())}
	}
	counts, best := view.Count(), view.Best()
	return offer{
		Usable: counts.Free + counts.Booked, MemoryMiB: best.MemoryMiB, Capability: best.Capability,
		Models: modelNames(best.Models), Digest: report.Digest(),
	}
}

// modelNames adds "A100*" and "A100-SXM4*" to "A100-SXM4-40GB": the scheduler has no
// wildcards, and compares a request with each name as it stands.
func modelNames(models []string) []string {
	var names []string
	for _, model := range models {
		model = strings.Map(func(r rune) rune {
			if r >= '0' && r <= '9' || r >= 'A' && r <= 'Z' || r >= 'a' && r <= 'z' || strings.ContainsRune("-_.", r) {
				return r
			}
			return '?' // which matches the character that PBS would misread
		}, model)
		names = append(names, model, model+"*")
		for i, c := range model {
			if i > 0 && (c == '-' || c == '_') {
				names = append(names, model[:i]+"*")
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// gpuVnode is a vnode to which the MoM's definitions give GPUs.
type gpuVnode struct {
	name     string
	capacity int
}

// parseVnodes reads lines such as "node1[gpu]: resources_available.gpu = 4". A later one wins.
func parseVnodes(definitions string, r resources) []gpuVnode {
	var vnodes []gpuVnode
	for line := range strings.Lines(definitions) {
		name, setting, _ := strings.Cut(line, ":")
		key, value, _ := strings.Cut(setting, "=")
		if name = strings.TrimSpace(name); strings.TrimSpace(key) == "resources_available."+r.count() && !strings.HasPrefix(name, "#") {
			vnodes = slices.DeleteFunc(vnodes, func(v gpuVnode) bool { return v.name == name })
			if n, _ := parseCount(strings.TrimSpace(value)); n > 0 {
				vnodes = append(vnodes, gpuVnode{name, n})
			}
		}
	}
	return vnodes
}

func (m *mom) gpuVnodes() []gpuVnode {
	var definitions strings.Builder
	entries, _ := os.ReadDir(m.priv("config.d"))
	for _, entry := range entries {
		definitions.WriteString(readText(m.priv("config.d", entry.Name())) + "\n")
	}
	if vnodes := parseVnodes(definitions.String(), m.names); len(vnodes) > 0 {
		return vnodes
	}
	if c := m.cgroups(); c.assigns(m.names) && c.PerNUMANode {
		return nil // it makes the vnodes, and gives each its count
	}
	return []gpuVnode{{m.vnode, countLimit}}
}

// setting is one value of a vnode's resources_available.
type setting struct{ vnode, resource, kind, value string }

// settings fills the vnodes with usable GPUs, in order.
func (o offer) settings(r resources, natural string, vnodes []gpuVnode) []setting {
	all, left := []setting{{natural, r.state(), "string", o.Digest}}, o.Usable
	for _, v := range vnodes {
		n := min(left, v.capacity)
		left -= n
		all = append(all,
			setting{v.name, r.count(), "long", strconv.Itoa(n)},
			setting{v.name, r.memory(), "size", fmt.Sprintf("%dmb", o.MemoryMiB)},
			setting{v.name, r.capability(), "float", strconv.FormatFloat(o.Capability, 'f', -1, 64)},
			setting{v.name, r.model(), "string_array", cmp.Or(strings.Join(o.Models, ","), "none")})
	}
	return all
}

func (m *mom) settings(o offer) []setting { return o.settings(m.names, m.vnode, m.gpuVnodes()) }

// round sweeps the host, and returns what it can offer.
func (m *mom) round(ctx context.Context) offer {
	swept, err := m.Sweep(ctx)
	n, problem := m.readNotes(), ""
	if err := cmp.Or(m.broken, err); err != nil {
		if problem = err.Error(); problem != n.Problem {
			syslog.Warn("this host offers no GPU: " + problem)
		}
	}
	n.Time, n.Problem, n.Config = time.Now(), problem, m.good
	if data, err := json.Marshal(n); err == nil {
		_ = files.Replace(m.own("notes.json"), data)
	}
	return m.offerOf(swept.View, swept.Report, err)
}

// attempts is how often the server has tried to start a job. It holds the job after 21 tries,
// which take five seconds. Our refusals are taken off runCount, but not off runVersion.
type attempts struct{ runCount, runVersion int }

const safeRunCount = 10

// forgiven is the run_count without this try. It also stays clear of the limit.
func (a attempts) forgiven() int { return min(max(a.runCount-1, 0), safeRunCount) }

// repeated reports that telling the truth has not kept the job away, as when it needs two
// large cards and only one is free. A server without run_version cannot tell.
func (a attempts) repeated() bool {
	return a.runVersion == 0 || a.runVersion-a.runCount >= 2 || a.runCount > safeRunCount
}

// afterRefusal is the offer that sends a refused job elsewhere. With shutOut it is too small
// for that job whatever the truth, until the next round.
func (m *mom) afterRefusal(ctx context.Context, request place.Request, cause error, shutOut bool) offer {
	var view node.View
	var report status.Report
	if _, shortage := errors.AsType[*place.Refusal](cause); shortage || errors.Is(cause, errRequest) {
		if view, cause = m.Look(ctx, probe.Occupancy); cause == nil {
			report = status.Describe(m.Node, view)
		}
	}
	o := m.offerOf(view, report, cause)
	if shutOut {
		o.Usable = min(o.Usable, max(request.Count-1, 0))
	}
	return o
}

// errRequest is wrapped by a refusal that is the job's fault, and not the host's.
var errRequest = errors.New("its request cannot be met")
