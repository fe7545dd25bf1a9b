package client

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Home is a MoM's PBS_HOME.
type Home string

// Path is a file in the home.
func (h Home) Path(parts ...string) string {
	return filepath.Join(append([]string{string(h)}, parts...)...)
}

// Priv is a file in mom_priv.
func (h Home) Priv(parts ...string) string {
	return filepath.Join(h.Path("mom_priv"), filepath.Join(parts...))
}

// JobFile is one of the MoM's files for a job: .JB, .TK or .SC.
func (h Home) JobFile(id, suffix string) string { return h.Priv("jobs", id+suffix) }

// Own is a file in our directory, which holds the notes and the receipts.
func (h Home) Own(name string) string { return h.Priv("gpulease", name) }

// Hooks lists the enabled hooks, as the server has copied them to the MoM.
func (h Home) Hooks() Records {
	entries, _ := os.ReadDir(h.Priv("hooks"))
	var enabled Records
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), ".HK"); ok {
			r := Record{name, ParseSettings(ReadText(h.Priv("hooks", entry.Name())))}
			if r.Values["enabled"] != "false" && r.Values["event"] != "" { // defaults are left out
				enabled = append(enabled, r)
			}
		}
	}
	return enabled
}

// Alarm is how long a hook may run.
func (r Record) Alarm() time.Duration {
	return cmp.Or(time.Duration(Number(r.Values["alarm"]))*time.Second, DefaultAlarm)
}

// HookOn names a hook other than ours that runs on an event, or nothing.
func (rs Records) HookOn(event string) string {
	for _, r := range rs {
		if r.Name != HookName && r.Values["enabled"] != "false" && slices.Contains(Items(r.Values["event"]), event) {
			return r.Name
		}
	}
	return ""
}

// AlarmKeyword, in a MoM's configuration, limits the time of a prologue or an epilogue.
const AlarmKeyword = "$prologalarm"

// The alarms where none is set.
const (
	DefaultAlarm = 30 * time.Second
	TorqueAlarm  = 300 * time.Second
)

// The hook tells qwrap where to ask for a requeue, and which run of the job this is.
const (
	RequeueVariable = "GPULEASE_PBS_REQUEUE"
	RunVariable     = "GPULEASE_PBS_RUN"
)

// RequeueFile lies in the MoM's spool, where anyone may write. Its time is the earliest restart.
func (h Home) RequeueFile(id string) string { return h.Path("spool", id+".requeue") }

// HookName is the name of our MoM hook.
const HookName = "gpulease"

// VnodeFile holds the vnodes that set-up defines.
func (h Home) VnodeFile() string { return h.Priv("config.d", "gpulease") }

// NotesFile holds what the sensor leaves for the hooks.
func (h Home) NotesFile() string { return h.Own("notes.json") }
