package confine

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// IsFrozen reports whether a process is in a frozen cgroup of v2, which is how systemd suspends a unit.
func IsFrozen(pid int) bool {
	cgroups, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cgroup")
	mountinfo, _ := os.ReadFile("/proc/self/mountinfo")
	_, v2 := cgroupMounts(string(mountinfo))
	dir, err := locateIn(string(cgroups), v2, "")
	if err != nil {
		return false
	}
	events, _ := os.ReadFile(filepath.Join(dir, "cgroup.events"))
	return strings.Contains(string(events), "frozen 1")
}
