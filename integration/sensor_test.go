package integration

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

func TestOutsideUseWithholdsAGPUUntilItEnds(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	resume := c.FreezeSensor("node1") // so that the scheduler sends a job that the prolog must refuse
	cards := cluster.GPUs("node1", 2)
	cards[0].Processes = []gpu.Process{{PID: 4242, Type: gpu.Compute}}
	cards[1].Processes = []gpu.Process{{PID: 99, Type: gpu.Graphics, Name: "Xorg"}}
	c.SetGPUs("node1", cards)
	both := c.Alice().Qsub("-l", "gpu=2", c.Work())
	c.Reason(both, "used from outside: process 4242")
	contains(t, c.Alice().Log(both), "is not started on node1", "process 4242")
	resume()

	for _, value := range []string{"gpu=1", "gpu_free=1", "gpu_total=2"} {
		c.AwaitLoad("node1", value)
	}
	equal(t, "the GPU left", c.Started(c.Alice().Qsub("-l", "gpu=1", c.Work())).Visible, "1")
	equal(t, "starts of the larger job", len(c.Starts(both)), 0)
	c.SetGPUs("node1", cluster.GPUs("node1", 2))
	equal(t, "GPUs once it has ended", c.Started(both).Visible, "0,1")
	c.AssertClean()
}

func TestAHungOrCrashingDriverHangsNothingElse(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Bare: true})
	library, err := probetest.Build(c.Dir)
	c.Check(err)
	const cards = "gpu GPU-a\ngpu GPU-b\n"
	c.Check(library.SetState(cards))
	c.Configure(fmt.Sprintf("[probe]\nsource = \"nvml\"\nnvml = %q\nsysfs = %q\ntimeout = \"3s\"\n[job]\nexclusive_mode = true", library, c.Path("sys")))
	c.Setup()

	for trouble, reason := range map[string]string{"hang nvmlInit_v2\n": "no answer", "crash nvmlInit_v2\n": "nvmlprobe"} {
		resume := c.FreezeSensor("node1")
		c.Check(library.SetState(trouble + cards))
		job := c.Alice().Qsub("-l", "gpu=1", c.Work())
		contains(t, c.Reason(job, "cannot be probed"), reason)
		resume()
		c.AwaitLoad("node1", "gpu=0")
		equal(t, "a CPU job's GPUs", c.Started(c.Alice().Qsub(c.Work())).Visible, "")
		c.Check(library.SetState(cards))
		c.Started(job)
		c.AssertClean()
	}

	// Exclusive mode lasts as long as the lease, also when no epilog runs.
	job := c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end")
	c.Started(job)
	equal(t, "the leased GPU's mode", library.ComputeMode("GPU-a"), gpu.ModeExclusive)
	c.Root().MustSh("kill -KILL $(cat " + c.Spool("node1", "active_jobs", job+".1", "pid") + ")")
	c.Signal("end")
	c.AssertClean()
	equal(t, "its mode afterwards", library.ComputeMode("GPU-a"), gpu.ModeDefault)
}

func TestASlowReportIdlesNoGPU(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 1})
	first := c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end")
	c.Started(first)
	cards := cluster.GPUs("node1", 1)
	cards[0].Processes = []gpu.Process{{PID: 4242, Type: gpu.Compute}}
	c.SetGPUs("node1", cards)
	c.AwaitLoad("node1", "gpu_free=0")
	c.Root().MustSh(`qconf -sconf global | sed 's/^load_report_time.*/load_report_time 00:00:40/' >global; qconf -Mconf global`)
	c.Await("the execd to take the setting", func() bool {
		return strings.Contains(c.Read("cell/spool/execd/node1/messages"), `"00:00:40" for load_report_time`)
	})
	c.AwaitLoad("node1", "gpu=1")

	// With the sensor stopped, no later report can be what lets the next jobs start.
	c.FreezeSensor("node1")
	next := c.Alice().Qsub("-t", "1-3", "-l", "gpu=1", c.Work())
	c.SetGPUs("node1", cluster.GPUs("node1", 1))
	c.Signal("end")
	c.AssertClean()
	equal(t, "jobs that followed", len(c.Starts(next)), 3)
}

func TestTheExecdSurvivesASensorKilledMidRequest(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 1})
	pid := c.SensorPID("node1")
	// Stop the sensor, and kill it just as a request arrives, while the execd waits for the answer.
	c.Root().MustSh("kill -STOP " + pid + "; read -r -t 60 </proc/" + pid + "/fd/0; kill -KILL " + pid)
	equal(t, "the next job's GPU", c.Started(c.Alice().Qsub("-l", "gpu=1", c.Work())).Visible, "0")
	c.AssertClean()
}

func TestTheSensorAlwaysAnswersAndStaysSmall(t *testing.T) {
	t.Parallel()
	in := cluster.Install(t, 16, "timeout = \"2s\"")
	sensor := cluster.StartSensor(in)
	in.Await("the first probe", func() bool { return strings.Contains(sensor.Ask(), ":gpu:16\n") })
	for range 1000 {
		sensor.Ask()
	}
	if mib := sensor.ResidentMiB(); mib >= 20 {
		t.Errorf("the sensor has %.1f MiB resident", mib)
	}

	simulation := in.Path("gpus", sensor.Host+".json")
	for _, trouble := range []func(){
		func() { in.Check(os.Remove(simulation)); in.Check(syscall.Mkfifo(simulation, 0o644)) },
		func() { in.Write("gpus/"+sensor.Host+".json", "{") },
		func() { in.Configure("source = 3") },
	} {
		trouble()
		in.Await("no GPU to be offered", func() bool { return strings.Contains(sensor.Ask(), ":gpu:0\n") })
		contains(t, sensor.Ask(), ":gpu_total:16\n", ":gpu_state:v1/", "/problem~")
		in.Configure("timeout = \"2s\"")
		in.SetGPUs(sensor.Host, cluster.GPUs(sensor.Host, 16))
		in.Await("the GPUs to return", func() bool { return strings.Contains(sensor.Ask(), ":gpu:16\n") })
	}
}
