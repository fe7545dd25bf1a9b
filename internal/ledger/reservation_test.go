package ledger

import (
	"testing"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

func FuzzOwnReservation(f *testing.F) {
	f.Add([]byte(`{"version":1,"id":"rabcde","gpus":[{"id":"GPU-a","card":"GPU-a"}],"uid":7,"until":"2027-01-31T18:00:00Z"}`))
	f.Add([]byte(`{"version":1,"uid":7,"gid":8}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if r, ok := parseOwnReservation(data, 7); ok && r.IsFor(proc.Identity{UID: 8, Groups: []int{8}}) {
			t.Errorf("user 7 has reserved for another: %+v", r)
		}
	})
}
