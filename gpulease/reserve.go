package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

type reserveCmd struct {
	GPUs   []string `arg:"" optional:"" name:"gpu" help:"An index, a UUID or a bus id."`
	For    string   `placeholder:"USER" help:"The user, or @GROUP. The default is yourself."`
	From   string   `placeholder:"WHEN" help:"The start: 2h, 18:00 or '2027-01-31 18:00'. The default is now."`
	Until  string   `placeholder:"WHEN" help:"The end. A length such as 8h counts from the start."`
	Note   string   `placeholder:"TEXT" help:"What the GPUs are for."`
	List   bool     `xor:"task" help:"List the reservations."`
	Cancel string   `xor:"task" placeholder:"ID" help:"Cancel a reservation."`
}

func (c *reserveCmd) Validate() error {
	makes := len(c.GPUs) > 0 || c.For+c.From+c.Until+c.Note != ""
	switch {
	case makes && (c.List || c.Cancel != ""):
		return errors.New("--list and --cancel take nothing else")
	case makes && (len(c.GPUs) == 0 || c.Until == ""):
		return errors.New("a reservation needs GPUs and an end, as in: gpulease reserve 0 1 --for alice --until 18:00")
	case len([]rune(c.Note)) > claim.NoteLimit:
		return fmt.Errorf("--note is longer than %d characters; shorten it", claim.NoteLimit)
	}
	return nil
}

func (c *reserveCmd) Run(a *app) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	p, probeErr := n.Probe(a.ctx, probe.Occupancy)
	facts, err := n.Gather(p.GPUs)
	if err := cmp.Or(probeErr, err); err != nil {
		return err
	}
	all := facts.Reservations(n.Config.Reserve)
	switch {
	case len(c.GPUs) > 0:
		return c.reserve(a, n, facts)
	case c.Cancel != "":
		if err := n.CancelReservation(a.ctx, facts, c.Cancel); err != nil {
			return err
		}
		fmt.Fprintf(a.stdout, "reservation %s is cancelled\n", text.Plain(c.Cancel))
	case len(all) == 0:
		fmt.Fprintln(a.stdout, n.Store.Host, "has no reservations")
	default:
		status.PrintReservations(a.stdout, status.NewReservations(all, facts.Units()), facts.Now)
	}
	return nil
}

func (c *reserveCmd) reserve(a *app, n *node.Node, facts node.Facts) error {
	named, err := node.Judge(facts, n.Config).NamedBy(c.GPUs)
	if err != nil {
		return err
	}
	r := ledger.Reservation{Note: c.Note}
	if err := cmp.Or(c.readOwner(&r), c.readTimes(&r, facts.Now)); err != nil {
		return err
	}
	for _, u := range named {
		r.Units = append(r.Units, ledger.Unit{ID: u.ID(), Card: u.Card})
	}
	id, err := n.Reserve(a.ctx, facts.Cards, r)
	if err != nil {
		return needsRoot(err)
	}
	what := fmt.Sprintf("GPU %s is %s, as reservation %s", ledger.List(gpu.Labels(named.Devices())), r.Describe(facts.Now), id)
	syslog.Info(what)
	fmt.Fprintln(a.stdout, text.Plain(what))
	for _, g := range status.Describe(n, named, facts).GPUs {
		for _, h := range g.Holders {
			if h.User != r.For && h.PID+len(h.Job) > 0 && (h.Until.IsZero() || h.Until.After(r.From)) {
				fmt.Fprintln(a.stdout, text.Plain(fmt.Sprintf("GPU %s is held by %s, who is not ended for it; see gpulease status", g.Label, h.User)))
			}
		}
	}
	return nil
}

// readOwner takes a name that no user has for a group's, and a number that nobody has for a uid.
func (c *reserveCmd) readOwner(r *ledger.Reservation) error {
	name, isGroup := strings.CutPrefix(cmp.Or(c.For, strconv.Itoa(os.Geteuid())), "@")
	if account, err := proc.FindAccount(name); err == nil && !isGroup {
		r.For, r.UID = account.Name, &account.UID
		return nil
	}
	if uid, err := strconv.ParseUint(name, 10, 31); err == nil && !isGroup {
		r.For, r.UID = name, new(int(uid))
		return nil
	}
	group, gid, err := proc.FindGroup(name)
	if err != nil {
		return fmt.Errorf("--for: there is no user or group %q on this host; check its spelling", name)
	}
	r.For, r.GID = "@"+group, &gid
	return nil
}

func (c *reserveCmd) readTimes(r *ledger.Reservation, now time.Time) (err error) {
	r.From, err = config.ParseFuture(cmp.Or(c.From, "now"), now)
	if err != nil {
		return fmt.Errorf("--from: %w", err)
	}
	if r.From.Before(now) {
		r.From = now
	}
	r.Until, err = config.ParseFuture(c.Until, r.From)
	if err != nil {
		return fmt.Errorf("--until: %w", err)
	}
	if !r.Until.After(r.From) {
		return fmt.Errorf("--until %s is not after the start, %s; name a later time", c.Until, r.From.Format(time.DateTime))
	}
	return nil
}
