package nvidia

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/probetest"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func TestStuckRecords(t *testing.T) {
	p := fakeSMI(t, map[string]string{"-q -x": report(smiGPU(1, ""))})
	self, err := proc.Stat(os.Getpid())
	probetest.Check(t, err)
	record := func(start uint64, boot string) {
		probetest.Check(t, os.WriteFile(fmt.Sprintf("%s/stuck-probe.1.%d.%d.%s", p.StateDir, self.PID, start, boot), nil, 0o644))
	}
	record(self.Start+1, proc.BootID())
	record(self.Start, "an-earlier-boot")
	probed(t, p, probe.Occupancy)
	if left, _ := os.ReadDir(p.StateDir); len(left) > 0 {
		t.Errorf("stale records stay: %v", left)
	}
	record(self.Start, proc.BootID())
	_, err = p.Probe(t.Context(), probe.Occupancy)
	probetest.WantError(t, err, fmt.Sprintf("(pid %d) is stuck", self.PID))
}

// A process frozen by cgroup v1 outlives SIGKILL, as one does in a hung driver.
func TestNoProbeStartsBehindAStuckOne(t *testing.T) {
	groups, _ := os.ReadFile("/proc/self/cgroup")
	own := regexp.MustCompile(`:freezer:(.*)`).FindSubmatch(groups)
	if own == nil {
		t.Skip("needs the freezer of cgroup v1")
	}
	group, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup/freezer", string(own[1])), "gpulease-test-")
	if err != nil {
		t.Skipf("needs a cgroup of its own: %v", err)
	}
	thaw := func() { probetest.Check(t, os.WriteFile(group+"/freezer.state", []byte("THAWED"), 0o644)) }
	t.Cleanup(func() {
		thaw()
		eventually(t, "the cgroup is gone", func() bool { return os.Remove(group) == nil })
	})
	probetest.Check(t, os.WriteFile(group+"/freezer.state", []byte("FROZEN"), 0o644))

	healthy := fakeSMI(t, map[string]string{"-q -x": report(smiGPU(1, ""))})
	hanging := healthy
	hanging.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", "echo $$ >"+group+"/cgroup.procs"))
	hanging.Config.Timeout.Duration = 300 * time.Millisecond
	eventually(t, "a probe is recorded as stuck", func() bool {
		_, err := hanging.Probe(t.Context(), probe.Occupancy)
		return err != nil && hanging.stuck().Recorded() != 0
	})
	unwritable := healthy
	unwritable.StateDir = "/proc/none"
	for _, p := range []Prober{healthy, unwritable} {
		_, err := p.Probe(t.Context(), probe.Occupancy)
		probetest.WantError(t, err, "is stuck")
	}
	thaw()
	eventually(t, "probes work again", func() bool {
		_, err := healthy.Probe(t.Context(), probe.Occupancy)
		return err == nil
	})
}

// Each nvidia-smi answers only once the other has started.
func TestHealthyProbesRunSideBySide(t *testing.T) {
	p := prober(t, config.NvidiaSMI)
	p.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", `cd "${0%/*}"; touch started.$$
		until set -- started.*; [ $# -gt 1 ]; do sleep 0.01; done; echo '`+report()+"'"))
	errs := make(chan error)
	for range 2 {
		go func() {
			_, err := p.Probe(t.Context(), probe.Occupancy)
			errs <- err
		}()
	}
	probetest.Check(t, <-errs)
	probetest.Check(t, <-errs)
}
