package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

type statusCmd struct {
	Cluster bool `help:"Show every host and the waiting GPU jobs, as the scheduler knows them."`
	JSON    bool `xor:"form" help:"Print JSON."`
	HTML    bool `xor:"form,watch" help:"Print a web page, as one file that needs no others."`
	Watch   bool `short:"w" xor:"watch" help:"Show it again every 2 seconds (10 with --cluster), until Ctrl-C."`
}

// table is a host's report or the cluster's.
type table interface {
	Print(w io.Writer, now time.Time, colour bool)
}

func (c *statusCmd) Run(a *app) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	terminal := isTerminal(a.stdout)
	noColour, _ := proc.Lookup(a.environ, "NO_COLOR")
	term, _ := proc.Lookup(a.environ, "TERM")
	colour := terminal && noColour == "" && term != "dumb"
	if !c.Watch {
		return c.show(a, a.stdout, n, colour)
	}
	pause := 2 * time.Second
	if c.Cluster {
		pause = 10 * time.Second
	}
	for ; ; time.Sleep(pause) {
		var screen bytes.Buffer
		if terminal && !c.JSON {
			screen.WriteString("\x1b[H\x1b[2J")
		}
		if err := c.show(a, &screen, n, colour); err != nil && c.JSON {
			fmt.Fprintln(a.stderr, "gpulease:", text.Plain(err.Error()))
		} else if err != nil {
			fmt.Fprintln(&screen, "gpulease:", text.Plain(err.Error()))
		}
		if _, err := screen.WriteTo(a.stdout); err != nil {
			return err
		}
	}
}

func (c *statusCmd) show(a *app, w io.Writer, n *node.Node, colour bool) error {
	t, err := c.look(a, n)
	if err != nil {
		return err
	}
	if c.HTML {
		return writePage(a, w, t)
	}
	if !c.JSON {
		t.Print(w, time.Now(), colour)
		return nil
	}
	encoder := json.NewEncoder(w)
	if !c.Watch { // a stream has one report a line
		encoder.SetIndent("", "  ")
	}
	return encoder.Encode(t)
}

func (c *statusCmd) look(a *app, n *node.Node) (table, error) {
	if !c.Cluster {
		p, probeErr := n.Probe(a.ctx, probe.Full)
		facts, err := n.Gather(p.GPUs)
		report := status.Describe(n, node.Judge(facts, n.Config), facts)
		report.NameWaiters(status.NewClaimants(n.Gates, facts.Gates))
		return report, cmp.Or(probeErr, err)
	}
	s := findScheduler(a, n.Config)
	if s == nil {
		return nil, errors.New("--cluster needs the commands of Grid Engine or PBS; put them on PATH")
	}
	return s.cluster()
}

func isTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	if !ok {
		return false
	}
	_, err := unix.IoctlGetTermios(int(f.Fd()), unix.TCGETS)
	return err == nil
}
