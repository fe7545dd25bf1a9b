package plan

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/gpulease/gpulease/internal/sys/files"
)

const recordLimit = 64 << 20

// UndoRecord is what a set-up keeps for its undo.
type UndoRecord interface {
	// IsKnown reports whether this release can read all of it.
	IsKnown() bool
}

// ReadUndoRecord reads a file over an empty record, which is the result if there is no file.
func ReadUndoRecord[R UndoRecord](path string, record R) (R, error) {
	data, err := files.Read(path, recordLimit)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return record, nil
	case err == nil && (json.Unmarshal(data, &record) != nil || !record.IsKnown()):
		return record, fmt.Errorf("%s is damaged or of a later release; without it, --undo keeps what set-up has added", path)
	}
	return record, err
}

// WriteUndoRecord writes with the rights of the directory's owner, since root may have none on shared storage.
func WriteUndoRecord(path string, record UndoRecord) error {
	data, err := json.MarshalIndent(record, "", "  ")
	if err != nil {
		return err
	}
	return files.AsOwner(filepath.Dir(path), func() error { return files.ReplaceDurably(path, data) })
}
