package hook

import (
	"os"
	"path/filepath"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
)

// Cause is why a host refuses a job.
type Cause string

// The causes.
const (
	Shortage Cause = "short" // it may pass
	Unfit    Cause = "unfit" // this host could never serve the job
)

const refusalMemory = 24 * time.Hour

// RefusedBefore notes a refusal of a job, and reports whether this host has refused it for that cause already.
func (h Hook) RefusedBefore(job string, cause Cause) bool {
	dir := filepath.Join(h.Store.StateDir, "refused")
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > refusalMemory {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	_ = files.MakeDir(dir)
	return os.Mkdir(filepath.Join(dir, job+"-"+string(cause)), 0o755) != nil // where nothing can be noted, it may be a repeat
}
