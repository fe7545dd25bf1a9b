package qwrap

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/wrap"
)

const (
	// wholeVariable holds the pid of a job script that becomes qwrap.
	wholeVariable = "GPULEASE_PBS_SCRIPT"
	// torqueLineLimit is where TORQUE's qsub takes the rest of a line for the next one.
	torqueLineLimit = 2046
)

// Submit implements wrap.Scheduler.
func (s *Scheduler) Submit(ctx context.Context, sub wrap.Submission) error {
	conf, err := client.ReadConf()
	if errors.Is(err, client.ErrAbsent) {
		return wrap.ErrAbsent
	} else if err != nil {
		return err
	}
	options, command := splitQsub(conf.Dialect, sub.Args)
	qwrap := slices.Concat([]string{sub.Qwrap}, sub.Options, []string{"--"})
	qsub := conf.Command("qsub")
	if len(command) > 0 && command[0] == "--" {
		if len(command) == 1 || conf.Dialect == client.TORQUE {
			return errors.New("submit needs a script, as in: qwrap submit -l walltime=1:00:00 train.sh")
		}
		booking, err := book(ctx, conf, sub, options, nil)
		if err != nil {
			return err
		}
		return wrap.Exec(qsub.Path, slices.Concat([]string{"qsub"}, options, booking, []string{"--"}, qwrap, command[1:]), s.Environ)
	}
	name, script, err := readScript(command)
	if err != nil {
		return err
	}
	booking, err := book(ctx, conf, sub, options, script)
	if err != nil {
		return err
	}
	options = slices.Concat(options, booking)
	header := jobHeader(conf.Dialect, script, qwrap, command[min(len(command), 1):])
	if conf.Dialect == client.TORQUE && len(header) > torqueLineLimit {
		return errors.New("the arguments are too long for TORQUE's qsub; put them into the script")
	}
	// qsub names a job after its file, unless an option or a directive names it.
	dir, err := os.MkdirTemp("", "qwrap")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, append([]byte(header), script...), 0o600); err != nil {
		return err
	}
	qsub.Args, qsub.Env, qsub.Dir, qsub.Stdout, qsub.Stderr = append(slices.Clone(options), path), s.Environ, "", os.Stdout, os.Stderr
	qsub.Timeout = 365 * 24 * time.Hour // -W block=true waits for the job
	_, err = qsub.Output(ctx)
	return err
}

// book returns the options that a job lacks for a cluster with gpulease's hooks.
func book(ctx context.Context, conf client.Conf, sub wrap.Submission, options []string, script []byte) ([]string, error) {
	r, asked := place.Resources(sub.Config.Resource), strings.Join(options, " ")
	for line := range strings.Lines(string(script)) {
		if directive, found := strings.CutPrefix(line, "#PBS"); found {
			asked += " " + directive
		}
	}
	words := strings.FieldsFunc(asked, func(c rune) bool { return strings.ContainsRune(" \t\r\n,:+\"'", c) })
	names := func(resource string) bool {
		return client.ValueOf(words, resource)+client.ValueOf(words, "-l"+resource) != ""
	}
	if sub.Request.Count == 0 || conf.Dialect == client.TORQUE || names(r.Count()) || names(r.Share()) {
		return nil, nil
	}
	defined, _ := conf.List(ctx, "resource "+r.State())
	server, _ := conf.Call(ctx, "qstat", "-Bf")
	queues, _ := conf.Call(ctx, "qstat", "-Qf")
	defaults := server + queues
	if len(defined) == 0 || strings.Contains(defaults, "default."+r.Count()+" =") || strings.Contains(defaults, "default_chunk."+r.Count()+" =") {
		return nil, nil
	}
	booking := r.Asking(sub.Request, "mb")
	if names("select") || names("nodes") || len(sub.Request.Only) > 0 {
		return nil, fmt.Errorf("the scheduler hands out the GPUs here, and the job asks for none; put them into a chunk, "+
			"as in -l select=1:ncpus=1:%s, and leave out any --gpu", strings.Join(booking, ":"))
	}
	sub.Tell("the scheduler hands out the GPUs here, so the job asks for them with -l " + strings.Join(booking, ","))
	return []string{"-l", strings.Join(booking, ",")}, nil
}

// splitQsub separates qsub's options from the script and its arguments.
func splitQsub(dialect client.Dialect, args []string) (options, command []string) {
	valued := "aAcCejJklmMNopPqrRSuvW"
	if dialect == client.TORQUE {
		valued = "aAbcCdDeFijJkKlLmMNopPqrStTuvwW"
	}
	i := 0
	for ; i < len(args) && len(args[i]) > 1 && args[i][0] == '-' && args[i] != "--"; i++ {
		if strings.IndexAny(args[i], valued) == len(args[i])-1 && i+1 < len(args) {
			i++
		}
	}
	return args[:i], args[i:]
}

// readScript takes standard input where no file is named, or "-".
func readScript(command []string) (name string, script []byte, err error) {
	if len(command) > 0 && command[0] != "-" {
		name = filepath.Base(command[0])
		script, err = files.Read(command[0], client.FileLimit)
	} else if _, notTerminal := unix.IoctlGetTermios(0, unix.TCGETS); notTerminal != nil {
		name = "STDIN"
		script, err = files.ReadAll(os.Stdin, client.FileLimit)
	}
	switch {
	case err != nil:
		return "", nil, fmt.Errorf("the script cannot be read: %w", err)
	case len(script) == 0 && len(command) == 0:
		return "", nil, errors.New("submit needs a script, as in: qwrap submit -l walltime=1:00:00 train.sh")
	case bytes.IndexByte(script, 0) >= 0:
		return "", nil, fmt.Errorf("%s is no script; write -- before a program", name)
	}
	return name, script, nil
}

// jobHeader is the two lines that go before a script, and run the rest of the file under qwrap. qsub looks for directives
// up to the first command, but takes a line that starts with a colon for none. So it reads the script as it would alone.
func jobHeader(dialect client.Dialect, script []byte, qwrap, args []string) string {
	oneLine := func(words []string) string { return strings.ReplaceAll(text.Command(words...), "\n", `'"$nl"'`) }
	shell, chooseShell := "", ""
	if !bytes.HasPrefix(script, []byte("#!")) { // the job's login shell would run it, but csh only if it starts with #
		shell, chooseShell = ` "$shell"`, `shell=${SHELL:-/bin/sh}; `
		if !bytes.HasPrefix(script, []byte("#")) {
			chooseShell += `case $shell in *csh) shell=/bin/sh ;; esac; `
		}
	}
	makeFile, start := `script=$TMPDIR/qwrap-script`, "export "+wholeVariable+"=$$; exec"
	if dialect == client.TORQUE { // which gives a job no directory that it would remove
		makeFile, start = `script=$(mktemp) || exit; trap 'rm -f "$script"' EXIT; trap : TERM`, ""
	}
	return fmt.Sprintf(`#!/bin/sh
: qwrap; nl=$(printf '\n.'); nl=${nl%%.}; %s%s; tail -n +3 "$0" >"$script" && chmod 700 "$script" || exit; %s %s%s "$script" %s "$@"; exit
`, chooseShell, makeFile, start, oneLine(qwrap), shell, oneLine(args))
}
