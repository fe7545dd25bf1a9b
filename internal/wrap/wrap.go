package wrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Wrapper is one run of qwrap.
type Wrapper struct {
	*node.Node
	Options
	Schedulers []Scheduler
	Environ    []string
	Log        *Log
	Out        io.Writer

	health config.Health // what --check runs
	// detached is set in the background process of --detach.
	detached *detached
}

// Grant is what a command is to run with. It lasts while its gates are open.
type Grant struct {
	Devices    []gpu.Device
	Assignment ledger.Assignment
	// Gates has the claim's own first. Closed in this order, it never outlasts those of the GPUs.
	Gates []*os.File

	cards   []gpu.Device // the probe that it rests on
	claim   claim.Claim
	arrived time.Time
	limit   time.Duration // 0 for none
	within  []string      // the allocations that it lies in
	// upcoming holds, by identity, the reservations that the command would run into.
	upcoming map[string]*ledger.Reservation
	shared   bool // a device has another user too
	named    bool // the job's name says that it has these devices
}

// Run gives the command its GPUs and becomes it. It returns only if the command was not
// run, or had to be run as a child.
func (w Wrapper) Run(ctx context.Context) error {
	if w.Shell {
		w.Command = []string{cmp.Or(w.getenv("SHELL"), "/bin/sh")}
	}
	// What would fail after a day in line fails now.
	if path, found := proc.Lookup(w.Variables, "PATH"); found {
		_ = os.Setenv("PATH", path)
	}
	path, err := findCommand(w.Command[0])
	if err != nil {
		return err
	}
	for _, name := range ledger.FilterNames(w.Vendor().Filters) {
		if visible, found := proc.Lookup(w.Variables, name); found && !strings.Contains(visible, "{") {
			w.Environ = ledger.Variables{Set: []string{name + "=" + visible}}.Apply(w.Environ)
		}
	}
	if w.Check {
		w.health, err = w.findCheck()
		if err != nil {
			return err
		}
	}
	if w.Detach && w.detached == nil {
		return w.detach()
	}
	w.warnOfTraps(ctx, path)
	if w.PerRank {
		return w.runRank(path)
	}
	if j := w.job(); j != nil {
		if err := j.left(); err != nil {
			return err
		}
	}
	take := w.Claim
	if w.CPU {
		take = w.claimNone
	}
	grant, err := take(ctx)
	if err != nil {
		return err
	}
	w.detached.start(grant)
	return w.launch(ctx, path, grant)
}

// Claim takes GPUs. When too few are free it does what Busy says.
func (w Wrapper) Claim(ctx context.Context) (grant Grant, err error) {
	s := &search{Wrapper: w, job: w.job(), failed: map[string]string{}, user: proc.Self(), uids: map[string]int{}}
	s.line = &claim.Line{Waiter: claim.Waiter{Ticket: w.detached.ticket(), UID: s.user.UID}, Details: claim.Details{Note: w.Note}}
	defer s.line.Leave()
	if err := s.findPool(ctx); err != nil {
		return Grant{}, err
	}
	if s.job != nil { // so that others do not take the job's name for a claim
		gate, err := w.Gates.Bind(claim.NewClaim(s.job.ID).Gate())
		if err != nil {
			return Grant{}, err
		}
		defer gate.Close()
		claim.Serve(gate, claim.Answers{})
	}
	grant, err = s.obtain(ctx)
	if err != nil {
		return Grant{}, err
	}
	err = w.post(&grant, s.job.id())
	if err == nil && s.job != nil && s.pool.whole() {
		err = s.start(ctx, &grant)
	}
	if err != nil {
		claim.CloseAll(grant.Gates)
		return Grant{}, err
	}
	grant.Assignment.Alias, grant.arrived, grant.limit = s.job.alias(), s.line.Waiter.Ticket.Time(), s.limit
	s.announce(grant)
	return grant, nil
}

// claimNone is for work that needs no GPU. Its claim names no job, so that it leaves
// standing what the job's name says.
func (w Wrapper) claimNone(context.Context) (Grant, error) {
	grant := Grant{Assignment: ledger.Assignment{Alias: w.job().alias(), Nice: cmp.Or(w.Config.Job.CPUNice.Value, worstNice)}}
	grant.limit, grant.Assignment.Filters = w.Time, w.Vendor().Filters
	err := w.post(&grant, "")
	return grant, err
}

// post binds the gate of a grant's claim. Its ticket is new, so that the claim's age is that of the grant.
func (w Wrapper) post(grant *Grant, job string) error {
	grant.claim = claim.NewClaim(job)
	gate, err := w.Gates.Bind(grant.claim.Gate())
	if err == nil {
		grant.Gates = slices.Insert(grant.Gates, 0, gate)
	}
	return err
}

// fillRequest fills in what the command line left open.
func (s *search) fillRequest(ctx context.Context, view node.View) (place.Request, error) {
	r := s.Request
	r.Only = nil
	for _, name := range s.Request.Only {
		full, err := view.FullName(name)
		if err != nil {
			return r, &Exit{StatusUsage, err}
		}
		r.Only = append(r.Only, full)
	}
	if s.job != nil && s.pool.whole() && len(r.Only) == 0 {
		if name, given := s.job.name(ctx); !given {
			r = applyName(r, view.NamedCards(name, s.Config))
			if len(r.Only) > 0 {
				s.note("the job's name, %s, asks for GPU %s", name, ledger.List(r.Only))
			}
		}
	}
	if r.ShareMiB > 0 {
		r.Count = 1
	}
	if r.Count == 0 && len(r.Only) == 0 && s.job != nil && s.job.Whole {
		r.Count = s.pool.size() // nothing else in the job could use the rest
	}
	r.Count = cmp.Or(r.Count, len(r.Only), 1)
	if !s.Picked && r.Count == 1 {
		r.Policy = place.MostMemory // for several GPUs, their links count for more
	}
	return r, nil
}

// announce is silent where a person typed the command and got what they asked for.
func (s *search) announce(grant Grant) {
	labels := "GPU " + grant.Assignment.Labels.String()
	if s.request.ShareMiB > 0 {
		labels = "a share of " + gpu.Size(s.request.ShareMiB) + " on " + labels
	}
	switch {
	case grant.shared:
		s.note("too few GPUs are free, so the command shares %s", labels)
	case s.Shell:
		s.note("this shell holds %s until it ends", labels)
	case s.job != nil && s.Request.Count == 0 && len(grant.Devices) < s.pool.size():
		s.note("the command has %s alone; -n %d gives it all of its allocation", labels, s.pool.size())
	case s.job != nil && s.pool.whole():
		s.note("job %s on %s has %s", s.job.ID, s.Store.Host, labels)
	case grant.Devices[0].Slice != nil && s.pool.whole() && len(s.request.Only) == 0 && s.request.Model == "":
		s.note("got %s, which is a %s; --whole waits for a whole card", labels, gpu.SliceNoun(grant.Devices[0].Name))
	case s.waited:
		s.note("got %s", labels)
	}
	if s.limit != s.Time {
		s.note("this host ends the command after %s", text.Age(s.limit))
	}
	for _, d := range grant.Devices {
		if r := grant.upcoming[d.ID()]; r != nil {
			s.warn("GPU %s is %s; end the command before that, or give it a shorter --time", d.Label(), r.Describe(time.Now()))
		}
	}
}

// Submit hands a script to whichever scheduler this host has.
func (w Wrapper) Submit(ctx context.Context, flags []string) error {
	self, err := os.Executable()
	if err != nil {
		return &Exit{StatusUsage, err}
	}
	s := Submission{Qwrap: self, Options: flags, Args: w.Command, Config: w.Config, Tell: func(line string) { w.note("%s", line) }}
	if !w.CPU && !w.Config.Qwrap.AllowUnbooked {
		s.Request = w.Request
		s.Request.Count = cmp.Or(s.Request.Count, len(s.Request.Only), 1)
	}
	for _, scheduler := range w.Schedulers {
		err := scheduler.Submit(ctx, s)
		if errors.Is(err, ErrAbsent) || errors.Is(err, errors.ErrUnsupported) {
			continue
		}
		if _, own := errors.AsType[*Exit](err); err != nil && !own {
			err = &Exit{StatusUsage, err}
		}
		return err
	}
	return exit(StatusUsage, "%w; read the scheduler's settings file first, or leave out submit to run the script here", ErrAbsent)
}

func (w Wrapper) getenv(name string) string { return proc.Getenv(w.Environ, name) }

// note tells of progress, and warn of what the user must know even with --quiet.
func (w Wrapper) note(format string, args ...any) {
	if !w.Quiet {
		w.warn(format, args...)
	}
}

func (w Wrapper) warn(format string, args ...any) {
	w.Log.Print(fmt.Sprintf(format, args...))
}
