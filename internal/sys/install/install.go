// Package install finds the installed tree from the running binary's own place.
package install

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Version is set by the linker.
var Version = "unknown"

// Tree is an installation: bin, libexec/gpulease, share/gpulease and etc below Prefix.
type Tree struct{ Prefix string }

// Find returns the tree that holds the running binary, through any symbolic link.
func Find() (Tree, error) {
	self, err := os.Executable()
	if err != nil {
		return Tree{}, fmt.Errorf("find this program's own path: %w", err)
	}
	dir := filepath.Dir(self)
	if prefix, ok := strings.CutSuffix(dir, "/libexec/gpulease"); ok {
		return Tree{Prefix: filepath.Join("/", prefix)}, nil
	}
	return Tree{Prefix: filepath.Dir(dir)}, nil
}

// Bin is the path of a command for people.
func (t Tree) Bin(name string) string { return filepath.Join(t.Prefix, "bin", name) }

// Libexec is the path of a program that a scheduler runs.
func (t Tree) Libexec(name string) string { return filepath.Join(t.Prefix, "libexec/gpulease", name) }

// Share is the path of a shipped file, such as a profile snippet.
func (t Tree) Share(name string) string { return filepath.Join(t.Prefix, "share/gpulease", name) }

// Config is the path of the configuration file, which need not exist.
func (t Tree) Config() string {
	if t.Prefix == "/usr" {
		return "/etc/gpulease.toml"
	}
	return filepath.Join(t.Prefix, "etc/gpulease.toml")
}

// Host is the short host name, in lower case.
func Host() string {
	name, _ := os.Hostname()
	return ShortHost(name)
}

// ShortHost drops the domain and the letter case of a host name.
func ShortHost(name string) string {
	short, _, _ := strings.Cut(name, ".")
	return strings.ToLower(short)
}
