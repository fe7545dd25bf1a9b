package sge

import (
	"context"
	"encoding/json"
	"path/filepath"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/files"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/install"
	"github.com/gpulease/gpulease/internal/node"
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
	if after, err := json.Marshal(n); err == nil && string(after) != string(before) {
		_ = files.AsOwner(s.execd, func() error { return files.Replace(notesFile(s.execd), after) })
	}
}

// openHook reads the configuration. Beside the error for a broken one it returns a hook on
// the last good one, if there is any, so that a typo stops neither CPU jobs nor releases.
func openHook(execd string) (h hook.Hook, source []byte, err error) {
	tree, err := install.Find()
	if err != nil {
		return h, nil, err
	}
	var cfg config.Config
	if source, err = config.Read(tree.Config()); err == nil {
		cfg, err = config.Parse(source, tree.Config(), install.Host())
	}
	if err != nil {
		good := readNotes(execd).Config
		if good == nil {
			return h, nil, err
		}
		var stale error
		if cfg, stale = config.Parse([]byte(*good), notesFile(execd), install.Host()); stale != nil {
			return h, nil, err
		}
	}
	h.Node = node.New(tree, cfg)
	h.Store.Receipts = receipt(execd, "*", "*")
	return h, source, err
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
