// Package watch tells when directories change.
package watch

import (
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"
)

// Events says which changes count.
type Events uint32

// A subdirectory comes or goes; a file is renamed into place.
const (
	Subdirectories Events = unix.IN_CREATE | unix.IN_DELETE
	Replacements   Events = unix.IN_MOVED_TO
)

// Dirs watches a set of directories. A removed one leaves the set by itself.
type Dirs struct {
	// Changed gets a value after one or more changes.
	Changed chan struct{}
	events  Events
	fd      int
	file    *os.File
}

// New starts a watch on no directory yet. Where the kernel refuses one, Changed stays
// silent, so callers must also look from time to time.
func New(events Events) *Dirs {
	d := &Dirs{events: events, Changed: make(chan struct{}, 1)}
	var err error
	d.fd, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err == nil {
		d.file = os.NewFile(uintptr(d.fd), "inotify")
		go d.read()
	}
	return d
}

// Add puts a directory into the set, and reports whether it is watched.
func (d *Dirs) Add(dir string) bool {
	_, err := unix.InotifyAddWatch(d.fd, dir, uint32(d.events)|unix.IN_ONLYDIR)
	return err == nil
}

// Close ends the watch.
func (d *Dirs) Close() error { return d.file.Close() }

func (d *Dirs) read() {
	buffer := make([]byte, 4096)
	for {
		n, err := d.file.Read(buffer)
		if err != nil {
			return
		}
		for events := buffer[:n]; len(events) >= unix.SizeofInotifyEvent; {
			mask, length := binary.NativeEndian.Uint32(events[4:]), binary.NativeEndian.Uint32(events[12:])
			events = events[unix.SizeofInotifyEvent+length:]
			if mask&(unix.IN_ISDIR|unix.IN_MOVED_TO|unix.IN_Q_OVERFLOW) != 0 {
				select {
				case d.Changed <- struct{}{}:
				default:
				}
			}
		}
	}
}
