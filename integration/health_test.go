package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

func TestABadGPUTakesOnlyItselfOutOfService(t *testing.T) {
	t.Parallel()
	faults := []struct {
		reason string
		health gpu.Health
		mode   gpu.ComputeMode
	}{
		{reason: "lost: GPU is lost", health: gpu.Health{Lost: "GPU is lost"}},
		{reason: "missing"},
		{reason: "needs a reset", health: gpu.Health{NeedsReset: true}},
		{reason: "ECC errors (2", health: gpu.Health{ECCErrors: 2}},
		{reason: "remapping failed", health: gpu.Health{RemapFailed: true}},
		{reason: "remapping is pending", health: gpu.Health{RemapPending: true}},
		{reason: "prohibited", mode: gpu.ModeProhibited},
		{reason: "Xid 79", health: gpu.Health{Xids: []gpu.Xid{{Code: 79}, {Code: 31}}}},
	}
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	for _, fault := range faults {
		cards := cluster.GPUs("node1", 4)
		cards[0].Xids = []gpu.Xid{{Code: 13}, {Code: 43}} // an application's
		cards[1].Health, cards[1].ComputeMode = fault.health, fault.mode
		if fault.reason == "missing" {
			cards = slices.Delete(cards, 1, 2)
		}
		c.SetGPUs("node1", cards)
		c.AwaitLoad("node1", "gpu=3")
		job := c.Alice().Qsub("-t", "1-3", "-l", "gpu=1", c.Work(), "until", fault.reason)
		var got []string
		for task := range 3 {
			start := c.Started(fmt.Sprint(job, ".", task+1))
			got = append(got, start.GPUs)
			equal(t, "UUIDs stand for indices that may have shifted", strings.HasPrefix(start.Visible, "GPU-"), len(cards) == 3 || cards[1].Lost != "")
		}
		slices.Sort(got)
		equal(t, "GPUs beside one that is "+fault.reason, strings.Join(got, ","), "0,2,3")
		contains(t, c.AwaitState("node1", 1, gpu.Unavailable).Reason, fault.reason)
		c.Signal(fault.reason)
		c.AssertClean()
		c.SetGPUs("node1", cluster.GPUs("node1", 4))
		equal(t, "the state once it has passed", c.Status("node1").GPUs[1].State, gpu.Free)
	}
	equal(t, "tasks finished", len(c.Finished()), 3*len(faults))
}

func TestTheSitesCheckQuarantines(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	// As cuda_memtest's script is called: one visible device, and its number.
	check := c.Write("check.sh", "#!/bin/sh\n[ \"$*\" = 0 ] || exit 9\nverdict="+c.Path("verdict")+".$CUDA_VISIBLE_DEVICES\n[ ! -e $verdict ] || . $verdict\n")
	c.Configure(fmt.Sprintf("[health]\ncheck = %q", check))
	verdict := func(index int, code string) { c.Write(fmt.Sprint("verdict.GPU-node1-", index), code) }
	alice, node := c.Alice(), c.On("node1")

	// A test that dies of a job's own limits quarantines nothing.
	verdict(0, `[ "$(ulimit -v)" = unlimited ] || exit 1`)
	c.AwaitEnd(alice.Qsub("-l", "gpu=1,h_vmem=200M", c.Work()))
	c.AwaitState("node1", 0, gpu.Free)

	verdict(0, "exit 255")
	verdict(1, "exit 25")
	job := alice.Qsub("-l", "gpu=1", c.Work(), "until", "end")
	equal(t, "the GPU after a failed one", c.Started(job).Visible, "1")
	contains(t, c.Status("node1").GPUs[0].Reason, "quarantined", "before job "+job, "status 255")
	contains(t, alice.Log(job), "GPU 1 could not be tested")

	verdict(1, "exit 255")
	c.Signal("end")
	c.AssertClean()
	contains(t, alice.Log(job), "results may be wrong")
	equal(t, "runs of a job whose GPU failed afterwards", len(c.Starts(job)), 1)
	contains(t, c.Status("node1").GPUs[1].Reason, "quarantined", "after job "+job)

	// A slow test holds up no other job, and a job's own deadline passing meanwhile harms no queue.
	verdict(2, "until [ -e "+c.Path("out/tested")+" ]; do sleep 0.1; done")
	slow := alice.Qsub("-notify", "-l", "gpu=1,s_rt=1,h_rt=2", c.Work())
	c.AwaitState("node1", 2, gpu.Leased)
	c.AwaitEnd(alice.Qsub("-l", "gpu=1", c.Work(), "3"))
	equal(t, "starts of the job under test", len(c.Starts(slow)), 0)
	alice.Must("qdel", slow)
	c.Signal("tested")
	c.AssertClean()

	c.Configure(fmt.Sprintf("[health]\ncheck = %q\ntimeout = \"1s\"", check))
	verdict(2, "sleep 1000")
	job = alice.Qsub("-l", "gpu=1", c.Work(), "until", "drained")
	equal(t, "the GPU whose test hangs", c.Started(job).Visible, "2")
	contains(t, node.Must("gpulease", "drain", "2", "--reason", "fan\x1b[31m"), "drained: fan?[31m")
	c.Signal("drained")
	c.AssertClean()
	equal(t, "the drained GPU's job finished", slices.Contains(c.Finished(), job+".1"), true)

	c.LoseState("node1")
	c.Await("a new ledger", func() bool { return c.Read("state/node1/ledger.json") != "" })
	for index, reason := range []string{"quarantined", "quarantined", "drained: fan"} {
		contains(t, c.Status("node1").GPUs[index].Reason, reason)
	}
	if os.Geteuid() == 0 {
		out, _ := node.As("alice").Run("gpulease", "resume", "0")
		contains(t, out, "run this as root")
	}
	contains(t, node.Must("gpulease", "resume", "0,1", "gpu-NODE1-2"), "GPU 0 is free", "GPU 1 is free", "GPU 2 is free")
	c.AwaitLoad("node1", "gpu=4")
}
