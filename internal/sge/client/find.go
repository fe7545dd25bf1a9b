package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// Find finds the commands that go with an environment. dirs are searched first.
func Find(environ []string, dirs ...string) (Client, error) {
	dirs = append(dirs, proc.Getenv(environ, "SGE_BINARY_PATH"))
	dirs = append(dirs, filepath.SplitList(proc.Getenv(environ, "PATH"))...)
	if root := proc.Getenv(environ, "SGE_ROOT"); root != "" {
		arches, _ := filepath.Glob(filepath.Join(root, "bin", "*lx*"))
		dirs = append(dirs, arches...)
	}
	dirs = append(dirs, filepath.SplitList(run.SystemPath)...)
	for i, dir := range dirs {
		c := Client{dirs: dirs[i:], Environ: append(slices.Clone(environ), "SGE_SINGLE_LINE=1")}
		if filepath.IsAbs(dir) && c.startsWithGridEngine() {
			return c, nil
		}
	}
	return Client{}, errors.New("the Grid Engine commands are not found; source $SGE_ROOT/default/common/settings.sh")
}

// startsWithGridEngine looks at the first directory. Other schedulers have a qstat too, but no qconf.
// Some sites give their users only a few of the commands, so a qstat that stands alone is asked.
func (c Client) startsWithGridEngine() bool {
	has := func(name string) bool { _, err := exec.LookPath(filepath.Join(c.dirs[0], name)); return err == nil }
	if has("qconf") || !has("qstat") || has("pbsnodes") {
		return has("qconf")
	}
	help, _ := c.Run(context.Background(), "qstat", "-help")
	return bytes.Contains(help, []byte("[-explain "))
}

// Path is where a command is.
func (c Client) Path(name string) string {
	path, _ := run.Find(name, c.dirs...)
	return cmp.Or(path, filepath.Join(c.dirs[0], name))
}
