package sge

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/files"
)

// notes is what the sensor leaves for the hooks in the execd's spool directory.
// It is only a cache: without it, nothing is lost.
type notes struct {
	// Config is the configuration file as it last stood without an error.
	Config *string `json:"config,omitempty"`
	// Default is the complex's default, where this host may ask the qmaster.
	Default *charge `json:"default,omitempty"`
}

func notesFile(execd string) string { return filepath.Join(execd, "gpulease-notes.json") }

func readNotes(execd string) notes {
	var n notes
	if data, err := files.Read(notesFile(execd), spoolLimit); err != nil || json.Unmarshal(data, &n) != nil {
		return notes{}
	}
	return n
}

// note changes the notes, and writes them only if they differ.
func (s *sensor) note(change func(*notes)) {
	s.noting.Lock()
	defer s.noting.Unlock()
	n := readNotes(s.execd)
	before, _ := json.Marshal(n)
	change(&n)
	if after, err := json.Marshal(n); err == nil && string(after) != string(before) && isExecdSpool(s.execd) {
		_ = files.AsOwner(s.execd, func() error { return files.Replace(notesFile(s.execd), after) })
	}
}

// openHook returns a hook on this host. Beside the error for a broken configuration it returns
// one on the last good configuration, if any is known: without that, not even the resource's name is.
func openHook(execd string) (h hook.Hook, good *string, err error) {
	n, err := node.OpenLenient(func() *string { return readNotes(execd).Config })
	if err != nil || n.Good == nil {
		return h, nil, cmp.Or(err, n.Broken)
	}
	if h.Node = n.Node; isExecdSpool(execd) {
		h.Store.Receipts = receipt(execd, "*", "*")
	}
	return h, n.Good, n.Broken
}

// isExecdSpool is false for a sensor that someone started by hand, elsewhere.
// That must leave no notes, and must not rebuild a ledger from no receipts.
func isExecdSpool(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, activeJobs))
	return err == nil
}

// currentDefault returns the complex's default. The qmaster is asked only when the sensor
// has seen another value than the one that set-up wrote into the hook's line.
func currentDefault(ctx context.Context, execd string, line hookLine, resource config.Name, client func() (Client, error)) (charge, error) {
	if seen := readNotes(execd).Default; seen == nil || *seen == line.byDefault {
		return line.byDefault, nil
	}
	c, err := client()
	if err != nil {
		return charge{}, err
	}
	return askDefault(ctx, c, resource)
}

func askDefault(ctx context.Context, c Client, resource config.Name) (charge, error) {
	all, err := c.complexes(ctx)
	return all.find(string(resource)).byDefault(), err
}
