package files

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// A shared directory is one in which all users may create files, and each can change only their own.

// SharedMode is such a directory's mode.
const SharedMode = fs.ModeSticky | 0o777

// IsShared reports whether there is a shared directory that only root or the caller could replace.
func IsShared(dir string) bool {
	info, err := os.Lstat(dir)
	return err == nil && info.IsDir() && info.Mode()&SharedMode == SharedMode && (Owner(info) == 0 || Owner(info) == os.Geteuid())
}

// MakeShared makes such a directory, inside one that only root or the caller can change.
func MakeShared(dir string) error {
	if err := cmp.Or(MakeDir(filepath.Dir(dir)), create(dir)); err != nil {
		return err
	}
	return cmp.Or(os.Lchown(dir, os.Geteuid(), -1), os.Chmod(dir, SharedMode))
}

// OpenUntrusted opens a regular file that another user may have put there. It follows no link, and never blocks.
func OpenUntrusted(path string, flag int) (*os.File, fs.FileInfo, error) {
	f, err := os.OpenFile(path, flag|syscall.O_NOFOLLOW|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0o644)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", path)
	}
	if err != nil {
		_ = f.Close()
		return nil, nil, err
	}
	return f, info, nil
}

// Changed is when a file last changed. Unlike the time of modification, its owner cannot set it back.
func Changed(info fs.FileInfo) time.Time { return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix()) }
