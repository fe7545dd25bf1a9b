package wrap

import (
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

// restoreSignals gives this thread the ignored signals and the mask that the process started
// with, for a program to inherit. The signal keep stays as it is, if not 0.
func restoreSignals(keep syscall.Signal) {
	ignored, mask := initialSignals()
	for _, sig := range ignored {
		if sig != keep {
			signal.Ignore(sig)
		}
	}
	if mask != nil {
		_ = unix.PthreadSigmask(unix.SIG_SETMASK, mask, nil)
	}
}
