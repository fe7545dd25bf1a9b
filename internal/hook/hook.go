// Package hook holds the flows that run as root around a job: acquire, admit, release
// and sweep. It knows no scheduler.
package hook

import (
	"fmt"
	"io"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Hook runs the flows on one host.
type Hook struct {
	*node.Node
	// Log is the job's own log, or nil. It is never written under the ledger's lock:
	// its owner could make it a pipe that nobody reads.
	Log io.Writer
}

// tell writes one line to the job's log.
func (h Hook) tell(line string) {
	if h.Log != nil {
		fmt.Fprintln(h.Log, "gpulease:", text.Plain(line))
	}
}
