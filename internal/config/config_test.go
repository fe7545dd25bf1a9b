package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
)

const sample = `state_dir = "/run/{host}/"

[probe]
timeout = "30s"

[gpus]
exclude = [0, "Display"]
busy_memory = "1G"

[hosts."gpu*"]
probe.timeout = "1m"
confine.enabled = true

[hosts."gpu0[1-2]".probe]
timeout = "2m"

[hosts.GPU02.gpus]
exclude = ["GPU-Ab"]
`

func mustParse(t *testing.T, source, host string) Config {
	t.Helper()
	cfg, err := Parse([]byte(source), "f", host)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func TestOverridesApplyInFileOrder(t *testing.T) {
	for host, want := range map[string]string{
		"cpu1":  "/run/cpu1 30s false [{0} {display}] 1024",
		"gpu09": "/run/gpu09 1m0s true [{0} {display}] 1024",
		"gpu01": "/run/gpu01 2m0s true [{0} {display}] 1024",
		"gpu02": "/run/gpu02 2m0s true [{gpu-ab}] 1024",
	} {
		c := mustParse(t, sample, host)
		got := fmt.Sprintf("%s %v %v %v %d", c.StateDir, c.Probe.Timeout, c.Confine.Enabled, c.GPUs.Exclude, c.GPUs.BusyMemory.MiB())
		if got != want {
			t.Errorf("%s: got %s, want %s", host, got, want)
		}
	}
}

func TestOrdinaryVariants(t *testing.T) {
	want := mustParse(t, sample, "gpu02")
	for _, variant := range []string{
		"\ufeff" + sample, strings.ReplaceAll(sample, "\n", "\r\n"), strings.Replace(sample, "[probe]\ntimeout", "[Probe]\nTIMEOUT", 1),
		strings.Replace(sample, "1G", "1024 MiB", 1), strings.Replace(sample, "1G", "1gb", 1), strings.Replace(sample, "2m", "120 S", 1),
	} {
		if got := mustParse(t, variant, "gpu02"); !reflect.DeepEqual(got, want) {
			t.Errorf("%q: got %+v", variant, got)
		}
	}
	if got := mustParse(t, "health.xid_hold = '7d'", "h").Health.XidHold.Duration; got != 168*time.Hour {
		t.Errorf("7d: got %v", got)
	}
}

func TestErrorsNameTheLineAndTheFix(t *testing.T) {
	for source, want := range map[string]string{
		"\n[probe]\ntimeuot = '1s'":          `f:3: unknown key "probe.timeuot"; check its spelling`,
		"[probe]\nstate_dir = '/x'":          "f:2: unknown key \"probe.state_dir\"; check its spelling and its [table]",
		"[confined]\nenabled = true":         `f:1: unknown key "confined"`,
		"[probe]\ntimeout = 20":              `f:2: "20" is no time; write a positive number with a unit`,
		"[probe]\nsource = 'cuda'":           `f:2: "cuda" is no source; write "auto"`,
		"[probe]\nsource = 'simulate'":       `f:2: source is "simulate", but no file is named; add`,
		"\nstate_dir = 'run'":                `f:2: "run" is no absolute path`,
		"\nstate_dir = ''":                   "f:2: state_dir is empty",
		"resource = 'a b'":                   `f:1: "a b" is no resource name`,
		"[confine]\nenabled = 'yes'":         "f:2: wrong kind of value in `enabled = 'yes'`; write",
		"[confine]\nenabled = True":          "true, false and numbers without quotes",
		"[gpus]\nexclude = 'display'":        `a list as ["a", "b"]`,
		"[gpus]\nexclude = ['first']":        `f:2: "first" names no GPU`,
		"[qwrap.users.a]\nmax_gpus = 0":      `f:2: "0" is no limit`,
		"[idle]\nend_after = '4h'":           "f:2: end_after needs a warning",
		"[job]\ncpu_nice = -5":               "from 0 to 19",
		"resource =\u00a0'a'":                "`resource =<no-break space>'a'`",
		"state_dir = /run/x":                 "straight double quotes",
		"\n[hosts.'node[1']":                 "f:2: \"node[1\" is no glob",
		"[hosts.other.probe]\ntimeout = 'x'": `f:2: "x" is no time`,
		"resource = 'a'\nresource = 'b'":     "f:2: key resource is already defined in `resource = 'b'`; set each key once",
		"\xff\xfer\x00":                      "save the file as UTF-8",
		"[probe]\ntimeout = { a = 1 }":       "f:2:",
		"[probe.timeout]\nDuration = 5":      "f:2:",
		"[gpus]\nbusy_memory.Bytes = 5":      "f:2:",
		"[usage]\nmax_size = '99999999999T'": "is no size",
	} {
		if _, err := Parse([]byte(source), "f", "host"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", source, err, want)
		}
	}
}

// go-toml gives these errors no position, and the same text stands on an earlier line.
func TestErrorsWithoutAPositionGetTheRightLine(t *testing.T) {
	for source, want := range map[string]string{
		"[job]\ncpu_nice = 5\n[probe]\ntimeout = 5\ninterval = '1s'":          `f:4: "5" is no time`,
		"resource = 'run'\r\n\r\n  state_dir = 'run' # here\r\n[job]\r\n":     `f:3: "run" is no absolute path`,
		"gpus.exclude = [\n0,\n]\nhosts.other = { data_dir = \"\\u0078\" }\n": `f:4: "x" is no absolute path`,
		"hosts.other.state_dir = ''\n[hosts.'h*']\nSTATE_DIR = ''":            "f:3: state_dir is empty",
		"data_dir = '/simulate'\nprobe.source = 'Simulate'\njob.uuids = true": `f:2: source is "simulate"`,
		"[hosts.aXb]\n[hosts]\n'a.b'.job.uuids = true":                        `f:3: "a.b" is no glob`,
	} {
		if _, err := Parse([]byte(source), "f", "host"); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", source, err, want)
		}
	}
}

func TestEverySettingOfAStringTypeIsChecked(t *testing.T) {
	var check func(table string, kind reflect.Type)
	check = func(table string, kind reflect.Type) {
		for field := range kind.Fields() {
			key := table + field.Tag.Get("toml")
			if field.Type.Kind() == reflect.Struct {
				check(key+".", field.Type)
			}
			if field.Type.Kind() != reflect.String {
				continue
			}
			if _, err := Parse([]byte("\n"+key+" = '?'"), "f", "host"); err == nil || !strings.HasPrefix(err.Error(), `f:2: "?" is no`) {
				t.Errorf("%s: got %v", key, err)
			}
		}
	}
	check("", reflect.TypeFor[Config]())
	check("hosts.other.", reflect.TypeFor[Config]())
}

func TestAMissingFileIsFineAndAHugeOneIsNot(t *testing.T) {
	path := filepath.Join(t.TempDir(), "f")
	if cfg, err := Load(path, "h"); err != nil || !reflect.DeepEqual(cfg, Default()) {
		t.Errorf("got %+v, %v", cfg, err)
	}
	if err := errors.Join(os.WriteFile(path, nil, 0o644), os.Truncate(path, 1<<33)); err != nil {
		t.Fatal(err)
	}
	if _, err := Load(path, "h"); !errors.Is(err, files.ErrTooLarge) {
		t.Errorf("got %v", err)
	}
}

// The reference shows every key once, with its default.
func TestTheReferenceIsTrue(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	var defaults string
	documented := 0
	for line := range strings.Lines(string(page)) {
		if cells := strings.Split(line, "|"); len(cells) > 4 && strings.HasPrefix(cells[1], " `") && strings.HasPrefix(cells[2], " `") {
			defaults += strings.Trim(cells[1], " `") + " = " + strings.Trim(cells[2], " `") + "\n"
			documented++
		}
	}
	keys := 0
	for field := range reflect.TypeFor[Config]().Fields() {
		if field.Type.Kind() == reflect.Struct {
			keys += field.Type.NumField()
		} else {
			keys++
		}
	}
	if got, want := fmt.Sprint(mustParse(t, defaults, "h")), fmt.Sprint(Default()); got != want || documented != keys {
		t.Errorf("%d of %d keys are documented, as\n%s\nwant\n%s", documented, keys, got, want)
	}
}

func TestEveryExampleIsValid(t *testing.T) {
	examples, _ := filepath.Glob("../../examples/*/*.toml")
	for _, path := range examples {
		if _, err := Load(path, "h"); err != nil {
			t.Error(err)
		}
	}
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, path := range append(pages, "../../README.md") {
		page, _ := os.ReadFile(path)
		for _, block := range strings.Split(string(page), "```toml\n")[1:] {
			source, _, _ := strings.Cut(block, "```")
			if _, err := Parse([]byte(source), path, "h"); err != nil {
				t.Error(err)
			}
		}
	}
	if len(examples) == 0 || len(pages) == 0 {
		t.Error("no example is found")
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte("[job]\ncpu_nice = 3\n[usage]\nmax_size = '1.5g'\n[health]\nxid_hold = '2d'"))
	f.Fuzz(func(t *testing.T, data []byte) {
		cfg, err := Parse(data, "f", "gpu01")
		if err == nil && (!filepath.IsAbs(string(cfg.StateDir)) || cfg.Probe.Timeout.Duration <= 0 || cfg.Resource == "") {
			t.Errorf("accepted %+v", cfg)
		}
	})
}

func TestExceptionsToLimits(t *testing.T) {
	q := mustParse(t, `[qwrap]
max_gpus = 2
max_time = "1d"
users.alice.max_gpus = 1
groups.lab = {max_gpus = 4, max_time = "2d"}
groups.staff.max_gpus = "Unlimited"
groups.guests.max_time = "1h"`, "h").Qwrap
	for who, want := range map[string]string{
		"bob": "2 24h0m0s", "bob guests": "2 1h0m0s", "bob guests lab": "4 48h0m0s", "bob lab staff": "0 48h0m0s", "alice lab": "1 48h0m0s",
	} {
		is := func(name string) bool { return strings.Contains(who, name) }
		if l := q.LimitsFor(is, is); fmt.Sprint(l.MaxGPUs.Count, l.MaxTime) != want {
			t.Errorf("%s: got %v, want %s", who, l, want)
		}
	}
}
