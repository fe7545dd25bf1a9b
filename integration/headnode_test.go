package integration

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

func clusterView(c *cluster.Cell) (view status.Cluster) {
	c.T.Helper()
	c.Check(json.Unmarshal([]byte(c.Alice().Must("gpulease", "status", "--cluster", "--json")), &view))
	return view
}

func TestAnIdleJobIsWarnedAndEndedWhileOthersRunOn(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 5, Bare: true})
	mail := c.Write("mail", "#!/bin/sh\necho \"$GPULEASE_EVENT $GPULEASE_JOB $GPULEASE_USER $GPULEASE_GPUS\" >>"+c.Path("out/mail")+"\n")
	settings := func(more string) {
		c.Configure(fmt.Sprintf("interval = '1s'\n[idle]\nwarn_after = '3s'\nend_after = '6s'\nexempt_users = ['bo*']\nnotify = %q\n%s", mail, more))
	}
	settings("dry_run = true")
	c.Setup()
	alice, bob := c.Alice(), c.Root().As("bob")
	start := func(user cluster.Shell) string {
		job := user.Qsub("-l", "gpu=1", c.Work(), "until", "go")
		c.Started(job)
		return job
	}
	idle, working, unknown, suspended, exempt := start(alice), start(alice), start(alice), start(alice), start(bob)
	c.Root().Must("qmod", "-sj", suspended)
	c.Await("the suspension", func() bool { return c.Status("node1").GPUs[3].Suspended })
	cards := cluster.GPUs("node1", 5)
	cards[0].Utilization, cards[1].Utilization, cards[3].Utilization, cards[4].Utilization = new(0), new(90), new(0), new(0)
	cards[1].MemoryUsedMiB = new(int64(2048))
	c.SetGPUs("node1", cards)

	c.Await("the dry run", func() bool { return strings.Contains(c.Read("out/mail"), "dry-run "+idle+".1 alice 0\n") })
	contains(t, alice.Log(idle), "gpulease: GPU 0 has been idle for ", "this is a dry run")
	c.Await("the idle time at the head node", func() bool {
		seconds := clusterView(c).Hosts[0].GPUs[0].IdleSeconds
		return seconds != nil && *seconds >= 6
	})
	busy := clusterView(c).Hosts[0].GPUs[1]
	equal(t, "the working GPU", fmt.Sprint(*busy.Utilization, *busy.MemoryUsedMiB, *busy.MemoryTotalMiB, *busy.IdleSeconds), "90 2048 4096 0")
	contains(t, alice.Must("gpulease", "status", "--cluster"), "IDLE", "2.0/4G  90%")

	// Some work, and the clock starts again.
	cards[0].Utilization = new(50)
	c.SetGPUs("node1", cards)
	c.Await("the work to be seen", func() bool { return *c.Status("node1").GPUs[0].IdleSeconds == 0 })
	settings("")
	cards[0].Utilization = new(0)
	c.SetGPUs("node1", cards)
	c.AwaitEnd(idle)
	_, sinceWarning, _ := strings.Cut(alice.Log(idle), "the job will be ended in 3s if that goes on")
	contains(t, sinceWarning, "so the job is ended")
	c.Await("the last mail", func() bool { return strings.Contains(c.Read("out/mail"), "end "+idle+".1 alice 0\n") })
	equal(t, "warnings of the exempt job", strings.Count(bob.Log(exempt), "has been idle"), 1)
	for _, job := range []string{working, unknown, suspended} {
		equal(t, "warnings of job "+job, strings.Count(alice.Log(job), "has been idle"), 0)
	}
	c.Signal("go")
	c.Root().Must("qmod", "-usj", suspended)
	cards[1].MemoryUsedMiB, cards[1].Utilization = new(int64(0)), new(0)
	c.SetGPUs("node1", cards)
	c.AssertClean()
	equal(t, "jobs that came to their end", len(c.Finished()), 4)
}

func TestAManagerDrainsAndResumesFromTheHeadNode(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 2, Bare: true, Settings: "interval = '1s'"})
	large := cluster.GPUs("node2", 8)
	for i := range large {
		large[i].MIG = true
		for k := range 7 {
			large[i].Slices = append(large[i].Slices, gpu.Device{
				UUID: fmt.Sprintf("MIG-%d-%d", i, k), Name: "H100 1g.10gb", MemoryTotalMiB: new(int64(9984)), MemoryUsedMiB: new(int64(12)),
				Processes: []gpu.Process{},
			})
		}
	}
	c.SetGPUs("node2", large)
	c.Setup()
	root := c.Root()
	refused := func(user cluster.Shell, line, part string) {
		t.Helper()
		out, err := user.Sh(line)
		if err == nil || !strings.Contains(out, part) {
			t.Errorf("%s: got %v, %s", line, err, out)
		}
	}
	refused(c.Alice(), "gpulease drain --host node1 0", "only a manager")
	refused(c.Alice().On("node1"), "gpulease drain --host node1 0", "only a manager")
	refused(root, "gpulease drain --host nowhere 0", "qconf -sel lists")
	refused(root, "gpulease drain --host node1 7", "node1 has no GPU 7")
	refused(root, "gpulease drain --host node1 GPU-elsewhere", `has no GPU "GPU-elsewhere"`)
	equal(t, "after the refusals", statesOf(c.Status("node1")), "free free")

	reason := `fan, 100% "loud" a=b/c~é ` + strings.Repeat("x", 950)
	contains(t, root.Must("gpulease", "drain", "--host", "node1", "1", "--reason", reason), "GPU 1 of node1 is unavailable: drained: fan")
	contains(t, c.Status("node1").GPUs[1].Reason, reason)
	_, hint, _ := strings.Cut(clusterView(c).Hosts[0].GPUs[1].Reason, "; ")
	contains(t, root.MustSh(strings.TrimSuffix(hint, " ends that")), "GPU 1 of node1 is free")

	equal(t, "slices that answer", strings.Count(root.Must("gpulease", "drain", "--host", "node2", "0,7"), "is unavailable"), 14)
	host := clusterView(c).Hosts[1]
	equal(t, "the large host", fmt.Sprint(len(host.GPUs), host.Omitted, host.GPUs[55].Fault, *host.GPUs[55].MemoryUsedMiB), "56 0 true 12")

	// A host that is down, and reboots.
	root.Must("qconf", "-ke", "node1")
	c.Await("node1 to be down", func() bool { return clusterView(c).Hosts[0].Problem != "" && c.SensorPID("node1") == "" })
	contains(t, root.Must("gpulease", "drain", "--host", "node1", "0"), "The order is kept")
	c.LoseState("node1")
	job := c.Alice().Qsub("-l", "gpu=1", "-q", "all.q@node1", c.Work())
	c.On("node1").MustSh("sge_execd >/dev/null 2>&1")
	equal(t, "the GPU of the first job", c.Started(job).GPUs, "1")
	c.AssertClean()

	// The order is still with the qmaster, and is not carried out twice.
	c.On("node1").Must("gpulease", "resume", "--host", "node1", "0")
	c.AwaitLoad("node1", "gpu=2")
	equal(t, "after a resume on the host", statesOf(c.Status("node1")), "free free")
	root.Must("gpulease", "doctor")
	root.Must("gpulease", "setup", "sge", "--queue", "all.q", "--undo", "--apply")
	equal(t, "complexes after an undo", strings.Count(root.Must("qconf", "-sc"), "gpu_"), 0)
}
