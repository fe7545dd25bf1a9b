// Package gpu tests gpulease on the GPUs of this host, for `make test-gpu`. It changes no GPU
// setting. Without the flag -gpu.cuda it touches no GPU, and only rehearses on a fake driver.
package gpu

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

var (
	cudaProgram = flag.String("gpu.cuda", "", "test this host's GPUs with the program at this `path`, built from testdata/cuda.c")
	sysfs       = flag.String("gpu.sysfs", "/sys", "look for cards in this `directory`")
)

// holdMiB is the memory that `cuda hold` takes.
const holdMiB = 512

func TestMain(m *testing.M) {
	flag.Parse()
	if *cudaProgram != "" {
		out, err := cluster.Exec(nvidiaSMI(), "-L")
		why, _, _ := strings.Cut(cmp.Or(out, fmt.Sprint(err)), "\n")
		switch {
		case err == nil && strings.Contains(out, "GPU "):
			*hipProgram = ""
		case !hasCardOnBus() && hasAMD():
		case hasCardOnBus():
			fmt.Printf("test-gpu: FAIL: this host has an NVIDIA card, but nvidia-smi lists none (%s)\n", strings.TrimSuffix(why, ": "))
			os.Exit(1)
		default:
			fmt.Println("test-gpu: skipped: this host has no NVIDIA or AMD GPU")
			return
		}
	}
	m.Run()
}

func hasCardOnBus() bool {
	devices, _ := filepath.Glob(filepath.Join(*sysfs, "bus/pci/devices/*"))
	return slices.ContainsFunc(devices, func(device string) bool {
		vendor, _ := os.ReadFile(device + "/vendor")
		class, _ := os.ReadFile(device + "/class")
		return strings.HasPrefix(string(vendor), "0x10de") && strings.HasPrefix(string(class), "0x03")
	})
}

// findFile returns the first file of that name in a search path, or "".
func findFile(name, searchPath string) string {
	for _, dir := range filepath.SplitList(searchPath) {
		path := filepath.Join(dir, name)
		// A toolkit's stubs directory holds libraries that answer nothing.
		if _, err := os.Stat(path); err == nil && filepath.IsAbs(dir) && filepath.Base(dir) != "stubs" {
			return path
		}
	}
	return ""
}

func nvidiaSMI() string {
	return cmp.Or(findFile("nvidia-smi", os.Getenv("PATH")+":/usr/local/nvidia/bin"), "/usr/bin/nvidia-smi")
}

// driverLibrary is the path of a library that the loader may not find by itself, or "".
func driverLibrary(name string) string {
	return findFile(name, os.Getenv("LD_LIBRARY_PATH")+":/usr/local/nvidia/lib64")
}

// card is a GPU in `gpulease status --json`.
type card struct {
	Label, UUID, Name, State, Reason string
	BusID                            string `json:"bus_id"`
	Fault                            bool
	TotalMiB                         int  `json:"memory_total_mib"`
	Processes                        *int `json:"process_count"`
}

func parseStatus(t *testing.T, out string) []card {
	t.Helper()
	var status struct{ GPUs []card }
	if err := json.Unmarshal([]byte(out), &status); err != nil {
		t.Fatalf("gpulease status: %v: %s", err, out)
	}
	return status.GPUs
}

func uuids(cards []card) (list []string) {
	for _, c := range cards {
		list = append(list, c.UUID)
	}
	return list
}

// host is this machine's GPUs, as they were when the test began.
type host struct {
	cards []card
	idle  []card // the only ones on which the test computes
}

// last is the card for checks that need only one. It is the least likely to be right by chance.
func (h host) last() card { return h.idle[len(h.idle)-1] }

// settings is a configuration that leaves all but the idle cards alone. more starts under [probe].
func (h host) settings(more string) string {
	var excluded []string
	for _, c := range h.cards {
		if !slices.Contains(uuids(h.idle), c.UUID) {
			excluded = append(excluded, fmt.Sprintf("%q", c.UUID))
		}
	}
	return fmt.Sprintf("[gpus]\nexclude = [%s]\n[probe]\nsysfs = %q\nnvml = %q\nnvidia_smi = %q\n%s",
		strings.Join(excluded, ", "), *sysfs, driverLibrary("libnvidia-ml.so.1"), nvidiaSMI(), more)
}

// machine is a private installation of gpulease, with the CUDA program.
type machine struct {
	*cluster.Installation
	t    *testing.T
	cuda string
}

func (h host) install(t *testing.T) machine {
	t.Helper()
	in := cluster.Install(t, 0, h.settings(`source = "nvml"`))
	return machine{Installation: in, t: t, cuda: installCUDA(in)}
}

// installCUDA puts the CUDA program where every user can run it, and returns its path.
func installCUDA(in *cluster.Installation) string {
	program, err := os.ReadFile(*cudaProgram)
	in.Check(err)
	script := "#!/bin/sh\nexport CUDA_CACHE_DISABLE=1\n"
	library := driverLibrary("libcuda.so.1")
	if library != "" {
		script += fmt.Sprintf("export LD_LIBRARY_PATH='%s'\n", filepath.Dir(library))
	}
	return in.Write("cuda", script+"exec "+in.Write("cuda.bin", string(program))+` "$@"`+"\n")
}

// try runs a program without the caller's variables, which may name a job or its GPUs.
func try(argv ...string) (string, error) {
	return cluster.Exec("env", append([]string{"-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"}, argv...)...)
}

func (m machine) run(argv ...string) string {
	m.t.Helper()
	out, err := try(argv...)
	if err != nil {
		m.t.Fatalf("%q: %v", argv, err)
	}
	return out
}

// status runs `gpulease status`, under the given command if there is one.
func (m machine) status(under ...string) []card {
	m.t.Helper()
	return parseStatus(m.t, m.run(slices.Concat(under, []string{m.Bin("gpulease"), "status", "--json"})...))
}

func (m machine) awaitState(uuid, state string, under ...string) (found card) {
	m.t.Helper()
	m.Await(uuid+" to be "+state, func() bool {
		cards := m.status(under...)
		i := slices.Index(uuids(cards), uuid)
		if i < 0 {
			m.t.Fatalf("%s has gone from %+v", uuid, cards)
		}
		found = cards[i]
		return found.State == state
	})
	return found
}

func findCards(t *testing.T) host {
	m := host{}.install(t)
	h := host{cards: m.status()}
	allowed := uuids(h.cards)
	if _, ok := os.LookupEnv("CUDA_VISIBLE_DEVICES"); ok {
		out, err := cluster.Exec(m.cuda, "list")
		m.Check(err)
		allowed = strings.Fields(out)
	}
	for _, c := range h.cards {
		t.Logf("GPU %s: %s, %d MiB, %s: %s %s", c.Label, c.Name, c.TotalMiB, c.UUID, c.State, c.Reason)
		if c.Fault {
			t.Errorf("GPU %s is faulty: %s", c.Label, c.Reason)
		}
		if c.State == "free" && strings.HasPrefix(c.UUID, "GPU-") && slices.Contains(allowed, c.UUID) {
			h.idle = append(h.idle, c)
		}
	}
	return h
}

func TestHost(t *testing.T) {
	if *cudaProgram == "" {
		t.Skip("only make test-gpu uses this host's GPUs")
	}
	if hasAMD() {
		testAMDHost(t)
		return
	}
	h := findCards(t)
	t.Run("probe", h.testProbe)
	if len(h.idle) == 0 {
		t.Fatal("the other checks need an idle GPU that is not split with MIG, and that CUDA_VISIBLE_DEVICES allows")
	}
	t.Run("qwrap", h.testQwrap)
	t.Run("outside-use", h.testOutsideUse)
	t.Run("grid-engine", h.testGridEngine)
}

// expectGPUs checks the output of the CUDA program.
func expectGPUs(t *testing.T, what, out string, want ...string) {
	t.Helper()
	got := strings.Fields(out)
	if !slices.Equal(got, want) {
		t.Errorf("%s: CUDA has %q, want %q", what, got, want)
	}
}
