package pbs

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// startPolicyCluster starts a cluster for the commands of docs/policy.md, in which job.sh holds its GPUs until it is stopped.
// It waits until each host counts that many whole GPUs of at least 16G.
func startPolicyCluster(t *testing.T, settings, whole string) cluster {
	c := startCluster(t)
	c.configure(settings)
	c.root("master", "gpulease setup pbs --apply")
	c.hurry()
	for _, user := range []string{"alice", "bob"} {
		write(t, c.path("pbs/home", user, "job.sh"), "#!/bin/sh\nHOLD=600 exec "+c.path("job.sh")+"\n")
	}
	for _, host := range nodes() {
		c.offers(host, "gpu_size_16G", whole)
	}
	return c
}

// recipe returns the one code block of the page that has part.
func (c cluster) recipe(part string) string {
	c.t.Helper()
	var found []string
	for _, rest := range strings.Split(read("../../docs/policy.md"), "```sh\n")[1:] {
		if block, _, _ := strings.Cut(rest, "```"); strings.Contains(block, part) {
			found = append(found, block)
		}
	}
	equal(c.t, "the number of code blocks with "+part, len(found), 1)
	return "set -e\n" + found[0]
}

func (c cluster) hold(user, options string) string {
	c.t.Helper()
	return c.run("master", user, "qsub -f "+options+" job.sh")
}

// running starts a job, and returns its id.
func (c cluster) running(user, options string) string {
	c.t.Helper()
	id := c.hold(user, options)
	c.started(id, 1)
	return id
}

// waits checks that the scheduler has looked at a job and left it waiting, for that reason.
func (c cluster) waits(id, reason string) {
	c.t.Helper()
	c.awaitAttribute(id, "comment", reason)
	equal(c.t, "what job "+id+" saw", read(c.path("marks", id)), "")
}

func (c cluster) endAll() {
	c.t.Helper()
	c.root("master", "qselect -s Q | xargs -r qdel")
	c.stop(strings.Fields(c.root("master", "qselect"))...)
	c.drain()
}

func TestRealPolicyQuota(t *testing.T) {
	c := startPolicyCluster(t, "", "4")
	c.root("master", c.recipe("[u:PBS_GENERIC=4]")+c.recipe("[u:alice=8]"))
	first := c.running("bob", "-l select=2:gpu=2 -l place=scatter")
	over := c.hold("bob", "-l gpu=1")
	c.waits(over, "limit reached on resource gpu")
	contains(t, c.root("master", "qstat -sw"), "limit reached on resource gpu")
	c.stop(first)
	c.started(over, 1)
	c.running("alice", "-l select=7:gpu=1")
	c.root("master", "gpulease doctor")
	c.endAll()
}

func TestRealPolicyQuotaOfShares(t *testing.T) {
	c := startPolicyCluster(t, "gpus.shared = [3]", "3")
	c.root("master", c.recipe("max_run_res.gpu_share"))
	c.running("bob", "-l gpu_share=30gb")
	c.waits(c.hold("bob", "-l gpu_share=20gb"), "limit reached on resource gpu_share")
	c.running("alice", "-l gpu_share=20gb")
	c.endAll()
}

func TestRealPolicyLargeJobs(t *testing.T) {
	c := startPolicyCluster(t, "", "4")
	c.root("master", "pbsnodes -o node2")
	first := c.running("bob", "-l gpu=1,walltime=1:00:00")
	large := c.alice(c.recipe("walltime=24:00:00"))
	second := c.running("bob", "-l gpu=1,walltime=2:00:00") // without the recipe, it overtakes

	c.root("master", c.recipe("strict_ordering"))
	c.awaitAttribute(large, "estimated.exec_vnode", "node1")
	t.Log(c.alice("qstat -T"))
	long, endless := c.hold("bob", "-l gpu=1,walltime=3:00:00"), c.hold("bob", "-l gpu=1")
	short := c.running("bob", "-l gpu=1,walltime=0:30:00")
	c.waits(long, "top job")
	c.waits(endless, "top job")
	c.stop(first, second, short)
	contains(t, c.started(large, 1), "cuda=[0,1,2,3]")
	c.endAll()
}

func TestRealPolicyReservation(t *testing.T) {
	c := startPolicyCluster(t, "", "4")
	c.root("master", "pbsnodes -o node2")
	c.root("master", c.recipe("acl_resv_users"))
	reserve := func(command, state string) string {
		queue, _, _ := strings.Cut(c.alice(command), ".")
		eventually(t, "the reservation", func() bool { return strings.Contains(c.alice("pbs_rstat "+queue), " "+state+" ") })
		return queue
	}
	use := func(queue string) string { return c.alice(strings.Replace(c.recipe("-q R1"), "R1", queue, 1)) }
	contains(t, c.fails("master", "bob", c.recipe("pbs_rsub")), "not authorized")

	tomorrow := reserve(c.recipe("pbs_rsub"), "CO")
	early := use(tomorrow)
	c.waits(c.hold("bob", "-l gpu=3"), "reservation")
	c.running("bob", "-l gpu=4,walltime=0:10:00")
	equal(t, "the state of a job before its reservation", c.attribute(early, "job_state"), "Q")
	c.endAll()
	c.alice("pbs_rdel " + tomorrow)

	now := reserve(strings.Replace(c.recipe("pbs_rsub"), "'tomorrow 09:00' +%Y%m%d%H%M", "'+10 sec' +%Y%m%d%H%M.%S", 1), "RN")
	c.running("bob", "-l gpu=2,walltime=0:10:00")
	c.waits(c.hold("bob", "-l gpu=1,walltime=0:10:00"), "resource: gpu")
	c.started(use(now), 1)
	c.started(use(now), 1)
	c.endAll()
}

func TestRealPolicyFairShare(t *testing.T) {
	c := startPolicyCluster(t, "", "4")
	c.root("master", c.recipe("fair_share"))
	eventually(t, "the hook to reach the hosts", func() bool { return c.hookOnNodes("count_gpus", true) })
	usage := func(user string) (seconds float64) {
		out, _ := c.try("master", "root", "pbsfs -g "+user+" | sed -n 's/^usage[^:]*: *//p'")
		_, _ = fmt.Sscan(out, &seconds)
		return seconds
	}
	gpus, cores := c.running("alice", "-l select=2:gpu=3+1:ncpus=1"), c.running("bob", "-l select=1:ncpus=12")
	c.awaitAttribute(gpus, "resources_used.gpu", "6")
	eventually(t, "alice's GPU-seconds", func() bool { return usage("alice") >= 30 })
	t.Log(c.root("master", "pbsfs"))
	equal(t, "whether bob has used nothing, which PBS may show as 1", usage("bob") <= 1, true)

	alices, bobs := c.hold("alice", "-l select=2:gpu=4"), c.hold("bob", "-l select=2:gpu=4")
	c.stop(gpus, cores)
	c.started(bobs, 1)
	c.waits(alices, "resource: gpu")
	c.root("master", "gpulease doctor")
	contains(t, c.root("master", "gpulease setup pbs"), "Nothing to change")
	c.endAll()
}

func TestRealPolicyPreemption(t *testing.T) {
	c := startPolicyCluster(t, "", "4")
	must(t, exec.Command("cp", "../../examples/preemption-pbs/setup.sh", c.path("setup.sh")).Run())
	must(t, os.Chmod(c.path("setup.sh"), 0o755))
	c.root("master", c.path("setup.sh"))
	c.root("master", c.recipe("set queue urgent"))
	low := c.running("bob", "-q low -r y -l select=2:gpu=4")
	c.awaitAttribute(low, "substate", "42")
	contains(t, c.fails("master", "bob", "qsub -f -q urgent -l gpu=1 job.sh"), "Unauthorized")
	c.waits(c.hold("alice", "-q urgent -l gpu=3"), "Not Running")
	equal(t, "the runs of the low-priority job", c.attribute(low, "run_count"), "1")
	c.stop(c.running("alice", "-q urgent -l gpu=2"))
	c.started(low, 2)
	c.endAll()
}
