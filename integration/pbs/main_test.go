// Package pbs tests the installed programs against PBS: against what a real OpenPBS was
// recorded to send and, with -pbs.exec, against a private cluster.
package pbs

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/files"
)

var pbsExec = flag.String("pbs.exec", "", "the directory of an installed OpenPBS")

// built is an installed tree, which each test copies.
var built string

func TestMain(m *testing.M) {
	flag.Parse()
	os.Exit(func() int {
		dir, err := os.MkdirTemp("", "gpulease-pbs-")
		if err != nil {
			fmt.Println(err)
			return 1
		}
		defer os.RemoveAll(dir)
		built = filepath.Join(dir, "tree")
		install := exec.Command("make", "-C", "../..", "install", "CC=none", "BUILD="+dir+"/build", "PREFIX="+built)
		if out, err := install.CombinedOutput(); err != nil {
			fmt.Printf("%v: %s\n", err, out)
			return 1
		}
		return m.Run()
	}())
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

func write(t testing.TB, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, files.Replace(path, []byte(content)))
	if strings.HasPrefix(content, "#!") {
		must(t, os.Chmod(path, 0o755))
	}
}

func contains(t testing.TB, got string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(got, want) {
			t.Fatalf("%q is missing from:\n%s", want, got)
		}
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

// site is an installed tree on simulated GPUs, in a directory that all users can read.
type site struct {
	t   testing.TB
	dir string
}

func newSite(t testing.TB) site {
	dir, err := os.MkdirTemp("", "pbs-")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	must(t, os.Chmod(dir, 0o755))
	s := site{t, dir}
	must(t, exec.Command("cp", "-al", built, s.path("tree")).Run())
	for _, name := range []string{"profile.sh", "profile.csh"} {
		path := s.path("tree/share/gpulease", name)
		write(t, path, strings.ReplaceAll(read(path), built, s.path("tree")))
	}
	return s
}

func (s site) path(parts ...string) string { return filepath.Join(s.dir, filepath.Join(parts...)) }

// configure takes top-level keys, then tables.
func (s site) configure(more string) {
	write(s.t, s.path("tree/etc/gpulease.toml"), fmt.Sprintf(`state_dir = "%s/state/{host}"
data_dir = "%[1]s/data/{host}"
probe = {source = "simulate", simulate = "%[1]s/gpus/{host}.json", interval = "2s"}
%s
`, s.dir, more))
}

// simulate gives a host three small cards and a large one. Someone computes on the busy ones.
func (s site) simulate(host string, busy ...int) {
	var cards []gpu.Device
	for i := range 4 {
		cards = append(cards, gpu.Device{
			UUID: fmt.Sprintf("GPU-%s-%d", host, i), BusID: fmt.Sprintf("0000:%02x:00.0", i+3), Minor: new(i), Name: "Tesla T4",
			MemoryTotalMiB: new(int64(15360)), MemoryUsedMiB: new(int64(0)), Capability: 7.5, Processes: []gpu.Process{},
		})
	}
	cards[3].Name, cards[3].MemoryTotalMiB, cards[3].Capability = "NVIDIA A100-SXM4-40GB", new(int64(40536)), 8
	for _, i := range busy {
		cards[i].Processes = []gpu.Process{{PID: 4000000, Type: "compute"}}
	}
	data, err := json.Marshal(gpu.Inventory{GPUs: cards})
	must(s.t, err)
	write(s.t, s.path("gpus", host+".json"), string(data))
}

// leases lists the jobs in a host's ledger.
func (s site) leases(host string) (jobs []string) {
	var ledger struct{ Leases []struct{ Job string } }
	if content := read(s.path("state", host, "ledger.json")); content != "" {
		must(s.t, json.Unmarshal([]byte(content), &ledger))
	}
	for _, l := range ledger.Leases {
		jobs = append(jobs, l.Job)
	}
	return jobs
}
