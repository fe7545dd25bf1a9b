package sge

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
	"github.com/gpulease/gpulease/internal/lease"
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

// share is a job's part on this host, as the sensor follows it.
type share struct {
	spool
	born    time.Time
	role    role
	record  *jobfile.Job // nil if its format is unknown
	run     string
	line    hookLine
	lease   *lease.Lease
	failing time.Time // since when the lease cannot be had
	// unmanaged is set for a job in a queue without our hooks.
	unmanaged bool
}

// identify settles the role without the qmaster.
func (s *share) identify(hasTasks bool) {
	if s.born = cmp.Or(s.born, time.Now()); s.role == serial {
		return
	}
	if s.role != undecided && s.storedRun() != s.run {
		*s = share{spool: s.spool, born: time.Now()} // a rerun has taken the directory's place between two looks
	}
	if s.role != undecided {
		return
	}
	role := guest
	job, err := jobfile.Read(s.execd(), s.job, s.task)
	_, noConfig := os.Stat(filepath.Join(s.dir, "config")) // only the master host gets one there
	switch {
	case err == nil && !job.Parallel:
		s.role = serial
		return
	case err == nil && job.Master || err != nil && noConfig == nil:
		role = master
	case err != nil && !hasTasks && time.Since(s.born) < configWait:
		return
	}
	if err == nil {
		s.record = &job
	}
	if s.run = s.storedRun(); s.run == "" {
		if s.run = strconv.FormatInt(time.Now().UnixMilli(), 10); writeTo(s.dir, runFile, s.run) != nil {
			return
		}
	}
	s.role = role
}

// storedRun names this run of the job. It lies in the job's directory, so that a sensor that
// is restarted finds its lease again, and a rerun does not.
func (s *share) storedRun() string {
	data, _ := files.Read(filepath.Join(s.dir, runFile), 64)
	return string(data)
}

// obtain finds or takes the lease. broken is the configuration's error, if any.
func (s *share) obtain(ctx context.Context, h hook.Hook, broken error) error {
	if s.unmanaged || s.lease != nil && s.role == guest {
		return nil
	}
	client := func() (Client, error) { return FindClient(os.Environ()) }
	b, prolog, method, err := s.read(ctx, h, client)
	if err != nil {
		return fmt.Errorf("the job's request cannot be read: %w", err)
	}
	var ours bool
	if s.line, ours = parseSetting(prolog); !ours && !isOurs(method, starter) {
		s.unmanaged = true
		return nil
	}
	ledger, err := h.Store.Read()
	if err != nil {
		return err
	}
	if l := ledger.Find(s.id(), ""); l != nil && s.role == master && !l.Over(time.Now()) {
		s.lease = l // the prolog's
		return nil
	}
	job, err := b.job(h, s.spool, s.run, func() (charge, error) {
		return currentDefault(ctx, s.execd(), s.line, h.Config.Resource, client)
	})
	if err != nil || job.Request.Count > 0 && broken != nil {
		return cmp.Or(err, broken)
	}
	job.Witness = lease.Witness{File: s.dir}
	l, err := h.Acquire(ctx, job)
	if err == nil {
		s.lease = &l
	}
	return err
}

// read returns the booking, and the prolog and starter_method of the job's queue on this host.
func (s *share) read(ctx context.Context, h hook.Hook, client func() (Client, error)) (b booking, prolog, method string, err error) {
	if s.record != nil {
		return bookingOf(*s.record), s.record.Grants[0].Prolog, s.record.Grants[0].Starter, nil
	}
	c, err := client()
	if err != nil {
		return b, "", "", err
	}
	host := cmp.Or(os.Getenv("HOST"), h.Store.Host)
	if b, err = askBooking(ctx, c, s.spool, string(h.Config.Resource), host); err != nil {
		return b, "", "", err
	}
	queue, err := c.show(ctx, "-sq", slices.Min(slices.Collect(maps.Keys(b.slots)))+"@"+host)
	return b, queue.get("prolog"), queue.get("starter_method"), err
}
