package amd

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/files"
)

// fileLimit bounds every file. The longest are libdrm's list of names, 25 KB, and a list of bad pages.
const fileLimit = 1 << 20

const (
	topologyDir = "class/kfd/kfd/topology"
	processDir  = "class/kfd/kfd/proc"
	pciDir      = "bus/pci/devices"
	drmDir      = "class/drm"
)

// Host says where a host's files are.
type Host struct {
	Sysfs string
	// Models lists copies of libdrm's amdgpu.ids, the best first.
	Models []string
	// Hides reports whether the runtime would skip the GPU with a render minor.
	Hides func(minor int) bool
}

// NewHost describes this host, whose sysfs may be a recording.
func NewHost(sysfs string) Host {
	// In a container, the nodes of other GPUs are missing. A recording has none at all.
	hasNodes := sysfs == "/sys" && unix.Access("/dev/kfd", unix.F_OK) == nil
	return Host{
		Sysfs: sysfs, Models: []string{"/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids"},
		Hides: func(minor int) bool {
			// access(2) asks the cgroup, and does not wake the card as open(2) would.
			err := unix.Access("/dev/"+renderNode+strconv.Itoa(minor), unix.R_OK)
			return errors.Is(err, unix.EPERM) || hasNodes && errors.Is(err, unix.ENOENT)
		},
	}
}

func (h Host) path(parts ...string) string { return h.Sysfs + "/" + strings.Join(parts, "/") }

// read makes half the system calls of os.ReadFile, which counts with thousands of small files.
func read(path string) (string, error) {
	fd, err := retry(func() (int, error) { return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	var data []byte
	var page [4096]byte
	for len(data) <= fileLimit {
		n, err := retry(func() (int, error) { return unix.Read(fd, page[:]) })
		if err != nil {
			return "", &fs.PathError{Op: "read", Path: path, Err: err}
		}
		if n == 0 {
			return string(data), nil
		}
		data = append(data, page[:n]...)
	}
	return "", &fs.PathError{Op: "read", Path: path, Err: files.ErrTooLarge}
}

func retry(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

// word is a file's text without its line end, and empty after any error.
func word(path string) string {
	text, _ := read(path)
	return strings.TrimSpace(text)
}

// number is nil for a file that holds none.
func number(path string) *int64 { return parseNumber(word(path)) }

func parseNumber(text string) *int64 {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil || n < 0 {
		return nil
	}
	return &n
}

// toMiB keeps an unknown size unknown.
func toMiB(bytes *int64) *int64 {
	if bytes == nil {
		return nil
	}
	return new(*bytes >> 20)
}

func list(dir string) ([]string, error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Readdirnames(-1)
}

// names lists a directory in order, and is empty after any error.
func names(dir string) []string {
	all, _ := list(dir)
	slices.Sort(all)
	return all
}

// numbered lists the entries that are numbers, in order: 10 comes after 9.
func numbered(dir string) (numbers []int) {
	for _, name := range names(dir) {
		if n, err := strconv.Atoi(name); err == nil && n >= 0 {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

// linkName is the name that a symbolic link points to, or "".
func linkName(path string) string {
	target, err := os.Readlink(path)
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}
