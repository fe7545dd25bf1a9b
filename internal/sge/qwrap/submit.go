package qwrap

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/wrap"
)

const scriptLimit = 16 << 20

// Submit implements wrap.Scheduler. It becomes qsub, so that -sync and -terse work as ever.
func (w Scheduler) Submit(_ context.Context, s wrap.Submission) error {
	c, err := client.Find(w.Environ)
	if err != nil {
		return wrap.ErrAbsent
	}
	line := splitQsub(s.Args)
	qwrap := slices.Concat([]string{s.Qwrap}, s.Options, []string{"--"})
	if _, help := line.option("-help"); help {
		return wrap.Exec(c.Path("qsub"), []string{"qsub", "-help"}, w.Environ)
	}
	if line.says("-b", "y") {
		if len(line.command) == 0 {
			return errors.New("-b y needs a command; write it after qsub's options")
		}
		return wrap.Exec(c.Path("qsub"), line.binary(qwrap), w.Environ)
	}

	name, script, err := readScript(line.command)
	if err != nil {
		return err
	}
	args, wrapped := line.wrapScript(qwrap, name, script)
	if err := feed(wrapped); err != nil {
		return fmt.Errorf("pass the script to qsub: %w", err)
	}
	return wrap.Exec(c.Path("qsub"), args, w.Environ)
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

// directives returns the options in a script's #$ lines.
func directives(script []byte, prefix string) (line qsubLine) {
	for row := range bytes.Lines(script) {
		if rest, found := bytes.CutPrefix(row, []byte(prefix)); found && prefix != "" {
			line.options = append(line.options, splitQsub(strings.Fields(string(rest))).options...)
		}
	}
	return line
}

// binary is the qsub command for -b y, whose words a shell reads again unless -shell n is given.
func (l qsubLine) binary(qwrap []string) []string {
	args := slices.Concat([]string{"qsub"}, slices.Concat(l.options...))
	if _, named := l.option("-N"); !named {
		program, _, _ := strings.Cut(strings.TrimSpace(l.command[0]), " ")
		args = append(args, "-N", filepath.Base(program))
	}
	if l.says("-shell", "n") {
		return slices.Concat(args, qwrap, l.command)
	}
	// The inner shell reads the command as the job's would have, with its pipes and variables.
	return slices.Concat(args, []string{"exec", text.Command(qwrap...), `"$SHELL"`, "-c", text.Quote(strings.Join(l.command, " "))})
}

// readScript reads the script that a command names, or standard input as qsub does.
func readScript(command []string) (name string, script []byte, err error) {
	if len(command) > 0 && command[0] != "--" {
		script, err = files.Read(command[0], scriptLimit)
		name = filepath.Base(command[0])
	} else if _, notTerminal := unix.IoctlGetTermios(0, unix.TCGETS); notTerminal == nil {
		return "", nil, errors.New("no script is given; write: qwrap submit [qsub options] SCRIPT")
	} else {
		script, err = files.ReadAll(os.Stdin, scriptLimit)
		name = "STDIN"
	}
	switch {
	case err != nil:
		return "", nil, fmt.Errorf("the script cannot be read: %w", err)
	case len(bytes.TrimSpace(script)) == 0:
		return "", nil, fmt.Errorf("the script %s is empty", name)
	case bytes.IndexByte(script, 0) >= 0:
		return "", nil, fmt.Errorf("%s is a program, not a script; put -b y before it", name)
	}
	return name, script, nil
}

// wrapScript returns the qsub command and the job script that run a script under qwrap.
// The job script is a header and then the script as it is, so that its #$ lines count and
// later edits do not. The header's one command is the same in sh and csh, whichever the queue
// starts; it has sh run the lines marked "#:", which start the rest as the shepherd would have.
func (l qsubLine) wrapScript(qwrap []string, name string, script []byte) (args []string, wrapped []byte) {
	prefix, found := l.option("-C")
	if !found {
		prefix = "#$"
	}
	all := qsubLine{options: slices.Concat(directives(script, prefix).options, l.options)}
	args = slices.Concat([]string{"qsub"}, slices.Concat(l.options...))
	if _, named := all.option("-N"); !named {
		args = append(args, "-N", name)
	}
	shell := `"$(sed -n 's/^shell_path=//p' "$SGE_JOB_SPOOL_DIR/config")"`
	if chosen, found := all.option("-S"); found && !strings.HasSuffix(chosen, "sh") { // it could not read the header
		args, shell = append(args, "-S", "/bin/sh"), text.Quote(chosen)
	}
	own := "/bin/sh"
	if first, _, _ := bytes.Cut(script, []byte("\n")); bytes.HasPrefix(first, []byte("#!")) {
		program, option, _ := strings.Cut(strings.TrimSpace(strings.ReplaceAll(string(first[2:]), "\t", " ")), " ")
		own = text.Command(slices.DeleteFunc([]string{cmp.Or(program, own), strings.TrimSpace(option)}, func(s string) bool { return s == "" })...)
	}
	program := strings.Join([]string{
		`script=$TMPDIR/` + text.Quote(name),
		`sed '1,/^#:$/d' "$JOB_SCRIPT" >"$script" || exit`,
		`if grep -qx shell_start_mode=unix_behavior "$SGE_JOB_SPOOL_DIR/config"; then set -- ` + own + `; else set -- ` + shell + `; fi`,
		`exec ` + text.Command(qwrap...) + ` "$@" "$script" ` + text.Command(l.command[min(1, len(l.command)):]...),
	}, "\n")
	header := "#!/bin/sh\n" +
		`exec /bin/sh -c 'eval "$(sed -n -e "/^#:\$/q" -e "s/^#: //p" "$JOB_SCRIPT")"'` + "\n" +
		"#: " + strings.ReplaceAll(program, "\n", "\n#: ") + "\n#:\n"
	return args, append([]byte(header), script...)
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
