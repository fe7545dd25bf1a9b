package client

import (
	"errors"
	"fmt"
	"testing"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

func TestCountIsWhatTheSchedulerCharged(t *testing.T) {
	for _, test := range []struct {
		Charge
		slots  int
		master bool
		want   int
	}{
		{Charge{2, PerSlot}, 4, true, 8}, {Charge{2, PerJob}, 4, true, 2}, {Charge{2, PerHost}, 4, true, 2},
		{Charge{2, PerSlot}, 1, false, 2}, {Charge{2, PerJob}, 4, false, 0}, {Charge{2, PerHost}, 4, false, 2},
		{Charge{0.25, PerSlot}, 4, true, 1}, {Charge{0.2, PerSlot}, 10, true, 2}, {Charge{0.666667, PerSlot}, 3, true, 2},
		{Charge{1.5, PerJob}, 1, true, 2}, {Charge{1e300, PerJob}, 1, true, 1 << 20}, {Charge{-1, PerJob}, 1, true, 0},
	} {
		b := Booking{Queues: []jobfile.Queue{{Slots: test.slots}}, Master: test.master}
		if got := WholeGPUs(b.booked(test.Charge)); got != test.want {
			t.Errorf("%+v: got %d", test, got)
		}
	}
}

func TestAnUnreadableDefaultIsNoZero(t *testing.T) {
	failing := func() (Charge, error) { return Charge{}, errors.New("down") }
	if _, err := (Booking{}).Request(config.Default(), failing); err == nil {
		t.Error("a job would run unassigned")
	}
	named := Booking{Master: true, Queues: []jobfile.Queue{{Slots: 1}},
		Requests: []jobfile.Request{{Name: "gpu", Amount: 1, Consumable: int(PerJob)}}}
	if request, err := named.Request(config.Default(), failing); err != nil || request.Count != 1 {
		t.Errorf("got %+v, %v", request, err)
	}
}

func TestScopes(t *testing.T) {
	first, ignoring := jobfile.Environment{JobIsFirstTask: true}, jobfile.Environment{IgnoresSlaves: true}
	for _, test := range []struct {
		master, slave, byDefault float64
		per                      Consumption
		pe                       jobfile.Environment
		onFirstHost, onOther     int // with 3 slots on each
	}{
		{master: 1, per: PerSlot, pe: first, onFirstHost: 1},
		{master: 2, slave: 1, per: PerSlot, pe: first, onFirstHost: 4, onOther: 3},
		{master: 2, slave: 1, per: PerSlot, onFirstHost: 5, onOther: 3},
		{master: 2, slave: 1, per: PerSlot, pe: ignoring, onFirstHost: 2, onOther: 3},
		{slave: 2, per: PerHost, pe: first, onFirstHost: 2, onOther: 2},
		{master: 2, per: PerJob, onFirstHost: 2},
		{master: 2, byDefault: 1, per: PerSlot, pe: first, onFirstHost: 3, onOther: 3},
	} {
		b := Booking{Environment: test.pe, Queues: []jobfile.Queue{{Slots: 3}}, Requests: []jobfile.Request{
			{Name: "gpu", Amount: test.master, Consumable: int(test.per), Scope: jobfile.MasterTask},
			{Name: "gpu", Amount: test.slave, Consumable: int(test.per), Scope: jobfile.SlaveTasks},
			{Name: "gpu_mem", Amount: 1 << 30, Scope: jobfile.MasterTask},
		}}
		entry := ComplexEntry{"gpu", "gpu", "INT", "<=", "YES", test.per.String(), fmt.Sprint(test.byDefault), "0"}
		for master, want := range map[bool]int{true: test.onFirstHost, false: test.onOther} {
			b.Master = master
			got, err := b.Request(config.Default(), func() (Charge, error) { return entry.ByDefault(), nil })
			if err != nil || got.Count != want || (got.MinMemoryMiB == 1024) != master {
				t.Errorf("%+v, on the first host %v: got %+v, %v", test, master, got, err)
			}
		}
	}
}
