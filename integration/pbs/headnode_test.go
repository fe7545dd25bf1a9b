package pbs

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/amd/amdtest"
	"github.com/gpulease/gpulease/internal/status"
)

// says waits until a command's output has all the parts, and returns it.
func (c cluster) says(script string, parts ...string) (out string) {
	c.t.Helper()
	defer func() { contains(c.t, out, parts...) }()
	eventually(c.t, script+" to say "+parts[0], func() bool {
		out = c.alice(script)
		for _, part := range parts {
			if !strings.Contains(out, part) {
				return false
			}
		}
		return true
	})
	return out
}

func (c cluster) changeCards(host string, change func([]gpu.Device) []gpu.Device) {
	var inventory gpu.Inventory
	must(c.t, json.Unmarshal([]byte(read(c.path("gpus", host+".json"))), &inventory))
	data, err := json.Marshal(gpu.Inventory{GPUs: change(inventory.GPUs)})
	must(c.t, err)
	write(c.t, c.path("gpus", host+".json"), string(data))
}

func TestRealHeadNode(t *testing.T) {
	c := startCluster(t)
	const idle = "[idle]\nwarn_after = '4s'\nend_after = '10s'\n"
	c.configure(idle)
	c.root("master", "gpulease setup pbs --apply")
	c.hurry()
	c.offers("node1", "gpu", "4")
	c.offers("node2", "gpu", "4")

	c.test("why", func(t *testing.T, c cluster) {
		held := c.submit("-h -l gpu=1")
		dependent, delayed := c.submit("-l gpu=1 -W depend=afterok:"+held), c.submit("-l gpu=1 -a $(date -d tomorrow +%Y%m%d%H%M)")
		c.says("gpulease why "+dependent, "depends on job "+held+" (afterok)")
		c.says("gpulease status --cluster", "held by a user hold", "depends on job", "not before")
		for _, id := range []string{delayed, held} {
			answer := c.alice("gpulease why " + id)
			c.alice(answer[strings.LastIndex(answer, ": ")+2:]) // the advice works as typed
			c.started(id, 1)
		}
		c.started(dependent, 1)

		first := c.submit("-v HOLD=200 -l select=2:gpu=4 -l walltime=1:00:00")
		c.started(first, 1)
		c.says("gpulease why "+first, "does not wait", "running on node")
		second, array := c.submit("-l gpu=4,walltime=1:00:00"), c.submit("-J 1-2 -l gpu=1")
		c.says("gpulease why "+second, "taken by job "+first+" of alice", "at the latest")
		c.says("gpulease why '"+strings.Replace(array, "[]", "[2]", 1)+"'", "behind job "+second)
		c.stop(first)
		c.drain()

		// PBS looks at a quota only while enough GPUs are free.
		c.root("master", `qmgr -c 'set server max_run_res.gpu = "[u:PBS_GENERIC=2]"'`)
		c.says("gpulease why "+c.submit("-l gpu=3"), "over a quota", "per-user limit")
		contains(t, c.fails("master", "alice", "gpulease why 9999"), "no job 9999 waits")
		c.root("master", "qmgr -c 'unset server max_run_res.gpu'")
	})
	c.test("qwrap submit", func(t *testing.T, c cluster) {
		words := strings.Fields(c.alice("qwrap -n 2 submit -f $JOB"))
		contains(t, c.started(words[len(words)-1], 1), "cuda=[0,1]")
	})
	c.test("idle", func(t *testing.T, c cluster) {
		idler := c.submit("-v HOLD=200 -l select=1:gpu=1:host=node1")
		c.started(idler, 1)
		worker := c.submit("-v HOLD=200 -l select=1:gpu=1:host=node1")
		c.started(worker, 1)
		c.changeCards("node1", func(cards []gpu.Device) []gpu.Device {
			cards[0].Utilization, cards[1].Utilization = new(0), new(90)
			return cards
		})
		contains(t, c.output(idler), "GPU 0 has been idle for", "so the job is ended")
		equal(t, "the working job", c.attribute(worker, "job_state"), "R")
		c.simulate("node1")
		c.stop(worker)
	})
	c.test("drain from the head node", func(t *testing.T, c cluster) {
		contains(t, c.fails("master", "alice", "gpulease drain --host node1 0"), "only a manager")
		contains(t, c.root("master", `gpulease drain --host node1 0 --reason 'fan, "loud"'`), `GPU 0 of node1 is unavailable: drained: fan, "loud"`)
		c.killMoM("node1", "TERM")
		c.says("gpulease status --cluster", "PBS has it as")
		contains(t, c.root("master", "gpulease drain --host node1 1"), "The order is kept")
		id := c.submit("-l select=1:gpu=1:host=node1")
		c.startMoM("node1")
		contains(t, c.started(id, 1), "cuda=[2]")
		contains(t, c.root("master", "gpulease resume --host node1 0,1"), "GPU 1 of node1 is free")
	})
	c.test("56 slices", func(t *testing.T, c cluster) {
		c.changeCards("node2", func([]gpu.Device) (cards []gpu.Device) {
			for i := range 8 {
				card := gpu.Device{UUID: fmt.Sprint("GPU-node2-", i), BusID: fmt.Sprintf("0000:%02x:00.0", i+3), Name: "H100", MIG: true}
				for k := range 7 {
					card.Slices = append(card.Slices, gpu.Device{
						UUID: fmt.Sprintf("MIG-%d-%d", i, k), Name: "H100 1g.10gb", MemoryTotalMiB: new(int64(9984)),
						MemoryUsedMiB: new(int64(12)), Processes: []gpu.Process{},
					})
				}
				cards = append(cards, card)
			}
			return cards
		})
		var view status.Cluster
		must(t, json.Unmarshal([]byte(c.says("gpulease status --cluster --json", `"7:6"`)), &view))
		equal(t, "slices in the view", fmt.Sprint(len(view.Hosts[1].GPUs), *view.Hosts[1].GPUs[55].MemoryUsedMiB), "56 12")
	})
}

func TestRealAMD(t *testing.T) {
	c := startCluster(t)
	amdtest.Unpack(t, "mi210-8gpu", c.path("sys"))
	c.configure(fmt.Sprintf("hosts.node2.probe = {source = 'amd', sysfs = %q}", c.path("sys")))
	c.root("master", "gpulease setup pbs --apply")
	c.offers("node2", "gpu", "8")
	const stale, show = " -v HIP_VISIBLE_DEVICES=1", "echo $GPULEASE_GPUS/$CUDA_VISIBLE_DEVICES/${HIP_VISIBLE_DEVICES-unset}."
	contains(t, c.script("-l select=1:gpu=1:host=node2"+stale, show), "0/2/unset.")
	contains(t, c.script("-l select=1:ncpus=1:host=node2"+stale, show), "//.")
}
