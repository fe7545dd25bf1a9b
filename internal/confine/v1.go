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

const (
	// charMajors is the kernel's CHRDEV_MAJOR_MAX.
	charMajors = 512
	// usualMinors covers the nodes that share their major with GPUs.
	usualMinors = 256
)

// restrictV1 sets the rules of a devices cgroup, which starts with a copy of its parent's.
func restrictV1(dir string, nodes Nodes, minors []int) error {
	inherited, err := os.ReadFile(filepath.Join(filepath.Dir(dir), "devices.list"))
	if err != nil {
		return err
	}
	allow, deny := splitWildcards(string(inherited), nodes)
	var forbidden []int
	for _, minor := range nodes.Minors {
		if slices.Contains(minors, minor) {
			allow = append(allow, nodes.rule(minor, "rw")) // an earlier call may have denied it
		} else {
			deny, forbidden = append(deny, nodes.rule(minor, "rw")), append(forbidden, minor)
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
	return verifyV1(dir, nodes, forbidden)
}

func (n Nodes) rule(minor int, access string) string {
	return fmt.Sprintf("c %d:%d %s", n.Major, minor, access)
}

// splitWildcards replaces each wildcard of a devices.list that covers GPUs by rules for the other
// devices that it covers. Under a parent with an allow list, as container runtimes and systemd's
// DeviceAllow make, the kernel accepts a denial of 195:1, but "c 195:* rw" still allows the device.
func splitWildcards(list string, nodes Nodes) (allow, deny []string) {
	for line := range strings.SplitSeq(list, "\n") {
		fields := strings.Fields(line)
		if len(fields) != 3 || fields[0] != "c" {
			continue
		}
		major, minor, _ := strings.Cut(fields[1], ":")
		access := strings.ReplaceAll(fields[2], "m", "") // mknod gives no access to the device
		wide := major == "*" || major == strconv.Itoa(nodes.Major) && minor == "*"
		if !wide || access == "" {
			continue
		}
		for other := range charMajors {
			if major == "*" && other != nodes.Major {
				allow = append(allow, fmt.Sprintf("c %d:%s %s", other, minor, access))
			}
		}
		for shared := range usualMinors {
			if !slices.Contains(nodes.Minors, shared) && (minor == "*" || minor == strconv.Itoa(shared)) {
				allow = append(allow, nodes.rule(shared, access))
			}
		}
		deny = append(deny, "c "+fields[1]+" "+access)
	}
	return allow, deny
}

// verifyV1 asks the kernel whether the GPUs are denied, which devices.list does not show:
// a child cgroup cannot be allowed what its parent is denied. That needs no device node,
// and wakes no GPU.
func verifyV1(dir string, nodes Nodes, forbidden []int) error {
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
			_, err := f.WriteString(nodes.rule(minor, access))
			if err == nil {
				return fmt.Errorf("%s still allows %q", dir, nodes.rule(minor, access))
			}
			if !errors.Is(err, unix.EPERM) {
				return err
			}
		}
	}
	return nil
}
