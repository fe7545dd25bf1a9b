package jobfile

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"
)

// The samples were written by the execd of Son of Grid Engine 8.1.9, unless their directory names another.
func sample(t testing.TB, name string) []byte {
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestSamples(t *testing.T) {
	job, err := decode(sample(t, "serial"), 1, 1)
	want := []Request{{"gpu", "2", 2, 1, 1, AllTasks}, {"h_rt", "600", 600, 3, 0, AllTasks}}
	if err != nil || job.Name != "train" || job.Owner != "alice" || job.Parallel || !job.Master || !reflect.DeepEqual(job.Requests, want) {
		t.Errorf("got %+v, %v", job, err)
	}
	if job.Project != "" || job.Account != "sge" || job.Group != "alice" || job.SpansHosts {
		t.Errorf("got %+v", job)
	}
	job, err = decode(sample(t, "parallel-other-host"), 2, 1)
	queues := []Queue{{Name: "all.q@node2", Slots: 2, Prolog: "/bin/true", Starter: "NONE"}}
	if err != nil || !job.Parallel || job.Master || !job.SpansHosts || !reflect.DeepEqual(job.Queues, queues) {
		t.Errorf("got %+v, %v", job, err)
	}
}

func TestOpenClusterSamples(t *testing.T) {
	for _, test := range []struct {
		file    string
		number  int64
		dialect Dialect
		want    string
	}{
		{"9.0.13/jobfile-serial", 1, OpenCluster90, "true all.q@node1 1 map[]"},
		{"9.1.4/jobfile-serial", 4, OpenCluster91, "true all.q@node1 1 map[]"},
		{"9.0.13/jobfile-rsmap", 60, OpenCluster90, "true all.q@node1 1 map[gpu:[gpu1 gpu2]]"},
		{"9.1.4/jobfile-rsmap", 74, OpenCluster91, "true all.q@node1 1 map[gpu:[gpu1 gpu2]]"},
		{"9.0.13/jobfile-rsmap-second-host", 264, OpenCluster90, "false all.q@node1 2 map[gpu:[gpu0 gpu1]]"},
		{"9.1.4/jobfile-rsmap-second-host", 289, OpenCluster91, "false all.q@node1 2 map[gpu:[gpu0 gpu1]]"},
	} {
		data := sample(t, "../../testdata/ocs-"+test.file+".bin")
		job, err := decode(data, test.number, 1)
		if err != nil {
			t.Fatal(test.file, err)
		}
		got := fmt.Sprintf("%v %s %d %v", job.Master, job.Queues[0].Name, job.Queues[0].Slots, job.Granted)
		queue, day := job.Queues[0], job.Submitted.UTC().Format(time.DateOnly)
		if got != test.want || job.Dialect != test.dialect || job.Owner != "alice" || day != "2026-12-26" ||
			job.Requests[0].Name != "gpu" || job.Account != "sge" || job.Group != "alice" || job.SpansHosts == job.Master ||
			!strings.HasSuffix(queue.Prolog, "launch prolog") || !strings.HasSuffix(queue.Starter, "starter") {
			t.Errorf("%s: got %+v", test.file, job)
		}
		for n := len(data) - 1; n > 0; n -= 37 {
			if _, err := decode(data[:n], test.number, 1); err == nil {
				t.Errorf("%s: its first %d bytes pass for the whole", test.file, n)
			}
		}
	}
}

func TestAnythingElseIsUnknown(t *testing.T) {
	data := sample(t, "serial")
	refused := func(what string, data []byte, job, task int64) {
		if _, err := decode(data, job, task); !errors.Is(err, errUnknown) {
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
	f.Add(sample(f, "../../testdata/ocs-9.0.13/jobfile-serial.bin"))
	f.Add(sample(f, "../../testdata/ocs-9.1.4/jobfile-rsmap-second-host.bin"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if job, err := decode(data, 1, 1); err == nil && (job.Dialect == "" || len(job.Queues) == 0) {
			t.Errorf("accepted %+v", job)
		}
	})
}
