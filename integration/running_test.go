package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

func nameOf(c *cluster.Cell, job string) string {
	c.T.Helper()
	job, _, _ = strings.Cut(job, ".")
	return strings.TrimSpace(c.Root().MustSh("qstat -j " + job + " | sed -n 's/^job_name: *//p'"))
}

func TestANameNeverShowsAnotherGPU(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 10})
	check := func(options, want string) {
		t.Helper()
		start := hold(c, options)
		c.Await("qsub "+options+" to be named "+want, func() bool { return nameOf(c, start.Job) == want })
	}
	check("-N train -l gpu=1", "train")
	check("-N g0_taken -l gpu=1", "G1-taken")
	equal(t, "the name in the status", c.Status("node1").GPUs[1].JobName, "G1-taken")
	check("-N g2_own -l gpu=1", "g2_own")
	check("-N G0-2cpus", "job-2cpus")
	check("-N g16_water", "g16_water")
	check("-N G3-array -l gpu=1 -t 1-2", "array")
	c.AwaitState("node1", 4, gpu.Leased)

	c.Configure("[job]\nname_after_gpus = true")
	check("-N pair -l gpu=2", "G5+6-pair")
	check("-N array -l gpu=1 -t 1-1", "array")
	c.Root().MustSh("qconf -ds node1")
	start := hold(c, "-N G0-stuck -l gpu=1")
	contains(t, c.Alice().Log(strings.TrimSuffix(start.Job, ".1")), "is not renamed to G8-stuck")
	c.Configure("[job]\nname_convention = false")
	c.Root().MustSh("qconf -as node1")
	check("-N G0-plain -l gpu=1", "G0-plain")
	c.Signal("end")
	c.AssertClean()
}

func TestASuspendedJobKeepsItsGPUs(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	awaitSuspended := func(index int, want bool) {
		t.Helper()
		c.Await(fmt.Sprintf("GPU %d to show suspended: %v", index, want), func() bool {
			return c.Status("node1").GPUs[index].Suspended == want
		})
	}
	batch := hold(c, "-l gpu=1")
	c.Alice().MustSh(cluster.Qrsh() + " -l gpu=1 " + c.Work() + " until end >/dev/null 2>&1 </dev/null &")
	remote := c.Started("2")
	c.Root().Must("qmod", "-sj", "1", "2")
	awaitSuspended(0, true)
	awaitSuspended(1, true)
	contains(t, c.On("node1").Must("gpulease", "status"), "suspended")

	// Where only the queues count, the scheduler knows nothing of another queue's job.
	c.AwaitLoad("node1", "gpu=0")
	contains(t, c.Root().Must("gpulease", "status", "--cluster"), "suspended")
	c.Root().MustSh(`qconf -mattr exechost complex_values gpu=9 node1`)
	waiting := c.Alice().Qsub("-l", "gpu=1", c.Work())
	runJob(c, "", "") // the scheduler has passed the waiting job
	c.Root().MustSh(`qconf -mattr exechost complex_values gpu=2 node1`)

	c.Root().Must("qmod", "-usj", "2")
	awaitSuspended(1, false)
	equal(t, "the holder after the suspension", c.Status("node1").GPUs[1].Job, remote.Job)
	c.Root().Must("qdel", batch.Job)
	equal(t, "the GPU of a job that was deleted while suspended", c.Started(waiting).GPUs, "0")
	equal(t, "the waiting job was sent back", strings.Contains(c.Alice().Log(waiting), "not started"), false)
	c.Signal("end")
	c.AssertClean()
}

func TestADirectoryThatTheExecdKeepsHoldsNoGPU(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 1, Bare: true})
	c.Root().MustSh("qconf -sconf global | sed 's/^execd_params.*/execd_params KEEP_ACTIVE=TRUE/' >global; qconf -Mconf global")
	c.Setup("--per", "slot")
	for range 2 {
		contains(t, runJob(c, onBothHosts+"mpi 2 -l gpu=1", onEachHost(showGrant)), "node2 sees [0]")
		c.AssertClean()
		c.Root().MustSh("kill -KILL " + c.SensorPID("node2")) // its successor finds the directory
	}
	_, err := os.Stat(c.Spool("node2", "active_jobs", "1.1"))
	c.Check(err)
}

// An execd that uses systemd says so in the shepherd's settings. A site's own prolog stands in for that here.
func TestAJobThatSystemdWouldTakeOutOfItsCgroupIsHeld(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 1, Settings: "[confine]\nenabled = true"})
	script := "#!/bin/sh\necho enable_systemd=1 >>/proc/$PPID/cwd/config\nexec " + c.Libexec("launch") + " prolog\n"
	c.Root().Must("qconf", "-mattr", "queue", "prolog", "root@"+c.Write("prolog", script), "all.q")
	job := c.Alice().Qsub("-l", "gpu=1", c.Work())
	c.Await("the job to be held", func() bool { return strings.Contains(c.Alice().Must("qstat"), "Eqw") })
	c.Reason(job, "ENABLE_SYSTEMD")
	equal(t, "unconfined starts", len(c.Starts(job)), 0)
	c.Alice().Must("qdel", job)
	c.AssertClean()
}
