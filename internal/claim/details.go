package claim

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// NoteLimit is the most characters of a note.
	NoteLimit    = 200
	detailsLimit = 128 << 10
	detailsTime  = 500 * time.Millisecond
)

// Details is what a waiter or a keeper says of its command. It is that user's own word.
type Details struct {
	Note string `json:"note"`
	// Until is when a command with a time limit has let go at the latest.
	Until time.Time `json:"until,omitzero"`
	// Idle holds, by identity, how long each unit has been idle, where that is known.
	Idle map[string]time.Duration `json:"idle,omitempty"`
	// Usage is the command's usage record so far.
	Usage json.RawMessage `json:"usage,omitempty"`

	// Peer is the kernel's word.
	Peer Peer `json:"-"`
}

// Details asks the holders of some gates. One that does not answer has only its Peer, and one that cannot be reached is left out.
func (g Gates) Details(names ...string) map[string]Details {
	const atOnce = 256
	all := map[string]Details{}
	for some := range slices.Chunk(names, atOnce) {
		conns := map[string]*os.File{}
		for _, name := range some {
			if conn, peer, err := g.Connect(name); err == nil {
				conns[name], all[name] = conn, Details{Peer: peer}
				send(conn, []byte{askDetails})
			}
		}
		var readers sync.WaitGroup
		var mu sync.Mutex
		for name, conn := range conns {
			readers.Go(func() {
				defer conn.Close()
				_ = conn.SetReadDeadline(time.Now().Add(detailsTime))
				data, _ := files.ReadAll(conn, detailsLimit)
				mu.Lock()
				defer mu.Unlock()
				all[name] = parseDetails(data, all[name].Peer)
			})
		}
		readers.Wait()
	}
	return all
}

// parseDetails passes over any number that a waiter has told all its peers meanwhile.
func parseDetails(data []byte, peer Peer) (d Details) {
	_ = json.Unmarshal(data[max(bytes.Index(data, []byte(`{"`)), 0):], &d)
	d.Note, d.Peer = text.Cut(d.Note, NoteLimit), peer
	return d
}
