package wrap

import (
	"os"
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

// notify catches those of the signals that are not ignored.
func notify(wanted ...syscall.Signal) chan os.Signal {
	signals := make(chan os.Signal, 2*len(wanted))
	for _, sig := range wanted {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	return signals
}
