package probe

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

const simulation = "\uFEFF" + `{"comment": "ignored",` + "\r\n" + `"gpus": [
	{"uuid": "GPU-a", "bus_id": "00000000:3B:00.0", "compute_mode": "Exclusive_Process", "nvlinks": {"00000000:AF:00.0": 2},
	 "xids": [79, {"code": 48, "time": "2026-01-02T03:04:05Z"}], "processes": [{"pid": 1, "type": "G"}, {"pid": 2}]},
	{"bus_id": "af:00.0", "slices": [{"uuid": "MIG-1", "processes": []}]}]}`

func simulator(t *testing.T) (config.Probe, string) {
	p, path := config.Default().Probe, filepath.Join(t.TempDir(), "gpus.json")
	p.Simulate = config.Path(path)
	return p, path
}

func simulated(t *testing.T, p config.Probe) []gpu.Device {
	inventory, err := Simulate(t.Context(), p)
	probetest.Check(t, err)
	return inventory.GPUs
}

func TestSimulation(t *testing.T) {
	p, path := simulator(t)
	probetest.Check(t, os.WriteFile(path, []byte(simulation), 0o644))
	probetest.WantJSON(t, simulated(t, p), `[{'uuid':'GPU-a','bus_id':'0000:3b:00.0',
		'processes':[{'pid':1,'type':'graphics'},{'pid':2,'type':'compute'}],'compute_mode':'exclusive_process',
		'xids':[{'code':79},{'code':48,'time':'2026-01-02T03:04:05Z'}],'nvlinks':{'0000:af:00.0':2}},
		{'bus_id':'0000:af:00.0','mig':true,'slices':[{'uuid':'MIG-1','processes':[]}]}]`)
	probetest.Check(t, os.WriteFile(path, []byte(`{"gpus": []}`), 0o644))
	probetest.WantJSON(t, simulated(t, p), "[]")
}

func TestBadSimulation(t *testing.T) {
	p, path := simulator(t)
	_, err := Simulate(t.Context(), p)
	probetest.WantError(t, err, path, "no such file")
	for _, c := range [][2]string{
		{"", "unexpected end"},
		{"{}", `no "gpus" list`},
		{"{\n\"gpus\": [,", "line 2"},
		{`{"gpus": [{"uuid": "a", "lost": true}]}`, "gpus.lost takes no bool"},
		{`{"gpus": [{"uuid": "a"}, {"name": "T4"}]}`, "GPU 2 of the list has no identity"},
		{`{"gpus": [{"uuid": "a", "slices": [{}]}]}`, "slice 1 of GPU 1"},
		{`{"gpus": [{"uuid": "GPU-a"}, {"uuid": "gpu-A"}]}`, "listed twice"},
		{`{"gpus": [{"bus_id": "0a:00.0"}, {"bus_id": "0000:0A:00.0"}]}`, "listed twice"},
		{`{"gpus": [{"uuid": "a,b"}]}`, "no UUID"},
		{`{"gpus": [{"bus_id": "../x"}]}`, "no bus id"},
		{`{"gpus": [{"uuid": "a", "compute_mode": "mine"}]}`, "no compute mode"},
		{`{"gpus": [` + strings.Repeat("{},", 1<<20), "more than 65536 objects"},
		{strings.Repeat(" ", simulationLimit+1), "too large"},
	} {
		probetest.Check(t, os.WriteFile(path, []byte(c[0]), 0o644))
		_, err := Simulate(t.Context(), p)
		probetest.WantError(t, err, path, c[1])
	}
	p.Simulate = ""
	_, err = Simulate(t.Context(), p)
	probetest.WantError(t, err, "set simulate")
}

func TestPipeIsAHungProbe(t *testing.T) {
	p, path := simulator(t)
	probetest.Check(t, syscall.Mkfifo(path, 0o644))
	p.Timeout.Duration = 2 * time.Millisecond
	before := runtime.NumGoroutine()
	const probes = 50
	for range probes {
		started := time.Now()
		if _, err := Simulate(t.Context(), p); !TimedOut(err) || errors.Is(err, ErrNoDriver) || time.Since(started) < p.Timeout.Duration {
			t.Fatalf("got %v after %v", err, time.Since(started))
		}
	}
	if grown := runtime.NumGoroutine() - before; grown > probes/2 {
		t.Errorf("%d goroutines were left", grown)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(simulation))
	f.Add([]byte(`{"gpus": [null, {"bus_id": "+", "lost": "x", "xids": [null]}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if inventory, err := Decode(data); err == nil {
			probetest.WantDistinct(t, inventory)
		}
	})
}
