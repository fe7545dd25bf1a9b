package main

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/plan"
	sgeclient "github.com/gpulease/gpulease/internal/sge/client"
	sgesetup "github.com/gpulease/gpulease/internal/sge/setup"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/usage"
)

type setupCmd struct {
	SGE  setupSGECmd  `cmd:"" name:"sge" help:"Set up Grid Engine, from a manager host."`
	PBS  setupPBSCmd  `cmd:"" name:"pbs" help:"Set up PBS Professional or OpenPBS on its server, or TORQUE on each host."`
	Host setupHostCmd `cmd:"" name:"host" help:"Prepare a machine without a scheduler for usage records and users' reservations."`
}

type setupHostCmd struct {
	Undo  bool `help:"Close the directories to users again. What is in them stays."`
	Apply bool `help:"Make the changes."`
}

func (c *setupHostCmd) Run(a *app) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	runner, done := &plan.Runner{Out: a.stdout, Apply: c.Apply}, "gpulease usage reports on the qwrap commands of all users."
	for _, dir := range []string{usage.UsersDir(n.Store.DataDir), n.Store.ReservationsDir()} {
		step := plan.Step{
			What: "make a directory in which each user can change only their own files", Command: text.Command("install", "-d", "-m", "1777", dir),
			Do: func(context.Context) error { return files.MakeShared(dir) },
		}
		if c.Undo {
			done, step = "Users keep their records in their homes.", plan.Step{
				What: "let users add no more files", Command: text.Command("chmod", "1775", dir),
				Do: func(context.Context) error { return os.Chmod(dir, files.SharedMode&^0o002) },
			}
		}
		if files.IsShared(dir) == c.Undo {
			if err := runner.Run(a.ctx, step); err != nil {
				return needsRoot(err)
			}
		}
	}
	runner.Finish(done)
	return nil
}

type setupSGECmd struct {
	Queue   []string `required:"" placeholder:"QUEUE" help:"The cluster queues that reach the GPU hosts."`
	Per     string   `placeholder:"job|slot" help:"Book -l gpu=N once for a job, or once for each slot. The default keeps an existing consumable as it is, and is job for a new one."`
	Replace bool     `help:"Replace the queues' prolog and epilog instead of chaining them."`
	Force   bool     `help:"Go ahead although some jobs would not run as they do now."`
	Undo    bool     `help:"Take gpulease out of the queues again."`
	Apply   bool     `help:"Make the changes."`
}

func (c *setupSGECmd) Validate() error {
	c.Per = strings.ToLower(c.Per)
	if c.Per != "" && c.Per != "job" && c.Per != "slot" {
		return errors.New("--per must be job or slot")
	}
	return nil
}

func (c *setupSGECmd) Run(a *app) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	client, err := sgeclient.Find(a.environ)
	if err != nil {
		return err
	}
	setup := sgesetup.Setup{
		Client: client, Tree: n.Tree, Config: n.Config, Runner: &plan.Runner{Out: a.stdout, Apply: c.Apply},
		Queues: c.Queue, Per: c.Per, Replace: c.Replace, Force: c.Force,
	}
	if c.Undo {
		return setup.Undo(a.ctx)
	}
	return setup.Install(a.ctx)
}
