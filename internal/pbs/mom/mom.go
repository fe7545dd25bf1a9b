// Package mom is a PBS execution host, as the hook, the classic scripts and the sensor all see it.
package mom

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const notesVersion = 1

// Notes is what one periodic round leaves for the next, and for the hooks.
type Notes struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Config  *string   `json:"config,omitempty"` // the last good one
	Problem string    `json:"problem,omitempty"`
}

func ReadNotes(h client.Home) Notes {
	var n Notes
	if json.Unmarshal([]byte(client.ReadText(h.Own("notes.json"))), &n) != nil || n.Version != notesVersion {
		return Notes{Version: notesVersion}
	}
	return n
}

// Host is this execution host, during one call of a hook or script.
type Host struct {
	hook.Hook
	client.Home
	Conf  client.Conf // empty under TORQUE
	Vnode string      // the natural one
	Names client.Resources
	// Good and broken are those of node.Lenient.
	Good   *string
	Broken error
}

func Open(conf client.Conf, h client.Home) (*Host, error) {
	n, err := node.OpenLenient(func() *string { return ReadNotes(h).Config })
	if err != nil {
		return nil, err
	}
	m := &Host{
		Hook: hook.Hook{Node: n.Node}, Home: h, Conf: conf, Vnode: cmp.Or(conf.NodeName, install.Host()),
		Names: client.Resources(n.Config.Resource), Good: n.Good, Broken: n.Broken,
	}
	m.Store.Receipts = h.Own("*.lease")
	if err := files.MakeDir(h.Own("")); err != nil {
		syslog.Warn(fmt.Sprintf("no GPU can be leased: %v", err))
	}
	return m, nil
}

// Owner describes one run of a job. Its id and run are PBS's, and safe in a file name.
func (m *Host) Owner(id, run, name, user string) (ledger.Owner, error) {
	account, err := proc.FindAccount(user)
	return ledger.Owner{Job: id, Run: run, Name: name, User: user, UID: account.UID, Receipt: m.Own(id + "-" + run + ".lease")}, err
}

func MarksOf(p proc.Process) ledger.Marks {
	return ledger.Marks{Sessions: []int{p.Session}, Since: p.Start}
}

// LowerPriority applies [job] cpu_nice to a process that is about to become the job.
func LowerPriority(l ledger.Lease, pid int) {
	// The system call returns 20 minus the nice value.
	if raw, err := syscall.Getpriority(syscall.PRIO_PROCESS, pid); err == nil && l.Assignment.Nice > max(20-raw, 0) {
		_ = syscall.Setpriority(syscall.PRIO_PROCESS, pid, l.Assignment.Nice)
	}
}

// AlarmMargin is left for answering before PBS kills a hook or script.
const AlarmMargin = 3 * time.Second

// Attempts is how often the server has tried to start a job. It holds the job after 21 tries,
// which take five seconds. Our refusals are taken off runCount, but not off runVersion.
type Attempts struct{ RunCount, RunVersion int }

const SafeRunCount = 10

// RunCountWithoutThis is the run_count without this try. It also stays clear of the limit.
func (a Attempts) RunCountWithoutThis() int { return min(max(a.RunCount-1, 0), SafeRunCount) }

// Repeated reports that telling the truth has not kept the job away, as when it needs two
// large cards and only one is free. A server without run_version cannot tell.
func (a Attempts) Repeated() bool {
	return a.RunVersion == 0 || a.RunVersion-a.RunCount >= 2 || a.RunCount > SafeRunCount
}

// ErrRequest is wrapped by a refusal that is the job's fault, and not the host's.
var ErrRequest = errors.New("its request cannot be met")
