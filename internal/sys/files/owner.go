package files

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// AsOwner runs do with the file rights of whoever owns path. Root thus gives nothing away
// when it writes among a scheduler's files, and can write them on NFS with root squashed.
func AsOwner(path string, do func() error) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if os.Geteuid() != 0 || Owner(info) == 0 {
		return do()
	}
	runtime.LockOSThread() // the file-system uid belongs to a thread
	defer runtime.UnlockOSThread()
	if err := unix.Setfsuid(Owner(info)); err != nil {
		return err
	}
	defer func() { _ = unix.Setfsuid(0) }()
	return do()
}
