// Package cli is qwrap's command line.
package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/wrap"
)

// Description heads the help and the manual page.
const Description = `Run a command on GPUs of its own, with or without a scheduler.

{gpu} and {gpus} in its arguments become the numbers to pass to CUDA, and {uuids} the names for a container runtime.
"qwrap [flags] submit [qsub options] SCRIPT" submits a script to run under qwrap.

qwrap ends with the command's status; with 75 if it got no GPU and ran nothing; with 99 to requeue a job; with 2 after a mistake in its use.`

// CLI is the model for kong.
type CLI struct {
	Count         *int         `short:"n" placeholder:"COUNT" group:"Which GPUs" help:"Take this many GPUs (default: 1)."`
	GPU           []string     `name:"gpu" placeholder:"0,1" group:"Which GPUs" help:"Take these GPUs, by index, bus id, or UUID or its start; with -n, that many of them."`
	Pick          string       `enum:"auto,memory,share,processes,packed" default:"auto" placeholder:"RULE" group:"Which GPUs" help:"Prefer the most free memory (memory), the largest free part of it (share), the fewest processes (processes) or the best links (packed)."`
	MinMemory     config.Size  `placeholder:"SIZE" group:"Which GPUs" help:"Only GPUs with this much memory, such as 20G."`
	MinFree       config.Size  `placeholder:"SIZE" group:"Which GPUs" help:"Only GPUs with this much memory unused."`
	Model         string       `placeholder:"GLOB" group:"Which GPUs" help:"Only GPUs of this model, such as 'A100*'."`
	MinCapability float64      `placeholder:"8.0" group:"Which GPUs" help:"Only GPUs of this compute capability or more."`
	Whole         bool         `group:"Which GPUs" help:"Never a MIG slice."`
	Memory        *config.Size `placeholder:"SIZE" group:"Which GPUs" help:"Take a share of one GPU, with this much of its memory."`
	NoDisplay     bool         `group:"Which GPUs" help:"Never a GPU that drives a display."`
	Share         bool         `group:"Which GPUs" help:"Run on the least-used GPU when none is free, but never on a scheduler job's."`

	NoGuests bool `group:"Which GPUs" help:"Let no command with --share onto these GPUs."`

	Busy    string `enum:"auto,wait,resub,requeue,fail" default:"auto" placeholder:"WHAT" group:"When none is free" help:"wait, resub, requeue or fail (default: resub in a job where that does no harm, else wait)."`
	Timeout *Time  `placeholder:"TIME" group:"When none is free" help:"Wait this long, such as 90s or 2h, then resubmit, requeue or fail."`
	Tries   int    `default:"1000" group:"When none is free" help:"Resubmit or requeue a job at most this often."`
	Delay   Time   `default:"5s" group:"When none is free" help:"Delay the first try by about this long; later ones grow to 10m."`

	Shell     bool   `xor:"mode" group:"What to run" help:"Hold GPUs for an interactive shell."`
	CPU       bool   `name:"cpu" xor:"mode" group:"What to run" help:"Run with no GPU visible and a low priority."`
	PerRank   bool   `xor:"mode" group:"What to run" help:"Under mpirun, give each local rank one GPU of the allocation."`
	Inside    bool   `xor:"mode" group:"What to run" help:"Run nothing; end with 0 under another qwrap, else with 1."`
	Check     bool   `group:"What to run" help:"Run the site's health check on the GPUs before and after the command."`
	CheckWith string `placeholder:"PROGRAM" group:"What to run" help:"Like --check, with this program as the test."`
	Literal   bool   `group:"What to run" help:"Leave {gpu}, {gpus} and {uuids} in the arguments alone."`

	Time *Time  `placeholder:"TIME" group:"What to run" help:"End the command after this long, such as 8h. It is warned first."`
	Note string `placeholder:"TEXT" group:"What to run" help:"Say in gpulease status what the GPUs are for."`

	Detach bool  `xor:"task" group:"In the background" help:"Print an id and return at once; wait and run in the background, with a log."`
	List   bool  `xor:"task" group:"In the background" help:"List your detached commands."`
	Status []int `xor:"task" placeholder:"ID" group:"In the background" help:"Show how these stand."`
	Follow *int  `xor:"task" placeholder:"ID" group:"In the background" help:"Print its log until it ends, and end with its status."`
	Wait   *int  `xor:"task" placeholder:"ID" group:"In the background" help:"Wait for it, and end with its status."`
	Cancel []int `xor:"task" placeholder:"ID" group:"In the background" help:"End these, whether they wait or run."`

	Quiet   bool             `short:"q" help:"Print warnings and errors only."`
	Version kong.VersionFlag `help:"Print the version."`
	Command []string         `arg:"" optional:"" passthrough:"partial" help:"The command and its arguments."`
}

// Time is a time with a unit, or a number of seconds.
type Time struct{ time.Duration }

// UnmarshalText implements encoding.TextUnmarshaler.
func (t *Time) UnmarshalText(text []byte) error {
	seconds, err := strconv.ParseFloat(strings.TrimSuffix(string(text), "s"), 64)
	if err == nil && seconds >= 0 && seconds < math.MaxInt32 {
		t.Duration = time.Duration(seconds * float64(time.Second))
		return nil
	}
	var d config.Duration
	err = d.UnmarshalText(text)
	t.Duration = d.Duration
	return err
}

// Invocation is a command line that has been understood.
type Invocation struct {
	wrap.Options
	Inside bool
	// Manage is set for a flag that looks after detached commands.
	Manage func(wrap.Wrapper) error
	// Submit is set when Command holds qsub's arguments. Flags are then for the job's qwrap.
	Submit bool
	Flags  []string
}

// ErrDone is returned after the help or the version has been printed.
var ErrDone = errors.New("nothing is left to do")

// Parse reads the arguments after the program's name.
func Parse(args []string, stdout io.Writer) (Invocation, error) {
	var c CLI
	done := false
	parser, err := kong.New(&c, kong.Name("qwrap"), kong.Description(Description), kong.Writers(stdout, stdout),
		kong.Vars{"version": "qwrap " + install.Version}, kong.Exit(func(int) { done = true }))
	if err != nil {
		return Invocation{}, err
	}
	if _, err = parser.Parse(args); done {
		return Invocation{}, ErrDone
	}
	if err != nil {
		return Invocation{}, err
	}
	// kong alters arguments that are not UTF-8, so the command is taken from the originals.
	flags, command := args[:len(args)-len(c.Command)], args[len(args)-len(c.Command):]
	in := Invocation{Inside: c.Inside, Flags: flags, Manage: c.manage()}
	if len(command) > 0 && (command[0] == "--" || command[0] == "submit" && !slices.Contains(flags, "--")) {
		in.Submit, command = command[0] == "submit", command[1:]
	}
	var variables []string
	for !in.Submit && len(command) > 0 && isAssignment(command[0]) {
		variables, command = append(variables, command[0]), command[1:]
	}
	in.Options, err = c.options(command)
	in.Variables = variables
	if err != nil {
		return Invocation{}, err
	}
	switch {
	case in.Manage != nil && (len(command) > 0 || in.Submit):
		err = errors.New("--list, --status, --follow, --wait and --cancel take no command; put commas between several ids")
	case in.Manage != nil:
	case c.Detach && (in.Submit || c.Shell || c.PerRank || c.Inside):
		err = errors.New("--detach cannot be combined with submit, --shell, --per-rank or --inside")
	case in.Submit && (c.Shell || c.PerRank || c.Inside):
		err = errors.New("submit cannot be combined with --shell, --per-rank or --inside")
	case (c.Shell || c.Inside) && len(command) > 0:
		err = errors.New("--shell and --inside take no command")
	case len(command) == 0 && !c.Shell && !c.Inside && !in.Submit:
		err = errors.New("no command is given; write it after the flags, as in: qwrap python train.py")
	}
	return in, err
}

func isAssignment(word string) bool {
	name, _, found := strings.Cut(word, "=")
	return found && name != "" && !strings.Contains(name, "/") // ./lr=0.1/run is a command
}

func (c CLI) manage() func(wrap.Wrapper) error {
	switch {
	case c.List || c.Status != nil:
		return func(w wrap.Wrapper) error { return w.List(c.Status...) }
	case c.Follow != nil || c.Wait != nil:
		return func(w wrap.Wrapper) error { return w.Wait(*cmp.Or(c.Follow, c.Wait), c.Follow != nil) }
	case c.Cancel != nil:
		return func(w wrap.Wrapper) error { return w.Cancel(c.Cancel) }
	}
	return nil
}

func (c CLI) options(command []string) (wrap.Options, error) {
	o := wrap.Options{
		Request: place.Request{
			MinMemoryMiB: c.MinMemory.MiB(), MinFreeMemoryMiB: c.MinFree.MiB(), Model: c.Model, MinCapability: c.MinCapability,
			Share: c.Share, NoDisplay: c.NoDisplay, Whole: c.Whole,
		},
		Picked: c.Pick != "auto", Busy: wrap.Busy(c.Busy), Tries: c.Tries, Delay: c.Delay.Duration,
		CPU: c.CPU, Shell: c.Shell, PerRank: c.PerRank, Check: c.Check || c.CheckWith != "", CheckWith: c.CheckWith,
		Literal: c.Literal, Quiet: c.Quiet, Command: command, Note: c.Note, NoGuests: c.NoGuests, Detach: c.Detach,
	}
	if o.Picked && c.Pick != "packed" {
		o.Request.Policy = place.Policy(c.Pick)
	}
	for _, name := range c.GPU {
		var selector config.Selector
		if bare := strings.ToLower(strings.TrimSpace(name)); len(bare) >= gpu.ShortestUUID && strings.Trim(bare, "0123456789abcdef-") == "" {
			selector.Name = bare
		} else if selector.UnmarshalText([]byte(name)) != nil || selector.Name == config.Display {
			return o, fmt.Errorf("--gpu: %q names no GPU; write indices, UUIDs or bus ids as gpulease status shows them, such as 0,1", name)
		}
		if !slices.Contains(o.Request.Only, selector.Name) {
			o.Request.Only = append(o.Request.Only, selector.Name)
		}
	}
	if c.Timeout != nil {
		o.Timeout = cmp.Or(c.Timeout.Duration, time.Nanosecond)
	}
	if c.Time != nil {
		o.Time = c.Time.Duration
	}
	if c.Count != nil {
		o.Request.Count = *c.Count
	}
	if c.Memory != nil {
		o.Request.ShareMiB = c.Memory.MiB()
	}
	r := o.Request
	chooses := c.Count != nil || c.GPU != nil || o.Picked || r.NoDisplay || o.Check || r.Share ||
		r.HasFilter() || r.MinFreeMemoryMiB+r.ShareMiB > 0
	switch {
	case c.Count != nil && r.Count < 1:
		return o, fmt.Errorf("-n %d is no count of GPUs; write 1 or more, or --cpu for none", r.Count)
	case c.GPU != nil && len(r.Only) == 0:
		return o, errors.New("--gpu is empty; name a GPU, or leave the flag out")
	case len(r.Only) > 0 && r.Count > len(r.Only):
		return o, fmt.Errorf("-n %d is more than --gpu names; leave one of them out", r.Count)
	case !(r.MinCapability >= 0 && r.MinCapability < 50):
		return o, fmt.Errorf("--min-capability %v is no compute capability; write it with a point, such as 8.6", r.MinCapability)
	case c.Memory != nil && r.ShareMiB == 0:
		return o, errors.New("--memory is 0; write the most that the command will use, such as 10G")
	case r.ShareMiB > 0 && (r.Count > 1 || r.Share || o.Check):
		return o, errors.New("--memory takes a share of one GPU, which others work on; leave out -n, --share and --check")
	case c.Time != nil && (o.Time == 0 || c.PerRank):
		return o, errors.New("--time needs a length, such as 8h, and does not go with --per-rank")
	case len([]rune(c.Note)) > claim.NoteLimit:
		return o, fmt.Errorf("--note is longer than %d characters; shorten it", claim.NoteLimit)
	case c.NoGuests && r.Share:
		return o, errors.New("--no-guests keeps a GPU to this command, and --share joins others; leave one of them out")
	case c.Tries < 0:
		return o, fmt.Errorf("--tries %d is no count; write 0 or more", c.Tries)
	case (c.CPU || c.PerRank) && chooses:
		return o, errors.New("--cpu and --per-rank claim no GPU; leave out the flags that choose or check one")
	}
	return o, nil
}
