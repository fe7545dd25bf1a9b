// Command gpulease is for people: it sets up a scheduler, shows the GPUs, and looks after them.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

type cli struct {
	Version kong.VersionFlag `help:"Print the version."`

	Status  statusCmd  `cmd:"" help:"Show this host's GPUs, or the whole cluster's."`
	Why     whyCmd     `cmd:"" help:"Say why a job waits, and what to change."`
	Env     envCmd     `cmd:"" help:"Print a job's GPU variables, for eval."`
	Usage   usageCmd   `cmd:"" help:"Report GPU-hours, efficiency, waiting and turnaround time."`
	Setup   setupCmd   `cmd:"" help:"Set up a scheduler or a shared machine. Without --apply, only print the plan."`
	Doctor  doctorCmd  `cmd:"" help:"Check this host and the cluster, and print the fix for each finding."`
	Drain   drainCmd   `cmd:"" help:"Take GPUs out of service. Jobs that hold them run on."`
	Resume  resumeCmd  `cmd:"" help:"Put drained, quarantined or faulty GPUs back into service."`
	Release releaseCmd `cmd:"" help:"End a qwrap command's claim, or drop the lease of a job that has ended."`
	Reserve reserveCmd `cmd:"" help:"Keep GPUs for a user or a group. Without arguments, list the reservations."`

	JSV        jsvCmd        `cmd:"" name:"jsv" hidden:"" help:"Check a job's request, for the script that setup sge writes."`
	PBSSubmit  pbsSubmitCmd  `cmd:"" name:"pbs-submit" hidden:"" help:"Check a job's request, for the hook that setup pbs writes."`
	Manual     manualCmd     `cmd:"" hidden:"" help:"Print a man page."`
	Completion completionCmd `cmd:"" hidden:"" help:"Print a shell's completion script."`
}

// app is what a command gets from the process.
type app struct {
	ctx            context.Context
	environ        []string
	stdout, stderr io.Writer
}

func (a *app) config() (config.Config, error) {
	n, err := node.Open()
	if err != nil {
		return config.Config{}, err
	}
	return n.Config, nil
}

func main() {
	os.Exit(execute(os.Args[1:], &app{ctx: context.Background(), environ: os.Environ(), stdout: os.Stdout, stderr: os.Stderr}))
}

// execute ends with 0, with 1 for a failure, or with 2 for a wrong command line.
func execute(args []string, a *app) int {
	parser, err := kong.New(&cli{}, kong.Name("gpulease"), kong.Writers(a.stdout, a.stderr),
		kong.Description("GPU assignment for Grid Engine, PBS and shared machines."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}), kong.Vars{"version": "gpulease " + install.Version})
	if len(args) == 0 {
		args = []string{"--help"}
	}
	var command *kong.Context
	if err == nil {
		command, err = parser.Parse(args)
	}
	if err == nil {
		err = command.Run(a)
	}
	if err == nil {
		return 0
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		fmt.Fprintln(a.stderr, "gpulease:", text.Plain(line))
	}
	if _, misused := errors.AsType[*kong.ParseError](err); misused {
		fmt.Fprintln(a.stderr, "gpulease: see gpulease --help")
		return 2
	}
	return 1
}
