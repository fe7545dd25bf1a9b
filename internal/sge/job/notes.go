package job

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
)

// Notes is what the sensor leaves for the hooks in the execd's spool directory.
// It is only a cache: without it, nothing is lost.
type Notes struct {
	// Config is the configuration file as it last stood without an error.
	Config *string `json:"config,omitempty"`
	// Default is the complex's default, where this host may ask the qmaster.
	Default *client.Charge `json:"default,omitempty"`
}

func NotesFile(execd string) string { return filepath.Join(execd, "gpulease-notes.json") }

func ReadNotes(execd string) Notes {
	var n Notes
	if data, err := files.Read(NotesFile(execd), client.SpoolLimit); err != nil || json.Unmarshal(data, &n) != nil {
		return Notes{}
	}
	return n
}

// OpenHook returns a hook on this host. Beside the error for a broken configuration it returns
// one on the last good configuration, if any is known: without that, not even the resource's name is.
func OpenHook(execd string) (h hook.Hook, good *string, err error) {
	n, err := node.OpenLenient(func() *string { return ReadNotes(execd).Config })
	if err != nil || n.Good == nil {
		return h, nil, cmp.Or(err, n.Broken)
	}
	if h.Node = n.Node; IsExecdSpool(execd) {
		h.Store.Receipts = receipt(execd, "*", "*")
	}
	return h, n.Good, n.Broken
}

// IsExecdSpool is false for a sensor that someone started by hand, elsewhere.
// That must leave no notes, and must not rebuild a ledger from no receipts.
func IsExecdSpool(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, client.ActiveJobs))
	return err == nil
}

// CurrentDefault returns the complex's default. The qmaster is asked only when the sensor
// has seen another value than the one that set-up wrote into the hook's line.
func CurrentDefault(ctx context.Context, execd string, line client.HookLine, resource config.Name, findClient func() (client.Client, error)) (client.Charge, error) {
	if seen := ReadNotes(execd).Default; seen == nil || *seen == line.ByDefault {
		return line.ByDefault, nil
	}
	c, err := findClient()
	if err != nil {
		return client.Charge{}, err
	}
	return AskDefault(ctx, c, resource)
}

func AskDefault(ctx context.Context, c client.Client, resource config.Name) (client.Charge, error) {
	all, err := c.Complexes(ctx)
	return all.Find(string(resource)).ByDefault(), err
}
