package gpu

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// fakeHost is a directory with the CUDA program, an empty sysfs and the driver of testdata/driver.c.
type fakeHost struct{ *cluster.Installation }

func newFakeHost(t *testing.T, fault string) fakeHost {
	t.Helper()
	if *cudaProgram != "" {
		t.Skip("this is no rehearsal")
	}
	t.Parallel()
	f := fakeHost{cluster.Install(t, 0, "")}
	must := func(name string, args ...string) string {
		out, err := cluster.Exec(name, args...)
		f.Check(err)
		return strings.TrimSpace(out)
	}
	for card := range 2 {
		f.Write(fmt.Sprint("driver/card", card), "")
		if os.Geteuid() == 0 {
			must("mknod", "-m", "444", f.Path(fmt.Sprint("driver/node", card)), "c", "195", fmt.Sprint(200+card))
		}
	}
	header := must("go", "list", "-m", "-f", "{{.Dir}}/pkg/nvml", "github.com/NVIDIA/go-nvml")
	must("cc", "-Wall", "-fPIC", "-c", "-I", header, fmt.Sprintf("-DSTATE=%q", f.Path("driver")), fmt.Sprintf("-DFAULT=%q", fault),
		"-o", f.Path("driver.o"), "testdata/driver.c")
	must("cc", "-o", f.Path("driver/nvidia-smi"), f.Path("driver.o"))
	must("cc", "-shared", "-o", f.Path("driver/libcuda.so.1"), f.Path("driver.o"))
	must("cp", f.Path("driver/libcuda.so.1"), f.Path("driver/libnvidia-ml.so.1"))
	must("cc", "-Wall", "-o", f.Path("cuda"), "testdata/cuda.c", "-ldl")
	must("chmod", "-R", "a+rX", f.Path("driver"))
	return f
}

// test runs this test program as `make test-gpu` does. The fake driver comes first in each search path, and Go in none.
func (f fakeHost) test(pattern string, variables ...string) (string, error) {
	self, err := os.Executable()
	f.Check(err)
	args := append([]string{
		"-u", "CUDA_VISIBLE_DEVICES", "GPULEASE_PREBUILT=1",
		"PATH=" + f.Path("driver") + ":/usr/sbin:/usr/bin:/sbin:/bin", "LD_LIBRARY_PATH=" + f.Path("driver"),
	}, variables...)
	return cluster.Exec("env", append(args, self, "-test.v", "-test.run", pattern, "-gpu.cuda", f.Path("cuda"),
		"-gpu.hip", f.Path("hip"), "-gpu.sysfs", f.Path("sys"))...)
}

func TestRehearsalPasses(t *testing.T) {
	out, err := newFakeHost(t, "").test("^TestHost$")
	if err != nil || !strings.Contains(out, "--- PASS: TestHost/outside-use ") {
		t.Fatal(out, err)
	}
	t.Log(out)
	if strings.Contains(out, "--- SKIP") {
		cluster.Missing(t, "some checks were skipped")
	}
	for _, part := range []string{"no listed process explains", "peak memory 812 MiB", "times as long as nvidia-smi -L"} {
		if !strings.Contains(out, part) {
			t.Errorf("%q is missing from the output", part)
		}
	}
}

func TestRehearsalFailsWhenTheDriverIsWrong(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ fault, check, patience, want string }{
		{"memory sizes differ", "probe", "", "nvmlprobe says 7680 MiB, and nvidia-smi 15360 MiB"},
		{"a card has ECC errors", "probe", "", "GPU 1 is faulty"},
		{"CUDA counts backwards", "qwrap", "", `qwrap --gpu 0: CUDA has ["GPU-b0`},
		{"a bit flips", "qwrap", "", "its result is wrong"},
		{"use is not shown", "outside-use", "100ms", "to be busy"},
		{"unlisted use is not shown", "outside-use", "100ms", "--- FAIL: TestHost/outside-use/from-a-container"},
		{"the energy counter is stuck", "grid-engine/usage", "", "the record shows no energy"},
		{"cgroups are ignored", "grid-engine/confinement", "", "a confined job that unsets CUDA_VISIBLE_DEVICES: CUDA has"},
	} {
		t.Run(test.fault, func(t *testing.T) {
			out, err := newFakeHost(t, test.fault).test("^TestHost$/"+test.check, "GPULEASE_PATIENCE="+test.patience)
			if err == nil && strings.Contains(out, "--- SKIP") {
				cluster.Missing(t, out)
			}
			if err == nil || !strings.Contains(out, test.want) {
				t.Errorf("want a failure with %q:\n%s", test.want, out)
			}
		})
	}
}

func TestRehearsalKeepsToCUDAVisibleDevices(t *testing.T) {
	out, err := newFakeHost(t, "").test("^TestHost$/qwrap", "CUDA_VISIBLE_DEVICES=")
	if err == nil || !strings.Contains(out, "need an idle GPU") {
		t.Errorf("with no GPU allowed:\n%s", out)
	}
}

func TestRehearsalWithoutAGPU(t *testing.T) {
	f := newFakeHost(t, "no cards")
	out, err := f.test("^TestHost$")
	if err != nil || out != "test-gpu: skipped: this host has no NVIDIA or AMD GPU\n" {
		t.Errorf("without a card: %q, %v", out, err)
	}
	f.Write("sys/bus/pci/devices/0000:03:00.0/vendor", "0x10de\n")
	f.Write("sys/bus/pci/devices/0000:03:00.0/class", "0x030200\n")
	out, err = f.test("^TestHost$")
	if err == nil || !strings.Contains(out, "has an NVIDIA card, but nvidia-smi lists none (No devices were found)") {
		t.Errorf("with a card that the driver lacks: %q, %v", out, err)
	}
}
