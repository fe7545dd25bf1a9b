package integration

import (
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

// awaitWhy waits until the answer has all the parts, and the cluster view the short reason.
func awaitWhy(c *cluster.Cell, job, short string, parts ...string) (answer string, waiter status.Waiter) {
	c.T.Helper()
	defer func() {
		if c.T.Failed() {
			c.T.Logf("job %s has the short reason %q, and this answer:\n%s", job, waiter.Reason, answer)
		}
	}()
	c.Await("the reason "+short, func() bool {
		answer = c.Alice().Must("gpulease", "why", job)
		for _, w := range clusterView(c).Waiting {
			if id, _, _ := strings.Cut(w.Job, "."); id == job {
				waiter = w
			}
		}
		right := strings.Contains(waiter.Reason, short)
		for _, part := range parts {
			right = right && strings.Contains(answer, part)
		}
		return right
	})
	return answer, waiter
}

// followAdvice runs the command that ends an answer.
func followAdvice(user cluster.Shell, answer string) {
	user.MustSh(strings.TrimSpace(answer[strings.LastIndex(answer, ": ")+2:]))
}

func TestWhyAJobIsNotTried(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 4, Settings: "interval = '1s'"})
	alice, bob, root := c.Alice(), c.Root().As("bob"), c.Root()

	held := alice.Qsub("-h", "-l", "gpu=1", c.Work())
	dependent := alice.Qsub("-hold_jid", held, "-l", "gpu=1", c.Work())
	delayed := alice.Qsub("-a", time.Now().Add(48*time.Hour).Format("200601021504"), "-l", "gpu=1", c.Work())
	for _, test := range []struct{ job, short, long string }{
		{dependent, "depends on the end of job " + held, "-hold_jid 0"}, {delayed, "not before", "may not start before"},
		{held, "held", "It is held."},
	} {
		answer, waiter := awaitWhy(c, test.job, test.short, test.long)
		equal(t, "the age is known", time.Since(waiter.Since).Abs() < time.Hour, true)
		followAdvice(alice, answer)
		c.Started(test.job)
	}

	root.Must("qconf", "-Arqs", c.Write("quota", "{\nname gpus\nenabled TRUE\nlimit users {*} to gpu=2\n}\n"))
	first := bob.Qsub("-l", "gpu=2", c.Work(), "until", "end")
	c.Started(first)
	contains(t, alice.Must("gpulease", "why", first), "does not wait", "running on node1")
	awaitWhy(c, bob.Qsub("-l", "gpu=1", c.Work()), "over a quota", "gpus/1 allows gpu=2, with 2 in use")

	// A model that no host has is held. A size is refused, unless the job gets round the check.
	absent := strings.TrimSpace(alice.MustSh("qsub -terse -N absent -ac mine=kept -l gpu=1,gpu_type=H200 " + c.Work() + " 2>warning"))
	contains(t, alice.Must("cat", "warning"), "no host has 1 GPU (model H200)", "The job is held")
	contains(t, alice.Must("qstat", "-j", "absent"), "mine=kept", "no host has that model")
	awaitWhy(c, absent, "held; no host has 1 GPU (model H200)", "The hosts have: 4 T10 (4G)")
	alice.Must("qalter", "-l", "gpu=1,gpu_type=T10", absent)
	alice.Must("qrls", absent)
	c.Started(absent)
	large := alice.Qsub("-clear", "-l", "gpu=1,gpu_mem=40G", c.Work())
	awaitWhy(c, large, "no host has", "40960 MiB", "4 T10 (4G)", "qalter")

	broken := alice.Qsub("-wd", "/nowhere", "-l", "gpu=1", c.Work())
	awaitWhy(c, broken, "in error", "/nowhere", "qmod -cj")
	alice.Must("qdel", large, broken)

	out, err := alice.Run("gpulease", "why", "999")
	equal(t, "an unknown job is an error", err != nil, true)
	contains(t, out, "no job 999 waits or runs")
	c.Signal("end")
	c.AssertClean()
}

func TestWhyAJobGetsNoGPU(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Settings: "interval = '1s'"})
	alice, bob := c.Alice(), c.Root().As("bob")

	// The sensor has not seen a program from outside, so the prolog sends the job back.
	c.AwaitLoad("node1", "gpu=2")
	resume := c.FreezeSensor("node1")
	cards := cluster.GPUs("node1", 2)
	cards[0].MemoryUsedMiB, cards[0].Processes = new(int64(900)), []gpu.Process{{PID: 1, Type: gpu.Compute}}
	c.SetGPUs("node1", cards)
	returned := alice.Qsub("-l", "gpu=2", c.Work())
	c.Reason(returned, "is not started")
	resume()
	awaitWhy(c, returned, "sent back by node1", "It was sent back by node1: ")
	c.SetGPUs("node1", cluster.GPUs("node1", 2))
	c.AwaitEnd(returned)

	holder := bob.Qsub("-l", "gpu=1,h_rt=3600", c.Work(), "until", "end")
	c.Started(holder)
	pair := alice.Qsub("-R", "y", "-p", "0", "-l", "gpu=2,h_rt=7200", c.Work())
	_, waiter := awaitWhy(c, pair, "taken by bob", "job "+holder+".1 of bob", "at the latest")
	equal(t, "the latest start", time.Until(waiter.LatestStart).Round(10*time.Minute), time.Hour)

	// The scheduler keeps the free GPU for the pair.
	c.Root().MustSh("qconf -ssconf | sed 's/^max_reservation.*/max_reservation 5/' >" + c.Path("out/sched") + "; qconf -Msconf " + c.Path("out/sched"))
	late := bob.Qsub("-p", "-100", "-l", "gpu=1,h_rt=36000", c.Work())
	_, waiter = awaitWhy(c, late, "behind job "+pair+" of alice", "free on node1", "shorter time limit")
	equal(t, "the latest start behind it", time.Until(waiter.LatestStart).Round(10*time.Minute), 3*time.Hour)

	contains(t, alice.Must("gpulease", "status", "--cluster", "--html"), "<!", `"user":"bob"`, `"reason":"behind job `+pair, `"hours":[`)
	contains(t, alice.On("node1").Must("gpulease", "status", "--html"), "GPUs of node1", `"job":"`+holder+`.1"`)

	c.On("node1").Must("gpulease", "drain", "1", "--reason", "fan")
	awaitWhy(c, pair, "out of service", "GPU 1 of node1: drained: fan")
	c.On("node1").Must("gpulease", "resume", "1")
	c.Signal("end")
	c.AssertClean()
}
