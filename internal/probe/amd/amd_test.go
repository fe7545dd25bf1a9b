package amd

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/amd/amdtest"
)

// TestMain lets the test program be the helper.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == Option {
		os.Exit(Print(os.Args[2:], os.Stdout, os.Stderr))
	}
	m.Run()
}

func proberOf(s amdtest.Sysfs, helper string) Prober {
	p := Prober{Helper: helper}
	p.Config.Probe.Sysfs, p.Config.Probe.Timeout.Duration = config.Path(s.Dir), time.Minute
	return p
}

func expectError(t *testing.T, p Prober, want string) {
	t.Helper()
	if _, err := p.Probe(t.Context(), probe.Full); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestAProbeThatFailsSaysWhy(t *testing.T) {
	card := amdtest.Card{Bus: 3}
	s, _ := amdtest.New(t, t.TempDir(), card)
	if !smallHook {
		expectError(t, proberOf(s, s.Dir+"/none"), "install all of gpulease")
	}
	p := proberOf(s, "/proc/self/exe")
	s.Write(amdtest.NodesDir+"/2/properties", "")
	expectError(t, p, "nodes/2/properties has no simd_count")
	s.Remove(amdtest.NodesDir + "/2")

	// A named pipe stands for firmware that does not answer.
	pipe := filepath.Join(s.Dir, card.File("gpu_metrics"))
	if err := unix.Mkfifo(pipe, 0o644); err != nil {
		t.Fatal(err)
	}
	p.Config.Probe.Timeout.Duration = 200 * time.Millisecond
	expectError(t, p, "look for a reset of a GPU")
}

// BenchmarkProbe64Partitions includes the start of the real helper. Each card is as the MI300X shows it, and each partition has a process.
func BenchmarkProbe64Partitions(b *testing.B) {
	helper := filepath.Join(b.TempDir(), "loadsensor")
	build := exec.CommandContext(b.Context(), "go", "build", "-trimpath", "-o", helper, "../../../loadsensor")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, out)
	}
	var cards []amdtest.Card
	for bus := range 8 {
		cards = append(cards, amdtest.Card{Bus: bus + 1, Partitions: 8, UniqueID: uint64(bus + 1), Target: 90402})
	}
	s, gpus := amdtest.New(b, b.TempDir(), cards...)
	for _, card := range cards {
		s.Write(card.File("gpu_metrics"), amdtest.Metrics(5, 88, 1))
		for _, block := range []string{"gfx", "mmhub", "sdma", "umc", "xgmi_wafl"} {
			s.Write(card.File("ras/"+block+"_err_count"), "ue: 0\nce: 0")
		}
	}
	measure := func(b *testing.B) {
		for b.Loop() {
			inventory, err := proberOf(s, helper).Probe(b.Context(), probe.Full)
			if units := gpu.Units(inventory.GPUs); err != nil || len(units) != len(gpus) {
				b.Fatal(len(units), err)
			}
		}
	}
	b.Run("idle", measure)
	for i, g := range gpus {
		s.Compute(1000+i, g, 1024, gpus)
	}
	b.Run("busy", measure)
}
