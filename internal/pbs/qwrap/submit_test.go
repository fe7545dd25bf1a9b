package qwrap

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/pbstest"
)

func TestCopyOptions(t *testing.T) {
	job := client.ParseRecords(pbstest.Recorded(t, "qstat-f.txt")).Find("5.master")
	pbstest.Same(t, strings.Join(copyOptions(job, "submit", ""), " "), "-f -C  -q submit -N waiting -j n -k n -m a -p 0 -P _pbs_project_default "+
		"-o master:/home/alice/ -e master:/home/alice/ -l place=pack -l select=1:gpu=9:ncpus=1")
}

func TestWrapScript(t *testing.T) {
	cmd := exec.Command("/bin/sh")
	script := wrapScript("a.sh", "#!/bin/sh\r\n#PBS -l mem=1gb\r\necho \"it's $1\"\r\n#PBS -q late\r\n", []string{"env"}, []string{"$x y"})
	cmd.Stdin, cmd.Env = strings.NewReader(script), []string{"TMPDIR=" + t.TempDir()}
	out, err := cmd.CombinedOutput()
	pbstest.Same(t, err, nil)
	pbstest.Same(t, string(out), "it's $x y\n")
	pbstest.Same(t, strings.HasPrefix(script, "#!/bin/sh\n#PBS -l mem=1gb\n#PBS -N a.sh\nscript="), true)

	options, command := splitQsub([]string{"-V", "-l", "mem=1gb", "-Ntrain", "-hq", "long", "a.sh", "-x"})
	pbstest.Same(t, len(options), 6)
	pbstest.Same(t, command, []string{"a.sh", "-x"})
}

func FuzzSubmit(f *testing.F) {
	f.Add("-l mem=1gb -V a.sh x", "#!/bin/sh\n#PBS -N x\ntrue\n")
	f.Fuzz(func(t *testing.T, line, script string) {
		options, command := splitQsub(strings.Fields(line))
		pbstest.Same(t, len(options)+len(command), len(strings.Fields(line)))
		wrapScript(line, script, options, command)
	})
}

func FuzzJobRecord(f *testing.F) {
	f.Add(pbstest.Recorded(f, "qstat-f.txt"))
	f.Fuzz(func(t *testing.T, out string) {
		for _, r := range client.ParseRecords(out) {
			pbstest.Same(t, copyOptions(r, "", "")[0], "-f")
			submitEnviron(parseVariables(r.Values["Variable_List"]), strings.Fields(out))
		}
		xmlTexts(out)
	})
}
