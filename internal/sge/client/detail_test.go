package client

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

func noDefault() (Charge, error) { return Charge{}, nil }

func recorded(t testing.TB, name string) []byte {
	data, err := os.ReadFile("../testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func recordedBooking(t *testing.T, name, host string) Booking {
	details, err := ParseDetails(recorded(t, name))
	if err != nil || len(details) != 1 {
		t.Fatalf("%s: got %+v, %v", name, details, err)
	}
	return details[0].Booking(1, host)
}

func TestRecordedQstat(t *testing.T) {
	b := recordedBooking(t, "qstat-j.xml", "node1")
	asked, _ := b.Find("gpu", jobfile.AllTasks)
	if b.Owner != "alice" || b.UID != 61002 || asked.Amount != 2 || b.Submitted.Unix() != 1798199498 {
		t.Errorf("got %+v", b)
	}
	if details, _ := ParseDetails(recorded(t, "qstat-j-unknown.xml")); len(details) > 0 {
		t.Error("an unknown job passes for one without a request")
	}
}

func TestRecordedQstatOfOpenClusterScheduler(t *testing.T) {
	for _, release := range []string{"9.0.13", "9.1.4"} {
		for _, test := range []struct {
			file, host string
			master     bool
			slots      int
			want       string // the count, and the granted devices
		}{
			{"int", "node1", true, 1, "2 []"},
			{"int-scopes", "node2", true, 2, "3 []"},
			{"int-scopes", "node1", false, 2, "2 []"},
			{"no-grant", "node1", true, 2, "2 []"},
			{"no-grant", "node2", false, 2, "0 []"},
			{"rsmap", "node1.example.org", true, 1, "2 [1 2]"},
			{"rsmap-zero", "node1", true, 1, "0 []"},
			{"rsmap-id-twice", "node1", true, 2, "2 [0]"},
			{"rsmap-scope-slave", "node1", true, 1, "0 []"},
			{"rsmap-scope-slave", "node2", false, 1, "2 [0 1]"},
			{"rsmap-two-hosts", "node2", false, 2, "2 [0 1]"},
		} {
			b := recordedBooking(t, "ocs-"+release+"/qstat-j-"+test.file+".xml", test.host)
			b.Master, b.Queues, b.Environment.JobIsFirstTask = test.master, []jobfile.Queue{{Slots: test.slots}}, true
			request, err := b.Request(config.Default(), noDefault)
			if err != nil || fmt.Sprint(request.Count, request.Granted) != test.want || b.Submitted.Format(time.DateOnly) != "2026-12-26" {
				t.Errorf("%s, %+v: got %+v, submitted %v, %v", release, test, request, b.Submitted, err)
			}
		}
	}
}

func TestDeviceNames(t *testing.T) {
	const uuid = "GPU-5d1f0c9e-0000-4000-8000-000000000001"
	if got := DeviceNames([]string{"gpu3", uuid, "left", "03"}); fmt.Sprint(got) != "[3 "+uuid+"]" {
		t.Errorf("got %v", got)
	}
}

func FuzzQstat(f *testing.F) {
	f.Add(recorded(f, "qstat-j.xml"))
	f.Add(recorded(f, "ocs-9.1.4/qstat-j-rsmap-id-twice.xml"))
	f.Fuzz(func(t *testing.T, data []byte) {
		details, _ := ParseDetails(data)
		for _, d := range details {
			b := d.Booking(1, "node1")
			b.Master, b.Queues = true, []jobfile.Queue{{Slots: 2}}
			if request, _ := b.Request(config.Default(), noDefault); request.Count < 0 {
				t.Errorf("got %+v", request)
			}
		}
	})
}
