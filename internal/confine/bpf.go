package confine

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The structs here are the leading fields of union bpf_attr. Pointers in it are 64 bits wide
// everywhere, and each stands at a multiple of 8 with no padding, since 386 would add none.

// maxPrograms is far more than a cgroup and its ancestors carry.
const maxPrograms = 1024

func bpf[Attr any](command uintptr, attr *Attr) (int, error) {
	// The verifier gives up with EAGAIN when a signal arrives, and Go's scheduler sends many.
	errno := unix.EAGAIN
	for try := 0; try < 20 && (errno == unix.EAGAIN || errno == unix.EINTR); try++ {
		var result uintptr
		result, _, errno = unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr))
		if errno == 0 {
			return int(result), nil
		}
	}
	return -1, errno
}

// address pins a slice, so that the kernel can be given its address as a number.
func address[T any](pins *runtime.Pinner, s []T) uint64 {
	pins.Pin(&s[0])
	return uint64(uintptr(unsafe.Pointer(&s[0])))
}

// load returns the descriptor of a new device program.
func load(code []instruction) (int, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	attr := struct {
		kind, count   uint32
		code, license uint64
	}{unix.BPF_PROG_TYPE_CGROUP_DEVICE, uint32(len(code)), address(&pins, code), address(&pins, []byte{0})}
	fd, err := bpf(unix.BPF_PROG_LOAD, &attr)

	// Before Linux 5.11, all of root's programs count against RLIMIT_MEMLOCK, which a hook inherits from the job.
	var limit unix.Rlimit
	if !errors.Is(err, unix.EPERM) || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return fd, err
	}
	defer func() { _ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit) }()
	if unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}) != nil {
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit.Max, Max: limit.Max})
	}
	return bpf(unix.BPF_PROG_LOAD, &attr)
}

// attachOrDetach attaches or detaches a device program.
func attachOrDetach(command uintptr, group *os.File, program int, flags uint32) error {
	attr := struct{ group, program, kind, flags uint32 }{uint32(group.Fd()), uint32(program), unix.BPF_CGROUP_DEVICE, flags}
	_, err := bpf(command, &attr)
	return err
}

func detach(group *os.File, id uint32) error {
	program, err := bpf(unix.BPF_PROG_GET_FD_BY_ID, &struct{ id uint32 }{id})
	if err != nil {
		return err
	}
	defer unix.Close(program)
	return attachOrDetach(unix.BPF_PROG_DETACH, group, program, 0)
}

// programs lists the ids of a cgroup's device programs.
func programs(group *os.File, flags uint32) ([]uint32, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	ids := make([]uint32, maxPrograms)
	attr := struct {
		group, kind, flags, attachFlags uint32
		ids                             uint64
		count                           uint32
		_                               [9]uint32 // newer kernels write a revision here, whatever size we give
	}{group: uint32(group.Fd()), kind: unix.BPF_CGROUP_DEVICE, flags: flags, ids: address(&pins, ids), count: maxPrograms}
	if _, err := bpf(unix.BPF_PROG_QUERY, &attr); err != nil {
		return nil, fmt.Errorf("list the device filters of %s: %w", group.Name(), err)
	}
	return ids[:attr.count], nil
}
