package doctor

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/files"
)

// checkOwnership finds what root runs or obeys, and someone else could change.
// Where root runs nothing, as with qwrap in a home directory, the tree may be the user's own.
func checkOwnership(f *Findings, n *node.Node, inCluster, dataDirAnswers bool) {
	paths, _ := filepath.Glob(n.Tree.Libexec("*"))
	snippets, _ := filepath.Glob(n.Tree.Share("*")) // root's login shell runs the profile snippet
	paths = append(paths, snippets...)
	paths = append(paths, n.Tree.Bin("gpulease"), n.Tree.Config(), n.Store.StateDir,
		string(n.Config.Health.Check), string(n.Config.Probe.NvidiaSMI), string(n.Config.Probe.NVML))
	if dataDirAnswers {
		paths = append(paths, n.Store.DataDir)
	}
	before := len(*f)
	var seen []string
	for _, path := range paths {
		for below := false; len(path) > 1 && !slices.Contains(seen, path); path, below = filepath.Dir(path), true {
			seen = append(seen, path)
			info, err := os.Stat(path)
			if err != nil {
				continue
			}
			owner, groupWrites := files.Owner(info), info.Mode()&0o020 != 0 && files.Group(info) != 0
			switch {
			case (info.Mode()&0o002 != 0 || groupWrites) && (!below || info.Mode()&fs.ModeSticky == 0):
				f.Fault("ownership", path+" can be changed by users, who could then act as root", "chmod go-w "+path)
			case owner != 0 && owner != os.Geteuid():
				f.Fault("ownership", fmt.Sprintf("%s belongs to uid %d, who could act as root through it", path, owner), "chown root "+path)
			case owner != 0 && inCluster:
				f.Warn("ownership", path+" belongs to you: fine for qwrap, but not for hooks that run as root", "chown root "+path)
			}
		}
	}
	lock := filepath.Join(n.Store.StateDir, "lock")
	if info, err := os.Stat(lock); err == nil && info.Mode().Perm()&0o077 != 0 {
		f.Fault("ownership", lock+" can be opened by users, who could then block every job", "chmod 600 "+lock)
	}
	if len(*f) == before {
		f.OK("ownership", "no other user can change the programs, the configuration or the state")
	}
}
