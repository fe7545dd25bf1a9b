package integration

import (
	"bytes"
	"debug/buildinfo"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

func TestOnlyQwrapReadsTheRuntimesVariables(t *testing.T) {
	t.Parallel()
	in := cluster.Install(t, 0, "")
	helpers, _ := filepath.Glob(in.Libexec("*"))
	for _, path := range append(helpers, in.Bin("gpulease"), in.Bin("qwrap")) {
		program, err := os.ReadFile(path)
		in.Check(err)
		if bytes.HasPrefix(program, []byte("#!")) {
			continue
		}
		info, err := buildinfo.Read(bytes.NewReader(program))
		in.Check(err)
		equal(t, path+" has the tag exactsignals", strings.Contains(info.String(), "exactsignals"), path == in.Bin("qwrap"))
	}
}
