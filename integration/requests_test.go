package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

func count(list string) int {
	return len(strings.FieldsFunc(list, func(r rune) bool { return r == ',' }))
}

// expectCounts submits one job for each set of options, and checks how many GPUs it sees.
func expectCounts(t *testing.T, c *cluster.Cell, cases map[string]int) {
	t.Helper()
	jobs := map[string]string{}
	for options := range cases {
		jobs[options] = c.Alice().Qsub(append(strings.Fields(options), c.Work())...)
	}
	for options, job := range jobs {
		start := c.Started(job)
		equal(t, "GPUs for qsub "+options, count(start.Visible), cases[options])
		equal(t, "host indices for qsub "+options, start.GPUs, start.Visible)
	}
	c.AssertClean()
}

func TestAJobGetsWhatWasBooked(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 8})
	expectCounts(t, c, map[string]int{
		"": 0, "-l gpu=0": 0, "-l gpu": 1, "-l gpu=0x2": 2, "-l gpu=0.5": 1, "-l gpu=3,gpu=2": 2, "-l gpu=2 -pe smp 4": 2, "-pe smp 2": 0,
	})
	contains(t, c.Setup("--per", "slot"), "takes 8 GPUs")
	expectCounts(t, c, map[string]int{
		"-l gpu=2 -pe smp 4": 8, "-l gpu=0.25 -pe smp 4": 1, "-l gpu=0.2 -pe smp 10": 2, "-l gpu=1": 1,
	})

	// A default is booked but shown nowhere. The sensor notices it, with no new set-up.
	c.Root().MustSh(`qconf -sc | awk '$1 == "gpu" { $7 = 1 } 1' >complexes; qconf -Mc complexes`)
	c.Await("the sensor to see the default", func() bool {
		return strings.Contains(c.Read("cell/spool/execd/node1/gpulease-notes.json"), `"amount":1`)
	})
	expectCounts(t, c, map[string]int{"": 1, "-pe smp 3": 3, "-l gpu=0": 0})
	contains(t, c.Setup(), "--default 1/YES")
	expectCounts(t, c, map[string]int{"": 1})
}

func TestOtherNamesAndSlotsAsGPUs(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4, Bare: true})
	c.Configure("[job]\nannounce = false\nsummary = false\n[hosts.\"node*\".sge]\nslot_queues = [\"gpu.q\"]")
	c.Write("prefix/etc/gpulease.toml", "resource = \"gpu_card\"\n"+c.Read("prefix/etc/gpulease.toml"))
	c.Root().MustSh(`qconf -sq all.q | sed 's/^qname.*/qname gpu.q/; s/^slots.*/slots 4/' >q; qconf -Aq q
		qconf -sc >c; echo 'gpu g INT <= YES YES 0 0' >>c; qconf -Mc c; qconf -mattr exechost complex_values gpu=9 node1`)
	c.Setup("--queue", "gpu.q", "--force")
	expectCounts(t, c, map[string]int{"-q all.q -l gpu_card=2": 2, "-q all.q -l gpu=1": 0})
	// The scheduler counts gpu.q's slots apart from the consumable, and would overbook the host with both at once.
	expectCounts(t, c, map[string]int{"-q gpu.q": 1, "-q gpu.q -pe smp 3": 3})
	for job := range 4 {
		equal(t, "the log of a quiet job", c.Alice().Log(fmt.Sprint(job+1)), "")
	}
}

func TestTheLabExample(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	syslog := c.Syslog()
	settings, err := os.ReadFile(example("grid-engine-lab", "gpulease.toml"))
	c.Check(err)
	c.Configure(strings.ReplaceAll(string(settings), "/opt/cuda_memtest/sanity_check.sh", "/bin/true"))
	script, err := os.ReadFile(example("grid-engine-lab", "reserve.sh"))
	c.Check(err)
	reserve := c.Write("reserve.sh", strings.ReplaceAll(string(script), "node01", "node1"))

	alice, login := c.Alice(), c.Alice().On("node1")
	first := alice.Qsub(reserve)
	g := c.AwaitState("node1", 0, gpu.Leased)
	equal(t, "the holder", g.Job+" "+g.User+" "+g.JobName, first+".1 alice g0_jobname")
	equal(t, "a login's GPU", login.MustSh(`eval "$(gpulease env)"; echo $CUDA_VISIBLE_DEVICES $SGE_GPU $CUDA_DEVICE_ORDER`), "0 0 PCI_BUS_ID\n")
	if out, err := login.As("bob").Run("gpulease", "env"); err == nil {
		t.Errorf("bob got alice's GPU: %s", out)
	}

	second := alice.Qsub(reserve)
	c.Await("the second job's log", func() bool { return strings.Contains(alice.Log(second), "instead") })
	contains(t, alice.Log(first), "has GPU 0 (Tesla T10, GPU-node1-0)")
	contains(t, alice.Log(second), "asks for GPU 0", "has GPU 1 instead")
	out, err := login.Run("gpulease", "env")
	equal(t, "env guesses between two jobs", err == nil, false)
	contains(t, out, "say which", first+".1", second+".1")
	contains(t, login.Must("gpulease", "env", second, "--shell", "csh"), "setenv CUDA_VISIBLE_DEVICES 1;")
	contains(t, login.Must("gpulease", "status"), "0 of 2 GPUs free", "g0_jobname", "alice")

	cpu := alice.Qsub("-N", "cpu", "-b", "y", "echo nice $(nice) sees [$CUDA_VISIBLE_DEVICES] $NVIDIA_VISIBLE_DEVICES")
	c.AwaitEnd(cpu)
	equal(t, "a CPU job", alice.Log(cpu), "nice 19 sees [] void\n")

	alice.Must("qdel", first, second)
	c.AssertClean()
	contains(t, syslog(), "job "+first+".1 of alice: granted GPU 0", "job "+first+".1 of alice: GPU 0 released", "job "+cpu+".1 of alice: asks for no GPU")
	contains(t, alice.Must("qrsh", "-now", "n", "-l", "gpu=1", "-N", "G1-x", "env"),
		"\nCUDA_VISIBLE_DEVICES=1\n", "APPTAINERENV_CUDA_VISIBLE_DEVICES=1\n", "SINGULARITYENV_CUDA_VISIBLE_DEVICES=1\n",
		"NVIDIA_VISIBLE_DEVICES=GPU-node1-1\n", "GPULEASE_UUIDS=GPU-node1-1\n")
	c.AssertClean()
}

func TestLoginShellsFindTheirJob(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	c.Write(c.Alice().Home()+"/.bash_profile", ". "+c.Share("profile.sh")+"\necho \"sees=[${CUDA_VISIBLE_DEVICES-unset}]\" >>"+c.Path("out/logins")+"\nexit\n")
	other := c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end")
	c.Started(other)
	for i, command := range []string{"qrsh -now n -l gpu=1", "qlogin -now n -l gpu=1", "qrsh -now n"} {
		// The input stays open until the shell has answered.
		c.Alice().MustSh(fmt.Sprintf(`for try in {1..600}; do [[ $(cat %s 2>/dev/null | wc -l) -le %d ]] || break; sleep 0.2; done | %s || true`,
			c.Path("out/logins"), i, command))
	}
	c.Alice().On("node1").Must("bash", "-lc", "true")
	equal(t, "what the logins saw", c.Read("out/logins"), "sees=[1]\nsees=[1]\nsees=[]\nsees=[unset]\n")

	if _, err := c.Root().Run("tcsh", "-c", "true"); err != nil {
		t.Log("tcsh is missing, so profile.csh is not tried")
	} else {
		equal(t, "what tcsh saw", c.Alice().Must("qrsh", "-now", "n", "-N", "csh", "-l", "gpu=1",
			"env -i /usr/bin/tcsh -fc 'source "+c.Share("profile.csh")+"; printenv CUDA_VISIBLE_DEVICES'"), "1\n")
	}
	c.Signal("end")
	c.AssertClean()
}

func TestAMixedHostGivesTheRightCard(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 3, GPUs: 2, Bare: true, Settings: "[gpus]\nexclude = [\"display\"]"})
	mixed := cluster.GPUs("node2", 4)
	mixed[0].Display = new(true)
	mixed[2].Name, mixed[2].MemoryTotalMiB, mixed[2].Capability, mixed[2].CPUs = "NVIDIA A100-SXM4-40GB", new(int64(40960)), 8.0, "8-15"
	mixed[3].Name, mixed[3].Capability = "NVIDIA GeForce RTX 3060", 8.6
	c.SetGPUs("node2", mixed)
	split := cluster.GPUs("node3", 1)
	split[0].MIG, split[0].Slices = true, []gpu.Device{{UUID: "MIG-a", Name: "H100 1g.10gb"}, {UUID: "MIG-b", Name: "H100 1g.10gb"}}
	c.SetGPUs("node3", split)
	contains(t, c.Setup(), "gpu=3 node2", "7 GPUs can be had")

	cases := map[string]string{"gpu_mem=20G": "node2 2", "gpu_type=A100*": "node2 2", "gpu_type=RTX*|V100*": "node2 3", "gpu_cc=8.5": "node2 3"}
	for request, want := range cases {
		start := c.Started(c.Alice().Qsub("-l", "gpu=1,"+request, c.Work()))
		equal(t, request, start.Host+" "+start.Visible, want)
	}
	contains(t, c.Alice().MustSh(cluster.Qrsh()+" -l gpu=1,gpu_mem=20G env"), "GPULEASE_CPUS=8-15\n")

	slicesJob := c.Alice().Qsub("-t", "1-2", "-l", "gpu=1,gpu_type=H100*", c.Work(), "until", "end")
	got := []string{c.Started(slicesJob + ".1").Visible, c.Started(slicesJob + ".2").Visible}
	slices.Sort(got)
	equal(t, "the slices", strings.Join(got, " "), "MIG-a MIG-b")
	c.Signal("end")
	c.AssertClean()
}
