package integration

import (
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/integration/mix"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

var mixJobs = flag.Int("mix.jobs", 60, "jobs in the mix of requests; from 300 on, under 2% may be sent back")

// startMixed sets up a cell with the hosts of the mix. Those that are not mixed report every 40 s afterwards.
func startMixed(t *testing.T, hosts int) *cluster.Cell {
	t.Helper()
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: hosts, Bare: true, Settings: mix.Settings})
	for _, host := range c.Hosts {
		c.SetGPUs(host, mix.Cards(host))
	}
	c.Setup()
	c.Root().MustSh("qconf -sconf | sed 's/^load_report_time.*/load_report_time 40/' >global; qconf -Mconf $PWD/global")
	return c
}

func sentBack(c *cluster.Cell) string {
	out, _ := c.Alice().Sh("cat *.[oe][0-9]* | grep 'is not started'")
	return out
}

func TestAJobGetsTheKindThatItAsksFor(t *testing.T) {
	c := startMixed(t, 2)
	alice := c.Alice()
	gets := func(want string, options ...string) string {
		t.Helper()
		job := alice.Qsub(append(options, c.Work(), "until", "end")...)
		start := c.Started(job)
		equal(t, fmt.Sprint("the GPUs for ", options), start.Host+" "+start.GPUs, want)
		return job
	}
	gets("node1 2,3", "-l", "gpu=2,gpu_type=!(RTX_3090|A100*)&!V*")
	gets("node1 4", "-w", "e", "-l", "gpu=1,gpu_type=v100*")
	gets("node2 0", "-l", "gpu=1,gpu_type=A100*")
	asked := gets("node2 4:0", "-l", "gpu=1,gpu_type=3g.40gb")
	gets("node2 1,2", "-l", "gpu=2,gpu_mem=40G")
	gets("node2 3", "-l", "gpu=1,h=node2")
	told := gets("node2 4:1", "-l", "gpu=1,h=node2")
	c.Await("the scheduler to hear that a plain job has the last whole card", func() bool {
		return !strings.Contains(alice.Must("qhost", "-h", "node2", "-F", "gpu_offer"), "80G:8+")
	})
	whole := alice.Qsub("-l", "gpu=1,gpu_whole,h=node2", c.Work())
	gets("node1 0,1", "-l", "gpu=2")
	gets("node1 5", "-l", "gpu=1")
	contains(t, alice.Log(told), "GPU 4:1 is a MIG slice")
	equal(t, "a job that asked for a slice is warned", strings.Contains(alice.Log(asked), "is a MIG slice"), false)
	equal(t, "starts of the job that insists on a whole card", len(c.Starts(whole)), 0)
	c.Signal("end")
	c.AssertClean()
	equal(t, "jobs that were sent back", sentBack(c), "")

	for request, parts := range map[string][]string{
		"gpu=3,gpu_type=RTX_3090*":   {"no host has 3 GPUs (model RTX_3090*)", "2 RTX_3090 (24G, capability 8.6)"},
		"gpu=7":                      {"no host has 7 GPUs"},
		"gpu=3,gpu_mem=40G,h=node1":  {"no host has 3 GPUs (40960 MiB)"},
		"gpu=2,gpu_type=*MIG*":       {"no host has"},
		"gpu_share=1G":               {"no host has a share of 1G"},
		"gpu=1,gpu_cc=9,gpu_whole=1": {"compute capability 9.0, whole"},
	} {
		out, err := alice.Run("qsub", "-l", request, c.Work())
		equal(t, request+" is refused", err != nil, true)
		contains(t, out, parts...)
	}
	out := alice.MustSh("qsub -sync y -j y -o typed -l gpu_mem=1G " + c.Work() + " 2>&1; cat typed")
	equal(t, "times that a job without a count is told", strings.Count(out, "so it gets none"), 2)

	// Without the JSV, the first prolog does its work.
	held, moved := alice.Qsub("-clear", "-l", "gpu=5,gpu_mem=40G", c.Work()), alice.Qsub("-clear", "-l", "gpu=3,gpu_mem=45G", c.Work())
	equal(t, "the host of a job that only one host can serve", c.Started(moved).Host, "node2")
	c.Await("the impossible job to be held", func() bool { return strings.Contains(alice.Must("qstat"), "Eqw") })
	contains(t, alice.Must("qstat", "-j", held), "no host has 5 GPUs", "the job is held")
	alice.Must("qdel", held)

	c.Root().Must("qconf", "-au", "alice", "arusers")
	reservation := strings.Fields(alice.Must("qrsub", "-d", "600", "-l", "gpu=1,gpu_mem=20G,gpu_kind_V100_PCIE_32GB=1"))[3]
	gets("node1 4", "-ar", reservation, "-l", "gpu=1,gpu_type=V100*,h_rt=60")
	alice.Must("qrdel", reservation)
	c.AssertClean()
	contains(t, c.Root().Must("gpulease", "setup", "sge", "--queue", "all.q"), "Nothing to change")
	c.Root().Must("gpulease", "doctor")

	c.Root().MustSh("qconf -sconf | sed 's/^load_report_time.*/load_report_time 2/' >global; qconf -Mconf $PWD/global")
	c.Setup("--undo")
	left, _ := c.Root().Sh("{ qconf -sc; qconf -se node1; qconf -srqsl; qconf -sconf node2; ls $SGE_ROOT/default/common; } 2>&1 | " +
		"grep -E 'gpu_|gpulease[-_][^t]|sge_request|load_report_time'")
	equal(t, "what an undo leaves", left, "")
}

func TestJobsShareACard(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Bare: true})
	check := c.Write("check", "#!/bin/sh\necho $GPULEASE_GPUS >>"+c.Path("out/tested")+"\n")
	settings := fmt.Sprintf("[gpus]\nshared = [1]\n[health]\ncheck = %q\n[metrics]\ntextfile = %q\n", check, c.Path("metrics"))
	c.Configure(settings)
	c.Setup()
	alice, bob := c.Alice(), c.Root().As("bob")
	show := c.Write("show", "#!/bin/sh\necho $GPULEASE_SHARE_MIB $XLA_PYTHON_CLIENT_PREALLOCATE $TF_FORCE_GPU_ALLOW_GROWTH\nexec \"$@\"\n")
	greedy := alice.Qsub("-l", "gpu_share=1G", "-v", "XLA_PYTHON_CLIENT_PREALLOCATE=own", show, c.Work(), "until", "greedy")
	modest := bob.Qsub("-w", "e", "-l", "gpu_share=2G", c.Work(), "until", "end")
	waiting := alice.Qsub("-l", "gpu_share=2G", c.Work())
	equal(t, "the shares' GPU", c.Started(greedy).GPUs+c.Started(modest).GPUs, "11")
	contains(t, alice.Log(greedy), "has a share of 1G on GPU 1", "1024 own true")
	c.AwaitEnd(alice.Qsub("-l", "gpu=1", c.Work()))
	contains(t, c.On("node1").MustSh("qwrap --busy fail --memory 1G printenv GPULEASE_GPUS; qwrap -q --memory 2G printenv GPULEASE_GPUS"),
		"1\n0\n")
	out, _ := alice.Run("qsub", "-l", "gpu=1,gpu_share=1G", c.Work())
	contains(t, out, "leave one of them out")

	cards := cluster.GPUs("node1", 2)
	cards[1].Processes = []gpu.Process{computing(c.Started(greedy).PID, 1500), computing(c.Started(modest).PID, 700)}
	cards[1].MemoryUsedMiB = new(int64(2200))
	c.SetGPUs("node1", cards)
	named := "job " + greedy + ".1 of alice uses 1500 MiB, over its share of 1G"
	c.Await("both logs to name the job", func() bool {
		return strings.Contains(alice.Log(greedy), named) && strings.Contains(bob.Log(modest), named)
	})
	g := c.Status("node1").GPUs[1]
	contains(t, g.Reason, named)
	equal(t, "holders", len(g.Holders), 2)
	c.Await("the cluster view and the metrics to show both", func() bool {
		view := alice.Must("gpulease", "status", "--cluster")
		return strings.Contains(view, " "+greedy+".1 ") && strings.Contains(view, " "+modest+".1 ") &&
			strings.Count(c.Read("metrics"), "gpulease_gpu_share_used_bytes{") == 2
	})

	// The neighbour's process stays on the card, and the share is released all the same.
	c.Configure(settings + "[job]\nkill_over_share = true")
	c.AwaitEnd(greedy)
	cards[1].Processes, cards[1].MemoryUsedMiB = cards[1].Processes[1:], new(int64(700))
	c.SetGPUs("node1", cards)
	c.AwaitEnd(waiting)
	c.Signal("end")
	c.AssertClean()
	contains(t, alice.Log(greedy), "held a share of 1024 MiB", "peak memory 1500 MiB")
	contains(t, bob.Log(modest), "peak memory 700 MiB")
	equal(t, "GPUs that were tested", c.Read("out/tested"), "0\n0\n")
	equal(t, "overbooking", c.Doubles(), "")
}

func TestAMixOfRequestsKeepsEveryGPUBusy(t *testing.T) {
	c := startMixed(t, len(mix.Hosts))
	// The scheduler runs every 15 s unless a site changes that. The other tests make it run every second, and after each event.
	c.Root().MustSh(`qconf -ssconf | sed -E 's/^schedule_interval.*/schedule_interval 0:0:3/; s/^(flush_[a-z_]*).*/\1 0/' >sched; qconf -Msconf sched`)
	refusals := mix.Run(t, mix.Cluster{
		Installation: c.Installation,
		Submit: func(requests []string) []string {
			const loop = `i=0; for request; do qsub -terse -l "$request" -b y -shell n $0 until end$((i++)); done`
			return strings.Fields(c.Alice().Must("bash", append([]string{"-c", loop, c.Work()}, requests...)...))
		},
		Status: func() (hosts []status.Report) {
			for _, host := range c.Hosts {
				hosts = append(hosts, c.Status(host))
			}
			return hosts
		},
		SentBack: func() string { return sentBack(c) },
	}, *mixJobs)
	if *mixJobs >= 300 && refusals*100 >= 2**mixJobs {
		t.Errorf("%d of %d jobs were sent back", refusals, *mixJobs)
	}
	c.AssertClean()
}
