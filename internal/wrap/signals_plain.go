//go:build !exactsignals

package wrap

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// initialSignals returns nothing without the tag exactsignals. The runtime itself leaves SIGHUP,
// SIGINT and the job control signals ignored, which covers nohup and background commands.
func initialSignals() (ignored []syscall.Signal, mask *unix.Sigset_t) { return nil, nil }
