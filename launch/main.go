//go:build amd64 || arm64

// Command launch starts the prolog or the epilog for Grid Engine, so that no job can act as
// root through a hook, or put a queue into error:
//
//	root@PREFIX/libexec/gpulease/launch prolog|epilog [ARGUMENT...]
//
// Grid Engine starts it as root with the job's variables and resource limits. A dynamic loader
// obeys such variables, and so does the Go runtime, which also dies under h_vmem=500M. So launch
// is static, and never starts the runtime: the linker's -E makes entry its first instruction.
//
// Nothing in this package may therefore allocate, start a goroutine, or rely on a package's
// initialisation. It uses fixed buffers and raw system calls only.
package main

import (
	"os"
	"syscall"
	"unsafe"
)

// main runs only in a build without -E, in which the job's variables have already had their effect.
func main() {
	_, _ = os.Stderr.WriteString("gpulease: launch was built without its entry point; build it with make\n")
	os.Exit(statusRetry)
}

// entry is in assembly. It calls start with the stack that the kernel has prepared.
func entry()

// Only the linker and the assembly name these two, and a linter reads neither.
var _, _ = entry, start

// initialStack is the argument count, the arguments, nil, the variables, and nil.
type initialStack struct {
	count int
	words [1 << 28]*byte
}

func start(stack *initialStack) {
	signals := blockSignals()
	for i := stack.count + 1; stack.words[i] != nil; i++ {
		clear(cString(stack.words[i]))
	}
	memoryLimited := liftLimits()

	name := ""
	if stack.count > 1 {
		word := cString(stack.words[1])
		name = unsafe.String(unsafe.SliceData(word), len(word))
	}
	if name != "prolog" && name != "epilog" {
		explain("the hook line names neither prolog nor epilog; run gpulease setup sge again", 0)
		exit(statusRetry)
	}
	fallback, written := writeFallback(name)
	ended := runHook(name, &stack.words[1], memoryLimited, signals)
	status, reason := outcome(name, ended, memoryLimited)
	if reason != "" {
		explain(reason, ended)
	}
	if written {
		removeFallback(fallback)
	}
	exit(status)
}

// What a hook's status means to the shepherd. Any other value puts the queue into error.
const (
	statusOK    = 0
	statusRetry = 99
	statusNever = 100
	statusSite  = 101 // passes on the failure of the site's own script

	// As in a shell.
	statusCannotRun = 127
	statusSignal    = 128
)

// outcome turns the way in which a hook ended into a status that is safe for the queue.
// A "#" in the reason stands for the hook's own status.
func outcome(name string, ended int, memoryLimited bool) (status int, reason string) {
	switch {
	case ended == statusOK || ended == statusRetry || ended == statusNever || ended == statusSite:
		return ended, ""
	case name == "epilog":
		return statusOK, "" // the sensor reclaims the lease
	case memoryLimited && ended != statusSignal+int(syscall.SIGKILL):
		return statusNever, "the prolog cannot run within this job's memory limit; raise h_vmem and h_data"
	}
	return statusRetry, "the prolog died with status #; the job will be tried again"
}
