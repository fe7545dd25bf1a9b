package jobfile

import (
	"bytes"
	"errors"
	"os"
	"reflect"
	"testing"
)

// The samples were written by the execd of Son of Grid Engine 8.1.9.
func sample(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestSamples(t *testing.T) {
	job, err := Decode(sample(t, "serial"), 1, 1)
	want := []Request{{"gpu", "2", 2, 1, 1}, {"h_rt", "600", 600, 3, 0}}
	if err != nil || job.Name != "train" || job.Owner != "alice" || job.Parallel || !job.Master || !reflect.DeepEqual(job.Requests, want) {
		t.Errorf("got %+v, %v", job, err)
	}
	job, err = Decode(sample(t, "parallel-other-host"), 2, 1)
	grants := []Grant{{Queue: "all.q@node2", Slots: 2, Prolog: "/bin/true", Starter: "NONE"}}
	if err != nil || !job.Parallel || job.Master || !reflect.DeepEqual(job.Grants, grants) {
		t.Errorf("got %+v, %v", job, err)
	}
}

func TestAnythingElseIsUnknown(t *testing.T) {
	data := sample(t, "serial")
	refused := func(what string, data []byte, job, task int64) {
		if _, err := Decode(data, job, task); !errors.Is(err, ErrUnknown) {
			t.Errorf("%s: got %v", what, err)
		}
	}
	for n := range data {
		refused("a torn file", data[:n], 1, 1)
	}
	refused("a longer file", append(bytes.Clone(data), 0), 1, 1)
	refused("another job", data, 2, 1)
	refused("another task", data, 1, 2)
	for what, offset := range map[string]int{"another version": 5, "another number of fields": 15} {
		other := bytes.Clone(data)
		other[offset]++
		refused(what, other, 1, 1)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(sample(f, "serial"))
	f.Add(sample(f, "parallel-other-host"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if job, err := Decode(data, 1, 1); err == nil && (job.Number != 1 || len(job.Grants) == 0) {
			t.Errorf("accepted %+v", job)
		}
	})
}
