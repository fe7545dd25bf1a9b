// Package mom is a PBS execution host, as the hook, the classic scripts and the sensor all see it.
package mom

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// Host is this execution host, during one call of a hook or script.
type Host struct {
	hook.Hook
	client.Home
	Conf  client.Conf
	Vnode string // the natural one
	Names place.Resources
}

// Open describes the host of a MoM.
func Open(conf client.Conf) (*Host, error) {
	home := conf.MoMHome
	h, err := hook.Open(home.NotesFile(), home.Own("*.lease"))
	if err != nil {
		return nil, err
	}
	if err := files.MakeDir(home.Own("")); err != nil {
		syslog.Warn(fmt.Sprintf("no GPU can be leased: %v", err))
	}
	return &Host{Hook: h, Home: home, Conf: conf, Vnode: conf.Node(), Names: place.Resources(h.Config.Resource)}, nil
}

// Owner describes one run of a job. Its id and run are PBS's, and safe in a file name.
func (m *Host) Owner(id, run, name, user string) (ledger.Owner, error) {
	account, err := proc.FindAccount(user)
	return ledger.Owner{Job: id, Run: run, Name: name, User: user, UID: account.UID, Receipt: m.Own(id + "-" + run + ".lease")}, err
}

// View judges the host's GPUs as they are now, and changes nothing.
func (m *Host) View(ctx context.Context) (node.View, node.Facts, error) {
	p, probeErr := m.Probe(ctx, probe.Occupancy)
	facts, err := m.Gather(p.GPUs)
	return node.Judge(facts, m.Config), facts, cmp.Or(probeErr, err)
}

// IsShortage reports whether a job is refused because too few GPUs are free.
func IsShortage(err error) bool {
	_, found := errors.AsType[*place.Refusal](err)
	return found
}

// RetryDelay keeps a job that is refused again and again from spinning.
const RetryDelay = 30 * time.Second

// AwaitGPUs follows a refusal. It tries again until a time, or shortly before the MoM's alarm, as long as GPUs are short.
func (m *Host) AwaitGPUs(ctx context.Context, job hook.Job, refusal error, until time.Time) (l ledger.Lease, err error) {
	const firstPause, longestPause = time.Second, 16 * time.Second
	if deadline, _ := ctx.Deadline(); deadline.Add(-AlarmMargin).Before(until) {
		until = deadline.Add(-AlarmMargin)
	}
	err = refusal
	for pause := firstPause; IsShortage(err) && time.Now().Before(until); pause = min(2*pause, longestPause) {
		time.Sleep(min(pause, time.Until(until)))
		l, err = m.Acquire(ctx, job)
	}
	return l, err
}

// MarksOf tells the processes of a task by its first.
func MarksOf(p proc.Process) ledger.Marks {
	return ledger.Marks{Sessions: []int{p.Session}, Since: p.Start}
}

// AlarmMargin is left for answering before PBS kills a hook or script.
const AlarmMargin = 3 * time.Second

// Attempts is how often the server has tried to start a job. It holds the job after 21 tries,
// which take five seconds. Our refusals are taken off RunCount, but not off RunVersion.
type Attempts struct{ RunCount, RunVersion int }

// SafeRunCount is far from the count at which the server holds a job.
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
