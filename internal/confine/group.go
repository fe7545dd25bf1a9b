// Package confine denies a job the device nodes of GPUs that it does not hold.
//
// The job goes into a child of the cgroup that it already has, so that the limits, accounting
// and device rules which the scheduler or systemd gave it stay in force.
package confine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

const (
	prefix = "gpulease-"

	// maxRounds limits the passes over processes that fork while they are moved.
	maxRounds = 100
)

// ErrBusy is wrapped by the error of Remove while processes remain in the group.
var ErrBusy = errors.New("processes remain in it")

// Group is a job's cgroup. The zero value stands for none: leaving and removing it do nothing.
type Group struct {
	Path string
}

// Nodes is the character devices that belong to GPUs. Other minors of the major stay as they are.
type Nodes struct {
	Major  int
	Minors []int
}

// Enter creates the group if need be, denies it all of nodes but the given minor
// numbers, and moves pid and its descendants in. It can be repeated, with other minors too.
// After an error the group may exist, and the caller removes it.
func (g Group) Enter(pid int, nodes Nodes, minors []int) error {
	if err := g.enter(pid, nodes, minors); err != nil {
		if errors.Is(err, unix.EROFS) || errors.Is(err, unix.EACCES) {
			err = fmt.Errorf("%w; confinement needs root and a writable cgroup hierarchy", err)
		}
		return fmt.Errorf("confine process %d: %w", pid, err)
	}
	return nil
}

func (g Group) enter(pid int, nodes Nodes, minors []int) error {
	root, err := proc.Stat(pid)
	if err != nil {
		return err
	}
	if err := g.create(nodes, minors); err != nil {
		return err
	}
	return g.moveTree(root)
}

func (g Group) create(nodes Nodes, minors []int) error {
	if err := g.check(); err != nil {
		return err
	}
	for _, minor := range minors {
		if !slices.Contains(nodes.Minors, minor) {
			return fmt.Errorf("%d is not the minor number of a GPU", minor)
		}
	}
	parent := filepath.Dir(g.Path)
	var fsInfo unix.Statfs_t
	if err := unix.Statfs(parent, &fsInfo); err != nil {
		return fmt.Errorf("%s: %w", parent, err)
	}
	restrict := restrictV2
	if fsInfo.Type == unix.CGROUP_SUPER_MAGIC {
		restrict = restrictV1
	} else if fsInfo.Type != unix.CGROUP2_SUPER_MAGIC {
		return fmt.Errorf("%s is not a cgroup", parent)
	}
	if err := os.Mkdir(g.Path, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	// The umask is the submitter's, and runtimes in the job read their cgroup's files.
	if err := os.Chmod(g.Path, 0o755); err != nil {
		return err
	}
	return restrict(g.Path, nodes, minors)
}

// IsV2 reports whether the group exists in cgroup v2.
func (g Group) IsV2() bool {
	var info unix.Statfs_t
	return unix.Statfs(g.Path, &info) == nil && info.Type == unix.CGROUP2_SUPER_MAGIC
}

// moveTree moves a process tree in, parents first, until a whole pass finds no process outside.
func (g Group) moveTree(root proc.Process) error {
	moved := map[proc.ID]bool{}
	for range maxRounds {
		tree := proc.WithDescendants([]proc.Process{root}, proc.All())
		inside, err := g.members()
		if err != nil {
			return err
		}
		before := len(moved)
		for _, p := range tree {
			if inside[p.PID] || moved[p.ID] || !p.Alive() {
				continue
			}
			if err := move(p.PID, g.Path); err != nil {
				return err
			}
			moved[p.ID] = true
		}
		if len(moved) > before {
			continue
		}
		if !inside[root.PID] {
			return fmt.Errorf("it ended, or something moved it out of %s", g.Path)
		}
		return nil
	}
	return fmt.Errorf("new descendants kept appearing outside %s", g.Path)
}

// Leave moves those of the processes that are in the group to its parent.
func (g Group) Leave(pids ...int) error {
	if g.Path == "" {
		return nil
	}
	inside, err := g.members()
	for _, pid := range pids {
		if inside[pid] {
			err = errors.Join(err, move(pid, filepath.Dir(g.Path)))
		}
	}
	return err
}

// Remove deletes the group and any cgroups made inside it. A group that is gone is no error.
func (g Group) Remove() error {
	if g.Path == "" {
		return nil
	}
	dirs, err := g.subtree()
	if err != nil {
		return err
	}
	for _, dir := range slices.Backward(dirs) {
		err := unix.Rmdir(dir)
		if errors.Is(err, unix.EBUSY) {
			err = ErrBusy
		}
		if err != nil && !isRemoved(err) {
			return fmt.Errorf("remove cgroup %s: %w", dir, err)
		}
	}
	return nil
}

// check keeps a damaged path from making root change a cgroup that is not ours.
func (g Group) check() error {
	if !filepath.IsAbs(g.Path) || g.Path != filepath.Clean(g.Path) || !strings.HasPrefix(filepath.Base(g.Path), prefix) {
		return fmt.Errorf("%q is not a cgroup of gpulease", g.Path)
	}
	return nil
}

// subtree lists the group's directory and those below it, parents first.
func (g Group) subtree() (dirs []string, err error) {
	if err := g.check(); err != nil {
		return nil, err
	}
	err = filepath.WalkDir(g.Path, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		if isRemoved(err) {
			return nil
		}
		return err
	})
	return dirs, err
}

// members is the set of pids in the group and below it.
func (g Group) members() (map[int]bool, error) {
	dirs, err := g.subtree()
	if err != nil {
		return nil, err
	}
	pids := map[int]bool{}
	for _, dir := range dirs {
		data, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		if err != nil && !isRemoved(err) {
			return nil, err
		}
		for field := range strings.FieldsSeq(string(data)) {
			// v2 shows a process of another pid namespace as 0, which to a write means "myself".
			if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
				pids[pid] = true
			}
		}
	}
	return pids, nil
}

// isRemoved reports whether the error comes from a cgroup that was removed, before or after it was opened.
func isRemoved(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) }

// move puts all threads of a process into a cgroup. A process that has ended is no error.
func move(pid int, dir string) error {
	if err := write(dir, "cgroup.procs", strconv.Itoa(pid)); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return nil
}

// write gives each line to a control file in a write of its own, as the kernel demands.
func write(dir, name string, lines ...string) error {
	f, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	for _, line := range lines {
		if _, err := f.WriteString(line); err != nil {
			return fmt.Errorf("%q: %w", line, err)
		}
	}
	return nil
}

// Try makes a group below the caller's cgroup, restricts it and removes it, to see that a job could be confined.
func Try(nodes Nodes) error {
	g, err := Plan(os.Getpid(), "trial-"+strconv.Itoa(os.Getpid()))
	if err != nil {
		return err
	}
	return cmp.Or(g.create(nodes, nil), g.Remove())
}
