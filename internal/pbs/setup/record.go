package setup

import (
	"errors"
	"io/fs"
	"path/filepath"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/plan"
)

const undoVersion = 1

// undoRecord is what set-up has added to a server, so that an undo takes nothing of the site's.
type undoRecord struct {
	Version      int      `json:"version"`
	Resources    []string `json:"resources,omitempty"`
	Scheduled    []string `json:"scheduled,omitempty"` // in the scheduler's "resources:" line
	Operators    []string `json:"operators,omitempty"`
	Queues       []string `json:"queues,omitempty"`
	DefaultQueue *string  `json:"default_queue,omitempty"` // as it was before
	Cycle        string   `json:"cycle,omitempty"`         // likewise
	// Counts holds the site's own count for each vnode, and Limits the attributes that set-up gave each of its queues.
	Counts map[string]string            `json:"counts,omitempty"`
	Limits map[string]map[string]string `json:"limits,omitempty"`
	// Released is the change to what a suspended job gives back.
	Released *change `json:"released,omitempty"`
	// Closed is set where an undo had to leave the count defined, and keeps jobs that ask for it from starting.
	Closed bool `json:"closed,omitempty"`
}

// change is the value of an attribute before and after set-up.
type change struct {
	Before string `json:"before"`
	After  string `json:"after"`
}

func undoFile(c client.Conf) string { return filepath.Join(c.Home, "sched_priv/gpulease.json") }

func readUndoRecord(c client.Conf) (undoRecord, error) {
	record, err := plan.ReadUndoRecord(undoFile(c), undoRecord{Version: undoVersion})
	if errors.Is(err, fs.ErrPermission) { // a user can still print the plan
		return record, nil
	}
	return record, err
}

func (r undoRecord) IsKnown() bool { return r.Version == undoVersion }

func (p *planner) saveUndoRecord(edit func(*undoRecord)) error {
	if edit == nil {
		return nil
	}
	edit(&p.undo)
	return plan.WriteUndoRecord(undoFile(p.conf), p.undo)
}
