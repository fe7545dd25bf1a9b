package usage

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

const sample = "testdata/usage-v1.jsonl"

func record(host string, job int) Record {
	return Record{Host: host, Job: strconv.Itoa(job), User: "alice", Started: at(job), Ended: at(job + 3600), GPUs: []GPU{{Label: "0"}}}
}

func read(t testing.TB, paths ...string) *History {
	t.Helper()
	h := &History{}
	for _, path := range paths {
		must(t, h.Read(path))
	}
	return h
}

func (h *History) rows(by By) []Row { return slices.Collect(h.Report(by, time.UTC).Rows) }

func historyOf(records ...Record) *History {
	h := &History{}
	for _, r := range records {
		h.Add(r)
	}
	return h
}

func TestAppendWritesTheSamplesFormat(t *testing.T) {
	data, err := os.ReadFile(sample)
	must(t, err)
	defer syscall.Umask(syscall.Umask(0o077))
	for line := range bytes.Lines(data) {
		r, err := parse(string(line))
		must(t, err)
		dir := filepath.Join(t.TempDir(), "new")
		must(t, Append(dir, 1<<20, r))
		path := filepath.Join(dir, "usage-"+r.Host+".jsonl")
		if got, _ := os.ReadFile(path); !bytes.Equal(got, line) {
			t.Errorf("got %swant %s", got, line)
		}
		if info, err := os.Stat(path); err != nil || info.Mode() != 0o644 {
			t.Errorf("not readable by all: %v, %v", info, err)
		}
	}
}

func TestRotationBoundsEachHostAndKeepsTheNewest(t *testing.T) {
	const limit, jobs = 4000, 100
	dir := t.TempDir()
	must(t, Append(dir, limit, record("../quiet", 0)))
	for job := 1; job <= jobs; job++ {
		must(t, Append(dir, limit, record("busy", job)))
		older, _ := os.ReadFile(filepath.Join(dir, "usage-busy.jsonl.1"))
		newer, _ := os.ReadFile(filepath.Join(dir, "usage-busy.jsonl"))
		if size := len(older) + len(newer); size > limit {
			t.Fatalf("%d bytes after %d jobs", size, job)
		}
	}
	rows := read(t, dir).rows(ByJob)
	if kept := len(rows) - 1; kept < 10 || rows[0].Job != "0" || rows[1].Job != strconv.Itoa(jobs-kept+1) {
		t.Errorf("kept %+v", rows)
	}
}

func TestAppendAtItsLimits(t *testing.T) {
	dir := t.TempDir()
	must(t, Append(dir, 0, record("a", 1)))
	if err := Append(dir, 100, record("a", 1)); err == nil || !strings.Contains(err.Error(), "max_size") {
		t.Errorf("a record over the limit: %v", err)
	}
	must(t, syscall.Mkfifo(filepath.Join(dir, "usage-pipe.jsonl"), 0o600))
	must(t, os.Symlink("elsewhere", filepath.Join(dir, "usage-link.jsonl")))
	for _, host := range []string{"pipe", "link"} {
		if Append(dir, 1<<20, record(host, 1)) == nil {
			t.Errorf("wrote to a %s", host)
		}
	}
	long := record("a", 2)
	long.Name = strings.Repeat("x", 2<<20)
	must(t, Append(dir, 1<<20, long))
	if total := read(t, dir).Report(ByJob, time.UTC).Total; total.Jobs != 1 {
		t.Errorf("%d jobs were kept", total.Jobs)
	}
}

func TestATornLineSpoilsOnlyItself(t *testing.T) {
	dir := t.TempDir()
	must(t, Append(dir, 1<<20, record("a", 1)))
	must(t, Append(dir, 1<<20, record("a", 2)))
	path := filepath.Join(dir, "usage-a.jsonl")
	info, err := os.Stat(path)
	must(t, err)
	must(t, os.Truncate(path, info.Size()-20))
	must(t, Append(dir, 1<<20, record("a", 3)))
	h := read(t, dir)
	if rows := h.rows(ByJob); len(rows) != 2 || rows[1].Job != "3" {
		t.Errorf("rows: %+v", rows)
	}
	if len(h.Problems) != 1 || !strings.Contains(h.Problems[0], path+": skipped 1 damaged line, first line 2") {
		t.Errorf("problems: %q", h.Problems)
	}
}

func TestReadingOddFiles(t *testing.T) {
	data, err := os.ReadFile(sample)
	must(t, err)
	good := string(data)
	for name, c := range map[string]struct {
		content, problem string
		jobs             int
	}{
		"BOM and CRLF": {"\uFEFF" + strings.ReplaceAll(good, "\n", "\r\n\r\n"), "", 3},
		"twice":        {good + good, "", 3},
		"newer":        {`{"version":2,"job":7}` + "\n" + good, "needs a newer gpulease", 3},
		"other JSON":   {"{}\n[]\n" + good, "2 damaged lines", 3},
		"out of range": {strings.Replace(good, `_percent":15`, `_percent":1e308`, 1), "out of range", 2},
		"endless line": {good + strings.Repeat("\x00", 2<<20), "more than 1 MiB", 3},
		"another file": {strings.Repeat("y\n", 2*damageLimit), "is it a usage file", 0},
	} {
		var h History
		must(t, h.readLines("file", strings.NewReader(c.content), nil))
		problems := strings.Join(h.Problems, "\n")
		if jobs := h.Report(ByJob, time.UTC).Total.Jobs; jobs != c.jobs || !strings.Contains(problems, c.problem) || c.problem == "" && problems != "" {
			t.Errorf("%s: %d jobs, problems %q", name, jobs, problems)
		}
	}
}

func TestReadFindsHostsInSubdirectories(t *testing.T) {
	dir := t.TempDir()
	must(t, Append(filepath.Join(dir, "a"), 1<<20, record("a", 1)))
	must(t, Append(filepath.Join(dir, "b"), 1<<20, record("b", 2)))
	must(t, os.WriteFile(filepath.Join(dir, "a", "drains.json"), []byte("{}"), 0o600))
	if h := read(t, dir); len(h.rows(ByHost)) != 2 || h.Problems != nil {
		t.Errorf("got %+v", h)
	}
	if err := new(History).Read(filepath.Join(dir, "missing")); err == nil {
		t.Error("a missing path is no error")
	}
}

func FuzzRead(f *testing.F) {
	data, err := os.ReadFile(sample)
	must(f, err)
	f.Add(data)
	f.Add([]byte(`{"version":1,"job":"1","started":"9999-01-01T00:00:00Z","ended":"0002-01-01T00:00:00+23:00","gpus":[{}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var h History
		must(t, h.readLines("file", bytes.NewReader(data), nil))
		for _, by := range []By{ByJob, ByUser, ByHost} {
			report := h.Report(by, time.UTC)
			must(t, report.WriteTable(io.Discard))
			must(t, report.WriteCSV(io.Discard))
			if report.Total.GPUHours < 0 {
				t.Errorf("%v GPU-hours", report.Total.GPUHours)
			}
		}
	})
}

func FuzzBothDecodersAgree(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 2))
	for job := range 60 {
		line, err := realistic(random, job, job).Line()
		must(f, err)
		if _, ok := decodeQuickly(string(line)); !ok {
			f.Fatalf("the quick decoder gives up on a usual record: %s", line)
		}
		f.Add(string(line))
	}
	for _, line := range []string{
		`{"job":"1","job":"\ud800","gpus":[{"fraction":0.10,"fraction":1}]}`, `{"started":"2026-01-01T1:00:00,5+24:00"}`,
		`{"gpus":[{"share_mib":01}]}`, `{"gpus":[{"energy_joules":1e3}]}`, `{"Job":"1"} x`,
	} {
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, line string) {
		quick, ok := decodeQuickly(line)
		if slow, err := decodeSlowly(line); ok && (err != nil || !reflect.DeepEqual(quick, slow)) {
			t.Errorf("encoding/json reads this otherwise (error %v): %s", err, line)
		}
	})
}
