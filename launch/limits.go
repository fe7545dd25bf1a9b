//go:build amd64 || arm64

package main

import (
	"syscall"
	"unsafe"
)

const (
	unlimited = ^uint64(0)
	stackSize = 8 << 20 // under a huge h_stack, a 32-bit program has no room for anything else
)

// liftLimits undoes the job's resource limits, and reports whether memory is still limited:
// root in a container may be unable to raise a hard limit.
func liftLimits() (memoryLimited bool) {
	setLimit(syscall.RLIMIT_CPU, unlimited)
	setLimit(syscall.RLIMIT_FSIZE, unlimited)
	setLimit(syscall.RLIMIT_STACK, stackSize)
	setLimit(syscall.RLIMIT_CORE, 0) // a core file of root's would land in the job's directory
	addressSpace := setLimit(syscall.RLIMIT_AS, unlimited)
	data := setLimit(syscall.RLIMIT_DATA, unlimited)
	return !addressSpace || !data
}

// setLimit sets a limit, or else raises it as far as the hard limit. It reports whether it was set.
func setLimit(resource uintptr, value uint64) bool {
	var old syscall.Rlimit
	_, _, _ = syscall.RawSyscall6(syscall.SYS_PRLIMIT64, 0, resource, 0, uintptr(unsafe.Pointer(&old)), 0, 0)
	if prlimit(resource, syscall.Rlimit{Cur: value, Max: max(value, old.Max)}) {
		return true
	}
	prlimit(resource, syscall.Rlimit{Cur: old.Max, Max: old.Max})
	return false
}

func prlimit(resource uintptr, limit syscall.Rlimit) bool {
	_, _, errno := syscall.RawSyscall6(syscall.SYS_PRLIMIT64, 0, resource, uintptr(unsafe.Pointer(&limit)), 0, 0, 0)
	return errno == 0
}
