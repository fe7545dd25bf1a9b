package integration

import (
	"strconv"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

// followUp shows that all GPUs are usable, each by one job.
func followUp(t *testing.T, c *cluster.Cell) {
	t.Helper()
	c.AssertClean()
	all := c.Alice().Qsub("-l", "gpu=4", c.Work())
	c.Alice().Qsub("-t", "1-8", "-l", "gpu=1", c.Work(), "0.1")
	equal(t, "GPUs afterwards", c.Started(all).Visible, "0,1,2,3")
	c.AssertClean()
}

func TestEveryEndingFreesTheGPU(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	alice := c.Alice()
	hold := func(options ...string) string {
		job := alice.Qsub(append(options, "-l", "gpu=1", c.Work(), "until", "end")...)
		c.Started(job)
		return job
	}
	alice.MustSh("mkdir gone")
	deleted, rerun := hold(), hold("-r", "y")
	timed := alice.Qsub("-l", "gpu=1,h_rt=2", "-b", "y", "sleep", "1000")
	homeless := alice.Qsub("-l", "gpu=1", "-wd", c.Path(alice.Home(), "gone"), c.Write("remove.sh", "#!/bin/sh\nrm -rf \"$PWD\"\n"))

	alice.Must("qdel", deleted)
	c.Root().Must("qmod", "-rj", rerun)
	c.Await("the rerun", func() bool { return len(c.Starts(rerun)) == 2 })
	c.AwaitEnd(deleted, timed)
	// No epilog runs for a job without a directory, and Grid Engine itself puts the job into error.
	c.Reason(homeless, "can't chdir")
	alice.Must("qdel", homeless)
	c.Await("only the rerun to hold a GPU", func() bool { return len(c.Ledger("node1").Leases) == 1 })
	c.Signal("end")
	followUp(t, c)
}

func TestAKilledShepherdLeavesTheGPUWithItsProcess(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	job := c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end")
	pid, _ := strconv.Atoi(c.Started(job).PID)
	c.Root().MustSh("kill -KILL $(cat " + c.Spool("node1", "active_jobs", job+".1", "pid") + ")")
	c.AwaitEnd(job)

	// The process has not touched its GPU yet, but it still may.
	c.AwaitLoad("node1", "gpu=3")
	contains(t, c.Status("node1").GPUs[0].Reason, "job "+job+".1", "has ended", "process ")
	c.Write("state/node1/ledger.json", "torn") // the job's directory is gone, but not its receipt
	c.AwaitEnd(c.Alice().Qsub("-t", "1-8", "-l", "gpu=1", c.Work(), "0.1"))

	cards := cluster.GPUs("node1", 4)
	cards[0].Processes = []gpu.Process{{PID: pid, Type: gpu.Compute, Name: "train"}}
	c.SetGPUs("node1", cards)
	c.Signal("end")
	c.AwaitEnd(c.Alice().Qsub("-t", "1-8", "-l", "gpu=1", c.Work(), "0.1"))
	contains(t, c.Status("node1").GPUs[0].Reason, "job "+job+".1", "process "+strconv.Itoa(pid)+" (train)")
	for _, start := range c.Starts("")[1:] {
		equal(t, start.Job+" got the dead job's GPU", start.Visible == "0", false)
	}
	c.SetGPUs("node1", cluster.GPUs("node1", 4))
	followUp(t, c)
}

func TestLeasesOutliveARestartAnUpgradeAndACorruptLedger(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	held := c.Alice().Qsub("-l", "gpu=2", c.Work(), "until", "end")
	c.Started(held)
	others := func(after string) {
		t.Helper()
		job := c.Alice().Qsub("-t", "1-4", "-l", "gpu=1", c.Work(), "0.1")
		c.AwaitEnd(job)
		equal(t, "tasks after "+after, len(c.Starts(job)), 4)
		equal(t, "double use after "+after, c.Doubles(), "")
		equal(t, "the holder after "+after, c.Status("node1").GPUs[1].Job, held+".1")
	}

	sensor := c.SensorPID("node1")
	c.Reinstall()
	c.Await("the new sensor", func() bool { now := c.SensorPID("node1"); return now != "" && now != sensor })
	others("an upgrade")

	for _, damage := range []string{c.Read("state/node1/ledger.json")[:100], "{}"} {
		c.Await("the ledger to be set aside", func() bool {
			if c.Read("state/node1/ledger.json.corrupt") == damage {
				return true
			}
			c.Write("state/node1/ledger.json", damage) // again, if a sweep has just replaced it
			return false
		})
		others("a corrupt ledger")
	}
	c.LoseState("node1")
	others("the loss of the state directory")

	pidFile := c.Spool("node1", "execd.pid")
	c.On("node1").MustSh("pid=$(cat " + pidFile + "); kill -KILL $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done; sge_execd >/dev/null 2>&1")
	others("an execd restart")
	c.Signal("end")
	followUp(t, c)
}

func TestLeftoversAreEndedOnlyOnRequestAndOnlyTheJobs(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	login := c.Alice().On("node1")
	stranger := strings.TrimSpace(login.MustSh("setsid sleep 1000 >/dev/null 2>&1 & echo $!"))
	job := c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "never")
	own := c.Started(job).PID
	onGPU := func(pids ...string) {
		cards := cluster.GPUs("node1", 2)
		for _, pid := range pids {
			n, _ := strconv.Atoi(pid)
			cards[0].Processes = append(cards[0].Processes, gpu.Process{PID: n, Type: gpu.Compute})
		}
		c.SetGPUs("node1", cards)
	}
	alive := func(pid string) bool { _, err := c.Root().Sh("kill -0 " + pid); return err == nil }
	onGPU(own, stranger)
	if out, err := c.On("node1").Run("gpulease", "release", job); err == nil || !strings.Contains(out, "still runs") {
		t.Errorf("a running job was released: %s", out)
	}
	c.Root().MustSh("kill -KILL $(cat " + c.Spool("node1", "active_jobs", job+".1", "pid") + ")")
	c.AwaitLoad("node1", "gpu=1")
	equal(t, "the job's process lives by default", alive(own), true)

	c.Configure("[job]\nkill_leftovers = true")
	c.Await("the job's process to be ended", func() bool { return !alive(own) })
	equal(t, "the same user's other process lives", alive(stranger), true)

	onGPU(stranger)
	contains(t, c.On("node1").Must("gpulease", "release", job), "is released")
	contains(t, c.AwaitState("node1", 0, gpu.Busy).Reason, "process "+stranger)
	onGPU()
	c.AssertClean()
}
