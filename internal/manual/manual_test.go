package manual

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"

	"github.com/gpulease/gpulease/internal/sys/run"
)

type tool struct {
	Status struct {
		JSON  bool `help:"Print [all] of it: the host's \\ $(state)."`
		Color bool `negatable:"" help:".starts like a request — or not."`
	} `cmd:"" help:"Show the GPUs. All of them."`
	Setup struct {
		SGE struct {
			Queue []string `required:"" short:"q" help:"A queue."`
			Per   string   `enum:"job,slot" default:"job" help:"What a request counts for."`
		} `cmd:"" help:"Set up Grid Engine."`
	} `cmd:"" help:"Set up a scheduler."`
	Secret struct{} `cmd:"" hidden:""`
}

type wrapper struct {
	Count   int      `short:"n" help:"How many."`
	Busy    string   `enum:"wait,fail" default:"wait" help:"What to do."`
	Secret  bool     `hidden:""`
	Command []string `arg:"" passthrough:"partial" help:"What to run."`
}

func models() (*kong.Application, *kong.Application) {
	return kong.Must(&tool{}, kong.Name("tool"), kong.Description("Do things. And more.\n\n  tool status --json")).Model,
		kong.Must(&wrapper{}, kong.Name("wrapper"), kong.Description("Run things.")).Model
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

func TestMan(t *testing.T) {
	tool, wrapper := models()
	for page, wants := range map[string][]string{
		Man(tool, "1.2", Section{Title: "EXIT STATUS", Entries: []Entry{{"75", "No GPU."}}}): {
			"tool - Do things SYNOPSIS", "tool setup sge --queue QUEUE [OPTION...]", "tool status --json", "-q, --queue QUEUE A queue.",
			"--per job|slot What a request counts for. The default is job.", `Print [all] of it: the host's \ $(state).`,
			"--color, --no-color .starts like a request — or not.", "EXIT STATUS 75 No GPU.", "1.2",
		},
		Man(wrapper, "1.2"): {"wrapper [OPTION...] COMMAND...", "-n, --count COUNT How many."},
	} {
		text := strings.Join(strings.Fields(output(t, page, "groff", "-man", "-Tutf8", "-ww", "-P-cbou")), " ")
		for _, want := range wants {
			if !strings.Contains(text, want) || strings.Contains(text, "secret") {
				t.Errorf("want %q and nothing hidden in:\n%s", want, text)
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
compadd() { local -a m; if (($@[(I)-[OAD]])); then builtin compadd "$@"; return; fi; builtin compadd -O m "$@"; print -rl -- $m >>~/matches; builtin compadd "$@" }
finish() { exit }; zle -N finish; bindkey "^X" finish' >~/setup
zpty -w shell 'source ~/setup; print READY$((1+1))'; zpty -r shell seen '*READY2*'
zpty -n -w shell "$2"$'\t\C-x'; while zpty -r shell seen; do :; done; touch ~/matches; cat ~/matches`
)

func TestCompletion(t *testing.T) {
	tool, wrapper := models()
	for shell, driver := range map[string][]string{
		"bash": {"-c", bashDriver, "bash"}, "zsh": {"-f", "-c", zshDriver, "zsh"}, "fish": {"--no-config", "-c", fishDriver},
	} {
		t.Run(shell, func(t *testing.T) {
			dir := t.TempDir()
			for _, app := range []*kong.Application{tool, wrapper} {
				script, err := Completion(app, shell)
				if err != nil || os.WriteFile(filepath.Join(dir, "_"+app.Name), []byte(script), 0o644) != nil {
					t.Fatal(err)
				}
			}
			for line, want := range map[string]string{
				"tool s":                          "setup status",
				"tool setup ":                     "sge",
				"tool status --no":                "--no-color",
				"tool status --j":                 "--json",
				"tool setup sge -q status --per ": "job slot",
				"tool setup sge --per=s":          "slot",
				"tool setup sge --per job --q":    "--queue",
				"wrapper -n 2 --busy ":            "fail wait",
				"wrapper --sec":                   "",
				"wrapper -n 2 --b":                "--busy",
				"wrapper -n 2 mkfif":              "mkfifo",
				"wrapper true --bus":              "",
			} {
				name, _, _ := strings.Cut(line, " ")
				offered := strings.Fields(output(t, "", shell, append(driver, filepath.Join(dir, "_"+name), line)...))
				if got := strings.Join(slices.Compact(slices.Sorted(slices.Values(offered))), " "); got != want {
					t.Errorf("%q offers %q, want %q", line, got, want)
				}
			}
		})
	}
	if _, err := Completion(tool, "tcsh"); err == nil {
		t.Error("tcsh was accepted")
	}
}
