package pbs

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
)

// meter gives a host's cards no load, and that much on their energy counters.
func (s site) meter(host string, joules uint64) {
	var inventory gpu.Inventory
	must(s.t, json.Unmarshal([]byte(read(s.path("gpus", host+".json"))), &inventory))
	for i := range inventory.GPUs {
		inventory.GPUs[i].Utilization, inventory.GPUs[i].EnergyMJ = new(0), new(1000*joules)
	}
	data, err := json.Marshal(inventory)
	must(s.t, err)
	write(s.t, s.path("gpus", host+".json"), string(data))
}

// record waits for a job's usage record on a host.
func (s site) record(host, id string) (found string) {
	s.t.Helper()
	eventually(s.t, "the record of "+id+" on "+host, func() bool {
		for line := range strings.Lines(read(s.path("data", host, "usage-"+host+".jsonl"))) {
			if strings.Contains(line, `"job":"`+id+`"`) {
				found = line
			}
		}
		return found != ""
	})
	return found
}

func (s site) spansHosts(host string) bool {
	return strings.Contains(read(s.path("state", host, "ledger.json")), `"spans_hosts":true`)
}

func TestHookReportsWhatAJobIsCountedUnder(t *testing.T) {
	r := withHook(t)
	contains(t, read(r.path("calls")), "create resource gpu_seconds type=long,flag=r")
	write(t, r.path("home/mom_priv/hooks/resourcedef"), "gpu_seconds type=long flag=r\ngpu_joules type=long flag=r\n")
	r.meter(r.host, 100)
	r.outcome(begin, "1.master", "project", "vision", "Account_Name", "grant 7")
	r.outcome(launch, "1.master")
	equal(t, "whether a job on one host spans hosts", r.spansHosts(r.host), false)
	r.meter(r.host, 130)
	used := strings.Join(r.outcome(epilogue, "1.master").Used, " ")
	contains(t, used, "gpu_seconds=", "gpu_joules=60")
	equal(t, "whether a resource that the server lacks is set", strings.Contains(used, "gpu_idle_seconds"), false)
	contains(t, r.record(r.host, "1.master"), `"project":"vision","account":"grant 7","group":"alice","queue":"workq"`)

	// The recording has no project, like the event of an earlier release's hook file.
	r.answer("qstat", "sed s/_pbs_project_default/speech/ qstat-f.txt")
	r.outcome(begin, "4.master")
	equal(t, "whether a job on two hosts spans hosts", r.spansHosts(r.host), true)
	contains(t, read(r.path("state", r.host, "ledger.json")), `"project":"speech"`)
}

func TestTorqueReportsWhatAJobIsCountedUnder(t *testing.T) {
	r := newTorque(t)
	write(t, r.path("home/aux/0.master"), "node1\nnode1\n")
	r.script("prologue on node1", "0.master")
	equal(t, "whether a job on one host spans hosts", r.spansHosts(r.host), false)
	r.sweep()
	write(t, r.path("home/aux/31.master"), "node2\nnode1\n")
	r.script("prologue on node2", "31.master", "PBS_MSHOST=node2", "PBS_NODENUM=0")
	equal(t, "whether a job on two hosts spans hosts", r.spansHosts(r.host), true)
	contains(t, read(r.path("state", r.host, "ledger.json")), `"group":"`+r.user+`","queue":"batch"`)
}

func (c cluster) used(id, resource string) int {
	c.t.Helper()
	n, err := strconv.Atoi(c.attribute(id, "resources_used."+resource))
	must(c.t, err)
	return n
}

func TestRealAccounting(t *testing.T) {
	c := startCluster(t)
	c.root("master", "gpulease setup pbs --apply")
	c.hurry()
	c.offers("node1", "gpu", "4")
	c.offers("node2", "gpu", "4")
	c.test("two hosts add up", func(t *testing.T, c cluster) {
		c.meter("node1", 1000)
		c.meter("node2", 1000)
		id := c.submit("-P vision -A 'grant 7' -v HOLD=600 -l select=1:gpu=1:host=node1+1:gpu=2:host=node2")
		c.started(id, 1)
		c.meter("node1", 1005)
		c.meter("node2", 1100)
		for _, host := range nodes() {
			equal(t, "whether the job spans hosts on "+host, c.spansHosts(host), true)
		}
		eventually(t, "the job to be 8 seconds old", func() bool { return c.attribute(id, "resources_used.walltime") >= "00:00:08" })
		c.stop(id)
		c.output(id)
		held, idle := c.used(id, "gpu_seconds"), c.used(id, "gpu_idle_seconds")
		equal(t, fmt.Sprintf("whether %d and %d seconds suit 3 idle GPUs", held, idle), held >= 24 && idle >= 6 && idle <= held, true)
		equal(t, "the energy", c.used(id, "gpu_joules"), 205)
		contains(t, c.root("master", "grep ';E;"+id+"' /var/spool/pbs/server_priv/accounting/*"), "resources_used.gpu_joules=205")
		contains(t, c.alice("qstat -xf "+id), "resources_used.gpu_joules = 205")
		for _, host := range nodes() {
			contains(t, c.record(host, id), `"project":"vision","account":"grant 7","group":"alice","queue":"workq"`)
		}
	})
	c.test("GPUs on the second host only", func(t *testing.T, c cluster) {
		id := c.submit("-v HOLD=2 -l select=1:ncpus=1:host=node1+1:gpu=2:host=node2")
		c.output(id)
		equal(t, "whether its GPU time is counted", c.used(id, "gpu_seconds") >= 4, true)
	})
	c.test("what is unknown is left out", func(t *testing.T, c cluster) {
		id, cpu := c.submit("-v HOLD=1 -l gpu=1,host=node1"), c.submit("")
		c.output(id)
		c.output(cpu)
		equal(t, "whether its GPU time is counted", c.used(id, "gpu_seconds") >= 1, true)
		equal(t, "unknown figures", c.attribute(id, "resources_used.gpu_joules")+c.attribute(cpu, "resources_used.gpu_seconds"), "")
		contains(t, c.record("node1", id), `],"group":"alice","queue":"workq"`)
		c.fails("master", "alice", "qsub -f -l gpu_seconds=1 $JOB")
	})
	c.test("without the resources", func(t *testing.T, c cluster) {
		c.root("master", `qselect -x | xargs qdel -x; qmgr -c 'delete resource gpu_seconds'`)
		eventually(t, "the host to forget it", func() bool {
			return !strings.Contains(read(c.path("pbs/node1/spool/mom_priv/hooks/resourcedef")), "gpu_seconds")
		})
		c.meter("node1", 1000)
		id := c.submit("-v HOLD=600 -l gpu=1,host=node1")
		c.started(id, 1)
		c.meter("node1", 1005)
		c.stop(id)
		contains(t, c.output(id), "gpulease: GPU 0")
		equal(t, "the status and the energy", c.attribute(id, "Exit_status")+" "+c.attribute(id, "resources_used.gpu_joules"), "0 5")
		contains(t, c.attribute(id, "resources_used.walltime"), "00:00:")
		c.root("master", "gpulease doctor")
	})
	c.root("master", "qselect -x | xargs qdel -x; gpulease setup pbs --undo --apply")
	left, _ := c.try("master", "root", "qmgr -c 'print server' | grep gpu")
	equal(t, "what an undo leaves", left, "")
}

func TestRealClassicAccounting(t *testing.T) {
	c := startCluster(t)
	c.setup("--classic")
	c.cron()
	c.hurry()
	id := c.submit("-P vision -A 'grant 7' -v HOLD=600 -l select=1:gpu=1:host=node1+1:ncpus=1:host=node2")
	c.started(id, 1)
	equal(t, "whether the job spans hosts", c.spansHosts("node1"), true)
	c.stop(id)
	contains(t, c.record("node1", id), `"project":"vision","account":"grant 7","group":"alice","queue":"workq"`)
	contains(t, c.record("node1", c.submit("-l gpu=1,host=node1")), `],"group":"alice","queue":"workq"`)
	c.drain()
}
