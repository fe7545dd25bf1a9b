package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/run"
	qwrap "github.com/gpulease/gpulease/internal/wrap/cli"
)

// commandTree returns both programs and all their commands, by the words that call them.
func commandTree() map[string]*kong.Node {
	all := map[string]*kong.Node{}
	var add func(words string, node *kong.Node)
	add = func(words string, node *kong.Node) {
		all[words] = node
		// Only the scripts that set-up writes call these two.
		node.Children = slices.DeleteFunc(node.Children, func(c *kong.Node) bool { return c.Name == "jsv" || c.Name == "pbs-submit" })
		for _, child := range node.Children {
			add(words+" "+child.Name, child)
		}
	}
	add("gpulease", kong.Must(&cli{}).Model.Node)
	add("qwrap", kong.Must(&qwrap.CLI{}).Model.Node)
	return all
}

func flagNames(flags []*kong.Flag) (names []string) {
	for _, flag := range flags {
		names = append(names, "--"+flag.Name)
		if flag.Short != 0 {
			names = append(names, "-"+string(flag.Short))
		}
	}
	return names
}

func sortedWords(words []string) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(words))), " ")
}

func printed(t *testing.T, args ...string) string {
	t.Helper()
	var stdout, stderr strings.Builder
	if status := execute(args, &app{ctx: t.Context(), stdout: &stdout, stderr: &stderr}); status != 0 {
		t.Fatalf("%v ended with %d: %s", args, status, &stderr)
	}
	return stdout.String()
}

func output(t *testing.T, stdin, name string, args ...string) string {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		t.Skipf("needs %s", name)
	}
	var stderr strings.Builder
	home := t.TempDir()
	out, err := run.Command{
		Path: name, Args: args, Stdin: []byte(stdin), Stderr: &stderr, Dir: home, Timeout: time.Minute,
		Env: []string{"PATH=/usr/bin:/bin", "HOME=" + home, "LC_ALL=C.UTF-8", "TERM=dumb"},
	}.Output(t.Context())
	if err != nil || stderr.Len() > 0 {
		t.Fatalf("%s: %v\n%s%s", name, err, out, &stderr)
	}
	return string(out)
}

func TestPagesHaveExactlyTheCommandsAndFlags(t *testing.T) {
	heading, flag := regexp.MustCompile(`^\.SS "(gpulease [^"]+)"`), regexp.MustCompile(` (--?[a-z][a-z-]*)`)
	documented := map[string][]string{}
	for _, name := range []string{"gpulease", "qwrap"} {
		command, previous := name, ""
		for line := range strings.Lines(strings.ReplaceAll(printed(t, "manual", name), `\-`, "-")) {
			if match := heading.FindStringSubmatch(line); match != nil {
				command = match[1]
				documented[command] = nil
			}
			for _, match := range flag.FindAllStringSubmatch(line, -1) {
				if previous == ".TP\n" {
					documented[command] = append(documented[command], match[1])
				}
			}
			previous = line
		}
	}
	for command, node := range commandTree() {
		flags, found := documented[command]
		if !found && len(node.Children) == 0 {
			t.Errorf("%s is not in the page", command)
		}
		if got, want := sortedWords(flags), sortedWords(flagNames(node.Flags)); got != want {
			t.Errorf("%s: the page has %q, want %q", command, got, want)
		}
		delete(documented, command)
	}
	for command := range documented {
		t.Errorf("%s is in the page, but does not exist", command)
	}
}

func TestPagesRenderWithoutWarnings(t *testing.T) {
	common := []string{"EXIT STATUS", "ENVIRONMENT", "FILES", "EXAMPLES"}
	for _, variable := range (ledger.Assignment{}).Variables(install.Tree{}).Set {
		name, _, _ := strings.Cut(variable, "=")
		prefix, _, _ := strings.Cut(name, "ENV_") // the pages give the copies for containers as APPTAINERENV_*
		common = append(common, prefix)
	}
	for name, wants := range map[string][]string{
		"gpulease": {"gpulease env [JOB]", "--by job|user|host", "--queue QUEUE,...", `eval "$(gpulease env)"`},
		"qwrap":    {"qwrap [OPTION...] submit", "-n, --count COUNT", "'A100*|H100*'", "{uuids}"},
	} {
		page := output(t, printed(t, "manual", name), "groff", "-man", "-Tutf8", "-ww", "-P-cbou")
		for _, want := range slices.Concat(wants, common) {
			if !strings.Contains(page, want) {
				t.Errorf("%s(1) lacks %q", name, want)
			}
		}
	}
}

// Each driver prints what its shell offers for the line in its second argument, given the script in its first.
const (
	bashDriver = `. "$1"; line=${2//=/ = }; read -ra COMP_WORDS <<<"$line"; [[ $2 == *' ' ]] && COMP_WORDS+=('')
COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); "_${COMP_WORDS[0]}"; printf '%s\n' "${COMPREPLY[@]}"`
	fishDriver = `source $argv[1]; complete -C $argv[2] | string replace -r '\t.*' '' | string replace -r '.*=' ''; true`
	// zsh completes only at a terminal. Its compadd is wrapped to write the matches down.
	zshDriver = `zmodload zsh/zpty; zpty shell zsh -f -i
print -r -- 'fpath=('${1:h}' $fpath); autoload compinit; compinit -u -C -d '${1:h}'/dump
compadd() { local -a m; if (($@[(I)-[OAD]])); then builtin compadd "$@"; return; fi
builtin compadd -O m "$@"; print -rl -- $m >>~/matches; builtin compadd "$@" }
finish() { exit }; zle -N finish; bindkey "^X" finish' >~/setup
zpty -w shell 'source ~/setup; print READY$((1+1))'; zpty -r shell seen '*READY2*'
zpty -n -w shell "$2"$'\t\C-x'; while zpty -r shell seen; do :; done; touch ~/matches; cat ~/matches`
)

// completions maps a command line to what a shell must offer for it.
func completions() map[string]string {
	wants := map[string]string{
		"gpulease s": "setup status",
		"gpulease setup sge --queue status --per ": "job slot",
		"gpulease setup sge --per=s":               "slot",
		"gpulease setup sge --per job --q":         "--queue",
		"gpulease drain 0 --r":                     "--reason",
		"gpulease completion ":                     "bash fish zsh",
		"gpulease completion zsh q":                "qwrap",
		"gpulease manual ":                         "gpulease qwrap",
		"qwrap -n 2 mkfif":                         "mkfifo",
		"qwrap -q submi":                           "submit",
		"qwrap true --bus":                         "",
		"qwrap submit --bus":                       "",
	}
	for command, node := range commandTree() {
		wants[command+" -"] = sortedWords(flagNames(slices.Concat(node.AllFlags(false)...)))
		var children []string
		for _, child := range node.Children {
			children = append(children, child.Name)
		}
		if children != nil {
			wants[command+" "] = sortedWords(children)
		}
		for _, flag := range node.Flags {
			if flag.Enum != "" {
				wants[command+" --"+flag.Name+" "] = sortedWords(flag.EnumSlice())
			}
			if command == "qwrap" && !flag.IsBool() { // its value must not be taken for the command
				wants["qwrap --"+flag.Name+" 1 --lit"] = "--literal"
			}
		}
	}
	return wants
}

func TestShellsOfferExactlyTheCommandsAndFlags(t *testing.T) {
	for shell, driver := range map[string][]string{
		"bash": {"-c", bashDriver, "bash"}, "zsh": {"-f", "-c", zshDriver, "zsh"}, "fish": {"--no-config", "-c", fishDriver},
	} {
		t.Run(shell, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			for _, name := range []string{"gpulease", "qwrap"} {
				if err := os.WriteFile(filepath.Join(dir, "_"+name), []byte(printed(t, "completion", shell, name)), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			for line, want := range completions() {
				name, _, _ := strings.Cut(line, " ")
				offered := output(t, "", shell, append(driver, filepath.Join(dir, "_"+name), line)...)
				if got := sortedWords(strings.Fields(offered)); got != want {
					t.Errorf("%q offers %q, want %q", line, got, want)
				}
			}
		})
	}
}

func TestManualAndCompletionArguments(t *testing.T) {
	if printed(t, "manual") != printed(t, "manual", "gpulease") ||
		printed(t, "completion", "ZSH") != printed(t, "completion", "zsh", "gpulease") {
		t.Error("the default program is not gpulease")
	}
	var out strings.Builder
	status := execute([]string{"completion", "tcsh"}, &app{ctx: t.Context(), stdout: &out, stderr: &out})
	if status != 1 || !strings.Contains(out.String(), "name bash, zsh or fish") {
		t.Errorf("tcsh: status %d, %s", status, &out)
	}
}
