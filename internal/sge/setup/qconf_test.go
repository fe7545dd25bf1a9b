package setup

import (
	"reflect"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/rival"
	"github.com/gpulease/gpulease/internal/sge/client"
)

func TestRecordedQconf(t *testing.T) {
	global := client.ParseSettings(recorded(t, "qconf-sconf.txt"))
	if got := global.Get("reporting_params"); got != "accounting=true reporting=false flush_time=00:00:01 accounting_flush_time=00:00:00" {
		t.Errorf("a continued line: got %q", got)
	}
	if got := reportTime(global.Get("load_report_time")); got != 2*time.Second {
		t.Errorf("the report time: got %v", got)
	}
	host := client.ParseSettings(recorded(t, "qconf-se.txt"))
	if got := client.ParsePairs(host.Get("load_values")).Get("load_medium"); got != "3.429199" {
		t.Errorf("a continued list: got %q", got)
	}
	want := client.Settings{{Name: "", Value: "NONE"}, {Name: "node1", Value: "root@/x $job_id a=b"}, {Name: "@gpus", Value: "/y"}}
	if got := parseOverrides("NONE,[node1=root@/x $job_id a=b],[@gpus=/y]"); !reflect.DeepEqual(got, want) {
		t.Errorf("overrides: got %v", got)
	}
}

func TestExistingComplexesAreKept(t *testing.T) {
	n := client.ComplexNames("gpu")
	have := client.ParseComplexes([]byte("gpu g DOUBLE <= YES YES 0.5 100\ngpu_type t STRING == YES NO NONE 0"))
	wanted, changed := wantedComplexes(have, n, "")
	if len(changed) != 15 || wanted.Find("gpu").String() != "gpu g DOUBLE <= YES YES 0.5 100" {
		t.Errorf("got %v", wanted)
	}
}

func TestWhatSetupSavedOpensWhole(t *testing.T) {
	want := undoRecord{1, map[string]string{"gpu": "gpu g INT <= YES YES 0 0", "gpu_free": ""},
		map[string]string{"node1": "2", "node2": ""}, map[string]string{}, map[string]string{}, map[string]string{}, map[string]string{}}
	if got, err := readUndoRecord("../testdata/original-v1.json"); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzQconf(f *testing.F) {
	for _, name := range []string{"qconf-sconf.txt", "qconf-se.txt", "qconf-sq.txt", "qconf-sc.txt"} {
		f.Add(recorded(f, name))
	}
	f.Add([]byte("prolog root@/usr/bin/env -i /p/libexec/gpulease/launch prolog --default 1/JOB --then /x,[a=NONE]"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, s := range client.ParseSettings(data) {
			client.ParsePairs(s.Value)
			rival.ChoosesGPUs(s.Value)
			for _, override := range parseOverrides(s.Value) {
				client.ParseHookLine(override.Value)
			}
		}
		all := client.ParseComplexes(data)
		wanted, _ := wantedComplexes(all, client.ComplexNames("gpu"), "job")
		if wanted.Find("gpu").Consumption() != client.PerJob {
			t.Errorf("got %v", wanted.Find("gpu"))
		}
	})
}
