package gpu

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/probe/amd"
	"github.com/gpulease/gpulease/internal/probe/amd/amdtest"
)

var hipProgram = flag.String("gpu.hip", "", "test AMD GPUs with the program at this `path`, built from testdata/hip.c")

func hasAMD() bool {
	var p amd.Prober
	p.Config.Probe.Sysfs = config.Path(*sysfs)
	return *hipProgram != "" && p.Present()
}

// amdHost is a machine whose GPUs are AMD's.
type amdHost struct {
	machine
	hip  string
	idle []card
}

func (h amdHost) settings(more string) string {
	return fmt.Sprintf("[probe]\nsource = 'amd'\ninterval = '1s'\nsysfs = %q\n%s", *sysfs, more)
}

// expectCards compares bus ids without their last digit, which is a partition's number in some releases of ROCm.
func expectCards(t *testing.T, what, out string, cards ...card) {
	t.Helper()
	same := func(id string, c card) bool { return strings.EqualFold(id[:len(id)-1], c.BusID[:len(c.BusID)-1]) }
	if !slices.EqualFunc(strings.Fields(out), cards, same) {
		t.Errorf("%s: HIP has %q, want %+v", what, out, cards)
	}
}

func testAMDHost(t *testing.T) {
	var h amdHost
	h.machine = machine{Installation: cluster.Install(t, 0, h.settings("")), t: t}
	program, err := os.ReadFile(*hipProgram)
	h.Check(err)
	libraries := os.Getenv("LD_LIBRARY_PATH") + ":" + cmp.Or(os.Getenv("ROCM_PATH"), "/opt/rocm") + "/lib"
	h.hip = h.Write("hip", fmt.Sprintf("#!/bin/sh\nLD_LIBRARY_PATH='%s' exec %s \"$@\"\n",
		strings.TrimPrefix(libraries, ":"), h.Write("hip.bin", string(program))))
	for _, c := range h.status() {
		t.Logf("GPU %s: %s, %d MiB, %s: %s %s", c.Label, c.Name, c.TotalMiB, c.BusID, c.State, c.Reason)
		if c.Fault {
			t.Errorf("GPU %s is faulty: %s", c.Label, c.Reason)
		}
		if c.State == "free" {
			h.idle = append(h.idle, c)
		}
	}
	if len(h.idle) == 0 {
		t.Fatal("the checks need an idle GPU")
	}
	run := func(name string, check func(amdHost, *testing.T)) {
		t.Run(name, func(t *testing.T) {
			h := h
			h.t = t
			check(h, t)
		})
	}
	run("qwrap", amdHost.testQwrap)
	run("outside-use", amdHost.testOutsideUse)
	run("grid-engine", amdHost.testGridEngine)
}

func (h amdHost) qwrap(args ...string) string {
	return h.run(append([]string{h.Bin("qwrap"), "--quiet", "--timeout", "1m"}, args...)...)
}

func (h amdHost) testQwrap(t *testing.T) {
	for _, c := range h.idle {
		expectCards(t, "qwrap --gpu "+c.Label, h.qwrap("--gpu", c.Label, h.hip, "run"), c)
	}
	expectCards(t, "qwrap --cpu", h.run(h.Bin("qwrap"), "--cpu", h.hip, "run"))
}

func (h amdHost) testOutsideUse(t *testing.T) {
	last := h.idle[len(h.idle)-1]
	outside := exec.Command(h.hip, "hold", h.Path("out/seen"))
	outside.Env = []string{"CUDA_VISIBLE_DEVICES=" + strings.TrimSpace(h.qwrap("--gpu", last.Label, "printenv", "CUDA_VISIBLE_DEVICES"))}
	h.Check(outside.Start())
	defer h.Signal("seen")
	t.Log(h.awaitState(last.UUID, "busy").Reason)
	h.Signal("seen")
	h.Check(outside.Wait())
	h.awaitState(last.UUID, "free")
}

func (h amdHost) testGridEngine(t *testing.T) {
	c := cluster.StartCell(t, cluster.Options{Settings: h.settings("")})
	job := func(request, command string) (labels, seen string) {
		id := c.Alice().Qsub("-l", request, c.Write("job.sh", fmt.Sprintf("#!/bin/sh\n(echo $GPULEASE_GPUS; %s) >%s/$JOB_ID 2>&1\n",
			command, c.Path("out"))))
		c.AssertClean()
		labels, seen, _ = strings.Cut(c.Read("out", id), "\n")
		return labels, seen
	}
	check := func(what, command string) {
		label, seen := job("gpu=1", command)
		expectCards(t, what, seen, slices.DeleteFunc(slices.Clone(h.idle), func(c card) bool { return c.Label != label })...)
		if seen == "" {
			t.Errorf("%s sees no GPU", what)
		}
		_, seen = job("gpu=0", command)
		expectCards(t, what+" without a GPU", seen)
	}
	check("a job", h.hip+" run")
	if !canConfine() {
		t.Skip("confinement needs root and a writable cgroup hierarchy")
	}
	c.Configure(h.settings("[confine]\nenabled = true"))
	check("a confined job that unsets its variables", "env -i "+h.hip+" run")
}

func TestRehearsalOnAMD(t *testing.T) {
	for flags, want := range map[string]string{"-O2": "--- PASS: TestHost/grid-engine", "-DCOUNTS_BY_BUS": "qwrap --gpu 0: HIP has"} {
		t.Run(flags, func(t *testing.T) {
			f := newFakeHost(t, "no cards")
			cluster.NeedRoot(t)
			amdtest.New(t, f.Path("sys"), amdtest.Card{Bus: 9}, amdtest.Card{Bus: 3})
			_, err := cluster.Exec("sh", "-ec", `cc -Wall -shared -fPIC "$1" -DSYSFS="\"$0/sys\"" -o $0/driver/libamdhip64.so testdata/rocm.c
				cc -Wall -o $0/hip testdata/hip.c -ldl; mknod $0/sys/node0 c 226 128; mknod $0/sys/node1 c 226 129
				chmod -R a+rX $0/sys $0/driver; chmod 777 $0/sys/class/kfd/kfd/proc`, f.Dir, flags)
			f.Check(err)
			out, err := f.test("^TestHost$" + map[bool]string{false: "/qwrap"}[flags == "-O2"])
			if !strings.Contains(out, want) || (err == nil) != (flags == "-O2") {
				t.Errorf("want %q: %v\n%s", want, err, out)
			}
		})
	}
}
