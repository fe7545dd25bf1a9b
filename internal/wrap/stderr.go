package wrap

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// commandErrors is a command's standard error, to which its keeper writes warnings. The keeper has inherited it,
// and lets go once the command has, so that no reader of a pipe waits for the keeper.
type commandErrors struct {
	path     string
	released atomic.Bool
}

func followErrors(pid int) *commandErrors {
	e := &commandErrors{path: fmt.Sprintf("/proc/%d/fd/2", pid)}
	go func() {
		const firstPause, longestPause = time.Second, 30 * time.Second
		for pause := firstPause; !e.released.Load(); pause = min(2*pause, longestPause) {
			time.Sleep(pause)
			own, _ := os.Stderr.Stat()
			theirs, err := os.Stat(e.path)
			if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(own, theirs) {
				e.release()
			}
		}
	}()
	return e
}

func (e *commandErrors) release() {
	e.released.Store(true)
	_ = unix.Dup3(1, 2, 0) // /dev/null
}

// Write goes to where the command's errors go now.
func (e *commandErrors) Write(line []byte) (int, error) {
	if !e.released.Load() {
		return os.Stderr.Write(line)
	}
	file, err := os.OpenFile(e.path, os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.Write(line)
}
