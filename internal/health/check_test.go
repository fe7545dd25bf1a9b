package health

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
)

func checkScript(t *testing.T, content string) config.Health {
	cfg := config.Default().Health
	cfg.Check = config.Path(filepath.Join(t.TempDir(), "check"))
	if err := os.WriteFile(string(cfg.Check), []byte(content+"\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	return cfg
}

func TestWhatAStatusSaysOfTheCard(t *testing.T) {
	cases := []struct {
		ending  string
		verdict Verdict
		status  int
	}{
		{"exit 0", Passed, 0},
		{"exit 1", Failed, 1},
		{"exit 255", Failed, 255}, // cuda_memtest found errors
		{"exit 214", Failed, 214}, // an uncorrectable ECC error
		{"exit 188", Failed, 188}, // CUDA's 700, an illegal address
		{"exit 25", Untested, 0},  // cuda_memtest found nothing to test
		{"exit 2", Untested, 0},   // no memory
		{"exit 34", Untested, 0},  // 802, no fabric manager
		{"exit 36", Untested, 0},  // 804, the compatibility library
		{"exit 48", Untested, 0},  // 304, a failed system call
		{"exit 209", Untested, 0}, // built for other cards
		{"exit 222", Untested, 0}, // a toolkit newer than the driver
		{"exit 231", Untested, 0}, // 999, as without nvidia-uvm
		{"/missing/cuda_memtest", Untested, 0},
		{"kill -KILL $$", Untested, 0},
	}
	var environments [][]string
	for _, c := range cases {
		environments = append(environments, []string{"ending=" + c.ending})
	}
	results := Check(t.Context(), checkScript(t, "#!/bin/sh\n"+`[ "$*" = 0 ] || exit 9; eval "$ending"`), environments)
	for i, c := range cases {
		if got := results[i]; got.Verdict != c.verdict || got.Status != c.status || (got.Detail == "") != (c.verdict == Passed) {
			t.Errorf("%s: got %+v, want verdict %d and status %d", c.ending, got, c.verdict, c.status)
		}
	}
}

func TestACheckThatCannotStartOrFinishTestsNothing(t *testing.T) {
	missing, hanging := config.Default().Health, checkScript(t, "#!/bin/sh\nexec sleep 600")
	missing.Check, hanging.Timeout.Duration = "/missing/check", 100*time.Millisecond
	for name, cfg := range map[string]config.Health{"missing": missing, "hanging": hanging, "no interpreter": checkScript(t, "#!/missing/sh")} {
		if got := Check(t.Context(), cfg, [][]string{nil})[0]; got.Verdict != Untested || got.Detail == "" {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
