package metrics

import (
	"bytes"
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

const examples = "../../examples/prometheus/"

var update = flag.Bool("update", false, "rewrite testdata/host.prom")

func host() status.Report {
	since := time.Unix(1772352000, 0)
	return status.Report{Host: "node1", Waiters: []status.Waiter{{Count: 2}}, GPUs: []status.GPU{
		{Label: "0", UUID: "GPU-a", Name: "Tesla T4", State: gpu.Leased,
			MemoryTotalMiB: new(int64(16384)), MemoryUsedMiB: new(int64(1)), Utilization: new(57), Processes: new(1),
			Holder: status.Holder{Job: "12.1", JobName: "a\"} 1\n\\\xff", User: "alice", Since: since}},
		{Label: "1:0", UUID: "MIG-b", State: gpu.Leased,
			Holder: status.Holder{JobName: "/usr/bin/python3 --token secret", User: "bob", PID: 7, Since: since}},
		{Label: "2", UUID: "0000:05:00.0", State: gpu.Unavailable, Fault: true, Reason: "needs a reset"},
	}}
}

func promtool(t *testing.T, input []byte, args ...string) {
	t.Helper()
	if _, err := exec.LookPath("promtool"); err != nil && os.Getenv("CI") == "" {
		t.Skip("promtool is not installed; Debian has it in the package prometheus")
	}
	cmd := exec.CommandContext(t.Context(), "promtool", args...)
	cmd.Stdin = bytes.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v\n%s", args, err, out)
	}
}

func TestRender(t *testing.T) {
	const golden = "testdata/host.prom"
	got := Render(host())
	if *update {
		if err := os.WriteFile(golden, got, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(golden); err != nil || !bytes.Equal(got, want) {
		t.Errorf("differs from %s (%v):\n%s", golden, err, got)
	}
}

func TestPromtoolAcceptsTheMetrics(t *testing.T) {
	promtool(t, Render(host()), "check", "metrics")
	promtool(t, Render(status.Report{}), "check", "metrics")
}

func TestTheExampleAlertsAreValidAndFire(t *testing.T) {
	promtool(t, nil, "check", "rules", examples+"alerts.yml")
	promtool(t, nil, "test", "rules", examples+"alerts_test.yml")
}

func TestTheExamplesUseOurMetrics(t *testing.T) {
	alerts, err := os.ReadFile(examples + "alerts.yml")
	dashboard, dashboardErr := os.ReadFile(examples + "grafana-dashboard.json")
	if err := cmp.Or(err, dashboardErr); err != nil {
		t.Fatal(err)
	}
	report := host()
	report.GPUs[0].IdleSeconds, report.GPUs[0].Holders = new(int64(60)), []status.Share{{MemoryMiB: new(int64(1))}}
	for _, name := range regexp.MustCompile(`gpulease_\w+`).FindAllString(string(alerts)+string(dashboard), -1) {
		if !strings.Contains(string(Render(report)), "# TYPE "+name+" ") {
			t.Errorf("there is no metric %s", name)
		}
	}
}

func TestTheDashboardsQueriesAreValid(t *testing.T) {
	data, err := os.ReadFile(examples + "grafana-dashboard.json")
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := cmp.Or(err, json.Unmarshal(data, &dashboard)); err != nil || len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panels:", err)
	}
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, panel := range dashboard.Panels {
		rules += fmt.Sprintf("  - {record: panel%d, expr: %q}\n", i, strings.ReplaceAll(panel.Targets[0].Expr, "$host", ".*"))
	}
	path := filepath.Join(t.TempDir(), "rules.yml")
	if err := os.WriteFile(path, []byte(rules), 0o600); err != nil {
		t.Fatal(err)
	}
	promtool(t, nil, "check", "rules", path)
}
