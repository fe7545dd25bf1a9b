package usage

import (
	"encoding/json"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
)

func TestMeter(t *testing.T) {
	type sample struct {
		second int
		device gpu.Device
	}
	busy := func(percent int, mib int64) gpu.Device { return gpu.Device{Utilization: &percent, MemoryUsedMiB: &mib} }
	wh := func(n uint64) gpu.Device { return gpu.Device{EnergyMJ: new(n * 3600_000)} }
	for name, c := range map[string]struct {
		start, stop gpu.Device
		samples     []sample
		want        string
	}{
		"no sample at either end": {start: busy(99, 99), stop: busy(0, 0),
			want: "mean utilisation unknown, peak memory unknown, energy unknown"},
		"one sample": {start: wh(10), stop: wh(2510), samples: []sample{{15, busy(80, 512)}},
			want: "mean utilisation 80%, peak memory 512 MiB, energy 2.50 kWh"},
		"weighted by time": {samples: []sample{{0, busy(0, 1)}, {20, busy(100, 900)}, {50, gpu.Device{}}, {100, busy(100, 2)}},
			want: "mean utilisation 90%, peak memory 900 MiB, energy unknown"},
		"an outage, and a clock set back": {samples: []sample{{0, busy(100, 1)}, {300, busy(100, 1)}, {0, busy(0, 1)}, {99999, busy(0, 1)}},
			want: "mean utilisation 50%, peak memory 1 MiB, energy unknown"},
		"idle": {start: wh(7), stop: wh(7), samples: []sample{{0, busy(0, 0)}, {15, busy(2, 0)}},
			want: "mean utilisation 1%, peak memory 0 MiB, energy 0.0 Wh; it sat idle: check that the program uses it, or ask for fewer GPUs"},
		"counter known late": {stop: wh(1003), samples: []sample{{15, wh(1000)}},
			want: "mean utilisation unknown, peak memory unknown, energy 3.0 Wh"},
		"counter read once": {stop: wh(1000),
			want: "mean utilisation unknown, peak memory unknown, energy unknown"},
		"counter reset": {start: wh(1000), stop: wh(5), samples: []sample{{15, wh(1010)}, {30, wh(2)}},
			want: "mean utilisation unknown, peak memory unknown, energy 15.0 Wh"},
	} {
		var m ledger.Meter
		m.ReadCounter(c.start, ledger.Period{})
		for _, s := range c.samples {
			// Between samples a meter lives in the ledger.
			data, err := json.Marshal(m)
			must(t, err)
			m = ledger.Meter{}
			must(t, json.Unmarshal(data, &m))
			m.Observe(s.device, ledger.Period{}, at(s.second))
		}
		m.ReadCounter(c.stop, ledger.Period{})
		g := GPU{Label: "1", Name: "T4\n", Utilization: m.Utilization(), PeakMiB: m.PeakMiB, Joules: m.Joules()}
		lines := Record{Started: at(0), Ended: at(125), GPUs: []GPU{g}}.Summary()
		if want := "GPU 1 (T4?): held 2m05s, " + c.want; len(lines) != 1 || lines[0] != want {
			t.Errorf("%s:\n got %q\nwant %q", name, lines, want)
		}
	}
}

func TestAStoredMeterIsStillRead(t *testing.T) {
	var m ledger.Meter
	must(t, json.Unmarshal([]byte(`{"percent":40,"sampled":"2026-03-01T08:00:00Z","percent_seconds":600,"seconds":10,
		"peak_mib":7,"counter_mj":5000,"energy_mj":1000}`), &m))
	m.Observe(gpu.Device{Utilization: new(40), EnergyMJ: new(uint64(6000))}, ledger.Period{}, at(10))
	if *m.Utilization() != 50 || *m.PeakMiB != 7 || *m.Joules() != 2 {
		t.Errorf("got %v%%, %v MiB, %v J", *m.Utilization(), *m.PeakMiB, *m.Joules())
	}
}

func TestAnOlderProbeIsNoCounterThatBeganAnew(t *testing.T) {
	wh := func(n uint64) gpu.Device {
		return gpu.Device{EnergyMJ: new(n * 3600_000), MemoryUsedMiB: new(int64(n))}
	}
	var m ledger.Meter
	m.ReadCounter(wh(500_000), ledger.Period{Began: 10, Ended: 12})
	m.Observe(wh(499_999), ledger.Period{Began: 9, Ended: 11}, at(0))
	m.ReadCounter(wh(500_010), ledger.Period{Began: 20, Ended: 25})
	m.Observe(wh(500_009), ledger.Period{Began: 22, Ended: 26}, at(1))
	if *m.Joules() != 10*3600 || m.PeakMiB != nil {
		t.Errorf("a job of 10 Wh has %v J, and the peak %v", *m.Joules(), m.PeakMiB)
	}
}
