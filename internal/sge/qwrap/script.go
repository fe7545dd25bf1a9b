package qwrap

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/wrap"
)

// The job script of qwrap submit is two lines and then the user's script as it is, so that its #$ lines count:
//
//	#!/bin/sh
//	exec QWRAP OPTIONS -- QWRAP --start-script NAME INTERPRETERS ARGUMENTS...
//
// The second line means the same in sh and csh, whichever the queue starts. The words after the flag are
// quoted as in Go, which leaves no line end in them.

// StartFlag, as the first argument, makes qwrap start the script of a job.
const StartFlag = "--start-script"

// direct takes the place of an interpreter that could not read those two lines. It starts them by their #! line.
const direct = "/usr/bin/env"

// wrapScript returns further options for qsub, and the job script.
func wrapScript(qwrap []string, job verified, args []string, script []byte) (options []string, wrapped []byte) {
	var interpreters []string
	for _, entry := range job.shells {
		host, path, _ := strings.Cut(entry, ":")
		if !slices.Contains([]string{"sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh"}, filepath.Base(path)) {
			interpreters = append(interpreters, entry)
			options = append(options, "-S", strings.TrimPrefix(host+":"+direct, "NONE:"))
		}
	}
	words := append(slices.Clip(qwrap), qwrap[0], StartFlag)
	for _, word := range append([]string{filepath.Base(job.script), strings.Join(interpreters, ",")}, args...) {
		words = append(words, strconv.QuoteToASCII(word))
	}
	line := strings.ReplaceAll(text.Command(words...), "!", `'\!'`) // csh reads a ! inside quotes too
	return options, append([]byte("#!/bin/sh\nexec "+line+"\n"), script...)
}

// StartScript becomes the user's script, as the shepherd would have started it. words are those after StartFlag.
func (w Scheduler) StartScript(words []string) error {
	for i, word := range words {
		words[i], _ = strconv.Unquote(word)
	}
	wrapped, err := files.Read(w.getenv("JOB_SCRIPT"), 2*scriptLimit)
	parts := bytes.SplitN(wrapped, []byte("\n"), 3)
	if err != nil || len(words) < 2 || len(parts) < 3 {
		return &wrap.Exit{Status: wrap.StatusUsage, Err: fmt.Errorf("%s is for the jobs of qwrap submit", StartFlag)}
	}
	settings, script := w.spooled("config"), parts[2]
	file := filepath.Join(proc.Getenv(settings, "tmpdir"), words[0])
	program, args, onStdin := startCommand(settings, interpreterFor(install.Host(), words[1]), file, script)
	err = os.WriteFile(file, script, 0o700)
	if err == nil && onStdin {
		err = feed(script)
	}
	if err == nil {
		err = wrap.Exec(program, append(args, words[2:]...), w.Environ)
	}
	return w.holdInError(err)
}

func interpreterFor(host, list string) (path string) {
	for entry := range strings.SplitSeq(list, ",") {
		switch name, interpreter, _ := strings.Cut(entry, ":"); install.ShortHost(name) {
		case host:
			return interpreter
		case install.ShortHost("NONE"):
			path = interpreter
		}
	}
	return path
}

// startCommand follows the queue's shell_start_mode. settings are the lines of the shepherd's config file.
func startCommand(settings []string, interpreter, file string, script []byte) (program string, args []string, onStdin bool) {
	program = proc.Getenv(settings, "shell_path")
	if program == direct {
		program = cmp.Or(interpreter, program)
	}
	name := filepath.Base(program)
	if proc.Getenv(settings, "use_login_shell") == "1" {
		name = "-" + name
	}
	switch proc.Getenv(settings, "shell_start_mode") {
	case "posix_compliant":
		return program, []string{name, file}, false
	case "script_from_stdin":
		return program, []string{name, "-s"}, true
	}
	// The #! line is read as the kernel does, since programs in the job's directory may not be executable.
	first, _, _ := strings.Cut(string(script), "\n")
	first, found := strings.CutPrefix(first, "#!")
	first = strings.Trim(strings.ReplaceAll(first, "\t", " "), " ")
	if !found || first == "" {
		first = "/bin/sh"
	}
	program, option, hasOption := strings.Cut(first, " ")
	if hasOption {
		return program, []string{program, strings.TrimLeft(option, " "), file}, false
	}
	return program, []string{program, file}, false
}

// holdInError reports a script that cannot start, as the shepherd does: the job goes to Eqw and its dependents wait.
// Status 100 would not do that under FORBID_APPERROR.
func (w Scheduler) holdInError(why error) error {
	const noShell = 27 // the shepherd's own code for this
	spool := w.getenv("SGE_JOB_SPOOL_DIR")
	return &wrap.Exit{Status: noShell, Err: errors.Join(why,
		os.WriteFile(filepath.Join(spool, "error"), []byte("qwrap: "+text.Plain(why.Error())+"\n"), 0o644),
		os.WriteFile(filepath.Join(spool, "exit_status"), fmt.Appendln(nil, noShell), 0o644),
	)}
}
