package usage

import (
	"bytes"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
)

func printed(t *testing.T, write func(io.Writer) error) string {
	var out strings.Builder
	must(t, write(&out))
	return out.String()
}

func TestReports(t *testing.T) {
	const figures = "gpu_hours,efficiency_percent,peak_memory_mib,energy_kwh,waiting_seconds,turnaround_seconds," +
		"idle_gpu_hours,peak_memory_percent,running"
	h := read(t, sample)
	for _, c := range []struct {
		write func(io.Writer) error
		want  string
	}{
		{h.Report(ByJob, time.UTC).WriteTable, `
JOB    USER   HOST         GPU-HOURS  IDLE     EFFICIENCY  PEAK MEMORY  ENERGY    WAITING  TURNAROUND  NAME
12     alice  node1,node2  6.00       unknown  50%         12000 MiB    200.0 Wh  10m00s   2h10m       train
13.4   bob    node2        0.50       unknown  unknown     unknown      unknown   unknown  unknown     =1+1
12     alice  node1        1.00       unknown  15%         100 MiB      unknown   0s       1h00m       again
total                      7.50       unknown  45%         12000 MiB    200.0 Wh  5m00s    1h35m       3 jobs
`},
		{h.Report(ByUser, time.UTC).WriteTable, `
USER   JOBS  GPU-HOURS  IDLE     EFFICIENCY  PEAK MEMORY  ENERGY    WAITING  TURNAROUND
alice  2     7.00       unknown  45%         12000 MiB    200.0 Wh  5m00s    1h35m
bob    1     0.50       unknown  unknown     unknown      unknown   unknown  unknown
total  3     7.50       unknown  45%         12000 MiB    200.0 Wh  5m00s    1h35m
`},
		{h.Report(ByHost, time.UTC).WriteCSV, `
host,jobs,` + figures + `
node1,2,5,39,12000,0.12,300,5700,,,0
node2,2,2.5,60,9000,0.08,600,7800,,,0
`},
		{h.Report(ByJob, time.UTC).WriteCSV, `
job,name,user,hosts,started,ended,` + figures + `,project,account,group,queue
12,train,alice,node1 node2,2026-03-01T08:10:00Z,2026-03-01T10:10:00Z,6,50,12000,0.2,600,7800,,,0,,,,
13.4,'=1+1,bob,node2,2026-03-02T09:00:00Z,2026-03-02T09:30:00Z,0.5,,,,,,,,0,,,,
12,again,alice,node1,2026-04-01T08:00:00Z,2026-04-01T09:00:00Z,1,15,100,,0,3600,,,0,,,,
`},
	} {
		if got := "\n" + printed(t, c.write); got != c.want {
			t.Errorf("got:%swant:%s", got, c.want)
		}
	}
}

func TestJSONOfAFilteredReport(t *testing.T) {
	figures := `"jobs":1,"gpu_hours":0.5,"efficiency_percent":null,"peak_memory_mib":null,"energy_kwh":null,"waiting_seconds":null,` +
		`"turnaround_seconds":null,"idle_gpu_hours":null,"peak_memory_percent":null,"running":0}`
	want := `{"version":1,"by":"user","rows":[{"user":"bob",` + figures + `],"total":{` + figures + `}`
	for _, filter := range []Filter{{Users: []string{"bob", "carol"}}, {Since: at(86400), Until: at(2 * 86400)}} {
		h := History{Filter: filter}
		must(t, h.Read(sample))
		var got bytes.Buffer
		must(t, json.Compact(&got, []byte(printed(t, h.Report(ByUser, time.UTC).WriteJSON))))
		if got.String() != want {
			t.Errorf("%+v:\n got %s\nwant %s", filter, &got, want)
		}
	}
}

func TestARestartedJobCountsOnce(t *testing.T) {
	first, second := record("a", 7), record("b", 7)
	first.Submitted, second.Submitted = at(0), at(0)
	second.Started, second.Ended = at(36000), at(39600)
	h := historyOf(second, first)
	if total := h.Report(ByJob, time.UTC).Total; total.Jobs != 1 || total.GPUHours != 2 || *total.Waiting != 7 || *total.Turnaround != 39600 {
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
	h := historyOf(r)
	if table := printed(t, h.Report(ByJob, time.UTC).WriteTable); !strings.Contains(table, " a?[2J?b?c\n") {
		t.Errorf("table: %q", table)
	}
}

func TestGroupsWeightsAndWaste(t *testing.T) {
	whole, slice, old, share := record("a", 1), record("a", 2), record("a", 3), record("b", 4)
	whole.Accounting = ledger.Accounting{Project: "vision", Account: "grant7", Group: "lab", Queue: "gpu.q"}
	whole.GPUs = []GPU{
		{Label: "0", Name: "Tesla T4", MemoryMiB: 16384, PeakMiB: new(int64(4096)), IdleSeconds: new(1800.0)},
		{Label: "1", Name: "NVIDIA L4", MemoryMiB: 24576, PeakMiB: new(int64(4096)), IdleSeconds: new(0.0)},
	}
	slice.GPUs = []GPU{{Label: "0:1", Fraction: 0.25, IdleSeconds: new(3600.0)}}
	old.GPUs = []GPU{{Label: "0:1", Name: "NVIDIA A100-SXM4-40GB MIG 7g.40gb"}, {Label: "1:0", Name: "NVIDIA A100 MIG 1g.5gb"}}
	share.GPUs, share.Project, share.Running = []GPU{{Label: "0", Name: "Tesla T4", ShareMiB: 8192, Fraction: 0.5}}, "vision", true
	share.Started, share.Ended = share.Started.AddDate(0, 1, 0), share.Ended.AddDate(0, 1, 0)
	h := historyOf(whole, slice, old, share)
	for by, want := range map[By]string{
		ByProject: "vision,2,2.5,,4096,,,,0.5,25,1\n,2,1.392857,,,,,,0.25,,0\n",
		ByAccount: "grant7,1,2,", ByGroup: "lab,1,2,", ByQueue: "gpu.q,1,2,",
		ByModel: "T4,2,1.5,,4096,,,,0.5,25,1\n", ByMonth: "2026-03,3,3.392857,,4096,,,,0.75,25,0\n2026-04,1,0.5,",
	} {
		if got := printed(t, h.Report(by, time.UTC).WriteCSV); !strings.Contains(got, "\n"+want) {
			t.Errorf("by %s: got\n%swant\n%s", by, got, want)
		}
	}
	if got := historyOf(whole).Periods([]time.Time{at(1), at(2701), at(5401)})["alice"]; !slices.Equal(got, []Use{{1.5, 0.375}, {0.5, 0.125}}) {
		t.Errorf("over two periods: %v", got)
	}
}

func TestTheLastRecordOfARunReplacesTheEarlierOnes(t *testing.T) {
	early, last := record("a", 1), record("a", 1)
	early.Ended, early.Running = at(60), true
	for want, filter := range map[int]Filter{0: {Until: at(100)}, 1: {Since: at(100)}} {
		h := History{Filter: filter}
		h.Add(last)
		h.Add(early)
		if total := h.Report(ByUser, time.UTC).Total; total.Jobs != want || total.GPUHours != float64(want) || total.Running != 0 {
			t.Errorf("%+v: got %+v", filter, total)
		}
	}
}

func at(seconds int) time.Time { return time.Date(2026, 3, 1, 8, 0, seconds, 0, time.UTC) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
