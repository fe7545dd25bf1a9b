package pbs

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// epilogue releases the job. execjob_end would add a second to every job, in which the MoM
// does not notice that the hook is done, and comes too late for the job's log.
func (m *mom) epilogue(ctx context.Context, e event, a *answer) {
	var log bytes.Buffer
	if e.primary() {
		m.Log = &log
		m.standInForEpilogue(ctx, e)
	}
	if err := m.Release(ctx, e["id"], e.run()); err != nil {
		syslog.Warn(fmt.Sprintf("job %s of %s: not released yet: %v", e["id"], e["euser"], err))
	}
	if !e.primary() {
		return
	}
	account, err := proc.FindAccount(e["euser"])
	if err != nil {
		return
	}
	path := e["stderr"]
	if e["Join_Path"] == "oe" {
		path = e["stdout"]
	}
	appendAs(account, path, log.Bytes())
	if until, asked := m.takeRequeue(e["id"], account.UID); asked && e["Exit_status"] == "99" {
		if wait := time.Until(until); wait >= time.Second && !isSubjob(e["id"]) {
			a.add("delay", strconv.Itoa(int(wait.Seconds())))
		}
		a.add("run_count", strconv.Itoa(e.attempts().forgiven()))
		a.add("rerun")
	}
}

// appendAs adds to a job's output file with the owner's rights, since the owner chose its place.
func appendAs(account proc.Account, path string, data []byte) {
	dd, err := run.Find("dd")
	if err != nil || len(data) == 0 || path == "" {
		return
	}
	var as *syscall.Credential
	if account.UID != os.Geteuid() {
		as = &syscall.Credential{Uid: uint32(account.UID), Gid: uint32(account.GID), Groups: account.Groups()}
	}
	_, _ = run.Command{
		Path: dd, Args: []string{"of=" + path, "oflag=append,nonblock", "conv=notrunc,nocreat"}, Env: []string{}, Dir: "/",
		Stdin: data, Timeout: 2 * time.Second, As: as,
	}.Output(context.Background())
}

// The hook tells qwrap where to ask for a requeue, and which run of the job this is.
const (
	requeueVariable = "GPULEASE_PBS_REQUEUE"
	runVariable     = "GPULEASE_PBS_RUN"
)

// requeueFile lies in the MoM's spool, where anyone may write. Its time is the earliest restart.
func (h home) requeueFile(id string) string { return h.path("spool", id+".requeue") }

func (h home) takeRequeue(id string, uid int) (until time.Time, asked bool) {
	info, err := os.Lstat(h.requeueFile(id))
	if err != nil {
		return until, false
	}
	_ = os.Remove(h.requeueFile(id))
	return info.ModTime(), files.Owner(info) == uid
}
