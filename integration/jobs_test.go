// Package integration tests the installed binaries on a real Grid Engine. Only the GPUs are simulated.
package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

// contains fails unless text holds every part.
func contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func example(parts ...string) string {
	return filepath.Join(append([]string{cluster.Checkout(), "examples"}, parts...)...)
}

func TestMixedSizesNeverShareAGPU(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	want := map[string]int{}
	for size, tasks := range []int{20, 144, 26, 6, 4} {
		who := c.Root().As([]string{"alice", "bob"}[size%2])
		want[who.Qsub("-t", fmt.Sprint("1-", tasks), "-l", fmt.Sprint("gpu=", size), c.Work(), "0.1")] = size
	}
	c.AssertClean()
	equal(t, "tasks started", len(c.Starts("")), 200)
	equal(t, "tasks finished", len(c.Finished()), 200)
	for job, size := range want {
		for _, start := range c.Starts(job) {
			equal(t, "GPUs of "+start.Job, len(strings.FieldsFunc(start.Visible, func(r rune) bool { return r == ',' })), size)
		}
	}
	for _, g := range c.Status("node1").GPUs {
		equal(t, "state", g.State, gpu.Free)
	}
}
