package pbs

import (
	"os/exec"
	"strings"
	"testing"
)

// TestRealSplitNodes runs examples/split-nodes-pbs as it stands, and then with the hook.
func TestRealSplitNodes(t *testing.T) {
	c := startCluster(t)
	must(t, exec.Command("cp", "-r", "../../examples/split-nodes-pbs", c.path("example")).Run())
	c.configure(read(c.path("example/gpulease.toml")))
	contains(t, c.fails("master", "root", c.path("example/setup.sh")), "unset node node1,node2 resources_available.ncpus")
	c.root("master", "qmgr -c 'unset node node1,node2 resources_available.ncpus'")
	c.hurry()
	before := c.root("master", snapshot)
	for _, host := range append([]string{"master"}, nodes()...) {
		c.root(host, c.path("example/setup.sh")+" --apply")
		contains(t, c.root(host, c.path("example/setup.sh")), "Nothing to change")
	}
	contains(t, c.root("node1", c.path("example/setup.sh")), "jobs with GPUs share ")
	contains(t, c.root("node1", c.path("example/setup.sh")+" --gpu-vnode-mem 1G --apply"), "jobs with GPUs share 1024 MiB")
	c.cron()
	for _, host := range nodes() {
		c.killMoM(host, "TERM")
		c.startMoM(host)
		c.offers(host+"[gpu]", "ngpus_cc", "8")
	}
	c.offers("node1[gpu]", "mem", "1024mb")
	layout := func(t *testing.T, c cluster) {
		contains(t, c.output(c.alice("qsub -f "+c.path("example/gpu-job.sh"))), "with GPUs 0,1")
		contains(t, c.output(c.alice("qsub -f "+c.path("example/cpu-job.sh"))), "with GPUs []")
		bare := c.submit("")
		contains(t, c.started(bare, 1), "cuda=[]")
		equal(t, "the queue of a bare job", c.attribute(bare, "queue"), "cpuq")
		for _, request := range []string{
			"-l ngpus=5", "-l ncpus=13", "-l ngpus=-1", "-l select=2:ngpus=1", "-q gpuq -l ngpus=1", "-l select=1:ncpus=2:vnode_kind=gpu",
		} {
			contains(t, c.fails("master", "alice", "qsub -f "+request+" $JOB"), "qsub: ")
		}

		ids := []string{c.submit("-v HOLD=100 -l select=1:ncpus=12:host=node1")}
		for range 4 {
			ids = append(ids, c.submit("-v HOLD=100 -l ngpus=1,host=node1"))
		}
		for _, id := range ids {
			c.started(id, 1)
		}
		fifth := c.submit("-l ngpus=1,host=node1")
		eventually(t, "the fifth job to wait", func() bool { return strings.Contains(c.attribute(fifth, "comment"), "Insufficient") })
		c.stop(ids...)
		c.started(fifth, 1)

		c.simulate("node1", 1)
		c.offers("node1[gpu]", "ngpus", "3")
		contains(t, c.started(c.submit("-l ngpus=4"), 1), "host=node2 cuda=[0,1,2,3]")
	}
	c.test("classic", layout)
	c.test("no GPU by default", func(t *testing.T, c cluster) {
		defer c.root("master", "qenable cpuq")
		c.root("master", "qdisable cpuq")
		if id, err := c.try("master", "alice", "qsub -f $JOB"); err == nil {
			defer c.try("master", "root", "qdel "+id) //nolint:errcheck // it may have ended
			equal(t, "the GPUs of a bare job", strings.Trim(c.attribute(id, "Resource_List.ngpus"), "0"), "")
		}
	})
	c.setup("--split-nodes --cores 16 --gpus 4")
	eventually(t, "the hook's copies", func() bool { return c.hookOnNodes("gpulease", true) })
	c.test("hook", layout)

	c.root("master", "qselect -x | xargs qdel -x")
	c.setup("--undo")
	equal(t, "the server after an undo", c.root("master", snapshot), before)
}
