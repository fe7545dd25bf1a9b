package main

import (
	"io"

	"github.com/alecthomas/kong"

	"github.com/gpulease/gpulease/internal/manual"
	"github.com/gpulease/gpulease/internal/sys/install"
	qwrap "github.com/gpulease/gpulease/internal/wrap/cli"
)

// program chooses what manual and completion describe. qwrap has no commands of its own,
// since its arguments are a command.
type program struct {
	Program string `arg:"" optional:"" enum:"gpulease,qwrap" default:"gpulease" help:"gpulease or qwrap."`
}

func (p program) model(own *kong.Context) (*kong.Application, error) {
	if p.Program == own.Model.Name {
		return own.Model, nil
	}
	parser, err := kong.New(&qwrap.CLI{}, kong.Name("qwrap"), kong.Description(qwrap.Description))
	if err != nil {
		return nil, err
	}
	return parser.Model, nil
}

type completionCmd struct {
	Shell string `arg:"" help:"bash, zsh or fish."`
	program
}

func (c completionCmd) Run(a *app, own *kong.Context) error {
	model, err := c.model(own)
	if err != nil {
		return err
	}
	script, err := manual.Completion(model, c.Shell)
	if err != nil {
		return err
	}
	_, err = io.WriteString(a.stdout, script)
	return err
}

type manualCmd struct{ program }

func (c manualCmd) Run(a *app, own *kong.Context) error {
	model, err := c.model(own)
	if err != nil {
		return err
	}
	_, err = io.WriteString(a.stdout, manual.Man(model, "gpulease "+install.Version, sections(c.Program)...))
	return err
}

// sections holds what the flags do not tell.
func sections(program string) []manual.Section {
	other, statuses := "qwrap(1)", manual.Section{Title: "EXIT STATUS", Entries: []manual.Entry{
		{Term: "0", Text: "Success."},
		{Term: "1", Text: "A failure, or a fault that doctor found."},
		{Term: "2", Text: "A mistake in the command line."},
	}}
	if program == "qwrap" {
		other, statuses.Text, statuses.Entries = "gpulease(1)", "That of the command, or:", []manual.Entry{
			{Term: "2", Text: "A mistake in the command line or the configuration."},
			{Term: "75", Text: "No GPU was had, and nothing ran."},
			{Term: "99", Text: "Grid Engine is to requeue the job."},
			{Term: "126, 127", Text: "The command cannot be run, or was not found."},
		}
	}
	return []manual.Section{
		statuses,
		{Title: "ENVIRONMENT", Text: "A job, or a command under qwrap, is given:", Entries: []manual.Entry{
			{Term: "CUDA_VISIBLE_DEVICES", Text: "Its GPUs, separated by commas. Set and empty when it has none."},
			{Term: "CUDA_DEVICE_ORDER", Text: "PCI_BUS_ID, so that CUDA numbers the GPUs as gpulease status does."},
			{Term: "GPULEASE_GPUS, GPULEASE_UUIDS", Text: "The host's indices and the identities of its GPUs."},
			{Term: "GPULEASE_CPUS", Text: "The CPUs near its GPUs, where they are known."},
		}},
		{Title: "FILES", Entries: []manual.Entry{
			{Term: "PREFIX/etc/gpulease.toml", Text: "The configuration, which is optional. It is /etc/gpulease.toml when PREFIX is /usr."},
			{Term: "/run/gpulease", Text: "The ledger of leases, unless state_dir is set."},
			{Term: "/var/lib/gpulease", Text: "Drains and usage records, unless data_dir is set."},
		}},
		{Title: "SEE ALSO", Text: other + ", nvidia-smi(1), qsub(1), and the pages in share/doc/gpulease/docs or in the source's docs directory."},
	}
}
