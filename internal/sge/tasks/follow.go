package tasks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/job"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// role is what this host is to a job.
type role int

const (
	undecided role = iota
	absent         // the directory is there, but the execd has no such job: KEEP_ACTIVE has left it
	serial         // the prolog does all
	master         // the prolog leases; tasks still need an answer
	guest          // another host of a parallel job: the sensor leases
)

// configWait is well above the time that an execd takes to start a job that it has accepted.
const configWait = 5 * time.Second

// follower is a job's part on this host, as the sensor follows it.
type follower struct {
	job.Spool
	found   time.Time
	role    role
	record  *jobfile.Job // nil if its format is unknown
	booking client.Booking
	witness string // the file that shows the job to be here
	run     string
	line    client.HookLine
	lease   *ledger.Lease
	failing time.Time // since when the lease cannot be had
	// unmanaged is set for a job in a queue without our hooks.
	unmanaged bool
}

// checkPresence starts afresh once the job has left the host, though its directory may stay.
func (s *follower) checkPresence(ctx context.Context) {
	switch s.role {
	case undecided, serial:
		return
	case absent:
		if !exists(jobfile.Path(s.Execd(), s.Job, s.Task)) {
			return
		}
	case master, guest:
		if exists(s.witness) && s.storedRun() == s.run { // a rerun may come between two looks
			return
		}
	}
	s.release(ctx)
	*s = follower{Spool: s.Spool, found: time.Now()}
}

func exists(path string) bool { return ledger.Witness{File: path}.Alive(time.Now()) }

// release does what the epilog does on the job's first host.
func (s *follower) release(ctx context.Context) {
	if s.role != guest {
		return
	}
	h, err := job.OpenHook(s.Execd())
	if err == nil {
		err = h.Release(ctx, s.ID(), s.run)
	}
	if err != nil {
		syslog.Warn(fmt.Sprintf("job %s: %v", s.ID(), err))
	}
}

// findRole settles the role without the qmaster.
func (s *follower) findRole(hasTasks bool) {
	if s.role != undecided && s.role != absent {
		return
	}
	role := guest
	j, err := jobfile.Read(s.Execd(), s.Job, s.Task)
	_, noConfig := os.Stat(filepath.Join(s.Dir, "config")) // only the master host gets one there
	noFile, early := errors.Is(err, fs.ErrNotExist), time.Since(s.found) < configWait
	switch {
	case noFile && !hasTasks:
		if !early {
			s.role = absent
		}
		return
	case err == nil && !j.Parallel:
		s.role = serial
		return
	case err == nil && j.Master || err != nil && noConfig == nil:
		role = master
	case err != nil && !hasTasks && early:
		return
	}
	if err == nil {
		s.record = &j
	}
	s.witness = jobfile.Path(s.Execd(), s.Job, s.Task)
	if noFile {
		s.witness = s.Dir
	}
	s.run = s.storedRun()
	if s.run == "" {
		s.run = strconv.FormatInt(time.Now().UnixMilli(), 10)
		if job.WriteTo(s.Dir, runFile, s.run) != nil {
			return
		}
	}
	s.role = role
}

// storedRun names this run of the job. It lies in the job's directory, so that a sensor that
// is restarted finds its lease again, and a rerun does not.
func (s *follower) storedRun() string {
	data, _ := files.Read(filepath.Join(s.Dir, runFile), 64)
	return string(data)
}

// findLease finds or takes the lease.
func (s *follower) findLease(ctx context.Context, h hook.Hook) error {
	if s.unmanaged || s.lease != nil && s.role == guest {
		return nil
	}
	findClient := func() (client.Client, error) { return client.Find(os.Environ()) }
	b, prolog, method, err := s.read(ctx, h, findClient)
	if err != nil {
		return fmt.Errorf("the job's request cannot be read: %w", err)
	}
	line, ours := client.ParseHookLine(prolog)
	s.line, s.booking = line, b
	if !ours && !client.IsOurs(method, client.Starter) {
		s.unmanaged = true
		return nil
	}
	stored, err := h.ReadLedger(ctx)
	if err != nil {
		return err
	}
	if l := stored.Find(s.ID(), ""); l != nil && s.role == master && !l.Over(time.Now()) {
		s.lease = l // the prolog's
		return nil
	}
	request, err := job.DescribeJob(b, h, s.Spool, s.run, func() (client.Charge, error) {
		return job.CurrentDefault(ctx, s.Execd(), s.line, h.Config.Resource, findClient)
	})
	if err != nil {
		return err
	}
	request.Witness = ledger.Witness{File: s.witness}
	l, err := h.Acquire(ctx, request)
	if err == nil {
		s.lease = &l
	}
	return err
}

// read returns the booking, and the prolog and starter_method of the job's queue on this host.
func (s *follower) read(ctx context.Context, h hook.Hook,
	findClient func() (client.Client, error)) (b client.Booking, prolog, method string, err error) {
	if s.record != nil {
		return client.Booking(*s.record), s.record.Queues[0].Prolog, s.record.Queues[0].Starter, nil
	}
	c, err := findClient()
	if err != nil {
		return b, "", "", err
	}
	host := cmp.Or(os.Getenv("HOST"), h.Store.Host)
	b, err = job.AskBooking(ctx, c, s.Spool, host)
	if err != nil {
		return b, "", "", err
	}
	queue, err := c.Show(ctx, "-sq", b.Queues[0].Name)
	return b, queue.Get("prolog"), queue.Get("starter_method"), err
}
