package qwrap

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/wrap"
)

const scriptLimit = 16 << 20

// Submit implements wrap.Scheduler. It becomes qsub, so that -sync and -terse work as ever.
func (w Scheduler) Submit(ctx context.Context, s wrap.Submission) error {
	c, err := client.Find(w.Environ)
	if err != nil {
		return wrap.ErrAbsent
	}
	line := splitQsub(s.Args)
	if _, help := line.option("-help"); help {
		return wrap.Exec(c.Path("qsub"), []string{"qsub", "-help"}, w.Environ)
	}
	if line.says("-b", "y") && len(line.command) == 0 {
		return errors.New("-b y needs a command; write it after qsub's options")
	}
	var script []byte
	if line.readsStdin() {
		script, err = readStdin()
		if err != nil {
			return err
		}
	}
	job, err := verify(ctx, c, s.Args, script)
	if err != nil {
		return err
	}
	qwrap := slices.Concat([]string{s.Qwrap}, s.Options, []string{"--"})
	args := slices.Concat([]string{"qsub"}, slices.Concat(line.options...))
	// qsub warns of an option that is given twice, on standard output, where -terse promises only the id.
	if _, named := line.option("-N"); !named && strings.Contains(job.script, job.name) {
		args = append(args, "-N", job.name) // it came from the script's path
	}
	booking, err := book(ctx, c, s, job)
	if err != nil {
		return err
	}
	if _, soft := line.option("-soft"); soft && booking != "" {
		args = append(args, "-hard")
	}
	if booking != "" {
		args = append(args, "-l", booking)
		s.Tell("the scheduler hands out the GPUs here, so the job asks for them with -l " + booking)
	}
	switch {
	case line.readsStdin() && job.script != "STDIN":
		return errors.New("the script is named in a file of options; name it on the command line")
	case job.binary:
		job.noShell = job.noShell || line.says("-shell", "n")
		return wrap.Exec(c.Path("qsub"), append(args, wrapCommand(qwrap, job, line.command)...), w.Environ)
	case !line.readsStdin():
		script, err = files.Read(line.command[0], scriptLimit)
	}
	if err := checkScript(job.script, script, err); err != nil {
		return err
	}
	if _, given := line.option("-b"); !given {
		args = append(args, "-b", "n") // whatever the script says
	}
	options, wrapped := wrapScript(qwrap, job, line.command[min(1, len(line.command)):], script)
	if err := feed(wrapped); err != nil {
		return fmt.Errorf("pass the script to qsub: %w", err)
	}
	return wrap.Exec(c.Path("qsub"), append(args, options...), w.Environ)
}

// book returns the request that a job lacks for a cluster with gpulease's hooks, or nothing.
func book(ctx context.Context, c client.Client, s wrap.Submission, job verified) (string, error) {
	n := client.ComplexNames(s.Config.Resource)
	if s.Request.Count == 0 || job.requests.Get(n.GPU)+job.requests.Get(n.Share) != "" {
		return "", nil
	}
	all, _ := c.Complexes(ctx)
	resource := all.Find(n.GPU)
	if all.Find(n.State) == nil || resource.ByDefault().Amount > 0 {
		return "", nil
	}
	hasHooks := func(instance string) bool {
		name, _, _ := strings.Cut(instance, "@")
		queue, err := c.Show(ctx, "-sq", name)
		return !s.Config.SGE.IsSlotQueue(name) && (err != nil || strings.Contains(queue.Get("prolog"), "/libexec/gpulease/"))
	}
	if len(job.queues) > 0 && !slices.ContainsFunc(job.queues, hasHooks) {
		return "", nil
	}
	if len(s.Request.Only) > 0 || job.parallel && resource.Consumption() == client.PerSlot {
		return "", fmt.Errorf("the scheduler hands out the GPUs here, and the job asks for none; add -l %s=NUMBER, and leave out any --gpu", n.GPU)
	}
	return strings.Join(place.Resources(n.GPU).Asking(s.Request, "M"), ","), nil
}

// verified is a job as qsub has read it, from its arguments, the script's #$ lines and the files of defaults.
type verified struct {
	name, script    string
	shells          []string // each HOST:PATH, where the host NONE stands for all others
	binary, noShell bool
	requests        client.Settings // the hard ones
	queues          []string
	parallel        bool
}

// verify has qsub read a job without submitting it. So qwrap needs no reader of its own for #$ lines.
func verify(ctx context.Context, c client.Client, args []string, stdin []byte) (verified, error) {
	qsub := run.Command{Path: c.Path("qsub"), Args: append([]string{"-verify"}, args...),
		Env: c.Environ, Stdin: stdin, Timeout: time.Minute}
	out, err := qsub.Output(ctx)
	if exit, ok := errors.AsType[*run.ExitError](err); ok {
		return verified{}, fmt.Errorf("qsub refuses the job: %s", text.Cut(strings.Join(strings.Fields(exit.Stderr), " "), 500))
	}
	if err != nil {
		return verified{}, err
	}
	job := parseVerified(string(out))
	if job.name == "" {
		return job, errors.New("the answer of qsub -verify is not understood; put qwrap into the script instead")
	}
	return job, nil
}

func parseVerified(out string) (job verified) {
	head, _, hasScript := strings.Cut(out, "\nscript_ptr:")
	field := func(name string) string {
		_, rest, _ := strings.Cut(head, "\n"+name+":")
		value, _, _ := strings.Cut(rest, "\n")
		return strings.TrimSpace(value)
	}
	return verified{
		name: field("job_name"), script: field("script_file"), binary: !hasScript,
		shells:   strings.FieldsFunc(field("shell_list"), func(r rune) bool { return r == ',' }),
		requests: client.ParsePairs(field("hard resource_list") + "," + field("hard_resource_list")),
		queues:   ledger.ParseList(field("hard_queue_list")), parallel: field("parallel environment") != "",
		noShell: strings.Contains(field("job_type"), "noshell"), // only Son of Grid Engine prints this
	}
}

// qsubLine is qsub's arguments: each option with its values, then the script with its own.
type qsubLine struct {
	options [][]string
	command []string
}

func splitQsub(args []string) (line qsubLine) {
	for len(args) > 0 && strings.HasPrefix(args[0], "-") && args[0] != "--" {
		words := 2
		switch args[0] {
		case "-clear", "-cwd", "-h", "-hard", "-help", "-notify", "-soft", "-terse", "-V", "-verify":
			words = 1
		case "-pe":
			words = 3
		case "-binding":
			if len(args) > 1 && slices.Contains([]string{"env", "pe", "set"}, args[1]) {
				words = 3
			}
		}
		words = min(words, len(args))
		line.options, args = append(line.options, args[:words]), args[words:]
	}
	line.command = args
	return line
}

// option returns the last value of an option.
func (l qsubLine) option(name string) (value string, found bool) {
	for _, option := range l.options {
		if option[0] == name {
			value, found = option[len(option)-1], true
		}
	}
	return value, found
}

func (l qsubLine) says(name, yesOrNo string) bool {
	value, _ := l.option(name)
	return strings.HasPrefix(strings.ToLower(value), yesOrNo)
}

func (l qsubLine) readsStdin() bool { return len(l.command) == 0 || l.command[0] == "--" }

// wrapCommand is the command for -b y, whose words a shell reads again unless -shell n is given.
func wrapCommand(qwrap []string, job verified, command []string) []string {
	if job.noShell {
		return slices.Concat(qwrap, command)
	}
	// The inner shell reads the command as the job's would have, with its pipes and variables.
	return []string{"exec", text.Command(qwrap...), `"$SHELL"`, "-c", text.Quote(strings.Join(command, " "))}
}

func readStdin() ([]byte, error) {
	if _, notTerminal := unix.IoctlGetTermios(0, unix.TCGETS); notTerminal == nil {
		return nil, errors.New("no script is given; write: qwrap submit [qsub options] SCRIPT")
	}
	script, err := files.ReadAll(os.Stdin, scriptLimit)
	return script, checkScript("STDIN", script, err)
}

func checkScript(name string, script []byte, readErr error) error {
	switch {
	case readErr != nil:
		return fmt.Errorf("the script cannot be read: %w", readErr)
	case len(bytes.TrimSpace(script)) == 0:
		return fmt.Errorf("the script %s is empty", name)
	case bytes.IndexByte(script, 0) >= 0:
		return fmt.Errorf("%s is a program, not a script; put -b y before it", name)
	}
	return nil
}

// feed makes data this process's standard input.
func feed(data []byte) error {
	file, err := os.CreateTemp("", "qwrap")
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = file.WriteAt(data, 0)
	return errors.Join(err, os.Remove(file.Name()), unix.Dup3(int(file.Fd()), 0, 0))
}
