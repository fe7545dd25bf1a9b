package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe/nvidia"
)

func expect(t *testing.T, f Findings, faults int, parts ...string) {
	t.Helper()
	var out strings.Builder
	if got := f.Print(&out); got != faults {
		t.Errorf("got %d faults:\n%s", got, &out)
	}
	for _, part := range parts {
		if !strings.Contains(out.String(), part) {
			t.Errorf("%q is missing from:\n%s", part, &out)
		}
	}
}

func create(t *testing.T, root string, mode os.FileMode, names ...string) {
	for _, name := range names {
		path := filepath.Join(root, name)
		if os.MkdirAll(filepath.Dir(path), 0o755) != nil || os.WriteFile(path, nil, mode) != nil || os.Chmod(path, mode) != nil {
			t.Fatal("cannot create", path)
		}
	}
}

func TestAToolkitInstalledByHand(t *testing.T) {
	root := t.TempDir()
	create(t, root, 0o755, "bin/nvcc", "lib64/libcudart.so.12")
	var f Findings
	checkToolkit(&f, findToolkit(t.Context(), []string{"CUDA_HOME=" + root, "LD_LIBRARY_PATH=" + root + "/lib64/stubs"}))
	expect(t, f, 1, "export PATH="+root+"/bin", "hide the driver's")
	f = nil
	checkToolkit(&f, toolkit{root: root, onPath: true, libraries: root + "/lib64"})
	expect(t, f, 0, "will not find libcudart")
	f = nil
	checkToolkit(&f, findToolkit(t.Context(), []string{"PATH=" + root + "/bin/", "LD_LIBRARY_PATH=" + root + "/lib64"}))
	expect(t, f, 0, "is on PATH, and its libraries are found")
}

func TestASlowProbeNamesTheCure(t *testing.T) {
	const timeout = 20 * time.Second
	var f Findings
	checkSpeed(&f, time.Second, timeout, nvidia.Prober{}.Vendor().Advice.Slow)
	if len(f) > 0 {
		t.Errorf("a fast probe has findings: %v", f)
	}
	checkSpeed(&f, 8*time.Second, timeout, nvidia.Prober{}.Vendor().Advice.Slow)
	expect(t, f, 0, "warn", "a probe takes 8s", "nvidia-persistenced")
	f = nil
	checkSpeed(&f, 30*time.Second, timeout, nvidia.Prober{}.Vendor().Advice.Slow)
	expect(t, f, 1, "takes 30s, but is given 20s", "nvidia-persistenced")
}

func TestDevicesAndTheirNodes(t *testing.T) {
	dev := t.TempDir()
	create(t, dev, 0o666, "nvidiactl")
	create(t, dev, 0o660, "nvidia0")
	cards := []gpu.Device{{Minor: new(0), Persistence: new(false)}, {Index: 1, Minor: new(1), ComputeMode: gpu.ModeExclusive}}
	var f Findings
	checkNodes(&f, dev, nvidia.Prober{}.Vendor(), cards)
	checkDevices(&f, node.View{{Candidate: gpu.Candidate{Device: cards[0]}, Fault: "lost"}, {Candidate: gpu.Candidate{Device: cards[1]}}})
	expect(t, f, 2, "nvidia1 is missing", "nvidia-uvm is missing", "chmod 666", "nvidia-smi -pm 1", "-i 1 -c DEFAULT", "GPU 0: lost")
}
