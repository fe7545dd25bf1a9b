//go:build amd64 || arm64

package main

import (
	"syscall"
	"unsafe"
)

// openShepherdFile opens a file in the working directory of the shepherd, which is our parent, for appending.
func openShepherdFile(name string) (file uintptr, ok bool) {
	var path buffer
	parent, _, _ := syscall.RawSyscall(syscall.SYS_GETPPID, 0, 0, 0)
	path.addWithNumber("/proc/#/cwd/", int(parent))
	path.add(name)
	const flags = syscall.O_WRONLY | syscall.O_APPEND | syscall.O_NOFOLLOW | syscall.O_NONBLOCK | syscall.O_CLOEXEC
	file, _, errno := syscall.RawSyscall(syscall.SYS_OPENAT, 0, uintptr(unsafe.Pointer(&path.bytes)), flags)
	return file, errno == 0
}

// explain tells the job's log and the qmaster, with number in place of "#".
func explain(reason string, number int) {
	var line buffer
	line.add("gpulease: ")
	line.addWithNumber(reason, number)
	line.add("\n")
	line.writeTo(uintptr(syscall.Stderr))
	if file, ok := openShepherdFile("error"); ok {
		line.writeTo(file)
	}
}

// writeFallback says what becomes of the job if the launcher is killed, which would otherwise put the queue into error.
//
// When the shepherd's file "exit_status" has grown during a hook, the shepherd ignores the hook's status, and ends with
// the first number in that file (do_prolog and do_epilog in shepherd.c). A number that is there already is left to decide.
func writeFallback(name string) (file uintptr, written bool) {
	const (
		reschedule = "25\n" // SSTATE_AGAIN, which a prolog's status of 99 also leads to
		finished   = "0\n"
		seekEnd    = 2
	)
	file, ok := openShepherdFile("exit_status")
	if !ok {
		return 0, false
	}
	if size, _, errno := syscall.RawSyscall(syscall.SYS_LSEEK, file, 0, seekEnd); errno != 0 || size > 0 {
		return 0, false
	}
	var line buffer
	if name == "prolog" {
		line.add(reschedule)
	} else {
		line.add(finished)
	}
	line.writeTo(file)
	return file, true
}

// removeFallback lets the launcher's own status decide again.
func removeFallback(file uintptr) { _, _, _ = syscall.RawSyscall(syscall.SYS_FTRUNCATE, file, 0, 0) }
