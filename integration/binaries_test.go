package integration

import (
	"debug/elf"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

func TestBinariesAreStaticAndSmall(t *testing.T) {
	t.Parallel()
	in := cluster.Install(t, 0, "")
	hooks, _ := filepath.Glob(in.Libexec("*log*"))
	for _, path := range append(hooks, in.Libexec("launch"), in.Libexec("loadsensor"), in.Bin("gpulease"), in.Bin("qwrap")) {
		binary, err := elf.Open(path)
		in.Check(err)
		equal(t, path+" needs a loader", slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }), false)
		in.Check(binary.Close())
		info, err := os.Stat(path)
		in.Check(err)
		if info.Size() >= 8_000_000 {
			t.Errorf("%s has %d bytes", path, info.Size())
		}
	}
}

func TestHooksOutsideAJobEndSafely(t *testing.T) {
	t.Parallel()
	in := cluster.Install(t, 1, "")
	ends := func(hook string) string {
		out, _ := cluster.Exec("sh", "-c", `"$0" "$1" 2>/dev/null; echo $?`, in.Libexec("launch"), hook)
		return strings.TrimSpace(out)
	}
	equal(t, "a prolog with no job", ends("prolog"), "99")
	equal(t, "an epilog with no job", ends("epilog"), "0")
	for _, hook := range []string{"prolog", "epilog"} {
		in.Write("prefix/libexec/gpulease/"+hook, "#!/bin/sh\nkill -KILL $$\n")
	}
	equal(t, "a killed prolog", ends("prolog"), "99")
	equal(t, "a killed epilog", ends("epilog"), "0")
}

func TestStatusIsColouredOnATerminalOnly(t *testing.T) {
	t.Parallel()
	in := cluster.Install(t, 2, "")
	status := in.Bin("gpulease") + " status"
	for command, coloured := range map[string]bool{
		status + " | cat": false, "TERM=xterm NO_COLOR= " + status: true, "TERM=xterm NO_COLOR=1 " + status: false,
		status + " --watch | grep -m 2 free$": false,
	} {
		out, err := cluster.Exec("script", "-qec", command, "/dev/null")
		in.Check(err)
		contains(t, out, "[........] 0.0/4G")
		equal(t, "colour from "+command, strings.Contains(out, "\x1b["), coloured)
	}
}

func TestHooksLinkOnlyWhatAJobNeeds(t *testing.T) {
	t.Parallel()
	packages, err := cluster.Exec("go", "list", "-C", cluster.Checkout(), "-deps", "./prolog", "./epilog")
	if err != nil {
		t.Fatal(err)
	}
	contains(t, packages, "/internal/hook\n")
	for _, name := range []string{"setup", "doctor", "plan", "qwrap", "wrap", "kong"} {
		equal(t, "the hooks link "+name, strings.Contains(packages, "/"+name+"\n"), false)
	}
}
