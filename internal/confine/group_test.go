package confine

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/probe/nvidia"
)

const nvidiaMajor, modesetMinor, controlMinor = 195, 254, 255

func gpuNodes() Nodes { return Nodes{Major: nvidiaMajor, Minors: nvidia.Prober{}.GPUMinors()} }

// nodes are the minor numbers that the tests try to open.
func nodes() []int { return []int{0, 1, 2, 3, 253, modesetMinor, controlMinor} }

// host is a cgroup of the test's own, as a scheduler would give a job, and some device nodes.
type host struct {
	*testing.T
	v1          bool
	parent, dev string
}

func newHost(t *testing.T, v1 bool) host {
	if os.Geteuid() != 0 {
		t.Skip("cgroups and device nodes need root")
	}
	if _, err := os.Stat("/proc/driver/nvidia"); err == nil {
		t.Skip("the test's device nodes would reach real GPUs")
	}
	h := host{T: t, v1: v1, dev: t.TempDir()}
	kind := " - cgroup2 "
	if v1 {
		kind = " - cgroup "
	}
	mounts := strings.Split(h.read("/proc/self/mountinfo"), "\n")
	mounts = slices.DeleteFunc(mounts, func(line string) bool { return !strings.Contains(line, kind) })
	own, err := locate(h.read("/proc/self/cgroup"), strings.Join(mounts, "\n"))
	if err == nil {
		h.parent, err = os.MkdirTemp(own, prefix+"test-")
	}
	if err != nil {
		t.Skipf("no writable hierarchy: %v", err)
	}
	t.Cleanup(func() { h.must(Group{h.parent}.Remove()) })
	for _, minor := range nodes() {
		path := filepath.Join(h.dev, strconv.Itoa(minor))
		if err := unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(nvidiaMajor, uint32(minor)))); err != nil {
			t.Skipf("cannot make device nodes: %v", err)
		}
		if _, err := os.Open(path); !errors.Is(err, unix.ENXIO) {
			t.Skipf("device nodes do not work here: %v", err)
		}
	}
	return h
}

func bothVersions(t *testing.T, test func(h host)) {
	t.Run("v1", func(t *testing.T) { test(newHost(t, true)) })
	t.Run("v2", func(t *testing.T) { test(newHost(t, false)) })
}

func (h host) must(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h host) read(path string) string {
	h.Helper()
	data, err := os.ReadFile(path)
	h.must(err)
	return string(data)
}

func (h host) group(name string) Group { return Group{filepath.Join(h.parent, directoryName(name))} }

// attach gives the parent cgroup a filter of its own, on v2.
func (h host) attach(flags uint32, minors ...int) {
	program, err := load(filter(gpuNodes(), minors))
	h.must(err)
	defer unix.Close(program)
	parent, err := os.Open(h.parent)
	h.must(err)
	defer parent.Close()
	h.must(attachOrDetach(unix.BPF_PROG_ATTACH, parent, program, flags))
}

// shell is a process in the host's parent cgroup that runs commands.
type shell struct {
	host
	pid  int
	in   io.Writer
	out  *bufio.Reader
	stop func()
}

func (h host) shell() shell {
	cmd := exec.Command("/bin/sh")
	cmd.Env = []string{"LC_ALL=C", "PATH=/usr/bin:/bin"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	in, err := cmd.StdinPipe()
	h.must(err)
	out, err := cmd.StdoutPipe()
	h.must(err)
	h.must(cmd.Start())
	stop := func() { in.Close(); _ = cmd.Wait() }
	h.Cleanup(stop)
	h.must(move(cmd.Process.Pid, h.parent))
	return shell{h, cmd.Process.Pid, in, bufio.NewReader(out), stop}
}

// ask runs a command that prints one line.
func (s shell) ask(command string) string {
	s.Helper()
	_, err := fmt.Fprintln(s.in, command)
	s.must(err)
	line, err := s.out.ReadString('\n')
	s.must(err)
	return strings.TrimSpace(line)
}

// opens tells the kernel's denial (EPERM) from the absence of a driver (ENXIO).
func (s shell) opens(redirection, path string) bool {
	s.Helper()
	answer := s.ask(fmt.Sprintf(`echo "$( (true %s '%s') 2>&1)"`, redirection, path))
	denied := strings.Contains(answer, "Operation not permitted")
	if !denied && answer != "" && !strings.Contains(answer, "No such device or address") {
		s.Fatalf("open %s: %s", path, answer)
	}
	return !denied
}

// expect checks that exactly these GPUs open, beside the nodes that all share.
func (s shell) expect(minors ...int) {
	s.Helper()
	for _, redirection := range []string{"<", ">"} {
		for _, minor := range nodes() {
			want := minor >= modesetMinor || slices.Contains(minors, minor)
			if got := s.opens(redirection, filepath.Join(s.dev, strconv.Itoa(minor))); got != want {
				s.Errorf("%s 195:%d opens: %v, want %v", redirection, minor, got, want)
			}
		}
		if !s.opens(redirection, "/dev/null") {
			s.Error("/dev/null is denied")
		}
	}
}

func TestAJobOpensOnlyItsGPUs(t *testing.T) {
	bothVersions(t, func(h host) {
		job, other, g := h.shell(), h.shell(), h.group("12.1")
		for _, minors := range [][]int{{1}, {1}, {0, 253}, {2, 2}, nil, {3}} {
			h.must(g.Enter(job.pid, gpuNodes(), minors))
			job.expect(minors...)
		}
		other.expect(0, 1, 2, 3, 253)
	})
}

func TestTasksEnterAtTheSameTime(t *testing.T) {
	bothVersions(t, func(h host) {
		tasks := []shell{h.shell(), h.shell(), h.shell(), h.shell()}
		var all sync.WaitGroup
		for _, task := range tasks {
			all.Go(func() {
				for range 5 {
					if err := h.group("1").Enter(task.pid, gpuNodes(), []int{2}); err != nil {
						h.Error(err)
					}
				}
			})
		}
		all.Wait()
		for _, task := range tasks {
			task.expect(2)
		}
	})
}

func TestLeaveAndRemove(t *testing.T) {
	bothVersions(t, func(h host) {
		job, neighbour, g := h.shell(), h.shell(), h.group("1")
		h.must(g.Enter(job.pid, gpuNodes(), []int{1}))
		h.must(h.group("2").Enter(neighbour.pid, gpuNodes(), []int{2}))
		nested := filepath.Join(g.Path, "container")
		h.must(os.Mkdir(nested, 0o755))
		h.must(move(job.pid, nested))
		job.expect(1)
		if err := g.Remove(); !errors.Is(err, ErrBusy) {
			h.Errorf("Remove with a process inside: %v", err)
		}

		h.must(g.Leave(job.pid, neighbour.pid, 0))
		job.expect(0, 1, 2, 3, 253)
		neighbour.expect(2)
		for range 2 {
			h.must(g.Remove())
			h.must(g.Leave(job.pid))
		}
		if _, err := os.Stat(g.Path); !errors.Is(err, os.ErrNotExist) {
			h.Errorf("the group is left behind: %v", err)
		}
	})
}

func TestDescendantsAreMovedWhileTheyFork(t *testing.T) {
	bothVersions(t, func(h host) {
		job, g := h.shell(), h.group("1")
		stop := filepath.Join(h.dev, "stop")
		h.Cleanup(func() { h.must(os.WriteFile(stop, nil, 0o600)); job.ask("wait; echo") })
		loop := fmt.Sprintf("until [ -e '%s' ]; do sleep 0.01; done", stop)
		job.ask(fmt.Sprintf("( (%s) & (%[1]s) & wait ) & echo", loop))
		h.must(g.Enter(job.pid, gpuNodes(), nil))
		if left := h.read(filepath.Join(h.parent, "cgroup.procs")); left != "" {
			h.Errorf("left outside: %q", left)
		}
	})
}

func TestAParentsDenialHolds(t *testing.T) {
	bothVersions(t, func(h host) {
		if h.v1 {
			h.must(write(h.parent, "devices.deny", "c 195:1 rwm"))
		} else {
			h.attach(unix.BPF_F_ALLOW_MULTI, 0, 2, 3)
		}
		job := h.shell()
		h.must(h.group("1").Enter(job.pid, gpuNodes(), []int{1, 2}))
		job.expect(2)
	})
}

func TestUnderAV1ParentThatListsWhatIsAllowed(t *testing.T) {
	for name, rules := range map[string][]string{
		"all GPUs":       {"c 195:* rwm", "c *:* m", "c 1:3 rwm"},
		"all characters": {"c *:* rwm"},
		"each GPU":       {"c 195:1 rw", "c 195:2 rw", "c 195:3 rw", "c 195:254 rw", "c *:255 rw", "c *:3 rw"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, true)
			h.must(write(h.parent, "devices.deny", "a"))
			h.must(write(h.parent, "devices.allow", rules...))
			job := h.shell()
			for _, minor := range []int{1, 2} {
				h.must(h.group("1").Enter(job.pid, gpuNodes(), []int{minor}))
				job.expect(minor)
			}
			if got := job.opens("<", "/dev/zero"); got != (name == "all characters") {
				t.Errorf("/dev/zero opens: %v", got)
			}
		})
	}
}

func TestVerifyV1NoticesAnOpenGPU(t *testing.T) {
	h := newHost(t, true)
	h.must(write(h.parent, "devices.deny", "c 195:0 rw", "c 195:1 r"))
	h.must(verifyV1(h.parent, gpuNodes(), []int{0}))
	if err := verifyV1(h.parent, gpuNodes(), []int{0, 1}); err == nil {
		t.Error("195:1 can be written to, and that went unnoticed")
	}
}

func TestAV2ParentsFilterIsNeverSwitchedOff(t *testing.T) {
	for name, flags := range map[string]uint32{"overridable": unix.BPF_F_ALLOW_OVERRIDE, "exclusive": 0} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, false)
			h.attach(flags, 0)
			job := h.shell()
			if err := h.group("1").Enter(job.pid, gpuNodes(), []int{1}); err == nil {
				t.Error("Enter succeeded")
			}
			job.expect(0)
			h.must(h.group("1").Remove())
		})
	}
}

// These need no controller, so that the test also runs where v1 has them all.
func TestAV2ParentsLimitAndAccountingHold(t *testing.T) {
	h := newHost(t, false)
	job, g := h.shell(), h.group("1")
	h.must(write(h.parent, "cgroup.max.descendants", "1"))
	h.must(g.Enter(job.pid, gpuNodes(), nil))
	if err := os.Mkdir(filepath.Join(g.Path, "more"), 0o755); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("a cgroup past the parent's limit: %v", err)
	}
	usec := func() (n int) {
		_, err := fmt.Sscanf(h.read(filepath.Join(h.parent, "cpu.stat")), "usage_usec %d", &n)
		h.must(err)
		return n
	}
	before := usec()
	job.ask("sleep 0; echo")
	if usec() <= before {
		t.Error("the job's CPU time is not charged to the parent")
	}
}

func TestOtherHierarchiesAreLeftAlone(t *testing.T) {
	bothVersions(t, func(h host) {
		job := h.shell()
		list := fmt.Sprintf("/proc/%d/cgroup", job.pid)
		before := h.read(list)
		h.must(h.group("1").Enter(job.pid, gpuNodes(), nil))
		if after := h.read(list); after == before || strings.Replace(after, "/gpulease-1\n", "\n", 1) != before {
			h.Errorf("before:\n%safter:\n%s", before, after)
		}
	})
}

func TestPlanThenEnter(t *testing.T) {
	mountinfo, _ := os.ReadFile("/proc/self/mountinfo")
	v1, _ := cgroupMounts(string(mountinfo))
	h := newHost(t, len(v1) > 0)
	job := h.shell()
	g, err := Plan(job.pid, "7/..")
	if want := h.parent + "/gpulease-7_2f.."; err != nil || g.Path != want {
		t.Fatalf("Plan = %v, %v; want %s", g, err, want)
	}
	if _, err := os.Stat(g.Path); err == nil {
		t.Error("Plan made the group")
	}
	h.must(g.Enter(job.pid, gpuNodes(), nil))
	if again, err := Plan(job.pid, "7/.."); err != nil || again != g {
		t.Errorf("from inside, Plan = %v, %v", again, err)
	}
}

func TestEnterFailsForBadArguments(t *testing.T) {
	bothVersions(t, func(h host) {
		job, g := h.shell(), h.group("1")
		if err := g.Enter(job.pid, gpuNodes(), []int{controlMinor}); err == nil {
			h.Error("nvidiactl passed for a GPU")
		}
		job.stop()
		if err := g.Enter(job.pid, gpuNodes(), nil); err == nil {
			h.Error("a dead process was confined")
		}
	})
}

func TestOnlyOurCgroupsAreTouched(t *testing.T) {
	dir := t.TempDir()
	if err := (Group{dir}).Remove(); err == nil {
		t.Error("removed a directory that is not ours")
	}
	for _, g := range []Group{{}, {dir}, {filepath.Join(dir, "gpulease-1")}} {
		if err := g.Enter(os.Getpid(), gpuNodes(), nil); err == nil {
			t.Errorf("entered %q", g.Path)
		}
	}
	if entries, err := os.ReadDir(dir); err != nil || len(entries) > 0 {
		t.Errorf("the directory holds %v, %v", entries, err)
	}
	if err := errors.Join(Group{}.Leave(os.Getpid()), Group{}.Remove()); err != nil {
		t.Errorf("the zero Group: %v", err)
	}
}
