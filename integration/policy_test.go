package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// policyCell runs the commands of docs/policy.md. Its one host is node1.
type policyCell struct {
	*cluster.Cell
	alice, bob cluster.Shell
}

func startPolicyCell(t *testing.T, o cluster.Options) policyCell {
	t.Helper()
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, o)
	return policyCell{c, c.Alice(), c.Root().As("bob")}
}

// recipe returns the one code block of the page that has part.
func (c policyCell) recipe(part string) string {
	c.T.Helper()
	found := slices.DeleteFunc(shellBlocks(c.Installation, "policy.md"), func(block string) bool { return !strings.Contains(block, part) })
	if len(found) != 1 {
		c.T.Fatalf("%d code blocks of the page have %q", len(found), part)
	}
	return found[0]
}

// submit queues a job that runs until the signal.
func (c policyCell) submit(who cluster.Shell, options, signal string) string {
	c.T.Helper()
	return who.Qsub(append(strings.Fields(options), c.Work(), "until", signal)...)
}

// submitAsPrinted runs the page's qsub that has part, with a job.sh that runs until the signal.
func (c policyCell) submitAsPrinted(who cluster.Shell, part, signal string) string {
	c.T.Helper()
	c.Write(who.Home()+"/job.sh", "#!/bin/sh\nexec "+c.Work()+" until "+signal+"\n")
	return strings.Fields(who.MustSh(c.recipe(part)))[2]
}

// passedOver checks that the jobs still wait when a later one, which needs no GPU, has started.
func (c policyCell) passedOver(jobs ...string) {
	c.T.Helper()
	c.Started(c.bob.Qsub("-l", "h_rt=60", c.Work()))
	waiting := c.Root().Must("qstat", "-u", "*", "-s", "p")
	for _, job := range jobs {
		equal(c.T, "job "+job+" waits", strings.Contains(waiting, " "+job+" 0.") && len(c.Starts(job)) == 0, true)
	}
}

// used waits until the share tree has booked at least that much usage to a user.
func (c policyCell) used(user string, least float64) {
	c.T.Helper()
	c.Await("the usage of "+user, func() bool {
		out, _ := c.Root().Sh("$SGE_ROOT/utilbin/*/sge_share_mon -c 1 -f user_name,usage | grep -w " + user)
		var amount float64
		_, _ = fmt.Sscanf(out, user+" %g", &amount)
		return amount >= least
	})
}

func TestPolicyQuota(t *testing.T) {
	c := startPolicyCell(t, cluster.Options{GPUs: 14})
	c.Root().MustSh(c.recipe("name     gpus_per_user"))
	c.Started(c.submit(c.bob, "-pe smp 2 -l gpu=3", "first"))
	over, fits := c.submit(c.bob, "-l gpu=2", "end"), c.submit(c.bob, "-l gpu=1", "end")
	c.Started(fits)
	equal(t, "alice's GPUs", count(c.Started(c.submit(c.alice, "-l gpu=8", "end")).Visible), 8)
	ninth := c.submit(c.alice, "-l gpu=1", "end")
	c.passedOver(over, ninth)
	c.Reason(over, "gpus_per_user")
	contains(t, c.Root().Must("qquota", "-u", "bob"), "gpu=4/4")
	c.Root().Must("gpulease", "doctor")
	c.Signal("first")
	c.Started(over)
	c.Signal("end")
	c.AssertClean()
}

func TestPolicyQuotaOfShares(t *testing.T) {
	c := startPolicyCell(t, cluster.Options{Bare: true, Settings: "[gpus]\nshared = [0]"})
	cards := cluster.GPUs("node1", 2)
	cards[0].MemoryTotalMiB, cards[1].MemoryTotalMiB = new(int64(80<<10)), new(int64(80<<10))
	c.SetGPUs("node1", cards)
	c.Setup()
	c.Root().MustSh(c.recipe("name     gpus_per_user") + c.recipe("resource_quota limit gpu_share"))
	contains(t, c.Root().Must("qconf", "-srqs", "gpus_per_user"), "gpu=4")
	first, over := c.submit(c.bob, "-l gpu_share=30G", "first"), c.submit(c.bob, "-l gpu_share=20G", "end")
	c.Started(first)
	c.Started(c.submit(c.alice, "-l gpu_share=20G", "end"))
	c.Reason(over, "gpus_per_user")
	c.Signal("first")
	c.Signal("end")
	c.AssertClean()
}

func TestPolicyLargeJobs(t *testing.T) {
	c := startPolicyCell(t, cluster.Options{GPUs: 4})
	c.Started(c.submit(c.bob, "-l gpu=1,h_rt=1:00:00", "first"))
	large := c.submitAsPrinted(c.alice, "qsub -R y", "large")
	c.Started(c.submit(c.bob, "-l gpu=1,h_rt=2:00:00", "first")) // without the recipe, it overtakes

	c.Root().MustSh(c.recipe("max_reservation"))
	c.passedOver(large)
	long, endless := c.submit(c.bob, "-l gpu=1,h_rt=3:00:00", "end"), c.submit(c.bob, "-l gpu=1", "end")
	c.Started(c.submit(c.bob, "-l gpu=1,h_rt=0:30:00", "first"))
	c.Signal("first")
	equal(t, "the large job's GPUs", count(c.Started(large).Visible), 4)
	equal(t, "the starts of later jobs", len(c.Starts(long))+len(c.Starts(endless)), 0)
	c.Signal("large")
	c.Signal("end")
	c.AssertClean()
}

func TestPolicyReservation(t *testing.T) {
	c := startPolicyCell(t, cluster.Options{GPUs: 2})
	reserve := c.recipe("qrsub")
	c.Root().MustSh(c.recipe("arusers"))
	out, _ := c.bob.Sh(reserve)
	contains(t, out, "arusers")
	contains(t, c.alice.MustSh(reserve), "reservation 1 has been granted")
	early, endless := c.submitAsPrinted(c.alice, "qsub -ar", "end"), c.submit(c.bob, "-l gpu=1", "end")
	c.AwaitEnd(c.bob.Qsub("-l", "gpu=2,h_rt=0:10:00", c.Work()))
	c.passedOver(early, endless)
	contains(t, c.Root().Must("qrstat", "-u", "*"), "alice")

	_, fromNow, _ := strings.Cut(reserve, `)" `)
	contains(t, c.alice.MustSh("qrsub "+fromNow), "reservation 2 has been granted")
	short := c.submit(c.bob, "-l gpu=1,h_rt=0:10:00", "end")
	c.passedOver(short)
	one, other := c.submit(c.alice, "-ar 2 -l gpu=1", "end"), c.submit(c.alice, "-ar 2 -l gpu=1", "end")
	equal(t, "the GPUs in the reservation", count(c.Started(one).Visible)+count(c.Started(other).Visible), 2)
	c.Signal("end")
	c.AwaitEnd(one, other)
	c.alice.MustSh("qrdel 1; qrdel 2")
	c.AssertClean()
}

// firstInLine lets a job of alice's and a later one of bob's wait for all of the host's GPUs, and returns whose starts first.
func (c policyCell) firstInLine(signal string) string {
	c.T.Helper()
	c.Root().Must("qmod", "-d", "all.q")
	alices := c.submit(c.alice, "-l gpu=4", signal)
	bobs := c.submit(c.bob, "-l gpu=4", signal)
	c.Root().Must("qmod", "-e", "all.q")
	c.Await("a job to start", func() bool { return len(c.Starts(alices))+len(c.Starts(bobs)) > 0 })
	first := map[bool]string{true: "alice", false: "bob"}[len(c.Starts(alices)) > 0]
	c.Signal(signal)
	return first
}

func TestPolicyFairShare(t *testing.T) {
	c := startPolicyCell(t, cluster.Options{GPUs: 4})
	c.Root().MustSh(c.recipe("qconf -Astree") + "qconf -mattr pe accounting_summary TRUE smp")
	c.AwaitEnd(c.alice.Qsub("-pe", "smp", "4", "-l", "gpu=4", c.Work(), "4"))
	c.used("alice", 12)
	equal(t, "the first in line", c.firstInLine("end"), "bob")
	c.AssertClean()
}

func TestOCSPolicyFairShareByGPUTime(t *testing.T) {
	if !cluster.IsOCS() {
		t.Skip("make test-ocs runs this test")
	}
	c := startPolicyCell(t, cluster.Options{GPUs: 4})
	c.Check(os.Rename(copyExample(c.Cell, "policy", "count-gpu-time.sh"), c.Libexec("count-gpu-time.sh")))
	c.Root().MustSh(c.recipe("qconf -Astree") + strings.Replace(c.recipe("count-gpu-time.sh"), "/usr/local", c.Prefix, 1))
	c.Root().Must("gpulease", "doctor")
	c.AwaitEnd(c.alice.Qsub("-l", "gpu=4", c.Work(), "4"), c.bob.Qsub("-pe", "smp", "8", c.Work(), "4"))
	c.used("alice", 12)
	equal(t, "the first in line", c.firstInLine("end"), "bob")
	c.AssertClean()
}

func TestPolicyPreemption(t *testing.T) {
	c := startPolicyCell(t, cluster.Options{GPUs: 4, Bare: true})
	c.Root().Must("qconf", "-dq", "all.q")
	copyExample(c.Cell, "preemption", "wait-for-low.sh")
	c.Root().Must(copyExample(c.Cell, "preemption", "setup.sh"), "4", "node1")
	c.Root().MustSh(c.recipe("urgent_gpus"))
	lowScript, urgentScript := copyExample(c.Cell, "preemption", "low.sh"), copyExample(c.Cell, "preemption", "urgent.sh")
	bobs, tooLarge := c.submit(c.bob, urgentScript, "end"), c.submit(c.alice, "-l gpu=3 "+urgentScript, "end")
	low := c.submit(c.bob, "-l gpu=4 "+lowScript, "end")
	c.Started(low)
	c.Reason(bobs, "no permission")
	c.Reason(tooLarge, "urgent_gpus")
	equal(t, "the urgent job's GPUs", count(c.Started(c.alice.Qsub("-l", "gpu=2", urgentScript, c.Work())).Visible), 2)
	c.Await("the second run of the low-priority job", func() bool { return len(c.Starts(low)) > 1 })
	c.Root().Must("qdel", bobs, tooLarge)
	c.Signal("end")
	c.AssertClean()
}
