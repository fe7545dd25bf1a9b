package main

import (
	"strings"
	"testing"
)

func TestUsageCommandLine(t *testing.T) {
	const sample = "../internal/usage/testdata"
	for _, c := range []struct {
		args           string
		status         int
		stdout, stderr string
	}{
		{sample, 0, "3 jobs", ""},
		{"--by user --csv --user carol,bob " + sample, 0, "running\nbob,1,0.5,,,,,,,,0\n", ""},
		{"--by host --json --since 2026-03-15 " + sample, 0, `"gpu_hours":1,`, ""},
		{"--until 2026-01 " + sample, 0, "0 jobs", "no records found"},
		{sample + " usage.go", 0, "3 jobs", "usage.go: skipped"},
		{"missing", 1, "", "missing: no such file"},
		{"--since soon " + sample, 1, "", `--since: "soon" is no time`},
		{"--since 1d --until 2d " + sample, 1, "", "swap them"},
		{"--by colour", 2, "", `"job","user","host"`},
		{"--csv --json", 2, "", "can't be used together"},
	} {
		var stdout, stderr strings.Builder
		status := execute(strings.Fields("usage "+c.args), &app{stdout: &stdout, stderr: &stderr})
		if status != c.status || !strings.Contains(stdout.String(), c.stdout) || !strings.Contains(stderr.String(), c.stderr) {
			t.Errorf("%s: status %d\n%s%s", c.args, status, &stdout, &stderr)
		}
	}
}
