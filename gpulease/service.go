package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/remote"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const reasonLimit = 1000

type drainCmd struct {
	GPUs   []string `arg:"" name:"gpu" help:"An index, a UUID or a bus id."`
	Reason string   `default:"by an administrator" help:"Why, for status to show. Up to 1,000 characters."`
	Host   string   `placeholder:"HOST" help:"Do it on that execution host, through the scheduler. For managers."`
}

func (c *drainCmd) Run(a *app) error {
	if len([]rune(c.Reason)) > reasonLimit {
		return fmt.Errorf("the reason is longer than %d characters; shorten it", reasonLimit)
	}
	if isOtherHost(c.Host) {
		return sendOrder(a, c.Host, c.GPUs, node.Order{Reason: c.Reason})
	}
	return service(a, c.GPUs, func(n *node.Node, view, named node.View) error { return n.Drain(a.ctx, view, named, c.Reason) })
}

type resumeCmd struct {
	GPUs []string `arg:"" name:"gpu" help:"An index, a UUID or a bus id."`
	Host string   `placeholder:"HOST" help:"Do it on that execution host, through the scheduler. For managers."`
}

func (c *resumeCmd) Run(a *app) error {
	if isOtherHost(c.Host) {
		return sendOrder(a, c.Host, c.GPUs, node.Order{Resume: true})
	}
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

// isOtherHost is false where root names this very host, for which no scheduler is needed.
func isOtherHost(name string) bool {
	return name != "" && (os.Geteuid() != 0 || !strings.EqualFold(install.ShortHost(name), install.Host()))
}

// sendOrder has another host drain or resume the named devices, then prints how each stands.
func sendOrder(a *app, name string, names []string, order node.Order) error {
	names = strings.FieldsFunc(strings.Join(names, ","), func(r rune) bool { return r == ',' || r == ' ' })
	order.GPUs = strings.Join(names, ",")
	if len(names) == 0 {
		return errors.New("no GPU is named; write an index, a UUID or a bus id")
	}
	cfg, err := a.config()
	if err != nil {
		return err
	}
	s := findScheduler(a, cfg)
	if s == nil {
		return errors.New("--host needs the commands of Grid Engine or PBS; put them on PATH, or run this as root on that host")
	}
	host, err := s.remote(name)
	if err != nil {
		return err
	}
	if isTerminal(a.stderr) {
		fmt.Fprintf(a.stderr, "gpulease: asking %s, which can take %s\n", text.Plain(name), text.Age(host.Patience))
	}
	report, done, err := host.Send(a.ctx, order)
	if err != nil {
		return err
	}
	if !done {
		fmt.Fprintln(a.stdout, text.Plain(fmt.Sprintf("%s has not answered (%s). The order is kept, and it carries it out when it is back.",
			report.Name, cmp.Or(report.Problem, "it is slow"))))
		return nil
	}
	for _, name := range names {
		named := remote.Named(report, name)
		if len(named) == 0 {
			fmt.Fprintln(a.stdout, text.Plain(fmt.Sprintf("%s has carried out the order for GPU %s", report.Name, name)))
		}
		for _, g := range named {
			state := strings.TrimSuffix(string(g.State)+": "+g.Reason, ": ")
			fmt.Fprintln(a.stdout, text.Plain(fmt.Sprintf("GPU %s of %s is %s", g.Label, report.Name, state)))
		}
	}
	return nil
}

func needsRoot(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run this as root", err)
	}
	return err
}
