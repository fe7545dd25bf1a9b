package usage

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"
)

func printed(t *testing.T, write func(io.Writer) error) string {
	var out strings.Builder
	must(t, write(&out))
	return out.String()
}

func TestReports(t *testing.T) {
	h := read(t, sample)
	for _, c := range []struct {
		write func(io.Writer) error
		want  string
	}{
		{h.Report(ByJob).WriteTable, `
JOB    USER   HOST         GPU-HOURS  EFFICIENCY  PEAK MEMORY  ENERGY    WAITING  TURNAROUND  NAME
12     alice  node1,node2  6.00       50%         12000 MiB    200.0 Wh  10m00s   2h10m       train
13.4   bob    node2        0.50       unknown     unknown      unknown   unknown  unknown     =1+1
12     alice  node1        1.00       15%         100 MiB      unknown   0s       1h00m       again
total                      7.50       45%         12000 MiB    200.0 Wh  5m00s    1h35m       3 jobs
`},
		{h.Report(ByUser).WriteTable, `
USER   JOBS  GPU-HOURS  EFFICIENCY  PEAK MEMORY  ENERGY    WAITING  TURNAROUND
alice  2     7.00       45%         12000 MiB    200.0 Wh  5m00s    1h35m
bob    1     0.50       unknown     unknown      unknown   unknown  unknown
total  3     7.50       45%         12000 MiB    200.0 Wh  5m00s    1h35m
`},
		{h.Report(ByHost).WriteCSV, `
host,jobs,gpu_hours,efficiency_percent,peak_memory_mib,energy_kwh,waiting_seconds,turnaround_seconds
node1,2,5,39,12000,0.12,300,5700
node2,2,2.5,60,9000,0.08,600,7800
`},
		{h.Report(ByJob).WriteCSV, `
job,name,user,hosts,started,ended,gpu_hours,efficiency_percent,peak_memory_mib,energy_kwh,waiting_seconds,turnaround_seconds
12,train,alice,node1 node2,2026-03-01T08:10:00Z,2026-03-01T10:10:00Z,6,50,12000,0.2,600,7800
13.4,'=1+1,bob,node2,2026-03-02T09:00:00Z,2026-03-02T09:30:00Z,0.5,,,,,
12,again,alice,node1,2026-04-01T08:00:00Z,2026-04-01T09:00:00Z,1,15,100,,0,3600
`},
	} {
		if got := "\n" + printed(t, c.write); got != c.want {
			t.Errorf("got:%swant:%s", got, c.want)
		}
	}
}

func TestJSONOfAFilteredReport(t *testing.T) {
	figures := `"jobs":1,"gpu_hours":0.5,"efficiency_percent":null,"peak_memory_mib":null,"energy_kwh":null,"waiting_seconds":null,"turnaround_seconds":null}`
	want := `{"version":1,"by":"user","rows":[{"user":"bob",` + figures + `],"total":{` + figures + `}`
	for _, filter := range []Filter{{Users: []string{"bob", "carol"}}, {Since: at(86400), Until: at(2 * 86400)}} {
		h, err := Read([]string{sample}, filter)
		must(t, err)
		var got bytes.Buffer
		must(t, json.Compact(&got, []byte(printed(t, h.Report(ByUser).WriteJSON))))
		if got.String() != want {
			t.Errorf("%+v:\n got %s\nwant %s", filter, &got, want)
		}
	}
}

func TestARestartedJobCountsOnce(t *testing.T) {
	first, second := record("a", 7), record("b", 7)
	first.Submitted, second.Submitted = at(0), at(0)
	second.Started, second.Ended = at(36000), at(39600)
	h := History{runs: []run{newRun(second), newRun(first)}}
	if total := h.Report(ByJob).Total; total.Jobs != 1 || total.GPUHours != 2 || *total.Waiting != 7 || *total.Turnaround != 39600 {
		t.Errorf("got %+v", total)
	}
}

func TestNamesStayText(t *testing.T) {
	for name, want := range map[string]string{
		"a-b=c": "a-b=c", "+1": "'+1", " -1": "' -1", "@a": "'@a", "\t=1": "?=1", "a;=1": "a;'=1", "＝1": "'＝1", "a\r\n=1": "a??=1",
	} {
		if got := escapeFormula(name); got != want {
			t.Errorf("%q became %q, want %q", name, got, want)
		}
	}
	r := record("a", 1)
	r.Name = "a\x1b[2J\tb\nc"
	h := History{runs: []run{newRun(r)}}
	if table := printed(t, h.Report(ByJob).WriteTable); !strings.Contains(table, " a?[2J?b?c\n") {
		t.Errorf("table: %q", table)
	}
}

func TestParseTime(t *testing.T) {
	now := at(0).In(time.FixedZone("", 3600))
	for s, want := range map[string]string{
		"7D": "2026-02-22T08:00:00Z", "90m": "2026-03-01T06:30:00Z", "2026-02": "2026-01-31T23:00:00Z",
		" 2026-02-03": "2026-02-02T23:00:00Z", "2026-02-03 18:00": "2026-02-03T17:00:00Z", "2026-02-03t18:00:05z": "2026-02-03T18:00:05Z",
	} {
		if got, err := ParseTime(s, now); err != nil || got.UTC().Format(time.RFC3339) != want {
			t.Errorf("%q: got %v, %v; want %s", s, got, err, want)
		}
	}
}

func FuzzParseTime(f *testing.F) {
	for _, seed := range []string{"7", "7d", "-1h", "2026-02-30", "2026-02-03 18:00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		got, err := ParseTime(s, at(0))
		if err == nil && got.After(at(0)) && !strings.Contains(s, "-") {
			t.Errorf("the age %q lies in the future", s)
		}
	})
}

func BenchmarkReport100000Jobs(b *testing.B) {
	dir := b.TempDir()
	for job := range 100_000 {
		must(b, Append(dir, 64<<20, record(fmt.Sprint("node", job%44), job)))
	}
	for b.Loop() {
		must(b, read(b, dir).Report(ByUser).WriteTable(io.Discard))
	}
}

func at(seconds int) time.Time { return time.Date(2026, 3, 1, 8, 0, seconds, 0, time.UTC) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
