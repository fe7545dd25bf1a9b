package sensor

import (
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
)

// viewOf has a unit for each letter: free, used from outside, or held by a job that is running, suspended or on a drained GPU.
func viewOf(letters string) (view node.View) {
	for i, letter := range letters {
		u, lease := node.Unit{}, &ledger.Lease{State: ledger.Running}
		u.Index, u.State, u.Holders = i, gpu.Leased, []node.Holder{{Lease: lease, Booked: true}}
		switch letter {
		case 'f':
			u.State, u.Holders = gpu.Free, nil
		case 'o':
			u.State, u.Holders = gpu.Busy, nil
		case 's':
			lease.State = ledger.Suspended
		case 'd':
			u.Fault = "drained"
		}
		view = append(view, u)
	}
	return view
}

func TestOffer(t *testing.T) {
	for _, test := range []struct {
		units  string
		mapped []string
		want   string
	}{
		{"frrr", nil, "4"}, {"rrrr", nil, "4"}, {"forr", nil, "1"}, {"frrd", nil, "1"}, {"frrs", nil, "1"},
		{"ffor", []string{"2", "3"}, "0"}, {"offr", []string{"2", "3"}, "2"},
	} {
		g := snapshot{resource: "gpu", view: viewOf(test.units), mapped: test.mapped}
		if got := loadValues(g, 0, time.Now())[0].value; got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}
