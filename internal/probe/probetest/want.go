package probetest

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Check ends a test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError wants an error with all the parts.
func WantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

// WantJSON compares by the JSON form, written with single quotes.
func WantJSON[T any](t *testing.T, got T, want string) {
	t.Helper()
	data, err := json.Marshal(got)
	Check(t, err)
	want = strings.NewReplacer("'", `"`, "\n", "", "\t", "").Replace(want)
	if string(data) != want {
		t.Errorf("got  %s\nwant %s", data, want)
	}
}

// WantDistinct wants each unit to have an identity of its own.
func WantDistinct(t *testing.T, inventory gpu.Inventory) {
	ids := gpu.IDs(gpu.Units(inventory.GPUs))
	if unique := slices.Compact(slices.Sorted(slices.Values(ids))); len(unique) != len(ids) || slices.Contains(ids, "") {
		t.Errorf("accepted the identities %q", ids)
	}
}
