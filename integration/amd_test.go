package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/probe/amd/amdtest"
)

// amdCell has a host for each recording. settings may open tables of their own.
func amdCell(t *testing.T, settings string, recordings ...string) (*cluster.Cell, []amdtest.Sysfs) {
	t.Helper()
	amdtest.Recordings(t)
	c := cluster.StartCell(t, cluster.Options{Hosts: len(recordings), Bare: true})
	var trees []amdtest.Sysfs
	for i, name := range recordings {
		trees = append(trees, amdtest.Unpack(t, name, c.Path("sys", c.Hosts[i])))
	}
	c.Root().Must("chmod", "-R", "a+rX", c.Path("sys"))
	c.Configure(fmt.Sprintf("[probe]\ninterval = '1s'\nsysfs = %q\n%s", c.Path("sys/{host}"), settings))
	c.Setup()
	return c, trees
}

const printFilters = `#!/bin/sh
echo "saw ${CUDA_VISIBLE_DEVICES-unset}/${GPU_DEVICE_ORDINAL-unset}/${HIP_VISIBLE_DEVICES-unset}/${ROCR_VISIBLE_DEVICES-unset}."
`

func TestEachAMDRecordingTakesAJob(t *testing.T) {
	t.Parallel()
	// The last two were recorded under a desktop.
	c, _ := amdCell(t, "[gpus]\nbusy_memory = '1G'", "mi210-8gpu", "mi308x-cpx", "vega10-old-kernel", "phoenix-apu", "rx6900xt")
	alice, script := c.Alice(), c.Write("filters", printFilters)
	saw := func(want string, args ...string) {
		t.Helper()
		job := alice.Qsub(append(args, "-v", "HIP_VISIBLE_DEVICES=1,ROCR_VISIBLE_DEVICES=2", script)...)
		c.AwaitEnd(job)
		contains(t, alice.Log(job), "saw "+want+".")
	}
	for i, units := range []int{8, 32, 1, 1, 1} {
		c.AwaitLoad(c.Hosts[i], fmt.Sprint("gpu=", units))
		equal(t, "the maker on "+c.Hosts[i], c.Status(c.Hosts[i]).GPUs[0].Vendor, "amd")
	}
	for _, host := range c.Hosts[2:] {
		saw("0/0/unset/unset", "-l", "gpu=1,h="+host)
	}
	saw("///", "-l", "h=node1")
	equal(t, "partitions of a job", strings.Count(c.Started(alice.Qsub("-l", "gpu=1,h=node2", c.Work())).Visible, ","), 0)
	contains(t, alice.MustSh(cluster.Qrsh()+" -l gpu=4,gpu_type='*MI210*' env"), "GPULEASE_GPUS=0,1,2,3\n") // one hive

	var jobs []string
	for range 8 {
		jobs = append(jobs, alice.Qsub("-l", "gpu=1,h=node1", c.Work(), "until", "end"))
	}
	ranks := make([]string, 8)
	for _, job := range jobs {
		start := c.Started(job)
		ranks[start.GPUs[0]-'0'] = start.Visible
	}
	equal(t, "ROCm's numbers of the cards, in bus order", strings.Join(ranks, " "), "2 3 1 0 6 7 5 4")
	c.Signal("end")
	c.AssertClean()

	node := alice.On("node1")
	contains(t, node.MustSh("ROCR_VISIBLE_DEVICES=0 qwrap "+script), "saw 0/0/unset/unset.")
	contains(t, node.Must("qwrap", "--gpu", "7", script), "saw 4/4/unset/unset.")
	contains(t, node.Must("qwrap", "--cpu", script), "saw ///.")
	contains(t, alice.Must("gpulease", "usage", "--by", "model"), "MI210")
	out, _ := node.Run("gpulease", "doctor")
	contains(t, out, "/dev/kfd is missing")
}

func TestAConfinedJobOpensOnlyItsOwnRenderNode(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c, trees := amdCell(t, "[confine]\nenabled = true\n[job]\nrocr_filter = true", "mi210-8gpu")
	c.Root().MustSh("mkdir -p /dev/dri; for n in $(seq 128 135); do rm -f /dev/dri/renderD$n; mknod -m 666 /dev/dri/renderD$n c 226 $n; done")
	script := c.Write("open", "#!/bin/bash\n"+c.Write("filters", printFilters)+`
for n in {128..135}; do [[ $( (: </dev/dri/renderD$n) 2>&1) == *"not permitted"* ]] || opens+=" $n"; done
echo "opens$opens."`)
	alice := c.Alice()
	c.On("node1").Must("gpulease", "drain", "0,1,2")
	one, none := alice.Qsub("-N", "G7-a", "-l", "gpu=1", script), alice.Qsub(script)
	c.AwaitEnd(one, none)
	contains(t, alice.Log(one), "saw 0/0/0/0.", "opens 132.")
	contains(t, alice.Log(none), "saw ///.", "opens.")

	// The compute driver drops a card, as after a failed reset.
	c.Check(os.RemoveAll(trees[0].Dir + "/" + amdtest.NodesDir + "/2"))
	c.AwaitLoad("node1", "gpu=4")
	c.AssertClean()
}
