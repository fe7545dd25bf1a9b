// Package mom is a PBS execution host, as the hook, the classic scripts and the sensor all see it.
package mom

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// Host is this execution host, during one call of a hook or script.
type Host struct {
	hook.Hook
	client.Home
	Conf  client.Conf // empty under TORQUE
	Vnode string      // the natural one
	Names client.Resources
}

// Open describes the host of a MoM.
func Open(conf client.Conf, home client.Home) (*Host, error) {
	h, err := hook.Open(home.NotesFile(), home.Own("*.lease"))
	if err != nil {
		return nil, err
	}
	if err := files.MakeDir(home.Own("")); err != nil {
		syslog.Warn(fmt.Sprintf("no GPU can be leased: %v", err))
	}
	return &Host{Hook: h, Home: home, Conf: conf, Vnode: cmp.Or(conf.NodeName, install.Host()), Names: client.Resources(h.Config.Resource)}, nil
}

// Owner describes one run of a job. Its id and run are PBS's, and safe in a file name.
func (m *Host) Owner(id, run, name, user string) (ledger.Owner, error) {
	account, err := proc.FindAccount(user)
	return ledger.Owner{Job: id, Run: run, Name: name, User: user, UID: account.UID, Receipt: m.Own(id + "-" + run + ".lease")}, err
}

// MarksOf tells the processes of a task by its first.
func MarksOf(p proc.Process) ledger.Marks {
	return ledger.Marks{Sessions: []int{p.Session}, Since: p.Start}
}

// AlarmMargin is left for answering before PBS kills a hook or script.
const AlarmMargin = 3 * time.Second

// Attempts is how often the server has tried to start a job. It holds the job after 21 tries,
// which take five seconds. Our refusals are taken off runCount, but not off runVersion.
type Attempts struct{ RunCount, RunVersion int }

const SafeRunCount = 10

// RunCountWithoutThis is the run_count without this try. It also stays clear of the limit.
func (a Attempts) RunCountWithoutThis() int { return min(max(a.RunCount-1, 0), SafeRunCount) }

// Repeated reports that the job came back although the host lowered its count, as when it needs two
// large cards and only one is free. A server without run_version cannot tell.
func (a Attempts) Repeated() bool {
	return a.RunVersion == 0 || a.RunVersion-a.RunCount >= 2 || a.RunCount > SafeRunCount
}

// ErrRequest is wrapped by a refusal that is the job's fault, and not the host's.
var ErrRequest = errors.New("its request cannot be met")
