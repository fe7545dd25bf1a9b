package sensor

import (
	"testing"

	"github.com/gpulease/gpulease/internal/node"
)

func TestOffer(t *testing.T) {
	for counts, want := range map[node.Counts]int{
		{Total: 4, Free: 1, Booked: 3}:            4,
		{Total: 4, Booked: 4}:                     4,
		{Total: 4, Free: 1, Booked: 2}:            1, // one is used from outside
		{Total: 4, Free: 1, Booked: 3, Faulty: 1}: 1, // one will not come back
	} {
		if got := offeredCount(counts); got != want {
			t.Errorf("%+v: got %d", counts, got)
		}
	}
}
