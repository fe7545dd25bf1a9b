// Package cluster gives tests the real binaries, installed with simulated GPUs,
// on a machine with no scheduler or on a disposable real Grid Engine.
package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// patience bounds every wait. It is long, since a loaded machine must not fail a test.
const patience = 4 * time.Minute

// Checkout is the root of the source tree.
func Checkout() string {
	dir, _ := os.Getwd()
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
}

var build = sync.OnceValue(func() error {
	if os.Getenv("GPULEASE_PREBUILT") != "" { // this machine may have no Go
		return nil
	}
	return makeLocked("--exclusive", "build")
})

// makeLocked runs make in the checkout. The tests of several packages run at once and share build/,
// so one that writes there takes an exclusive lock, and one that reads it a shared one.
func makeLocked(lock string, args ...string) error {
	_, err := Exec("flock", append([]string{lock, Checkout(), "make", "-s", "-C", Checkout()}, args...)...)
	return err
}

// Exec runs a program, and returns its standard output and error together.
func Exec(name string, args ...string) (string, error) {
	var out strings.Builder
	_, err := run.Command{Path: name, Args: args, Timeout: 2 * patience, Stdout: &out, Stderr: &out}.Output(context.Background())
	if err != nil {
		err = fmt.Errorf("%w: %s", err, out.String())
	}
	return out.String(), err
}

// Installation is a tree made by `make install`, with its state and simulation files, all in Dir.
type Installation struct {
	install.Tree
	T   testing.TB
	Dir string // other users can read it, and write in Dir/out
}

// Install makes an installation for this machine's own host name, with count GPUs.
// settings is added to the configuration; see Configure.
func Install(t testing.TB, count int, settings string) *Installation {
	t.Helper()
	if err := build(); err != nil {
		t.Fatal(err)
	}
	dir, err := os.MkdirTemp("", "gpulease-test")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		awaitKeepers(filepath.Join(dir, "state", install.Host()))
		own, _ := filepath.Glob(fmt.Sprintf("/var/tmp/gpulease-*-%08x", crc32.ChecksumIEEE([]byte(filepath.Join(dir, "state", install.Host())))))
		for _, userDir := range own { // of the users without a home
			_ = os.RemoveAll(userDir)
		}
		if t.Failed() && os.Getenv("GPULEASE_KEEP") != "" {
			t.Log("kept", dir)
		} else if err := os.RemoveAll(dir); err != nil {
			t.Error(err)
		}
	})
	in := &Installation{Tree: install.Tree{Prefix: filepath.Join(dir, "prefix")}, T: t, Dir: dir}
	in.Check(os.Chmod(dir, 0o755))
	in.Reinstall()
	in.Configure(settings)
	in.SetGPUs(install.Host(), GPUs(install.Host(), count))
	in.WriteWork()
	return in
}

// awaitKeepers gives the keepers of ended commands a moment to write their records.
func awaitKeepers(stateDir string) {
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if gates, _ := claim.ForHost(stateDir).List(); len(gates.UsageGates()) == 0 {
			return
		}
	}
}

// Reinstall puts the built files into place, as an upgrade does.
func (in *Installation) Reinstall() {
	in.T.Helper()
	in.Check(makeLocked("--shared", "-o", "build", "install", "PREFIX="+in.Prefix))
}

// Check ends the test on an error.
func (in *Installation) Check(err error) {
	in.T.Helper()
	if err != nil {
		in.T.Fatal(err)
	}
}

// Path names a file below Dir.
func (in *Installation) Path(parts ...string) string {
	return filepath.Join(append([]string{in.Dir}, parts...)...)
}

// Write puts a file that all can read and run below Dir, in one step, and returns its path.
func (in *Installation) Write(name, content string) string {
	in.T.Helper()
	path := in.Path(name)
	if _, err := os.Stat(filepath.Dir(path)); err != nil {
		in.Check(files.MakeDir(filepath.Dir(path)))
	}
	in.Check(os.WriteFile(path+".new", []byte(content), 0o755))
	in.Check(os.Chmod(path+".new", 0o755))
	in.Check(os.Rename(path+".new", path))
	return path
}

// Read returns a file below Dir, or nothing if there is none.
func (in *Installation) Read(parts ...string) string {
	data, _ := os.ReadFile(in.Path(parts...))
	return string(data)
}

// Configure writes the configuration: state in Dir/state/HOST, data in Dir/data, GPUs from
// Dir/gpus/HOST.json, and settings. Those come last, so their first lines fall under [probe].
// If they have a [probe] table of their own, they are all there is beside the two directories.
func (in *Installation) Configure(settings string) {
	in.T.Helper()
	head := fmt.Sprintf("state_dir = %q\ndata_dir = %q\n", in.Path("state/{host}"), in.Path("data"))
	if !strings.Contains(settings, "[probe]") {
		head += fmt.Sprintf("[probe]\nsource = \"simulate\"\nsimulate = %q\n", in.Path("gpus/{host}.json"))
	}
	in.Write("prefix/etc/gpulease.toml", head+settings+"\n")
}

// GPUs makes a host's healthy, idle cards.
func GPUs(host string, count int) []gpu.Device {
	cards := []gpu.Device{}
	for i := range count {
		cards = append(cards, gpu.Device{
			UUID: fmt.Sprintf("GPU-%s-%d", host, i), BusID: fmt.Sprintf("0000:%02x:00.0", i+3), Minor: new(i), Name: "Tesla T10",
			MemoryTotalMiB: new(int64(4096)), MemoryUsedMiB: new(int64(0)), Processes: []gpu.Process{},
		})
	}
	return cards
}

// SetGPUs replaces a host's simulation file.
func (in *Installation) SetGPUs(host string, cards []gpu.Device) {
	in.T.Helper()
	data, err := json.Marshal(gpu.Inventory{GPUs: cards})
	in.Check(err)
	in.Write("gpus/"+host+".json", string(data))
}

// Await returns once done does, and ends the test if that takes minutes.
func (in *Installation) Await(what string, done func() bool) {
	in.T.Helper()
	limit, _ := time.ParseDuration(os.Getenv("GPULEASE_PATIENCE"))
	deadline := time.Now().Add(cmp.Or(limit, patience))
	for pause := 20 * time.Millisecond; !done(); pause = min(2*pause, 400*time.Millisecond) {
		if time.Now().After(deadline) {
			in.T.Fatal("timed out waiting for", what)
		}
		time.Sleep(pause)
	}
}
