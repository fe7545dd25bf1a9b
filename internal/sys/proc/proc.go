// Package proc reads Linux processes and accounts.
package proc

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/files"
)

const (
	environLimit  = 8 << 20
	memoryTimeout = time.Second
)

// ID names one process for as long as the machine is up: a pid alone is used again.
type ID struct {
	PID   int    `json:"pid"`
	Start uint64 `json:"start"` // clock ticks after boot
}

// Process is what /proc/PID/stat says.
type Process struct {
	ID
	Name    string
	Parent  int
	Session int
	Zombie  bool
	Stopped bool
	Blocked bool // in a wait that no signal ends
}

func file(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// Stat describes a process. The error wraps fs.ErrNotExist when there is none.
func Stat(pid int) (Process, error) {
	data, err := readLine(file(pid, "stat"))
	if errors.Is(err, syscall.ESRCH) {
		err = fs.ErrNotExist
	}
	if err != nil {
		return Process{}, err
	}
	return parseStat(data)
}

// readLine reads a short file of /proc in three system calls. os.ReadFile makes ten, and a host has thousands of processes.
func readLine(path string) (string, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	var line [2048]byte
	n, err := unix.Read(fd, line[:])
	return string(line[:max(n, 0)]), err
}

// parseStat splits at the last ")", since a process chooses its own name.
func parseStat(line string) (Process, error) {
	open, end := strings.IndexByte(line, '('), strings.LastIndexByte(line, ')')
	fields := strings.Fields(line[end+1:])
	if open < 1 || end < open || len(fields) < 20 {
		return Process{}, fmt.Errorf("malformed process status %q", line)
	}
	// A main thread that has ended shows as Z while the other threads run on.
	p := Process{Name: line[open+1 : end], Zombie: fields[0] == "Z" && fields[17] == "1" || fields[0] == "X"}
	p.Blocked, p.Stopped = fields[0] == "D", fields[0] == "T"
	var errs [4]error
	p.PID, errs[0] = strconv.Atoi(line[:open-1])
	p.Parent, errs[1] = strconv.Atoi(fields[1])
	p.Session, errs[2] = strconv.Atoi(fields[3])
	p.Start, errs[3] = strconv.ParseUint(fields[19], 10, 64)
	return p, errors.Join(errs[:]...)
}

// Alive reports whether this very process still runs. In doubt it does.
func (id ID) Alive() bool {
	p, err := Stat(id.PID)
	if err != nil {
		// With hidepid, /proc hides other users' processes, but kill(2) still answers.
		return id.PID > 0 && !errors.Is(syscall.Kill(id.PID, 0), syscall.ESRCH)
	}
	return p.Start == id.Start && !p.Zombie
}

// Signal signals this very process, and no other that has taken its pid.
func (id ID) Signal(sig syscall.Signal) error {
	p, err := os.FindProcess(id.PID) // holds a pidfd where the kernel has them
	if err != nil {
		return err
	}
	defer func() { _ = p.Release() }()
	if !id.Alive() {
		return nil
	}
	return p.Signal(sig)
}

// All lists the live processes.
func All() []Process {
	dir, err := os.Open("/proc")
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	var all []Process
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			if p, err := Stat(pid); err == nil && !p.Zombie {
				all = append(all, p)
			}
		}
	}
	return all
}

// Ancestors lists a process, its parent, and so on up to init.
func Ancestors(pid int) []Process {
	var line []Process
	for pid > 0 && len(line) < 1000 {
		p, err := Stat(pid)
		if err != nil {
			break
		}
		line, pid = append(line, p), p.Parent
	}
	return line
}

// Credentials returns a process's real uid and its supplementary groups.
func Credentials(pid int) (uid int, groups []int, err error) {
	data, err := os.ReadFile(file(pid, "status"))
	if err != nil {
		return 0, nil, err
	}
	numbers := func(key string) (found []int) {
		_, rest, _ := strings.Cut(string(data), "\n"+key+":")
		line, _, _ := strings.Cut(rest, "\n")
		for _, field := range strings.Fields(line) {
			if n, err := strconv.Atoi(field); err == nil {
				found = append(found, n)
			}
		}
		return found
	}
	uids := numbers("Uid")
	if len(uids) == 0 {
		return 0, nil, fmt.Errorf("process %d shows no uid", pid)
	}
	return uids[0], numbers("Groups"), nil
}

// Environ returns the variables that a process started with, or nil if they cannot be read.
func Environ(pid int) []string { return words(pid, "environ") }

// Arguments returns a process's command line, or nil if it cannot be read.
func Arguments(pid int) []string { return words(pid, "cmdline") }

// words has a deadline, since the kernel reads these from the process's own memory,
// which a hung driver or file system can keep locked.
func words(pid int, name string) []string {
	path := file(pid, name)
	data, _ := files.Within(memoryTimeout, path, func() ([]byte, error) { return files.Read(path, environLimit) })
	if len(data) == 0 {
		return nil
	}
	return strings.Split(string(bytes.TrimSuffix(data, []byte{0})), "\x00")
}

// Lookup returns the last value of a variable in a list of NAME=value entries.
func Lookup(environ []string, name string) (value string, found bool) {
	for _, entry := range environ {
		if v, ok := strings.CutPrefix(entry, name+"="); ok {
			value, found = v, true
		}
	}
	return value, found
}

// Cwd returns a process's working directory.
func Cwd(pid int) (string, error) { return os.Readlink(file(pid, "cwd")) }

// BootID changes each time that the machine starts.
func BootID() string {
	line, _ := readLine("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(line)
}

// Uptime is the time since the machine started. Unlike the clock, nobody can set it.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now)
	return time.Duration(now.Nano())
}

// BootTime is when the machine started.
func BootTime() time.Time { return time.Now().Add(-Uptime()) }

// WithSocket returns the oldest other process that has a socket open, among those that the caller may look into, or 0.
func WithSocket(inode string) int {
	var oldest Process
	for _, p := range All() {
		if HasSocket(p.PID, inode) && p.PID != os.Getpid() && (oldest.PID == 0 || p.Start < oldest.Start) {
			oldest = p
		}
	}
	return oldest.PID
}

// HasSocket reports whether a process that the caller may look into has a socket open.
func HasSocket(pid int, inode string) bool {
	open, _ := os.ReadDir(file(pid, "fd"))
	return slices.ContainsFunc(open, func(fd fs.DirEntry) bool {
		target, _ := os.Readlink(file(pid, "fd/"+fd.Name()))
		return target == "socket:["+inode+"]"
	})
}

// WithDescendants adds to some processes all that are below them, parents first.
func WithDescendants(roots, all []Process) []Process {
	children := map[int][]Process{}
	for _, p := range all {
		if !slices.ContainsFunc(roots, func(root Process) bool { return root.PID == p.PID }) {
			children[p.Parent] = append(children[p.Parent], p)
		}
	}
	tree := slices.Clone(roots)
	for i := 0; i < len(tree); i++ {
		tree = append(tree, children[tree[i].PID]...)
	}
	return tree
}

// InCgroup reports whether a process is in a cgroup of this name, or in one below it.
func InCgroup(pid int, name string) bool {
	cgroups, _ := os.ReadFile(file(pid, "cgroup"))
	return strings.Contains(string(cgroups), "/"+name+"\n") || strings.Contains(string(cgroups), "/"+name+"/")
}

// LowerPriority raises a process's nice value to nice, unless that is 0. A pid of 0 is the calling thread.
func LowerPriority(pid, nice int) { lowerPriority(syscall.PRIO_PROCESS, pid, nice) }

// LowerGroupPriority does the same for the caller's process group.
func LowerGroupPriority(nice int) { lowerPriority(syscall.PRIO_PGRP, 0, nice) }

func lowerPriority(which, who, nice int) {
	raw, err := syscall.Getpriority(which, who) // 20 minus the nice value
	if err == nil && nice > max(20-raw, 0) {
		_ = syscall.Setpriority(which, who, nice)
	}
}

// Getenv is Lookup for a caller to whom a missing variable is an empty one.
func Getenv(environ []string, name string) string {
	value, _ := Lookup(environ, name)
	return value
}

// Inherited lists the descriptors, above the standard three, that this process was started with.
func Inherited() (fds []int) {
	open, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range open {
		fd, _ := strconv.Atoi(entry.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if err == nil && fd > 2 && flags&unix.FD_CLOEXEC == 0 { // the runtime's own have that flag
			fds = append(fds, fd)
		}
	}
	return fds
}

// OwnStderr opens a process's standard error. It is nil if that fails, or if the standard output goes to the same place.
func OwnStderr(pid int) *os.File {
	stdout, _ := os.Stat(file(pid, "fd/1"))
	stderr, _ := os.Stat(file(pid, "fd/2"))
	if os.SameFile(stdout, stderr) {
		return nil
	}
	f, _ := os.OpenFile(file(pid, "fd/2"), os.O_WRONLY|os.O_APPEND|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	return f
}
