// Package pbstest is what the tests of the PBS packages share.
package pbstest

import (
	"os"
	"reflect"
	"testing"
)

// Recorded returns the output of a real OpenPBS client.
func Recorded(t testing.TB, name string) string {
	data, err := os.ReadFile("../../../integration/pbs/testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// Same fails a test on a difference.
func Same[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}
