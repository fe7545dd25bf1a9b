package qwrap

import (
	"bytes"
	"slices"
	"strings"
	"testing"
)

func TestSplitQsub(t *testing.T) {
	line := splitQsub(strings.Fields("-cwd -pe smp 4 -binding pe linear:2 -h -N a -N b -b Yes job.sh -N c"))
	if name, _ := line.option("-N"); name != "b" || !line.says("-b", "y") || !slices.Equal(line.command, []string{"job.sh", "-N", "c"}) {
		t.Errorf("got %q", line)
	}
}

func FuzzWrapScript(f *testing.F) {
	f.Add("\njob_name: a\nshell_list: NONE:/usr/bin/python3\nscript_file: a\nscript_ptr:", "a\n#$", []byte("#! /bin/sh -e\r\n#$ -N x\n"))
	f.Fuzz(func(t *testing.T, answer, arg string, script []byte) {
		_, wrapped := wrapScript([]string{"qwrap", "--"}, parseVerified(answer), []string{arg}, script)
		if rest := bytes.SplitN(wrapped, []byte("\n"), 3)[2]; !bytes.Equal(rest, script) {
			t.Errorf("got %q", wrapped)
		}
	})
}
