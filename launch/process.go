//go:build amd64 || arm64

package main

import (
	"syscall"
	"unsafe"
)

// signalSet is the kernel's set of 64 signals.
type signalSet uint64

// blockSignals keeps every signal that a job can cause from ending the launcher, and returns the earlier mask.
func blockSignals() signalSet {
	earlier := setSignalMask(^signalSet(0))
	var defaultAction [4]uintptr // while SIGCHLD is ignored, a child's status is lost
	_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(syscall.SIGCHLD),
		uintptr(unsafe.Pointer(&defaultAction)), 0, unsafe.Sizeof(earlier), 0, 0)
	return earlier
}

func setSignalMask(mask signalSet) (earlier signalSet) {
	const replace = 2 // SIG_SETMASK
	_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGPROCMASK, replace, uintptr(unsafe.Pointer(&mask)),
		uintptr(unsafe.Pointer(&earlier)), unsafe.Sizeof(mask), 0, 0)
	return earlier
}

// runHook runs the named program from the launcher's own directory, and returns its status as a shell would.
// The wait has no deadline of its own: the hook has one for each step, and a site's script may take an hour.
func runHook(name string, args **byte, memoryLimited bool, signals signalSet) int {
	pid, _, errno := syscall.RawSyscall6(syscall.SYS_CLONE, uintptr(syscall.SIGCHLD), 0, 0, 0, 0, 0)
	if errno != 0 {
		return statusCannotRun
	}
	if pid == 0 {
		if name == "prolog" { // one that outlived the launcher could meet the job's next run
			_, _, _ = syscall.RawSyscall(syscall.SYS_PRCTL, syscall.PR_SET_PDEATHSIG, uintptr(syscall.SIGKILL), 0)
		}
		setSignalMask(signals)
		if memoryLimited {
			execute(name, "32", args) // a 32-bit Go program needs far less address space
		}
		execute(name, "", args)
		exit(statusCannotRun)
	}
	var status syscall.WaitStatus
	_, _, errno = syscall.RawSyscall6(syscall.SYS_WAIT4, pid, uintptr(unsafe.Pointer(&status)), 0, 0, 0, 0)
	switch {
	case errno != 0:
		return statusCannotRun
	case status.Signaled():
		return statusSignal + int(status.Signal())
	}
	return status.ExitStatus()
}

// execute returns only if the program cannot be started.
func execute(name, suffix string, args **byte) {
	var path buffer
	path.addOwnDirectory()
	path.add(name)
	path.add(suffix)
	// A hook does one thing at a time, and starts sooner with one processor.
	environment := [2]*byte{unsafe.StringData("GOMAXPROCS=1\x00")}
	_, _, _ = syscall.RawSyscall(syscall.SYS_EXECVE, uintptr(unsafe.Pointer(&path.bytes)),
		uintptr(unsafe.Pointer(args)), uintptr(unsafe.Pointer(&environment)))
}

func exit(status int) { _, _, _ = syscall.RawSyscall(syscall.SYS_EXIT_GROUP, uintptr(status), 0, 0) }
