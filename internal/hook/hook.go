// Package hook holds the flows that run as root around a job: acquire, admit, release
// and sweep. It knows no scheduler.
package hook

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Hook runs the flows on one host.
type Hook struct {
	*node.Node
	// Log is the job's own log, or nil. It is never written under the ledger's lock:
	// its owner could make it a pipe that nobody reads.
	Log io.Writer
	// Broken is the configuration file's error. The node then has the last valid configuration, or else
	// the default, so that a typo stops neither jobs without GPUs nor releases.
	Broken error
	// Source is the text of the configuration in force. It is nil if no valid one is known.
	Source    *string
	NotesFile string
	// EndJob has the scheduler end a job. A sensor sets it.
	EndJob func(context.Context, ledger.Lease) error
}

// Open returns a hook on this host. notesFile and the glob receipts name files among the scheduler's own.
func Open(notesFile, receipts string) (Hook, error) {
	tree, err := install.Find()
	if err != nil {
		return Hook{}, err
	}
	h := Hook{NotesFile: notesFile}
	var cfg config.Config
	source, err := config.Read(tree.Config())
	if err == nil {
		cfg, err = config.Parse(source, tree.Config(), install.Host())
	}
	h.Source, h.Broken = new(string(source)), err
	if err != nil {
		h.Source = ReadNotes(notesFile).Config
	}
	if err != nil && h.Source != nil {
		cfg, err = config.Parse([]byte(*h.Source), tree.Config(), install.Host())
	}
	if err != nil {
		cfg, h.Source = config.Default(), nil
	}
	h.Node = node.New(tree, cfg)
	h.Store.Receipts = receipts
	return h, nil
}

// Notes is what a sensor leaves for the hooks and for doctor. It is only a cache: without it, nothing is lost.
type Notes struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time,omitzero"`    // of the latest round, where the scheduler does not tell
	Config  *string   `json:"config,omitempty"` // the last valid one
	Problem string    `json:"problem,omitempty"`
	// Default is the scheduler's own: what it books for a job that names no GPU.
	Default json.RawMessage `json:"default,omitempty"`
	// Mixed is set on a host whose counts alone do not tell a scheduler what fits it.
	Mixed bool `json:"mixed,omitempty"`
	// Map lists the ids of this host's GPUs, where the scheduler hands them out by id.
	Map []string `json:"map,omitempty"`
}

// ReadNotes returns empty notes for a file that cannot be read.
func ReadNotes(path string) (notes Notes) {
	if data, err := files.Read(path, 16<<20); err != nil || json.Unmarshal(data, &notes) != nil {
		return Notes{}
	}
	return notes
}

// SaveNotes adds the configuration in force and why the host offers nothing, and logs a problem that is new.
func (h Hook) SaveNotes(notes Notes, problem error) {
	notes.Version, notes.Config = 1, h.Source
	if problem != nil {
		notes.Problem = problem.Error()
	}
	old := ReadNotes(h.NotesFile)
	if problem != nil && notes.Problem != old.Problem {
		syslog.Warn("this host offers no GPU: " + notes.Problem)
	}
	before, _ := json.Marshal(old)
	if after, err := json.Marshal(notes); err == nil && h.NotesFile != "" && !bytes.Equal(before, after) {
		_ = files.AsOwner(filepath.Dir(h.NotesFile), func() error { return files.Replace(h.NotesFile, after) })
	}
}

// tell writes one line to the job's log.
func (h Hook) tell(line string) {
	if h.Log != nil {
		fmt.Fprintln(h.Log, "gpulease:", text.Plain(line))
	}
}
