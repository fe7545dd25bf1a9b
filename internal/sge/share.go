package sge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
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

// identify settles the role without the qmaster. It starts afresh when a rerun of the job
// has taken the directory's place between two looks.
func (s *share) identify(hasTasks bool) {
	s.born = cmp.Or(s.born, time.Now())
	if s.role == serial {
		return
	}
	job, err := jobfile.Read(s.execd(), s.job, s.task)
	if err == nil {
		if run := strconv.FormatInt(job.Started.Unix(), 10); run != s.run {
			*s = share{spool: s.spool, born: s.born, role: guest, record: &job, run: run}
			if !job.Parallel {
				s.role = serial
			} else if job.Grants[0].Local {
				s.role = master
			}
		}
		return
	}
	if s.role != undecided {
		return
	}
	// Only the master host gets a "config" in the job's own directory.
	if _, err := os.Stat(filepath.Join(s.dir, "config")); !errors.Is(err, fs.ErrNotExist) {
		s.role = master
	} else if hasTasks || time.Since(s.born) > configWait {
		s.role = guest
	}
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
	// The prolog's lease, or our own from before the sensor was restarted.
	if l := ledger.Find(s.id(), ""); l != nil && !l.Over(time.Now()) && (s.role == master || s.record == nil || l.Run == s.run) {
		s.lease, s.run = l, cmp.Or(s.run, l.Run)
		return nil
	}
	job, err := b.job(h, s.spool, func() (charge, error) {
		return currentDefault(ctx, s.execd(), s.line, h.Config.Resource, client)
	})
	if err != nil || job.Request.Count > 0 && broken != nil {
		return cmp.Or(err, broken)
	}
	s.run = cmp.Or(s.run, strconv.FormatInt(s.born.Unix(), 10))
	job.Run, job.Witness = s.run, lease.Witness{File: s.dir}
	l, err := h.Acquire(ctx, job)
	if err == nil {
		s.lease = &l
	}
	return err
}

// read returns the booking, and the prolog and starter_method of the job's queue on this host.
func (s *share) read(ctx context.Context, h hook.Hook, client func() (Client, error)) (b booking, prolog, method string, err error) {
	if s.record != nil {
		if i := slices.IndexFunc(s.record.Grants, func(g jobfile.Grant) bool { return g.Local }); i >= 0 {
			return bookingOf(*s.record), s.record.Grants[i].Prolog, s.record.Grants[i].Starter, nil
		}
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
