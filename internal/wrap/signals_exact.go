//go:build exactsignals

package wrap

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The Go runtime replaces the signal dispositions and the mask before any of our code runs,
// and keeps the originals in private variables. Reading those needs -ldflags=-checklinkname=0,
// which only qwrap is built with. The linker does not compare types, so signals_test.go does.

//go:linkname initialHandlers runtime.fwdSig
var initialHandlers [65]uintptr

//go:linkname initialMask runtime.initSigmask
var initialMask [2]uint32

func initialSignals() (ignored []syscall.Signal, mask *unix.Sigset_t) {
	const ignore = 1 // SIG_IGN
	for sig, handler := range initialHandlers {
		if handler == ignore {
			ignored = append(ignored, syscall.Signal(sig))
		}
	}
	mask = new(unix.Sigset_t)
	*(*[2]uint32)(unsafe.Pointer(mask)) = initialMask
	return ignored, mask
}
