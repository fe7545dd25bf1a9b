// Package syslog sends lines to the local system log, and never waits for it.
// The standard log/syslog has no deadline, so a stuck log daemon would hang every prolog.
package syslog

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	daemon  = 3 << 3
	warning = 4
	info    = 6
)

// Info records a decision.
func Info(line string) { send(daemon|info, line) }

// Warn records something that an administrator should look at.
func Warn(line string) { send(daemon|warning, line) }

func send(priority int, line string) {
	message := fmt.Appendf(nil, "<%d>%s gpulease[%d]: %s\n",
		priority, time.Now().Format(time.Stamp), os.Getpid(), text.Plain(text.Cut(line, 2000)))
	for _, kind := range []int{unix.SOCK_DGRAM, unix.SOCK_STREAM} {
		fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return
		}
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: "/dev/log"}); err == nil {
			_, _ = unix.Write(fd, message)
		}
		_ = unix.Close(fd)
		if err != unix.EPROTOTYPE {
			return
		}
	}
}

// Report writes an error, if there is one, to the system log and to a job's.
func Report(jobLog io.Writer, err error) {
	if err != nil {
		Warn(err.Error())
		fmt.Fprintln(jobLog, "gpulease:", text.Plain(err.Error()))
	}
}

// Survive runs one part of a program, and reports false, after logging it, if the part has panicked.
func Survive(what string, part func()) (returned bool) {
	defer func() {
		if cause := recover(); cause != nil {
			Warn(fmt.Sprintf("failed in %s: %v", what, cause))
		}
	}()
	part()
	return true
}
