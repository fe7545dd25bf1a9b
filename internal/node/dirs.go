package node

import (
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// AllDataDirs lists this host's data_dir and, where that has {host} in it, those of the other hosts that can be seen from here.
func (n *Node) AllDataDirs() []string {
	source, _ := config.Read(n.Tree.Config())
	anyHost, _ := config.Parse(source, n.Tree.Config(), "*")
	others, _ := filepath.Glob(string(anyHost.DataDir))
	return slices.Compact(slices.Sorted(slices.Values(append(others, n.Store.DataDir))))
}

// userDirs lists where the caller's own files may be, the best place first. The last is for a user without a home.
// Hosts and installations may share a home, so each has a directory of its own there.
func (n *Node) userDirs(environ []string) (dirs []string) {
	own := n.Store.Host
	if n.Config.StateDir != config.Default().StateDir {
		own += fmt.Sprintf("-%08x", crc32.ChecksumIEEE([]byte(n.Config.StateDir)))
	}
	if state := proc.Getenv(environ, "XDG_STATE_HOME"); filepath.IsAbs(state) {
		dirs = append(dirs, filepath.Join(state, "gpulease", own))
	}
	if home, err := os.Stat(proc.Getenv(environ, "HOME")); err == nil && files.Owner(home) == os.Geteuid() { // sudo may keep another's
		path, _ := filepath.Abs(proc.Getenv(environ, "HOME"))
		dirs = append(dirs, filepath.Join(path, ".local/state/gpulease", own))
	}
	return append(dirs, fmt.Sprintf("/var/tmp/gpulease-%d-%s", os.Geteuid(), own))
}

// isPrivate reports whether a directory is the caller's, and closed to others.
func isPrivate(dir string) bool {
	info, err := os.Lstat(dir)
	return err == nil && info.IsDir() && files.Owner(info) == os.Geteuid() && info.Mode()&0o022 == 0
}

// UserDirs lists the directories that hold the caller's own files.
func (n *Node) UserDirs(environ []string) []string {
	return slices.DeleteFunc(n.userDirs(environ), func(dir string) bool { return !isPrivate(dir) })
}

// MakeUserDir returns the directory for the caller's own files.
func (n *Node) MakeUserDir(environ []string) (string, error) {
	dirs := n.userDirs(environ)
	for _, dir := range dirs {
		if os.MkdirAll(dir, 0o700) == nil && isPrivate(dir) {
			return dir, nil
		}
	}
	return "", fmt.Errorf("%s cannot be made; set XDG_STATE_HOME to a directory of your own", dirs[0])
}
