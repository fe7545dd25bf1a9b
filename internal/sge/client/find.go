package client

import (
	"errors"
	"path/filepath"
	"slices"

	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// Find finds the commands that go with an environment. It looks for qconf,
// since other schedulers have a qstat too. dirs are searched first.
func Find(environ []string, dirs ...string) (Client, error) {
	get := func(name string) string { value, _ := proc.Lookup(environ, name); return value }
	dirs = append(dirs, get("SGE_BINARY_PATH"))
	dirs = append(dirs, filepath.SplitList(get("PATH"))...)
	if root := get("SGE_ROOT"); root != "" {
		arches, _ := filepath.Glob(filepath.Join(root, "bin", "lx*"))
		dirs = append(dirs, arches...)
	}
	qconf, err := run.Find("qconf", dirs...)
	if err != nil {
		return Client{}, errors.New("the Grid Engine commands are not found; source $SGE_ROOT/default/common/settings.sh")
	}
	return Client{dir: filepath.Dir(qconf), Environ: append(slices.Clone(environ), "SGE_SINGLE_LINE=1")}, nil
}
