package confine

import (
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// nameLimit keeps a directory's name well under NAME_MAX.
const nameLimit = 200

// Plan decides where a job's group will be, and creates nothing: a child of the cgroup that
// pid is in now, or that cgroup itself if it is the job's already.
func Plan(pid int, name string) (Group, error) {
	cgroups, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cgroup")
	if err != nil {
		return Group{}, fmt.Errorf("find the cgroup of process %d: %w", pid, err)
	}
	mountinfo, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return Group{}, fmt.Errorf("find the cgroup mounts: %w", err)
	}
	dir, err := locate(string(cgroups), string(mountinfo))
	if err != nil {
		return Group{}, fmt.Errorf("find the cgroup of process %d: %w", pid, err)
	}
	base := directoryName(name)
	if filepath.Base(dir) != base {
		dir = filepath.Join(dir, base)
	}
	return Group{Path: dir}, nil
}

// directoryName escapes rather than drops characters, so that two jobs never share a group.
func directoryName(name string) string {
	const bare = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-"
	safe := []byte(prefix)
	for _, b := range []byte(name) {
		if strings.IndexByte(bare, b) >= 0 {
			safe = append(safe, b)
		} else {
			safe = fmt.Appendf(safe, "_%02x", b)
		}
	}
	if len(safe) > nameLimit {
		hash := fnv.New64a()
		hash.Write(safe)
		safe = fmt.Appendf(safe[:nameLimit], "_%016x", hash.Sum64())
	}
	return string(safe)
}

// mount is one line of mountinfo: the hierarchy's directory root is mounted at point.
type mount struct{ root, point string }

// locate finds the directory of the cgroup that governs a process's devices,
// given its /proc/PID/cgroup and our /proc/self/mountinfo.
func locate(cgroups, mountinfo string) (string, error) {
	v1, v2 := cgroupMounts(mountinfo)
	if len(v1) == 0 {
		return locateIn(cgroups, v2, "")
	}
	return locateIn(cgroups, v1, "devices")
}

// locateIn finds a process's cgroup in one hierarchy. That of v2 has no controller's name.
func locateIn(cgroups string, mounts []mount, controller string) (string, error) {
	if len(mounts) == 0 {
		return "", errors.New("neither cgroup v2 nor the devices controller of cgroup v1 is mounted; mount one, or turn [confine] off")
	}
	for line := range strings.SplitSeq(cgroups, "\n") {
		fields := strings.SplitN(line, ":", 3)
		if len(fields) < 3 || !slices.Contains(strings.Split(fields[1], ","), controller) {
			continue
		}
		for _, m := range slices.Backward(mounts) { // a later mount may hide an earlier one
			below, ok := strings.CutPrefix(fields[2]+"/", strings.TrimSuffix(m.root, "/")+"/")
			// A path that climbs with ".." lies outside our cgroup namespace.
			if ok && !slices.Contains(strings.Split(below, "/"), "..") {
				return filepath.Join(m.point, below), nil
			}
		}
		return "", fmt.Errorf("%q is outside the part of the hierarchy that is mounted at %s", fields[2], mounts[0].point)
	}
	return "", fmt.Errorf("it has none in the hierarchy at %s", mounts[0].point)
}

// cgroupMounts lists the mounts of the v1 devices controller, and those of v2.
func cgroupMounts(mountinfo string) (v1, v2 []mount) {
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace
	for line := range strings.SplitSeq(mountinfo, "\n") {
		before, after, _ := strings.Cut(line, " - ")
		where, what := strings.Split(before, " "), strings.Split(after, " ")
		if len(where) < 5 || len(what) < 3 {
			continue
		}
		m := mount{unescape(where[3]), unescape(where[4])}
		if what[0] == "cgroup2" {
			v2 = append(v2, m)
		} else if what[0] == "cgroup" && slices.Contains(strings.Split(what[2], ","), "devices") {
			v1 = append(v1, m)
		}
	}
	return v1, v2
}

// HidesGPUs reports whether this process is in a job's group, or in any other cgroup that denies it a GPU.
// The nodes of GPUs are /dev/NAMEn.
func HidesGPUs(name string) bool {
	cgroups, _ := os.ReadFile("/proc/self/cgroup")
	nodes, _ := filepath.Glob("/dev/" + name + "[0-9]*")
	// access(2) asks the cgroup, and does not start the card as open(2) would.
	return strings.Contains(string(cgroups), "/"+prefix) ||
		slices.ContainsFunc(nodes, func(node string) bool { return errors.Is(syscall.Access(node, unix.R_OK), unix.EPERM) })
}
