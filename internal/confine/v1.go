package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// charMajors is the kernel's CHRDEV_MAJOR_MAX.
const charMajors = 512

// restrictV1 sets the rules of a devices cgroup, which starts with a copy of its parent's.
func restrictV1(dir string, minors []int) error {
	inherited, err := os.ReadFile(filepath.Join(filepath.Dir(dir), "devices.list"))
	if err != nil {
		return err
	}
	allow, deny := splitWildcards(string(inherited))
	var forbidden []int
	for minor := range modesetMinor {
		if slices.Contains(minors, minor) {
			allow = append(allow, gpuRule(minor, "rw")) // an earlier call may have denied it
		} else {
			deny, forbidden = append(deny, gpuRule(minor, "rw")), append(forbidden, minor)
		}
	}
	for _, rule := range allow {
		// EPERM means that the parent denies the device, and that must stay so.
		if err := write(dir, "devices.allow", rule); err != nil && !errors.Is(err, unix.EPERM) {
			return err
		}
	}
	if err := write(dir, "devices.deny", deny...); err != nil {
		return err
	}
	return verifyV1(dir, forbidden)
}

func gpuRule(minor int, access string) string {
	return fmt.Sprintf("c %d:%d %s", nvidiaMajor, minor, access)
}

// splitWildcards replaces each wildcard of a devices.list that covers GPUs by rules for the other
// devices that it covers. Under a parent with an allow list, as container runtimes and systemd's
// DeviceAllow make, the kernel accepts a denial of 195:1, but "c 195:* rw" still allows the device.
func splitWildcards(list string) (allow, deny []string) {
	for line := range strings.SplitSeq(list, "\n") {
		fields := strings.Fields(line)
		if len(fields) != 3 || fields[0] != "c" {
			continue
		}
		major, minor, _ := strings.Cut(fields[1], ":")
		access := strings.ReplaceAll(fields[2], "m", "") // mknod gives no access to the device
		wide := major == "*" || major == strconv.Itoa(nvidiaMajor) && minor == "*"
		if !wide || access == "" {
			continue
		}
		for other := range charMajors {
			if major == "*" && other != nvidiaMajor {
				allow = append(allow, fmt.Sprintf("c %d:%s %s", other, minor, access))
			}
		}
		for _, shared := range []int{modesetMinor, controlMinor} {
			if minor == "*" || minor == strconv.Itoa(shared) {
				allow = append(allow, gpuRule(shared, access))
			}
		}
		deny = append(deny, "c "+fields[1]+" "+access)
	}
	return allow, deny
}

// verifyV1 asks the kernel whether the GPUs are denied, which devices.list does not show:
// a child cgroup cannot be allowed what its parent is denied. That needs no device node,
// and wakes no GPU.
func verifyV1(dir string, forbidden []int) error {
	child, err := os.MkdirTemp(dir, "verify-") // tasks of one job may enter at the same time
	if err != nil {
		return err
	}
	defer os.Remove(child)
	f, err := os.OpenFile(filepath.Join(child, "devices.allow"), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	for _, minor := range forbidden {
		for _, access := range []string{"r", "w"} {
			_, err := f.WriteString(gpuRule(minor, access))
			if err == nil {
				return fmt.Errorf("%s still allows %q", dir, gpuRule(minor, access))
			}
			if !errors.Is(err, unix.EPERM) {
				return err
			}
		}
	}
	return nil
}
