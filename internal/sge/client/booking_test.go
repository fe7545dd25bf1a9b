package client

import (
	"errors"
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
		{Charge{2, PerSlot}, 4, true, 8}, {Charge{2, PerJob}, 4, true, 2}, {Charge{2, perHost}, 4, true, 2},
		{Charge{2, PerSlot}, 1, false, 2}, {Charge{2, PerJob}, 4, false, 0}, {Charge{2, perHost}, 4, false, 2},
		{Charge{0.25, PerSlot}, 4, true, 1}, {Charge{0.2, PerSlot}, 10, true, 2}, {Charge{0.666667, PerSlot}, 3, true, 2},
		{Charge{1.5, PerJob}, 1, true, 2}, {Charge{1e300, PerJob}, 1, true, 1 << 20}, {Charge{-1, PerJob}, 1, true, 0},
	} {
		b := Booking{Slots: map[string]int{"all.q": test.slots}, Master: test.master}
		if got := b.count(test.Charge, nil); got != test.want {
			t.Errorf("%+v: got %d", test, got)
		}
	}
}

func TestAnUnreadableDefaultIsNoZero(t *testing.T) {
	failing := func() (Charge, error) { return Charge{}, errors.New("down") }
	if _, err := (Booking{}).Request(config.Default(), failing); err == nil {
		t.Error("a job would run unassigned")
	}
	named := Booking{Master: true, Requests: []jobfile.Request{{Name: "gpu", Amount: 1, Consumable: int(PerJob)}}}
	if request, err := named.Request(config.Default(), failing); err != nil || request.Count != 1 {
		t.Errorf("got %+v, %v", request, err)
	}
}
