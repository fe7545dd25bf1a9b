package qwrap

import (
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/pbstest"
)

func TestCopyOptions(t *testing.T) {
	job := client.ParseRecords(pbstest.Recorded(t, "qstat-f.txt")).Find("5.master")
	pbstest.Same(t, strings.Join(copyOptions(job, "submit", ""), " "), "-f -C  -q submit -N waiting -j n -k n -m a -p 0 "+
		"-P _pbs_project_default -o master:/home/alice/ -e master:/home/alice/ -l place=pack -l select=1:gpu=9:ncpus=1")
}

func TestSplitQsub(t *testing.T) {
	options, command := splitQsub(client.PBS, []string{"-V", "-l", "mem=1gb", "-Ntrain", "-hq", "long", "a.sh", "-x"})
	pbstest.Same(t, len(options), 6)
	pbstest.Same(t, command, []string{"a.sh", "-x"})
	_, command = splitQsub(client.TORQUE, []string{"-t", "1-3", "-d", "/", "a.sh"})
	pbstest.Same(t, command, []string{"a.sh"})
}

func FuzzSubmit(f *testing.F) {
	f.Add("-l mem=1gb -V a.sh x\ny", "#!/bin/sh\n#PBS -N x\ntrue\n")
	f.Fuzz(func(t *testing.T, line, script string) {
		options, command := splitQsub(client.PBS, strings.Split(line, " "))
		pbstest.Same(t, len(options)+len(command), len(strings.Split(line, " ")))
		pbstest.Same(t, strings.Count(jobHeader(client.PBS, []byte(script), options, command), "\n"), 2)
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
