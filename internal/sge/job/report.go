package job

import (
	"context"
	"encoding/json"
	"path/filepath"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Report is what the sensor leaves of its latest load report, so that a hook can wait until the scheduler is up to date.
type Report struct {
	// Looked and Before are when it looked at the ledger for this report and for the one before, as uptime.
	Looked time.Duration `json:"looked"`
	Before time.Duration `json:"before"`
	Mixed  bool          `json:"mixed"`
}

func reportFile(stateDir string) string { return filepath.Join(stateDir, "report.json") }

// Save may fail, since hooks can do without.
func (r Report) Save(stateDir string) {
	if data, err := json.Marshal(r); err == nil {
		_ = files.Replace(reportFile(stateDir), data)
	}
}

func (j *jobHook) lastReport() (r Report) {
	data, _ := files.Read(reportFile(j.Store.StateDir), 1<<10)
	_ = json.Unmarshal(data, &r)
	return r
}

// awaitReport returns once the execd has sent a report that was made after this moment.
// It does not wait if reports are further apart than limit.
func (j *jobHook) awaitReport(ctx context.Context, limit time.Duration) (waited bool) {
	now, last := proc.Uptime(), j.lastReport()
	every := last.Looked - last.Before
	if last.Before == 0 || every > limit {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 2*every+2*time.Second)
	defer cancel()
	// Open Cluster Scheduler sends each report only when it asks for the next.
	for ctx.Err() == nil && last.Before < now && (last.Looked < now || j.record.Dialect.IsOpenCluster()) {
		time.Sleep(50 * time.Millisecond)
		last = j.lastReport()
	}
	return true
}
