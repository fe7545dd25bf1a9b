package pbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// keptSuffix marks the site's own prologue or epilogue, whose place ours has taken.
const keptSuffix = ".site"

// checkScript applies the MoM's own rules for a prologue or an epilogue.
func checkScript(path string) error {
	info, err := os.Stat(path)
	if err == nil && (files.Owner(info) != os.Geteuid() || !info.Mode().IsRegular() || info.Mode()&0o522 != 0o500) {
		return fmt.Errorf("%s is not safe to run; run: chown root %[1]s && chmod 755 %[1]s", path)
	}
	return err
}

// runSite runs one of the site's scripts, if it is there.
func runSite(ctx context.Context, path string, args []string, stdout, stderr io.Writer) error {
	err := checkScript(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		deadline, _ := ctx.Deadline()
		_, err = run.Command{Path: path, Args: args, Timeout: time.Until(deadline), Stdout: stdout, Stderr: stderr}.Output(ctx)
	}
	return err
}

// standInForEpilogue runs the site's epilogue, which the MoM skips once any hook has the
// epilogue event. Where another hook has it too, the script did not run before we came.
func (m *mom) standInForEpilogue(ctx context.Context, e event) {
	path := m.priv("epilogue")
	if isOurs(path) {
		path += keptSuffix
	}
	if !exists(path) || m.hooks().hookOn("execjob_epilogue") != "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, m.scriptAlarm())
	defer cancel()
	args := []string{
		e["id"], e["euser"], e["egroup"], e["Job_Name"], cmp.Or(e["session_id"], "0"), e["Resource_List"],
		e["resources_used"], e["queue"], cmp.Or(e["Account_Name"], "null"), e["Exit_status"],
	}
	var output headWriter
	if err := runSite(ctx, path, args, &output, &output); err != nil {
		syslog.Warn(fmt.Sprintf("job %s of %s: %v", e["id"], e["euser"], err))
	}
	_, _ = m.Log.Write(output.data)
}

// headWriter keeps the first fileLimit bytes.
type headWriter struct{ data []byte }

func (w *headWriter) Write(p []byte) (int, error) {
	w.data = append(w.data, p[:min(len(p), fileLimit-len(w.data))]...)
	return len(p), nil
}
