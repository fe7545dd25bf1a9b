package hook

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/nvidia"
	"github.com/gpulease/gpulease/internal/sys/install"
)

const gpuCount = 4

// host is a hook on simulated GPUs. A job lives while its directory exists.
type host struct {
	Hook
	dir string
}

func openHost(dir string) host {
	cfg := config.Default()
	cfg.StateDir, cfg.DataDir = config.Path(filepath.Join(dir, "state")), config.Path(filepath.Join(dir, "data"))
	cfg.Probe.Source, cfg.Probe.Simulate = config.Simulate, config.Path(filepath.Join(dir, "gpus.json"))
	h := host{Hook{Node: node.New(install.Tree{}, cfg)}, dir}
	h.Store.Receipts = filepath.Join(dir, "job*.receipt")
	return h
}

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func id(index int) string { return fmt.Sprint("GPU-", index) }

// simulate writes the GPUs, all idle.
func (h host) simulate(t rapid.TB) {
	var inventory gpu.Inventory
	for i := range gpuCount {
		card := gpu.Device{UUID: id(i), BusID: fmt.Sprintf("0000:0%d:00.0", i), Processes: []gpu.Process{}}
		inventory.GPUs = append(inventory.GPUs, card)
	}
	data, _ := json.Marshal(inventory)
	must(t, os.WriteFile(string(h.Config.Probe.Simulate), data, 0o644))
}

func (h host) job(number, count int) Job {
	dir := filepath.Join(h.dir, fmt.Sprint("job", number))
	_ = os.Mkdir(dir, 0o755)
	return Job{
		Owner:   ledger.Owner{Job: filepath.Base(dir), Run: "1", UID: -1, Witness: ledger.Witness{File: dir}, Receipt: dir + ".receipt"},
		Request: place.Request{Count: count},
	}
}

func TestConcurrentLargeRequestsHaveOneWinner(t *testing.T) {
	for range 10 {
		h := openHost(t.TempDir())
		h.simulate(t)
		var winners atomic.Int32
		var all sync.WaitGroup
		for number := range 64 {
			all.Go(func() {
				_, err := h.Acquire(t.Context(), h.job(number, 3))
				if err == nil {
					winners.Add(1)
				} else if !errors.As(err, new(*place.Refusal)) {
					t.Error(err)
				}
			})
		}
		all.Wait()
		if ledger, err := h.Store.Read(); err != nil || winners.Load() != 1 || len(ledger.Leases) != 1 {
			t.Fatalf("%d winners, and the ledger is %+v, %v", winners.Load(), ledger, err)
		}
	}
}

func TestAQuarantineHoldsWhenDataDirCannotBeWritten(t *testing.T) {
	h := openHost(t.TempDir())
	h.simulate(t)
	must(t, os.WriteFile(h.Store.DataDir, nil, 0o644))
	h.Config.Health.Check = config.Path(filepath.Join(h.dir, "check"))
	must(t, os.WriteFile(string(h.Config.Health.Check), []byte("#!/bin/sh\n[ $CUDA_VISIBLE_DEVICES != GPU-0 ]\n"), 0o755))
	for number := range 2 {
		if l, err := h.Acquire(t.Context(), h.job(number, 1)); err != nil || l.Assignment.IDs.String() != id(number+1) {
			t.Errorf("got %+v, %v", l.Assignment, err)
		}
	}
}

func TestAJobWithoutGPUsNeedsNoProbeAndNoLedger(t *testing.T) {
	h := openHost(t.TempDir()) // with no simulation file, any probe fails
	var log strings.Builder
	h.Log = &log
	_, err := h.Acquire(t.Context(), h.job(1, 0))
	must(t, errors.Join(err, h.Release(t.Context(), "job1", "1")))
	if ledger, _ := h.Store.Read(); len(ledger.Leases) > 0 || log.Len() > 0 {
		t.Errorf("got %+v and %q", ledger, &log)
	}
	must(t, errors.Join(os.RemoveAll(h.Store.StateDir), os.WriteFile(h.Store.StateDir, nil, 0o644)))
	if l, err := h.Acquire(t.Context(), h.job(2, 0)); err != nil || !slices.Contains(l.Variables(h.Tree).Set, "CUDA_VISIBLE_DEVICES=") {
		t.Errorf("got %v, %v", l.Variables(h.Tree), err)
	}
}

func TestAModeThatCannotBeSetLeaksNoGPU(t *testing.T) {
	h := openHost(t.TempDir())
	h.simulate(t)
	h.Config.Job.ExclusiveMode = true // which a simulation refuses
	if _, err := h.Acquire(t.Context(), h.job(1, 1)); err == nil {
		t.Error("the job starts in another mode than the site asked for")
	}
	must(t, h.Release(t.Context(), "job1", "1"))
	if ledger, err := h.Store.Read(); err != nil || len(ledger.Leases) > 0 {
		t.Errorf("got %+v, %v", ledger, err)
	}
}

func TestANameTellsOfNoOtherCard(t *testing.T) {
	h := openHost(t.TempDir())
	h.simulate(t)
	l, err := h.Acquire(t.Context(), h.job(1, 1))
	must(t, err)
	for _, c := range []struct {
		name     string
		cpu, all bool
		want     string
	}{
		{name: "train"}, {name: "g0_train"}, {name: "g16_water"}, {name: "g1_train", want: "G0-train"}, {name: "G0+1-train", want: "G0-train"},
		{name: "G0-train", cpu: true, want: "train"}, {name: "train", cpu: true, all: true},
		{name: "train", all: true, want: "G0-train"}, {name: "g0_train", all: true},
	} {
		job := l
		job.Name, h.Config.Job.NameAfterGPUs = c.name, c.all
		if c.cpu {
			job.GPUs = nil
		}
		if got := h.NewName(job); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

// hang keeps this host's turn in data_dir, as a writer does whose file server has stopped.
func (h host) hang(t *testing.T) (end func()) {
	hanging, done := make(chan struct{}), make(chan struct{})
	go func() {
		_ = h.Store.WithDataDir(t.Context(), func() error { close(hanging); <-done; return nil })
	}()
	<-hanging
	return func() { close(done) }
}

func TestAHungDataDirHoldsUpNoJobAndLosesNoRecord(t *testing.T) {
	t.Parallel()
	h := openHost(t.TempDir())
	h.simulate(t)
	view, err := h.Look(t.Context(), 0)
	must(t, err)
	_, err = h.Acquire(t.Context(), h.job(1, 3))
	must(t, errors.Join(err, h.Drain(t.Context(), view, view[3:], "fan")))

	recovered := h.hang(t)
	must(t, os.Rename(h.Store.DataDir, h.Store.DataDir+".away"))
	must(t, h.Release(t.Context(), "job1", "1"))
	if _, err := h.Acquire(t.Context(), h.job(2, 4)); !strings.Contains(fmt.Sprint(err), "drained: fan") {
		t.Errorf("a request for the drained GPU too gave %v", err)
	}
	_, err = h.Acquire(t.Context(), h.job(3, 3))
	must(t, errors.Join(err, os.Rename(h.Store.DataDir+".away", h.Store.DataDir)))
	recovered()
	h.recordUsage(t.Context())
	records, _ := os.ReadFile(filepath.Join(h.Store.DataDir, "usage-"+h.Store.Host+".jsonl"))
	if stored, _ := h.Store.Read(); strings.Count(string(records), `"job":"job1"`) != 1 || len(stored.Leases) != 1 {
		t.Errorf("the records are %s, and the ledger is %+v", records, stored)
	}
}

func TestAHungDriverCallHoldsUpNoOtherJob(t *testing.T) {
	t.Parallel()
	h := openHost(t.TempDir())
	h.Config.Job.ExclusiveMode, h.Config.Probe.Sysfs, h.Config.Probe.Source = true, config.Path(h.dir), config.NVML
	prober := nvidia.Prober{Config: h.Config.Probe, Helper: filepath.Join(h.dir, "helper")}
	h.Prober = func() probe.Prober { return prober }
	const helper = `#!/bin/sh
cd "${0%/*}"
case $* in
*'--compute-mode default') : >resetting; until [ -e proceed ]; do sleep 0.01; done ;;
*--compute-mode*) : >exclusive ;;
*) if [ -e exclusive ]; then sed 's/"uuid":"GPU-0"/&,"compute_mode":"exclusive_process"/' gpus.json; else cat gpus.json; fi ;;
esac
`
	h.simulate(t)
	must(t, os.WriteFile(prober.Helper, []byte(helper), 0o755))
	_, err := h.Acquire(t.Context(), h.job(1, 1))
	must(t, err)
	released := make(chan error, 1)
	go func() { released <- h.Release(t.Context(), "job1", "1") }()
	for _, err := os.Stat(filepath.Join(h.dir, "resetting")); err != nil && len(released) == 0; _, err = os.Stat(filepath.Join(h.dir, "resetting")) {
		time.Sleep(time.Millisecond)
	}
	_, cpuErr := h.Acquire(t.Context(), h.job(2, 0))
	other, gpuErr := h.Acquire(t.Context(), h.job(3, 3))
	if len(released) > 0 || other.Held(id(0)) != nil {
		t.Errorf("the other jobs did not start beside the reset: %v", other.Assignment.IDs)
	}
	must(t, errors.Join(cpuErr, gpuErr, os.WriteFile(filepath.Join(h.dir, "proceed"), nil, 0o644), <-released))
	_, err = h.Acquire(t.Context(), h.job(4, 1))
	must(t, err)
}

func TestAJobThatNeverRanHasNoUsageRecord(t *testing.T) {
	h := openHost(t.TempDir())
	h.simulate(t)
	_, err := h.Reserve(t.Context(), h.job(1, 1))
	must(t, errors.Join(err, h.Release(t.Context(), "job1", "1")))
	records, _ := filepath.Glob(filepath.Join(h.Store.DataDir, "usage-*"))
	if stored, _ := h.Store.Read(); len(records)+len(stored.Leases) > 0 {
		t.Errorf("got %v and %+v", records, stored)
	}
}
