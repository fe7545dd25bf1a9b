package wrap

import (
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// Log writes qwrap's messages. A terminal that is paused, or a pipe that is full, must not keep
// a qwrap from taking its turn. So a message that cannot be written in time is left to follow, or to be lost.
type Log struct {
	Out     io.Writer
	mu      sync.Mutex
	written chan struct{} // closed once the latest message is out
}

// Print writes one line.
func (l *Log) Print(line string) {
	const patience = time.Second
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.written != nil {
		select {
		case <-l.written:
		default:
			return
		}
	}
	written := make(chan struct{})
	l.written = written
	go func() {
		fmt.Fprintln(l.Out, "qwrap:", text.Plain(line))
		close(written)
	}()
	select {
	case <-written:
	case <-time.After(patience):
	}
}
