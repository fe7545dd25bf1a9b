package cli

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestCommandIsKeptAsWritten(t *testing.T) {
	for _, c := range []struct {
		args, command []string
		submit        bool
	}{
		{[]string{"ls", "-n", "--help", "\xff", ""}, []string{"ls", "-n", "--help", "\xff", ""}, false},
		{[]string{"-n", "2", "--", "ls", "--", "a,b"}, []string{"ls", "--", "a,b"}, false},
		{[]string{"--", "submit", "x"}, []string{"submit", "x"}, false},
		{[]string{"-n2", "submit", "-q", "all.q", "job.sh"}, []string{"-q", "all.q", "job.sh"}, true},
	} {
		in, err := Parse(c.args, io.Discard)
		if err != nil || !slices.Equal(in.Command, c.command) || in.Submit != c.submit {
			t.Errorf("%q: got %q, submit %v, %v", c.args, in.Command, in.Submit, err)
		}
	}
}

func TestValues(t *testing.T) {
	in, err := Parse(strings.Fields("--gpu 1,GPU-AB,1 --min-memory 20GiB --min-free=1g --timeout 90 --delay 1d --pick share x"), io.Discard)
	r := in.Request
	if err != nil || !slices.Equal(r.Only, []string{"1", "gpu-ab"}) || r.MinMemoryMiB != 20480 || r.MinFreeMemoryMiB != 1024 ||
		in.Timeout != 90*time.Second || in.Delay != 24*time.Hour || r.Policy != "share" {
		t.Errorf("got %+v, %v", in, err)
	}
}

func TestMistakes(t *testing.T) {
	for args, want := range map[string]string{
		"":                      "no command",
		"-n 0 x":                "--cpu for none",
		"-n 3 --gpu 0,1 x":      "more than --gpu names",
		"--gpu first x":         "names no GPU",
		"--gpu= x":              "--gpu",
		"--buzy wait x":         "--busy",
		"--busy later x":        "requeue",
		"--min-memory 20 x":     "with a unit",
		"--min-capability 86 x": "with a point",
		"--timeout soon x":      "with a unit",
		"--cpu -n 1 x":          "claim no GPU",
		"--cpu --shell":         "together",
		"--shell x":             "take no command",
		"--per-rank submit x":   "cannot be combined",
	} {
		if _, err := Parse(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}

func TestHelp(t *testing.T) {
	var out strings.Builder
	if _, err := Parse([]string{"--help"}, &out); !errors.Is(err, ErrDone) || !strings.Contains(out.String(), "--per-rank") {
		t.Errorf("got %v and %q", err, out.String())
	}
}

func FuzzParse(f *testing.F) {
	f.Add("-qn 2 --timeout=1h -- a --b")
	f.Add("--gpu 0,1 submit -cwd x")
	f.Fuzz(func(t *testing.T, line string) {
		args := strings.Split(line, " ")
		in, err := Parse(args, io.Discard)
		if err == nil && !slices.Equal(in.Command, args[len(args)-len(in.Command):]) {
			t.Errorf("%q gives the command %q", args, in.Command)
		}
	})
}
