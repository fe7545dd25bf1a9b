package setup

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// changes writes the steps that touch a setting briefly.
func changes(steps []plan.Step, setting string) (list string) {
	brief := strings.NewReplacer("qconf -mattr queue "+setting+" ", "", "qconf ", "", "root@/libexec/gpulease/launch ", "",
		"/libexec/gpulease/", "", "'", "")
	for _, step := range steps {
		if strings.Contains(step.Command, "queue "+setting) {
			list += brief.Replace(step.Command) + "; "
		}
	}
	return strings.TrimSuffix(list, "; ")
}

func TestHookSteps(t *testing.T) {
	const tasks = "all.q pe_list pe; pe control_slaves TRUE; "
	s := Setup{Tree: install.Tree{Prefix: "/"}}
	for _, test := range []struct{ site, prolog, starter string }{
		{"", "prolog all.q", ""},
		{"all.q starter_method /own; all.q pe_list pe; pe control_slaves FALSE", "prolog all.q", ""},
		{tasks, "prolog all.q", "starter all.q"},
		{"node2 cpu_nice 19; all.q starter_method /own", "prolog --starter /own all.q", "starter all.q"},
		{"node2 prolog /local", "prolog --then-global /local all.q@node2; prolog all.q", ""},
		{"complex gpu gpu INT <= FORCED JOB 0 0; node1 complex_values gpu=2; all.q prolog /old",
			"/old all.q@node2; prolog --then /old all.q", ""},
		{tasks + "node2 down", "NONE all.q@node2; prolog all.q", "NONE all.q@node2; starter all.q"},
		{
			tasks + "all.q prolog NONE,[@gpus=/group]; all.q starter_method NONE,[node1=/own]",
			"prolog --starter /own --then /group all.q@node1; prolog --then /group all.q@@gpus; prolog all.q",
			"starter all.q@node1; starter all.q",
		},
	} {
		at := parseSite("all.q prolog NONE; all.q starter_method NONE; " + test.site)
		steps := s.hookSteps(at, at.queues[0], client.Charge{})
		if prolog, starter := changes(steps, "prolog"), changes(steps, starterMethod); prolog != test.prolog || starter != test.starter {
			t.Errorf("%s\ngot the prolog %q and the starter %q", test.site, prolog, starter)
		}
	}
}

func TestUnhookSteps(t *testing.T) {
	const ours, starter = "root@/libexec/gpulease/launch prolog", "/libexec/gpulease/starter"
	for _, test := range []struct{ site, prolog, starter string }{
		{"all.q prolog /changed", "", ""},
		{"all.q prolog " + ours + ",[node2=NONE]", "NONE all.q; -purge queue prolog all.q@node2", ""},
		{"all.q prolog " + ours + " --then /old,[node2=/changed]", "/old all.q", ""},
		{
			"all.q prolog " + ours + ",[node1=" + ours + " --starter /own]; all.q starter_method " + starter + ",[@gpus=" + starter + "]",
			"NONE all.q; -purge queue prolog all.q@node1", "NONE all.q; /own all.q@@gpus",
		},
	} {
		at := parseSite(test.site)
		steps := Setup{}.unhookSteps(at, at.queues[0])
		if prolog, starter := changes(steps, "prolog"), changes(steps, starterMethod); prolog != test.prolog || starter != test.starter {
			t.Errorf("%s\ngot the prolog %q and the starter %q", test.site, prolog, starter)
		}
	}
}

func TestCapacities(t *testing.T) {
	const byQueue = "all.q complex_values NONE,[node1=gpu=2]; low.q complex_values gpu=2; all.q subordinate_list low.q=1; "
	for lines, want := range map[string]string{
		"": "map[node1:0 node2:0] map[node1:2]",
		"complex gpu gpu INT <= FORCED JOB 0 0; node1 complex_values gpu=1":       "map[] map[node1:2]",
		"complex gpu gpu DOUBLE <= YES JOB 0 0; node1 complex_values gpu=2.00000": "map[node2:0] map[]",
		"complex gpu gpu RSMAP <= YES YES 0 0":                                    "map[node1:0 node2:0] map[]",
		byQueue:                                                                   "map[node2:0] map[node1:2]",
		byQueue + "low.q ckpt_list ckpt; ckpt when x":                             "map[node2:0] map[]",
	} {
		at := parseSite(lines)
		closed := closedHosts(at)
		if got := fmt.Sprint(closed, wantedCapacities(at, closed)); got != want {
			t.Errorf("%s: got %s", lines, got)
		}
	}
}

func TestUndoLeavesLaterChanges(t *testing.T) {
	for _, test := range []struct{ was, set, now, want string }{
		{"", "2", "2", "map[node1:]"},
		{"", "2", "0", "map[node1:]"},
		{"1", "2", "2", "map[node1:1]"},
		{"1", "2", "3", "map[]"},
		{"1", "unknown", "3", "map[node1:1]"},
		{"2(0 1)", "unknown", "1(0)", "map[]"},
		{"", "0", "2(0 1)", "map[]"},
	} {
		record := undoRecord{Capacities: map[string]string{"node1": test.was}}
		if test.set != "unknown" {
			record.SetCapacities = map[string]string{"node1": test.set}
		}
		var u undoPlan
		u.restoreCapacities(testSite("node1 complex_values gpu="+test.now), record)
		if got := fmt.Sprint(u.capacities); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}
