package qwrap

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

// The spool holds two recorded jobs, to which the scheduler has granted gpu1 and gpu2, and gpu0 and gpu1.
func TestGrantsComeFromTheExecdsFiles(t *testing.T) {
	execd := t.TempDir()
	for job, name := range map[int64]string{74: "jobfile-rsmap.bin", 289: "jobfile-rsmap-second-host.bin"} {
		data, err := os.ReadFile("../testdata/ocs-9.1.4/" + name)
		if err != nil {
			t.Fatal(err)
		}
		path := jobfile.Path(execd, job, 1)
		for _, dir := range []string{filepath.Dir(path), fmt.Sprintf("%s/active_jobs/%d.1", execd, job)} {
			if err := os.MkdirAll(dir, 0o755); err != nil {
				t.Fatal(err)
			}
		}
		if err := os.WriteFile(path, data, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	w := Scheduler{Environ: []string{"JOB_ID=289", "SGE_JOB_SPOOL_DIR=" + execd + "/active_jobs/289.1/1.node1", "SGE_HGR_gpu=2 3"}}
	if own, none := grantOf(w.ownBooking(nil), config.Default()); fmt.Sprint(own) != "[0 1]" || none {
		t.Errorf("the task's own: got %v, %v", own, none)
	}
	all, known := w.spooledGrants("gpu")
	if others := withoutOwn(all, w.ownID()); !known || len(others) != 1 || others[0].ID != "74.1" ||
		fmt.Sprint(others[0].Granted) != "[2]" {
		t.Errorf("the other job's: got %+v, %v", others, known)
	}
}
