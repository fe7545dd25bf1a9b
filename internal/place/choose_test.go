package place

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
)

type machine []gpu.Candidate

func bus(i int) string { return fmt.Sprintf("0000:%02x:00.0", i+1) }

// plain is n identical idle cards with no known links.
func plain(n int) machine {
	m := make(machine, n)
	for i := range m {
		m[i] = gpu.Candidate{State: gpu.Free, Device: gpu.Device{
			Index: i, UUID: "GPU-" + strconv.Itoa(i), BusID: bus(i), Name: "Tesla T4", Capability: 7.5,
			MemoryTotalMiB: new(int64(16384)), MemoryUsedMiB: new(int64(0)), Processes: []gpu.Process{},
			Links: gpu.Links{NVLinks: map[string]int{}},
		}}
	}
	return m
}

// twoSockets has a PCIe switch for each two cards, and half of the cards on each NUMA node.
func twoSockets(n int) machine {
	m := plain(n)
	for i := range m {
		m[i].Bridges = []string{fmt.Sprint("port", i/2), fmt.Sprint("switch", i/2), fmt.Sprint("slot", i)}
		m[i].NUMANode = new(i / (n / 2))
	}
	return m
}

// cubeMesh is wired like a DGX-1: two fully linked quads, some pairs by two links.
func cubeMesh() machine {
	return twoSockets(8).
		link(1, 0, 1, 0, 2, 1, 3, 2, 6, 3, 7, 4, 5, 4, 6, 5, 7).
		link(2, 0, 3, 0, 4, 1, 2, 1, 5, 2, 3, 4, 7, 5, 6, 6, 7)
}

// switched has every card on NVSwitch, like a DGX A100 or a DGX-2.
func switched(n int) machine {
	m := twoSockets(n)
	for i := range m {
		m[i].NVLinks[gpu.NVSwitch] = 12
	}
	return m
}

// split cuts the first cards of a machine into seven MIG slices each.
func (m machine) split(n int) machine {
	cards := make([]gpu.Device, len(m))
	for i := range m {
		cards[i] = m[i].Device
		for s := 0; i < n && s < 7; s++ {
			cards[i].MIG = true
			cards[i].Slices = append(cards[i].Slices, gpu.Device{
				UUID: fmt.Sprintf("MIG-%d-%d", i, s), MemoryTotalMiB: new(int64(2048)), MemoryUsedMiB: new(int64(0))})
		}
	}
	var units machine
	for _, d := range gpu.Units(cards) {
		units = append(units, gpu.Candidate{Device: d, State: gpu.Free})
	}
	return units
}

func (m machine) link(links int, ends ...int) machine {
	for i := 0; i < len(ends); i += 2 {
		m[ends[i]].NVLinks[bus(ends[i+1])], m[ends[i+1]].NVLinks[bus(ends[i])] = links, links
	}
	return m
}

type change func(*gpu.Candidate)

func (m machine) with(change change, positions ...int) machine {
	for _, i := range positions {
		change(&m[i])
	}
	return m
}

func leased(c *gpu.Candidate)    { c.State, c.Reason = gpu.Leased, "held by job 7" }
func display(c *gpu.Candidate)   { c.Display = new(true) }
func exclusive(c *gpu.Candidate) { c.ComputeMode = gpu.ModeExclusive }
func a100(c *gpu.Candidate) {
	c.Name, c.Capability, c.MemoryTotalMiB = "NVIDIA A100-PCIE-40GB", 8, new(int64(40960))
}

func mute(c *gpu.Candidate) {
	c.Name, c.Capability, c.MemoryTotalMiB, c.MemoryUsedMiB, c.Processes = "", 0, nil, nil, nil
}

func lost(c *gpu.Candidate) {
	mute(c)
	c.State, c.Reason = gpu.Unavailable, "fell off the bus"
}

func uses(mib int64) change { return func(c *gpu.Candidate) { c.MemoryUsedMiB = &mib } }

func runs(n int) change {
	return func(c *gpu.Candidate) { c.State, c.Reason, c.Processes = gpu.Busy, "in use", make([]gpu.Process, n) }
}

func TestChoose(t *testing.T) {
	one, two, four := Request{Count: 1}, Request{Count: 2}, Request{Count: 4}
	for _, c := range []struct {
		name    string
		machine machine
		request Request
		want    string
	}{
		{"nothing asked", plain(2), Request{}, ""},
		{"lowest free indices", plain(4).with(leased, 1), two, "0,2"},
		{"lowest free indices on a large host", plain(40).with(leased, 1), Request{Count: 6}, "0,2,3,4,5,6"},
		{"same switch", twoSockets(8).with(leased, 0), two, "2,3"},
		{"same socket", twoSockets(8).with(leased, 0, 2, 3, 5, 6), two, "4,7"},
		{"one GPU from the broken pair", twoSockets(8).with(leased, 6), one, "7"},
		{"a pair from the broken socket", twoSockets(8).with(leased, 4, 5), two, "6,7"},
		{"NVLink before PCIe", twoSockets(4).link(4, 1, 2), two, "1,2"},
		{"one GPU leaves the bridged pair", plain(3).link(4, 0, 1), one, "2"},
		{"a pair leaves the linked quad", plain(6).link(2, 0, 1, 0, 2, 0, 3, 1, 2, 1, 3, 2, 3, 4, 5), two, "4,5"},
		{"DGX-1 double link", cubeMesh(), two, "2,3"},
		{"DGX-1 whole quad", cubeMesh().with(leased, 1), four, "4,5,6,7"},
		{"NVSwitch, then PCIe", switched(8).with(leased, 2), four, "4,5,6,7"},
		{"a large host keeps to a socket", switched(32).with(leased, 3), Request{Count: 16},
			"16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"},

		{"preferred", plain(4).with(display, 2), Request{Count: 1, Prefer: []int{2}}, "2"},
		{"preferred, with its best partner", cubeMesh(), Request{Count: 2, Prefer: []int{7}}, "6,7"},
		{"preferred but taken", plain(2).with(leased, 1), Request{Count: 1, Prefer: []int{1, 9}}, "0"},
		{"display last", plain(3).link(4, 0, 1).with(display, 0), two, "1,2"},
		{"display if need be", plain(1).with(display, 0), one, "0"},
		{"smallest card", plain(2).with(a100, 0), one, "1"},
		{"emptier card", plain(2).with(uses(91), 0).with(uses(10), 1), one, "1"},

		{"memory", plain(3).with(a100, 2), Request{Count: 1, MinMemoryMiB: 20480}, "2"},
		{"model", plain(3).with(a100, 1), Request{Count: 1, Model: "a100*"}, "1"},
		{"capability", plain(3).with(a100, 1), Request{Count: 1, MinCapability: 8}, "1"},
		{"only", plain(4), Request{Count: 2, Only: []string{"gpu-3", bus(1)}}, "1,3"},

		{"most memory", plain(3).with(mute, 0).with(a100, 2).with(uses(9000), 2), Request{Count: 1, Policy: MostMemory}, "2"},
		{"highest share", plain(3).with(mute, 0).with(a100, 2).with(uses(9000), 2), Request{Count: 1, Policy: MostMemoryShare}, "1"},
		{"unknown processes last", plain(2).with(mute, 0), Request{Count: 1, Policy: FewestProcesses}, "1"},
		{"policy before links", plain(3).link(4, 0, 1).with(uses(9), 0), Request{Count: 2, Policy: MostMemory}, "1,2"},
		{"links after policy", plain(3).link(4, 0, 2), Request{Count: 2, Policy: MostMemory}, "0,2"},

		{"share takes free ones first", plain(3).with(runs(2), 0).with(runs(1), 1), Request{Count: 2, Share: true}, "1,2"},
		{"share counts an idle holder", plain(2).with(leased, 0, 1).with(uses(9), 0), Request{Count: 1, Share: true}, "1"},
		{"share skips exclusive and lost", plain(3).with(leased, 0).with(exclusive, 0).with(lost, 1).with(runs(5), 2),
			Request{Count: 1, Share: true}, "2"},

		{"a whole card first", switched(4).split(1).with(leased, 0), one, "1"},
		{"one slice", switched(2).split(2).with(leased, 0), one, "0:1"},
		{"no slices for two", switched(4).split(2), two, "2,3"},
		{"named slices", switched(4).split(2), Request{Count: 2, Only: []string{"1:6", "mig-0-2"}}, "0:2,1:6"},
	} {
		got, err := Choose(c.machine, c.request)
		if err != nil || strings.Join(gpu.Labels(got), ",") != c.want {
			t.Errorf("%s: got %q, %v; want %q", c.name, gpu.Labels(got), err, c.want)
		}
	}
}

func TestSmallJobsLeaveAQuadOfADGX1Whole(t *testing.T) {
	m := cubeMesh()
	var last []gpu.Device
	for _, count := range []int{1, 2, 1, 4} {
		last, _ = Choose(m, Request{Count: count})
		for _, d := range last {
			leased(&m[d.Index])
		}
	}
	if got := strings.Join(gpu.Labels(last), ","); got != "4,5,6,7" && got != "0,1,2,3" {
		t.Errorf("the last job got %q", got)
	}
}

func TestRefusal(t *testing.T) {
	for _, c := range []struct {
		machine machine
		request Request
		never   bool
		want    string
	}{
		{plain(5).with(leased, 0, 1, 3).with(lost, 4), Request{Count: 2}, false,
			"need 2 GPUs, 1 free; GPUs 0-1: held by job 7; GPU 3: held by job 7; GPU 4: fell off the bus"},
		{nil, Request{Count: 1}, true, "need 1 GPU, 0 free, and this host has none that fits"},
		{plain(2), Request{Count: 3}, true, "need 3 GPUs, 2 free, and this host has only 2 that could serve"},
		{plain(3).with(leased, 0, 2).with(a100, 2), Request{Count: 1, MinMemoryMiB: 20480}, false,
			"need 1 GPU (20480 MiB), 0 free; GPUs 0-1: has only 16384 MiB; GPU 2: held by job 7"},
		{plain(2).with(mute, 1), Request{Count: 1, Model: "A100*"}, true,
			"need 1 GPU (model A100*), 0 free, and this host has none that fits; GPU 0: model is T4; GPU 1: model unknown"},
		{plain(3).with(mute, 1).with(lost, 2), Request{Count: 1, MinCapability: 8}, false,
			"need 1 GPU (compute capability 8.0), 0 free; GPU 0: compute capability is 7.5; " +
				"GPU 1: compute capability unknown; GPU 2: fell off the bus"},
		{plain(1).with(runs(1), 0).with(uses(16000), 0), Request{Count: 1, MinFreeMemoryMiB: 1024, Share: true}, false,
			"need 1 GPU (1024 MiB unused), 0 free; GPU 0: has only 384 MiB free"},
		{plain(1).with(leased, 0).with(exclusive, 0), Request{Count: 1, Share: true}, false,
			"need 1 GPU, 0 free; GPU 0: held by job 7, and its exclusive compute mode forbids sharing"},
		{plain(2), Request{Count: 1, Only: []string{"7\n"}}, true,
			"need 1 GPU (among 7?), 0 free, and this host has none that fits; GPUs 0-1: not asked for; GPU 7?: not on this host"},
		{plain(2).split(1), Request{Count: 2, Only: []string{"0", "1"}}, true,
			"need 2 GPUs (among 0,1), 1 free, and this host has only 1 that could serve; " +
				"GPUs 0:0-0:6: a MIG slice, which cannot be combined with others"},
		{plain(1).with(func(c *gpu.Candidate) { c.MIG = true }, 0), Request{Count: 1}, false,
			"need 1 GPU, 0 free; GPU 0: in MIG mode with no slices"},
	} {
		got, err := Choose(c.machine, c.request)
		refusal, ok := errors.AsType[*Refusal](err)
		if !ok || got != nil || refusal.Never != c.never || err.Error() != c.want {
			t.Errorf("got %v, %+v\nwant never=%v, %s", got, err, c.never, c.want)
		}
	}
}

func near(lists ...string) string {
	devices := make([]gpu.Device, len(lists))
	for i, list := range lists {
		devices[i].CPUs = list
	}
	return NearCPUs(devices)
}

func TestNearCPUs(t *testing.T) {
	for _, c := range [][3]string{
		{"0-7,16-23", "0-7,16-23", "0-7,16-23"},
		{"8-15,24-31", "0-7,16-23", "0-31"},
		{"0,2,4\n", "3,10-20,12-13", "0,2-4,10-20"},
		{"0-7", "", ""},
		{"0-7", "9-8", ""},
	} {
		if got := near(c[0], c[1]); got != c[2] {
			t.Errorf("%q and %q: got %q, want %q", c[0], c[1], got, c[2])
		}
	}
}

func FuzzNearCPUs(f *testing.F) {
	f.Add("0-7,16-23", "8")
	f.Add("0-4294967295", "-1")
	f.Fuzz(func(t *testing.T, a, b string) {
		if union := near(a, b); union != near(b, a) || union != near(union, a) {
			t.Errorf("%q is not the union of %q and %q", union, a, b)
		}
	})
}

func BenchmarkChoose(b *testing.B) {
	bench := func(name string, m machine, r Request) {
		b.Run(fmt.Sprintf("%d of %d %s", r.Count, len(m), name), func(b *testing.B) {
			for b.Loop() {
				if _, err := Choose(m, r); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	for _, count := range []int{1, 2, 4, 8, 9, 10, 12, 16} {
		bench("GPUs", switched(16), Request{Count: count})
	}
	slices := switched(8).split(8)
	var names []string
	for _, c := range slices {
		names = append(names, c.UUID)
	}
	bench("slices", slices, Request{Count: 1})
	for _, count := range []int{2, 3, 28, 53, 54, 55, 56} {
		bench("slices", slices, Request{Count: count, Only: names})
	}
}

func TestAGrantIsFollowedWhereItCanBe(t *testing.T) {
	m := plain(4)
	m[1].State = gpu.Unavailable
	got, err := Choose(m, Request{Count: 2, Only: []string{"1", "2", "3"}, Granted: []string{"1", "GPU-3"}, Prefer: []int{0}})
	if labels := strings.Join(gpu.Labels(got), ","); err != nil || labels != "2,3" {
		t.Errorf("got %s, %v", labels, err)
	}
	got, err = Choose(m, Request{Count: 1, Granted: []string{"GPU-3"}, Prefer: []int{0}})
	if labels := strings.Join(gpu.Labels(got), ","); err != nil || labels != "3" {
		t.Errorf("got %s, %v", labels, err)
	}
}
