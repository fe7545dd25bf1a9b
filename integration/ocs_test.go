package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

// startOCS starts a cell of Open Cluster Scheduler with 4 GPUs a host, which is not set up yet.
// It has the consumable lic, with a capacity in the queue only, and the parallel environment first, whose job is its first task.
func startOCS(t *testing.T, hosts int, settings string) *cluster.Cell {
	t.Helper()
	if !cluster.IsOCS() {
		t.Skip("make test-ocs runs this test")
	}
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: hosts, GPUs: 4, Bare: true, Settings: settings})
	defineComplex(c, "lic lic INT <= YES YES 0 0")
	c.Root().MustSh(`qconf -mattr queue complex_values lic=99 all.q
		qconf -sp mpi | sed 's/^pe_name.*/pe_name first/; s/^job_is_first_task.*/job_is_first_task TRUE/' >pe
		qconf -Ap pe; qconf -aattr queue pe_list first all.q`)
	return c
}

func defineComplex(c *cluster.Cell, line string) {
	c.T.Helper()
	c.Root().MustSh(fmt.Sprintf(`(qconf -sc | grep -v '^%s '; echo '%s') >complexes; qconf -Mc complexes`, strings.Fields(line)[0], line))
}

// mapGPUs makes gpu a resource map, with a capacity for each host in turn.
func mapGPUs(c *cluster.Cell, capacities ...string) {
	c.T.Helper()
	defineComplex(c, "gpu gpu RSMAP <= YES YES 0 0")
	for i, capacity := range capacities {
		c.Root().Must("qconf", "-mattr", "exechost", "complex_values", "gpu="+capacity, c.Hosts[i])
	}
}

const fourIDs = "4(gpu0 gpu1 gpu2 gpu3)"

// runJob runs a script, given as text, to its end and returns its log. The job must not have been sent back.
func runJob(c *cluster.Cell, options, script string) string {
	c.T.Helper()
	job := c.Alice().Qsub(append(strings.Fields(options), c.Write("job.sh", "#!/bin/bash\n"+script+"\n"))...)
	c.AwaitEnd(job)
	log := c.Alice().Log(job)
	if strings.Contains(log, "is not started") {
		c.T.Errorf("qsub %s was sent back:\n%s", options, log)
	}
	return log
}

func hold(c *cluster.Cell, options string) cluster.Start {
	c.T.Helper()
	return c.Started(c.Alice().Qsub(append(strings.Fields(options), c.Work(), "until", "end")...))
}

const (
	showGrant = `echo "$(hostname) sees [$CUDA_VISIBLE_DEVICES] as [$SGE_HGR_gpu]"`
	// onBothHosts are the options of a parallel job that begins on node1.
	onBothHosts = "-masterq all.q@node1 -pe "
	// scoped is the same for a job with -scope, which does not go with -masterq.
	scoped = "-scope master -q all.q@node1 -scope global -pe "
)

// onEachHost runs a command in the job's own script, and in a task on node2.
func onEachHost(command string) string {
	return command + "\nqrsh -inherit -nostdin node2 '" + command + "'"
}

func TestOCSQwrapTakesNoOtherJobsGPU(t *testing.T) {
	c := startOCS(t, 2, "[job]\nname_convention = false")
	mapGPUs(c, fourIDs, "4(0-3)")
	holder := hold(c, "-l gpu=2,h=node1") // it leaves its GPUs idle
	const wrapped = `qwrap sh -c "echo \$(hostname) has \$CUDA_VISIBLE_DEVICES."`
	check := func() {
		contains(t, runJob(c, onBothHosts+"mpi 2 -l gpu=1", onEachHost(wrapped)), "node1 has 2.", "node2 has 0.")
		contains(t, runJob(c, "-l h=node1 -v SGE_HGR_gpu=gpu0", wrapped), "node1 has 2.")
		contains(t, runJob(c, "-l h=node1,gpu=1,lic=1", wrapped), "node1 has 2.") // the scheduler names no id for it
		contains(t, runJob(c, "-l h=node1,gpu=0", wrapped), "no GPU on this host")
	}
	check()
	shell := c.Alice().On("node1")
	contains(t, shell.MustSh(wrapped), "node1 has 2.")
	out, _ := shell.Sh("qwrap --busy fail -n 3 true")
	contains(t, out, "granted to job "+holder.Job)

	c.Root().MustSh("qconf -ds node1; qconf -dh node1")
	contains(t, runJob(c, "-l h=node1,gpu=1 -v CUDA_VISIBLE_DEVICES=0", wrapped), "node1 has 2.")
	contains(t, runJob(c, "-l h=node1", wrapped), "node1 has 2.")
	c.Signal("end")
	c.AwaitEnd()
}

func TestOCSAMapsGrantGivesWayToAUsableGPU(t *testing.T) {
	c := startOCS(t, 2, "")
	cards := cluster.GPUs("node1", 4)
	cards[0].MemoryTotalMiB = new(int64(2048))
	c.SetGPUs("node1", cards)
	mapGPUs(c, fourIDs, "2(2-3)")
	c.Setup()
	contains(t, runJob(c, "-l gpu=2,h=node1", showGrant), "sees [0,1] as [gpu0 gpu1]")
	contains(t, runJob(c, "-l gpu=1,gpu_mem=3G,h=node1", showGrant), "sees [1] as [gpu1]")

	c.On("node1").Must("gpulease", "drain", "0")
	cards[1].Processes = []gpu.Process{{PID: 4242, Type: gpu.Compute}}
	c.SetGPUs("node1", cards)
	equal(t, "the GPU in place of a drained one", hold(c, "-l gpu=1,h=node1").GPUs, "2")
	contains(t, runJob(c, "-l gpu=1,h=node1", showGrant), "sees [3] as [gpu3]")

	// node2 keeps two GPUs out of its map.
	c.On("node2").Must("gpulease", "drain", "2")
	equal(t, "the other GPU of the map", hold(c, "-l gpu=1,h=node2").GPUs, "3")
	c.AwaitLoad("node2", "gpu=0")
	c.Signal("end")
	c.AssertClean()
}

func TestOCSAMapsGrantIsNotTheCount(t *testing.T) {
	c := startOCS(t, 2, "")
	mapGPUs(c, fourIDs, "4(0-3)")
	defineComplex(c, "h_vmem h_vmem MEMORY <= YES YES 0 0")
	c.Setup()
	for _, other := range []string{"lic=1", "h_vmem=2G"} { // the scheduler lists no grant with these
		contains(t, runJob(c, "-l h=node1,gpu=1,"+other, showGrant), "sees [0] as [gpu0]")
	}
	contains(t, runJob(c, "-pe first 2 -l h=node1 -scope master -l gpu=1 -scope slave -l gpu=1", showGrant), "sees [0,1] as [gpu0 gpu1]")
	contains(t, runJob(c, scoped+"first 2 -scope slave -l gpu=2", onEachHost(showGrant)),
		"node1 sees [] as []", "node2 sees [0,1] as [0 1]")
	equal(t, "GPUs for an amount of 0", hold(c, "-l gpu=0,h=node1").GPUs, "")
	contains(t, runJob(c, "-l gpu=4,h=node1", showGrant), "sees [0,1,2,3]")

	burst := c.Alice().Qsub("-t", "1-300", "-l", "gpu=1", c.Work())
	c.AwaitEnd(burst)
	equal(t, "short tasks that were sent back", strings.Count(c.Alice().Log(burst), "is not started"), 0)
	c.Signal("end")
	c.AssertClean()
}

func TestOCSADefaultIsBookedWithoutIDs(t *testing.T) {
	c := startOCS(t, 2, "")
	mapGPUs(c, fourIDs, "4(0-3)")
	defineComplex(c, "gpu gpu RSMAP <= YES YES 1 0")
	c.Setup()
	contains(t, runJob(c, scoped+"first 4 -scope master -l gpu=2", onEachHost(showGrant)), "node1 sees [0,1]", "node2 sees [0,1]")
	equal(t, "GPUs by default", hold(c, "-l h=node1").GPUs+hold(c, "-l h=node1").GPUs, "01")
	contains(t, runJob(c, "-l gpu=1,h=node1", showGrant), "sees [2] as [gpu2]")
	c.Signal("end")
	c.AssertClean()
}

// The scheduler's own count is the measure: what is left of the capacity while the job runs.
func TestOCSEachHostGivesWhatItsScopesBooked(t *testing.T) {
	c := startOCS(t, 2, "")
	c.Setup("--per", "slot")
	c.Root().MustSh(`qconf -sp first | sed 's/^pe_name.*/pe_name ignoring/; s/^ign_sreq_on_mhost.*/ign_sreq_on_mhost TRUE/' >pe
		qconf -Ap pe; qconf -aattr queue pe_list ignoring all.q`)
	const compare = `left=$(qhost -F gpu -h $(hostname) | sed -n "s/.*:gpu=\([0-9]\).*/\1/p"); set -- ${CUDA_VISIBLE_DEVICES//,/ }; ` +
		`echo "$(hostname) has $# of $((4 - left))"`
	check := func(options string, first, second int) {
		t.Helper()
		contains(t, options+"\n"+runJob(c, scoped+options, onEachHost(compare)),
			fmt.Sprintf("node1 has %d of %[1]d", first), fmt.Sprintf("node2 has %d of %[1]d", second))
	}
	check("first 4 -l lic=1 -scope master -l gpu=1", 1, 0)
	check("first 4 -l lic=1 -scope master -l gpu=2 -scope slave -l gpu=0", 2, 0)
	check("first 4 -scope master -l gpu=2 -scope slave -l gpu=1", 3, 2)
	check("mpi 4 -scope master -l gpu=2 -scope slave -l gpu=1", 4, 2)
	check("ignoring 4 -scope master -l gpu=2 -scope slave -l gpu=1", 2, 2)

	// With a job file that is not understood, the prolog asks the qmaster.
	spoil := fmt.Sprintf("#!/bin/sh\nfor file in %s/*; do echo >>$file; done\nexec %s prolog\n",
		c.Spool("node1", "jobs/00/0000"), c.Libexec("launch"))
	c.Root().Must("qconf", "-mattr", "queue", "prolog", "root@"+c.Write("spoil", spoil), "all.q@node1")
	check("fir* 4 -scope master -l gpu=2 -scope slave -l gpu=1", 3, 2)
	c.Root().Must("qconf", "-purge", "queue", "prolog", "all.q@node1")

	defineComplex(c, "gpu gpu INT <= YES HOST 0 0")
	check("first 4 -l gpu=3", 3, 3)
	check("first 2 -scope slave -l gpu=3", 0, 3)
	defineComplex(c, "gpu gpu INT <= YES YES 1 0")
	c.Setup()
	check("first 4 -scope master -l gpu=3", 2, 2)
	c.AssertClean()
	for _, host := range c.Hosts {
		records := c.Read("data", "usage-"+host+".jsonl")
		equal(t, "records with a time of submission", strings.Count(records, `"submitted"`), max(1, strings.Count(records, "\n")))
	}
}

func TestOCSAHostThatMayNotSubmitRunsJobs(t *testing.T) {
	c := startOCS(t, 2, "")
	c.Root().MustSh("qconf -ds node2; qconf -dh node2")
	mapGPUs(c, fourIDs, "4(0-3)")
	c.Setup()
	contains(t, runJob(c, "-l h=node2", showGrant), "node2 sees []")
	c.On("node2").Must("gpulease", "drain", "0")
	contains(t, runJob(c, "-l h=node2,gpu=2", showGrant), "node2 sees [1,2] as [1 2]")
	contains(t, runJob(c, onBothHosts+"mpi 2 -l gpu=1", onEachHost(showGrant)), "node1 sees [0] as [gpu0]", "node2 sees [1] as [1]")
	c.AssertClean()
}

func TestOCSRootsHooksAndTheJobsVariables(t *testing.T) {
	c := startOCS(t, 1, "")
	c.Root().Must("qconf", "-mattr", "queue", "prolog", c.Write("own", "#!/bin/sh\nprintenv X\n"), "all.q")
	const options = `-v X=a\\b\c`
	before := runJob(c, options, "printenv X")
	contains(t, before, `a\\b\c`+"\n"+`a\\b\c`)
	c.Setup()
	contains(t, runJob(c, options, "printenv X"), before)

	c.Root().Must("qconf", "-mattr", "queue", "prolog", "root@"+c.Libexec("launch")+" prolog", "all.q")
	log := runJob(c, "-l gpu=1 -v LD_SHOW_AUXV=1", "")
	contains(t, log, "AT_EUID:", "has GPU 0")
	asRoot := strings.Contains(strings.Join(strings.Fields(log), " "), "AT_EUID: 0 ")
	equal(t, "the loader of a root program took the variable", asRoot, false)
}

func TestOCSSetupAndDoctorMindTheMaps(t *testing.T) {
	c := startOCS(t, 2, "")
	mapGPUs(c, "4(gpu1 gpu2 gpu3 gpu4)")
	out, _ := c.Root().Run("gpulease", "setup", "sge", "--queue", "all.q", "--apply")
	contains(t, out, "the id gpu4", "would not run as they do now")
	mapGPUs(c, fourIDs)
	contains(t, c.Setup(), "node2: there is no map")
	out, err := c.Root().Run("gpulease", "doctor")
	contains(t, out, "'gpu=4(0 1 2 3)' node2")
	equal(t, "doctor fails", err != nil, true)

	c.Alice().Qsub("-N", "scoped", "-pe", "first", "2", "-l", "h=node2", "-scope", "master", "-l", "gpu=2", c.Work())
	c.Await("the waiting job to be listed", func() bool {
		return strings.Contains(c.Root().Must("gpulease", "status", "--cluster"), "scoped")
	})
	contains(t, c.Root().Must("gpulease", "status", "--cluster", "--json"), `"since"`)
	equal(t, "starts on a host without a map", len(c.Starts("")), 0)
	c.Alice().Must("qdel", "scoped")

	mapGPUs(c, "2(gpu2 gpu3)", "4(0-3)")
	c.Root().Must("gpulease", "doctor")
	c.Setup("--undo")
	contains(t, c.Root().Must("env", "SGE_SINGLE_LINE=1", "qconf", "-se", "node1"), "gpu=2(gpu2 gpu3)")
}
