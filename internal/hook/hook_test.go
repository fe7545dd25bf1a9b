package hook

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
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

// simulate writes the GPUs, with a process on each that busy names.
func (h host) simulate(t rapid.TB, busy map[string]bool) {
	var inventory gpu.Inventory
	for i := range gpuCount {
		card := gpu.Device{UUID: id(i), BusID: fmt.Sprintf("0000:0%d:00.0", i), Processes: []gpu.Process{}}
		if busy[id(i)] {
			card.Processes = []gpu.Process{{PID: 1 << 30, Type: gpu.Compute}}
		}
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
		h.simulate(t, nil)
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

// model is who should own what.
type model struct {
	host
	live  map[int][]string // by job number
	dead  [][]string       // leases that the ledger may still list
	gates map[string]*os.File
	busy  map[string]bool
	next  int
}

// taken leaves out the leases of dead jobs whose GPUs are all idle: the next flow reclaims those.
func (m *model) taken() map[string]bool {
	taken := maps.Clone(m.busy)
	for name := range m.gates {
		taken[name] = true
	}
	for _, name := range slices.Concat(append(slices.Collect(maps.Values(m.live)), m.dead...)...) {
		taken[name] = true
	}
	return taken
}

func (m *model) reclaim() {
	m.dead = slices.DeleteFunc(m.dead, func(ids []string) bool {
		return !slices.ContainsFunc(ids, func(name string) bool { return m.busy[name] })
	})
}

func (m *model) acquire(t *rapid.T) {
	count := rapid.IntRange(1, gpuCount).Draw(t, "count")
	m.next++
	m.reclaim()
	taken := m.taken()
	l, err := m.Acquire(context.Background(), m.job(m.next, count))
	if enough := gpuCount-len(taken) >= count; enough != (err == nil) {
		t.Fatalf("%d of %d are taken, and a request for %d gave %v", len(taken), gpuCount, count, err)
	}
	if err != nil {
		return
	}
	ids := l.Assignment.IDs
	if len(ids) != count || slices.ContainsFunc(ids, func(name string) bool { return taken[name] }) {
		t.Fatalf("granted %v while %v are taken", ids, taken)
	}
	if again, err := m.Acquire(context.Background(), m.job(m.next, count)); err != nil || !reflect.DeepEqual(again.Assignment, l.Assignment) {
		t.Fatalf("a repeat gave %+v, %v", again, err)
	}
	m.live[m.next] = ids
}

func (m *model) end(t *rapid.T, epilog bool) {
	if len(m.live) == 0 {
		t.Skip()
	}
	number := rapid.SampledFrom(slices.Sorted(maps.Keys(m.live))).Draw(t, "job")
	if epilog && slices.ContainsFunc(m.live[number], func(name string) bool { return m.busy[name] }) {
		t.Skip() // the epilog would wait for the process to die
	}
	job := m.job(number, 0)
	m.dead = append(m.dead, m.live[number])
	delete(m.live, number)
	if epilog {
		must(t, errors.Join(m.Release(context.Background(), job.Job, job.Run), m.Release(context.Background(), job.Job, job.Run)))
		m.reclaim()
	}
	must(t, os.RemoveAll(job.Witness.File))
}

// claim does as qwrap does: it binds the gate, then reads the ledger.
func (m *model) claim(t *rapid.T) {
	name := id(rapid.IntRange(0, gpuCount-1).Draw(t, "gpu"))
	gate, err := m.Gates.Bind(name)
	if held := m.gates[name]; held != nil {
		if !errors.Is(err, claim.ErrTaken) {
			t.Fatalf("a second claim gave %v", err)
		}
		delete(m.gates, name)
		must(t, held.Close())
		return
	}
	must(t, err)
	ledger, err := m.Store.Read()
	must(t, err)
	if ledger.Holder(name) != nil {
		must(t, gate.Close())
	} else {
		m.gates[name] = gate
	}
}

// check compares the host's own view with the model.
func (m *model) check(t *rapid.T) {
	view, err := m.Look(context.Background(), 0)
	must(t, err)
	for _, g := range view {
		if (g.State != gpu.Free) != m.taken()[g.ID()] || g.Lease != nil && g.Gated {
			t.Fatalf("%s is %s (%s), and the model has %v", g.ID(), g.State, g.Reason, m.taken())
		}
	}
}

func TestLedgerAndGatesFollowTheModel(t *testing.T) {
	must(t, errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "40")))
	rapid.Check(t, func(r *rapid.T) {
		m := &model{host: openHost(t.TempDir()), live: map[int][]string{}, gates: map[string]*os.File{}, busy: map[string]bool{}}
		m.simulate(r, nil)
		defer func() { claim.CloseAll(slices.Collect(maps.Values(m.gates))) }()
		sweep := func(r *rapid.T) {
			_, err := m.Sweep(context.Background())
			must(r, err)
			m.reclaim()
		}
		r.Repeat(map[string]func(*rapid.T){
			"": m.check, "acquire": m.acquire, "claim": m.claim, "sweep": sweep,
			"release": func(r *rapid.T) { m.end(r, true) },
			"crash":   func(r *rapid.T) { m.end(r, false) },
			"outside use": func(r *rapid.T) {
				name := id(rapid.IntRange(0, gpuCount-1).Draw(r, "gpu"))
				if m.busy[name] = !m.busy[name]; !m.busy[name] {
					delete(m.busy, name)
				}
				m.simulate(r, m.busy)
			},
			"corrupt": func(r *rapid.T) {
				must(r, os.MkdirAll(m.Store.StateDir, 0o755))
				must(r, os.WriteFile(filepath.Join(m.Store.StateDir, "ledger.json"), []byte(`{"vers`), 0o644))
				sweep(r)
			},
		})
	})
}

func TestAQuarantineHoldsWhenDataDirCannotBeWritten(t *testing.T) {
	h := openHost(t.TempDir())
	h.simulate(t, nil)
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
	h.simulate(t, nil)
	h.Config.Job.ExclusiveMode = true // which a simulation refuses
	if _, err := h.Acquire(t.Context(), h.job(1, 1)); err == nil {
		t.Error("the job starts in another mode than the site asked for")
	}
	must(t, h.Release(t.Context(), "job1", "1"))
	if ledger, err := h.Store.Read(); err != nil || len(ledger.Leases) > 0 {
		t.Errorf("got %+v, %v", ledger, err)
	}
}
