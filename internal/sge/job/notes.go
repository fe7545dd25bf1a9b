package job

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/sge/client"
)

func notesFile(execd string) string { return filepath.Join(execd, "gpulease-notes.json") }

// OpenHook returns a hook on this host. A broken configuration is an error only if no valid one is known,
// since not even the resource's name is then.
func OpenHook(execd string) (hook.Hook, error) {
	notes, receipts := notesFile(execd), receipt(execd, "*", "*")
	if _, err := os.Stat(filepath.Join(execd, client.ActiveJobs)); err != nil {
		// A sensor that someone started by hand, elsewhere, must not rebuild a ledger from no receipts.
		notes, receipts = "", ""
	}
	h, err := hook.Open(notes, receipts)
	if err == nil && h.Source == nil {
		err = h.Broken
	}
	return h, err
}

// CurrentDefault returns the complex's default. The qmaster is asked only when the sensor
// has seen another value than the one that set-up wrote into the hook's line.
func CurrentDefault(ctx context.Context, execd string, line client.HookLine, resource config.Name,
	findClient func() (client.Client, error)) (client.Charge, error) {
	seen := line.ByDefault
	_ = json.Unmarshal(hook.ReadNotes(notesFile(execd)).Default, &seen)
	if seen == line.ByDefault {
		return line.ByDefault, nil
	}
	c, err := findClient()
	if err != nil {
		return client.Charge{}, err
	}
	all, err := c.Complexes(ctx)
	return all.Find(string(resource)).ByDefault(), err
}
