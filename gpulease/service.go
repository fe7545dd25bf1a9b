package main

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const reasonLimit = 1000

type drainCmd struct {
	GPUs   []string `arg:"" name:"gpu" help:"An index, a UUID or a bus id."`
	Reason string   `default:"by an administrator" help:"Why, for status to show. Up to 1,000 characters."`
}

func (c *drainCmd) Run(a *app) error {
	if len([]rune(c.Reason)) > reasonLimit {
		return fmt.Errorf("the reason is longer than %d characters; shorten it", reasonLimit)
	}
	return service(a, c.GPUs, func(n *node.Node, view, named node.View) error { return n.Drain(a.ctx, view, named, c.Reason) })
}

type resumeCmd struct {
	GPUs []string `arg:"" name:"gpu" help:"An index, a UUID or a bus id."`
}

func (c *resumeCmd) Run(a *app) error {
	return service(a, c.GPUs, func(n *node.Node, view, named node.View) error { return n.Resume(a.ctx, view, named) })
}

// service changes the named devices, then prints how each stands.
func service(a *app, names []string, change func(n *node.Node, view, named node.View) error) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	view, err := n.Look(a.ctx, probe.Occupancy)
	if err != nil {
		return err
	}
	devices, err := view.NamedBy(names)
	if err != nil {
		return err
	}
	if err := change(n, view, devices); err != nil {
		return needsRoot(err)
	}
	view, err = n.Look(a.ctx, probe.Occupancy)
	if err != nil {
		return err
	}
	for _, d := range devices {
		state := "forgotten, since it is no longer in this host"
		if now, err := view.Named(d.ID()); err == nil {
			state = strings.TrimSuffix(string(now[0].State)+": "+now[0].Reason, ": ")
		}
		fmt.Fprintf(a.stdout, "GPU %s is %s\n", d.Label(), text.Plain(state))
	}
	return nil
}

func needsRoot(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run this as root", err)
	}
	return err
}
