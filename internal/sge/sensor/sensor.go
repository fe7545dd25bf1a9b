// Package sensor is Grid Engine's load sensor.
package sensor

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/sge/job"
	"github.com/gpulease/gpulease/internal/sge/tasks"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// answerTimeout is half of what the execd waits for a report.
const answerTimeout = 500 * time.Millisecond

var errStarting = errors.New("the sensor has not finished its first probe")

// sensor answers the execd from what its rounds found, and never waits for a round.
type sensor struct {
	tasks    tasks.Server
	latest   atomic.Pointer[reading]
	first    chan struct{} // closed after the first round
	asked    chan struct{} // wakes the rounds
	reported chan job.Report
	looking  atomic.Bool
	asking   atomic.Bool
	news     atomic.Pointer[qmasterNews]
	resource atomic.Pointer[hook.Notes] // what the qmaster last said of the resource
}

// Run speaks the load sensor protocol until the execd says quit. It runs in the execd's
// spool directory, where it also serves the tasks of parallel jobs.
func Run(ctx context.Context, in io.Reader, out *os.File) error {
	execd, err := os.Getwd()
	if err != nil {
		return err
	}
	if guard, err := guardOutput(out); err == nil {
		defer guard.Close()
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	s := &sensor{
		tasks: tasks.Server{Execd: execd}, first: make(chan struct{}),
		asked: make(chan struct{}, 1), reported: make(chan job.Report, 1),
	}
	go s.rounds(ctx)
	go s.tasks.Run(ctx)
	go s.noteReports(ctx)

	var last job.Report
	requests := bufio.NewScanner(in)
	for number := 0; requests.Scan() && strings.TrimSpace(requests.Text()) != "quit"; number++ {
		looked, g := proc.Uptime(), s.look()
		if _, err := out.WriteString(formatReport(hostName(), loadValues(g, number, time.Now()))); err != nil {
			return err
		}
		stocks, _ := g.view.Stocks()
		last = job.Report{Looked: looked, Before: last.Looked, Mixed: stocks.Mixed()}
		select {
		case s.reported <- last:
		default:
		}
		s.wake()
	}
	return requests.Err()
}

// wake asks for a round.
func (s *sensor) wake() {
	select {
	case s.asked <- struct{}{}:
	default:
	}
}

// noteReports tells the hooks of each report. It runs apart, since state_dir may hang.
func (s *sensor) noteReports(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case report := <-s.reported:
			if r := s.latest.Load(); r != nil && r.hook.Node != nil && len(r.view) > 0 {
				report.Save(r.hook.Store.StateDir)
			}
		}
	}
}

// hostName is this host as Grid Engine names it.
func hostName() string { return cmp.Or(os.Getenv("HOST"), install.Host()) }

// guardOutput keeps our standard output open for a moment after we die. An execd that meets
// the end of that pipe while it waits for an answer spins for ever; one that merely hears
// nothing gives up after a second, and starts a new sensor for its next report.
func guardOutput(out *os.File) (io.Closer, error) {
	watched, alive, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer watched.Close()
	guard := exec.Command("/bin/sh", "-c", "(read -r never <&3; exec sleep 5) &") // the shell itself ends at once
	guard.Env, guard.Stdout, guard.ExtraFiles = []string{"PATH=" + run.SystemPath}, out, []*os.File{watched}
	return alive, guard.Run()
}

// look reads a few small files. Even those could hang, so it has a deadline,
// and none starts behind a stuck one.
func (s *sensor) look() snapshot {
	select {
	case <-s.first:
	case <-time.After(answerTimeout):
	}
	r := cmp.Or(s.latest.Load(), &reading{resource: config.Default().Resource, problem: errStarting})
	if problem := r.unusable(time.Now()); problem != nil {
		return r.failed(problem)
	}
	if s.looking.CompareAndSwap(false, true) {
		done := make(chan snapshot, 1)
		go func() {
			g := r.failed(errors.New("the sensor has failed; see syslog"))
			syslog.Survive("a report", func() { g = r.current() })
			s.looking.Store(false)
			done <- g
		}()
		select {
		case g := <-done:
			return g
		case <-time.After(answerTimeout):
		}
	}
	return r.failed(errors.New("state_dir or data_dir does not answer"))
}
