package tasks

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/job"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/files"
)

// role is what this host is to a job.
type role int

const (
	undecided role = iota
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
	run     string
	line    client.HookLine
	lease   *ledger.Lease
	failing time.Time // since when the lease cannot be had
	// unmanaged is set for a job in a queue without our hooks.
	unmanaged bool
}

// findRole settles the role without the qmaster.
func (s *follower) findRole(hasTasks bool) {
	if s.role == serial {
		return
	}
	if s.role != undecided && s.storedRun() != s.run {
		*s = follower{Spool: s.Spool, found: time.Now()} // a rerun has taken the directory's place between two looks
	}
	if s.role != undecided {
		return
	}
	role := guest
	j, err := jobfile.Read(s.Execd(), s.Job, s.Task)
	_, noConfig := os.Stat(filepath.Join(s.Dir, "config")) // only the master host gets one there
	switch {
	case err == nil && !j.Parallel:
		s.role = serial
		return
	case err == nil && j.Master || err != nil && noConfig == nil:
		role = master
	case err != nil && !hasTasks && time.Since(s.found) < configWait:
		return
	}
	if err == nil {
		s.record = &j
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
	s.line = line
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
	request.Witness = ledger.Witness{File: s.Dir}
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
		return job.BookingOf(*s.record), s.record.Grants[0].Prolog, s.record.Grants[0].Starter, nil
	}
	c, err := findClient()
	if err != nil {
		return b, "", "", err
	}
	host := cmp.Or(os.Getenv("HOST"), h.Store.Host)
	if b, err = job.AskBooking(ctx, c, s.Spool, string(h.Config.Resource), host); err != nil {
		return b, "", "", err
	}
	queue, err := c.Show(ctx, "-sq", slices.Min(slices.Collect(maps.Keys(b.Slots)))+"@"+host)
	return b, queue.Get("prolog"), queue.Get("starter_method"), err
}
