package setup

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// reporting is a client whose host has each of the load values in turn, and keeps the last.
func reporting(t *testing.T, loads []string) client.Client {
	dir := t.TempDir()
	const qconf = `#!/bin/sh
cd "${0%/*}"
if [ "$1" = -se ]; then echo load_values "$(head -n 1 loads)"; sed -i '1{$!d}' loads; fi`
	for name, content := range map[string]string{"qconf": qconf, "qstat": "", "loads": strings.Join(loads, "\n")} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	c, err := client.Find(nil, dir)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestUndoWaitsForEveryLoadValue(t *testing.T) {
	const old, kept, none = "load_avg=1,gpu_total=2,gpu_state=v1,gpu_time=1", "load_avg=1,gpu_type=T10", "load_avg=1,gpu_free=2"
	for _, test := range []struct {
		loads    []string
		restarts int
		problem  string
	}{
		{[]string{old, old, none}, 0, "<nil>"},
		{[]string{old, kept, kept, old, none}, 1, "<nil>"},
		{[]string{kept, old, kept, old, kept}, 2, "keeps the load values gpu_type of node1"},
	} {
		var out strings.Builder
		s := Setup{Client: reporting(t, test.loads), Tree: install.Tree{Prefix: "/"}, Runner: &plan.Runner{Out: &out, Apply: true}}
		at := site{names: client.ComplexNames("gpu"), hosts: []execHost{{name: "node1", load: client.ParsePairs(test.loads[0])}}}
		u := undoPlan{complexes: map[string]string{"gpu_type": "", "gpu_free": "gpu_free f INT <= YES NO 0 0"}}
		err := s.Runner.Run(t.Context(), s.stopSteps(at, u.loadValues(at.names))...)
		last, _ := s.Client.Show(t.Context(), "-se")
		if !strings.Contains(fmt.Sprint(err), test.problem) || strings.Count(out.String(), "once more") != test.restarts ||
			last.Get("load_values") != test.loads[len(test.loads)-1] {
			t.Errorf("%q: got %v, the load values %v, and\n%s", test.loads, err, last, &out)
		}
	}
}
