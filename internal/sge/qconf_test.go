package sge

import (
	"reflect"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/run"
)

func TestRecordedQconf(t *testing.T) {
	global := parseSettings(recorded(t, "qconf-sconf.txt"))
	if got := global.get("reporting_params"); got != "accounting=true reporting=false flush_time=00:00:01 accounting_flush_time=00:00:00" {
		t.Errorf("a continued line: got %q", got)
	}
	if got := reportTime(global.get("load_report_time")); got != 2*time.Second {
		t.Errorf("the report time: got %v", got)
	}
	if got := parsePairs(parseSettings(recorded(t, "qconf-se.txt")).get("load_values")).get("load_medium"); got != "3.429199" {
		t.Errorf("a continued list: got %q", got)
	}
	want := settings{{"", "NONE"}, {"node1", "root@/x $job_id a=b"}, {"@gpus", "/y"}}
	if got := parseOverrides("NONE,[node1=root@/x $job_id a=b],[@gpus=/y]"); !reflect.DeepEqual(got, want) {
		t.Errorf("overrides: got %v", got)
	}
}

func TestExistingComplexesAreKept(t *testing.T) {
	n := complexNames("gpu")
	have := parseComplexes([]byte("gpu g DOUBLE <= YES YES 0.5 100\ngpu_type t STRING == YES NO NONE 0"))
	wanted, changed, err := wantedComplexes(have, n, "")
	if err != nil || len(changed) != 6 || wanted.find("gpu").String() != "gpu g DOUBLE <= YES YES 0.5 100" {
		t.Errorf("got %v, %v", wanted, err)
	}
	if _, _, err := wantedComplexes(parseComplexes([]byte("gpu g BOOL == YES NO 0 0")), n, ""); err == nil {
		t.Error("a BOOL is taken for a count")
	}
}

func TestHookLinesSurviveTheQueueSetting(t *testing.T) {
	// What follows --then may be the submitter's, such as $stdout_path, and is never an option.
	line := hookLine{byDefault: charge{0.5, perSlot}, starter: "/s", relation: chained, old: []string{"admin@/p", "--default", "9/JOB"}}
	if got, ours := parseSetting(line.format(install.Tree{Prefix: "/opt/g"}, "prolog")); !ours || !reflect.DeepEqual(got, line) {
		t.Errorf("got %+v", got)
	}
	if _, ours := parseSetting("root@/opt/site/launch prolog"); ours {
		t.Error("another program is taken for ours")
	}
}

func TestWhatSetupSavedOpensWhole(t *testing.T) {
	want := original{1, map[string]string{"gpu": "gpu g INT <= YES YES 0 0", "gpu_free": ""}, map[string]string{"node1": "2", "node2": ""}}
	if got, err := readOriginal("testdata/original-v1.json"); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestExitStatus(t *testing.T) {
	for site, want := range map[int]int{99: 99, 100: 100, 1: statusSite, 2: statusSite, -1: statusSite} {
		if got := exitStatus(siteError{&run.ExitError{Status: site}}, statusOK); got != want {
			t.Errorf("a site's script that ends with %d: got %d", site, got)
		}
	}
}

func FuzzQconf(f *testing.F) {
	for _, name := range []string{"qconf-sconf.txt", "qconf-se.txt", "qconf-sq.txt", "qconf-sc.txt"} {
		f.Add(recorded(f, name))
	}
	f.Add([]byte("prolog root@/usr/bin/env -i /p/libexec/gpulease/launch prolog --default 1/JOB --then /x,[a=NONE]"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, s := range parseSettings(data) {
			parsePairs(s.value)
			for _, override := range parseOverrides(s.value) {
				parseSetting(override.value)
			}
		}
		all := parseComplexes(data)
		wanted, _, err := wantedComplexes(all, complexNames("gpu"), "job")
		if err == nil && wanted.find("gpu").consumption() != perJob {
			t.Errorf("got %v", wanted.find("gpu"))
		}
	})
}
