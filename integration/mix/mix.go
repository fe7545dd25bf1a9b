// Package mix is a cluster of unlike hosts, and jobs that ask for shares, whole GPUs, slices and models.
package mix

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

// Hosts are the hosts that Cards knows.
var Hosts = []string{"node1", "node2", "node3", "node4"}

// Settings sets aside the cards for shares.
const Settings = "[hosts.node3.gpus]\nshared = [6, 7]\n[hosts.node4.gpus]\nshared = [3]\n"

// Cards gives node1 three models, node2 whole and split cards, and the others one model each.
func Cards(host string) []gpu.Device {
	type model struct {
		name       string
		gib        int64
		capability float64
	}
	rtx, a6000, v100 := model{"NVIDIA GeForce RTX 3090", 24, 8.6}, model{"NVIDIA RTX A6000", 48, 8.6}, model{"Tesla V100-PCIE-32GB", 32, 7}
	a100, t4 := model{"NVIDIA A100-SXM4-80GB", 80, 8}, model{"Tesla T4", 16, 7.5}
	models := map[string][]model{
		"node1": {rtx, rtx, a6000, a6000, v100, v100}, "node2": slices.Repeat([]model{a100}, 6),
		"node3": slices.Repeat([]model{t4}, 8), "node4": slices.Repeat([]model{a100}, 4),
	}[host]
	cards := cluster.GPUs(host, len(models))
	for i, m := range models {
		card := &cards[i]
		card.Name, card.MemoryTotalMiB, card.Capability, card.MIG = m.name, new(m.gib<<10), m.capability, host == "node2" && i >= 4
		for k, profile := range []model{{name: "3g.40gb", gib: 40}, {name: "1g.10gb", gib: 10}, {name: "1g.10gb", gib: 10}} {
			if card.MIG {
				card.Slices = append(card.Slices, gpu.Device{
					UUID: fmt.Sprintf("MIG-%s-%d-%d", host, i, k), Name: m.name + " MIG " + profile.name,
					MemoryTotalMiB: new(profile.gib << 10), MemoryUsedMiB: new(int64(0)), Processes: []gpu.Process{},
				})
			}
		}
	}
	return cards
}

// request is a value for -l, with what a GPU must be to fit it. It shares no code with the product's choice.
type request struct {
	text     string
	count    int
	shareMiB int64
	fits     func(name string, mib int64) bool
}

func requests() []request {
	anyKind := func(string, int64) bool { return true }
	whole := func(name string, _ int64) bool { return !strings.Contains(name, "MIG") }
	ending := func(end string) func(string, int64) bool {
		return func(name string, _ int64) bool { return strings.HasSuffix(name, end) }
	}
	return []request{
		{"gpu=1", 1, 0, anyKind}, {"gpu=1", 1, 0, anyKind}, {"gpu=2", 2, 0, whole}, {"gpu=1,gpu_whole=1", 1, 0, whole},
		{"gpu=1,gpu_type=T4", 1, 0, ending("T4")}, {"gpu=1,gpu_type=RTX_3090", 1, 0, ending("3090")},
		{"gpu=1,gpu_type=V100*", 1, 0, ending("32GB")}, {"gpu=1,gpu_type=1g.10gb", 1, 0, ending("1g.10gb")},
		{"gpu=1,gpu_type=3g.40gb", 1, 0, ending("3g.40gb")},
		{"gpu=1,gpu_mem=40G", 1, 0, func(_ string, mib int64) bool { return mib >= 40<<10 }},
		{"gpu_share=2G", 1, 2 << 10, anyKind}, {"gpu_share=6G", 1, 6 << 10, anyKind}, {"gpu_share=20G", 1, 20 << 10, anyKind},
	}
}

func (r request) fitsNow(host status.Report) bool {
	count := 0
	for _, g := range host.GPUs {
		room := *g.MemoryTotalMiB
		for _, h := range g.Holders {
			if h.MemoryMiB != nil {
				room -= *h.MemoryMiB
			}
		}
		free := g.Shared && r.shareMiB > 0 && room >= r.shareMiB || !g.Shared && r.shareMiB == 0 && g.State == gpu.Free
		if free && r.fits(g.Name, *g.MemoryTotalMiB) {
			count++
		}
	}
	return count >= r.count
}

// Cluster is a scheduler with the Hosts.
type Cluster struct {
	*cluster.Installation
	// Submit submits Work with each request, to run until the signal "endN" for the Nth. It returns the jobs' numbers.
	Submit func(requests []string) []string
	Status func() []status.Report
	// SentBack has a line for each time that a host refused a job.
	SentBack func() string
}

// Run submits the jobs, and returns how often they were sent back.
// Whenever no waiting job fits a free GPU, it ends about half of those that run.
func Run(t *testing.T, c Cluster, jobs int) (sentBack int) {
	random := rand.New(rand.NewPCG(1, 1))
	var all []request
	var texts []string
	for i := range jobs {
		all = append(all, requests()[random.IntN(len(requests()))])
		texts = append(texts, all[i].text)
	}
	ids, asked := c.Submit(texts), map[string]request{}
	for i, id := range ids {
		asked[id] = all[i]
	}
	for ended := map[string]bool{}; len(ended) < jobs; {
		started := map[string]cluster.Start{}
		c.Await("no job to wait beside a GPU that fits it", func() bool {
			hosts := c.Status()
			for _, s := range c.Starts("") {
				id, _, _ := strings.Cut(s.Job, ".")
				started[id] = s
			}
			return !slices.ContainsFunc(hosts, func(host status.Report) bool { return holdsAny(host, ended) }) &&
				!slices.ContainsFunc(ids, func(id string) bool { return started[id].Job == "" && slices.ContainsFunc(hosts, asked[id].fitsNow) })
		})
		for i, id := range ids {
			if s := started[id]; s.Job != "" && !ended[id] && (random.IntN(2) == 0 || len(started) == jobs) {
				checkKind(t, asked[id], s)
				ended[id] = true
				c.Signal(fmt.Sprint("end", i))
			}
		}
	}
	refusals := c.SentBack()
	t.Logf("%d refusals for %d jobs:\n%s", strings.Count(refusals, "\n"), jobs, refusals)
	if c.Doubles() != "" {
		t.Errorf("a card was overbooked: %s", c.Doubles())
	}
	return strings.Count(refusals, "\n")
}

func holdsAny(host status.Report, jobs map[string]bool) bool {
	return slices.ContainsFunc(host.GPUs, func(g status.GPU) bool {
		return slices.ContainsFunc(g.Holders, func(h status.Share) bool {
			id, _, _ := strings.Cut(h.Job, ".")
			return jobs[id]
		})
	})
}

func checkKind(t *testing.T, r request, s cluster.Start) {
	got := slices.DeleteFunc(gpu.Units(Cards(s.Host)), func(d gpu.Device) bool {
		return !slices.Contains(strings.Split(s.GPUs, ","), d.Label()) || !r.fits(d.Name, *d.MemoryTotalMiB)
	})
	if len(got) != r.count {
		t.Errorf("job %s asked for %s, and got GPU %s of %s", s.Job, r.text, s.GPUs, s.Host)
	}
}
