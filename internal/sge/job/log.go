package job

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

// traceHead covers what a shepherd notes before its first child runs.
const traceHead = 16 << 10

// jobLog is a hook's standard error. For qsub -pty y the shepherd copies that to the job's file.
// If it could not open the file, the first byte sends it into an endless loop, which keeps
// the job's GPUs and fills the spool with complaints. So nothing is written then.
type jobLog struct {
	io.Writer
	spool Spool
}

// Write implements io.Writer.
func (l jobLog) Write(p []byte) (int, error) {
	if l.unopened() {
		return len(p), nil
	}
	return l.Writer.Write(p)
}

func (l jobLog) unopened() bool {
	trace, err := os.OpenFile(filepath.Join(l.spool.Dir, "trace"), os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer trace.Close()
	head, _ := io.ReadAll(io.LimitReader(trace, traceHead))
	return bytes.Contains(head, []byte("]: Cannot open "))
}
