package pbs

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// home is a MoM's PBS_HOME.
type home string

func (h home) path(parts ...string) string {
	return filepath.Join(append([]string{string(h)}, parts...)...)
}

func (h home) priv(parts ...string) string {
	return filepath.Join(h.path("mom_priv"), filepath.Join(parts...))
}

// jobFile is one of the MoM's files for a job: .JB, .TK or .SC.
func (h home) jobFile(id, suffix string) string { return h.priv("jobs", id+suffix) }

// own is a file in our directory, which holds the notes and the receipts.
func (h home) own(name string) string { return h.priv("gpulease", name) }

// hooks lists the enabled hooks, as the server has copied them to the MoM.
func (h home) hooks() records {
	entries, _ := os.ReadDir(h.priv("hooks"))
	var enabled records
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), ".HK"); ok {
			r := record{name, parseSettings(readText(h.priv("hooks", entry.Name())))}
			if r.values["enabled"] != "false" && r.values["event"] != "" { // defaults are left out
				enabled = append(enabled, r)
			}
		}
	}
	return enabled
}

// alarm is how long a hook may run.
func (r record) alarm() time.Duration {
	return cmp.Or(time.Duration(number(r.values["alarm"]))*time.Second, defaultAlarm)
}

// hookOn names a hook other than ours that runs on an event, or nothing.
func (rs records) hookOn(event string) string {
	for _, r := range rs {
		if r.name != hookName && r.values["enabled"] != "false" && slices.Contains(items(r.values["event"]), event) {
			return r.name
		}
	}
	return ""
}

const notesVersion = 1

// notes is what one periodic round leaves for the next, and for the hooks.
type notes struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Config  *string   `json:"config,omitempty"` // the last good one
	Problem string    `json:"problem,omitempty"`
}

func (h home) readNotes() notes {
	var n notes
	if json.Unmarshal([]byte(readText(h.own("notes.json"))), &n) != nil || n.Version != notesVersion {
		return notes{Version: notesVersion}
	}
	return n
}

// mom is this execution host, during one call of a hook or script.
type mom struct {
	hook.Hook
	home
	conf  Conf   // empty under TORQUE
	vnode string // the natural one
	names resources
	// good and broken are those of node.Lenient.
	good   *string
	broken error
}

func openMoM(conf Conf, h home) (*mom, error) {
	n, err := node.OpenLenient(func() *string { return h.readNotes().Config })
	if err != nil {
		return nil, err
	}
	m := &mom{
		Hook: hook.Hook{Node: n.Node}, home: h, conf: conf, vnode: cmp.Or(conf.NodeName, install.Host()),
		names: resources(n.Config.Resource), good: n.Good, broken: n.Broken,
	}
	m.Store.Receipts = h.own("*.lease")
	if err := files.MakeDir(h.own("")); err != nil {
		syslog.Warn(fmt.Sprintf("no GPU can be leased: %v", err))
	}
	return m, nil
}

// owner describes one run of a job. Its id and run are PBS's, and safe in a file name.
func (m *mom) owner(id, run, name, user string) (lease.Owner, error) {
	account, err := proc.FindAccount(user)
	return lease.Owner{Job: id, Run: run, Name: name, User: user, UID: account.UID, Receipt: m.own(id + "-" + run + ".lease")}, err
}

// isJobID accepts 12.server and 12[3].server.
func isJobID(id string) bool {
	return id != "" && id[0] >= '0' && id[0] <= '9' && len(id) < 240 && !strings.ContainsAny(id, "/ \t\r\n\x00")
}

func isSubjob(id string) bool { return strings.Contains(id, "[") }

func trailOf(p proc.Process) lease.Trail {
	return lease.Trail{Sessions: []int{p.Session}, Since: p.Start}
}

// lowerPriority applies [job] cpu_nice to a process that is about to become the job.
func lowerPriority(l lease.Lease, pid int) {
	// The system call returns 20 minus the nice value.
	if raw, err := syscall.Getpriority(syscall.PRIO_PROCESS, pid); err == nil && l.Assignment.Nice > max(20-raw, 0) {
		_ = syscall.Setpriority(syscall.PRIO_PROCESS, pid, l.Assignment.Nice)
	}
}

func number(s string) int {
	n, _ := strconv.Atoi(s)
	return n
}
