package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// restrictV2 makes a device filter the only program of a v2 cgroup.
// The programs of its ancestors run too, and each of them can deny.
func restrictV2(dir string, nodes Nodes, minors []int) error {
	group, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer group.Close()
	parent, err := os.Open(filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer parent.Close()

	program, err := load(filter(nodes, minors))
	if err != nil {
		return fmt.Errorf("load the device filter, which needs root and Linux 4.15: %w", err)
	}
	defer unix.Close(program)
	earlier, err := programs(group, 0)
	if err != nil {
		return err
	}
	if err := attachOrDetach(unix.BPF_PROG_ATTACH, group, program, unix.BPF_F_ALLOW_MULTI); err != nil {
		if errors.Is(err, unix.EPERM) {
			err = fmt.Errorf("%w; a cgroup above may have a filter that admits no other", err)
		}
		return fmt.Errorf("attach the device filter to %s: %w", dir, err)
	}
	for _, id := range earlier { // only now, so that the group is never without a filter
		// ENOENT means that another task of the job, entering at the same time, was quicker.
		if err := detach(group, id); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("detach an earlier device filter from %s: %w", dir, err)
		}
	}
	return verifyV2(group, parent)
}

// verifyV2 checks that the group runs its own program beside all that its parent runs.
// A program attached with BPF_F_ALLOW_OVERRIDE is switched off by any program below it.
func verifyV2(group, parent *os.File) error {
	inherited, errInherited := programs(parent, unix.BPF_F_QUERY_EFFECTIVE)
	effective, errEffective := programs(group, unix.BPF_F_QUERY_EFFECTIVE)
	if err := errors.Join(errInherited, errEffective); err != nil {
		return err
	}
	for _, id := range inherited {
		if !slices.Contains(effective, id) {
			return fmt.Errorf("a device filter in %s would switch off the one that governs its parent; use only one of the two",
				group.Name())
		}
	}
	if len(effective) <= len(inherited) {
		return fmt.Errorf("the device filter of %s is not in force", group.Name())
	}
	return nil
}

// instruction is the kernel's struct bpf_insn on a little-endian machine.
type instruction struct {
	code      uint8
	registers uint8 // source<<4 | destination
	offset    int16
	value     int32
}

// filter is a program that denies opening any of nodes but the given minors.
// Register 1 points to a struct bpf_cgroup_dev_ctx: access<<16 | type, major, minor.
func filter(nodes Nodes, minors []int) []instruction {
	const (
		result, context, scratch = 0, 1, 2

		loadWord = unix.BPF_LDX | unix.BPF_MEM | unix.BPF_W
		and      = unix.BPF_ALU64 | unix.BPF_AND | unix.BPF_K
		set      = unix.BPF_ALU64 | unix.BPF_MOV | unix.BPF_K
		exit     = unix.BPF_JMP | unix.BPF_EXIT
	)
	field := func(offset int16) instruction { return instruction{loadWord, context<<4 | scratch, offset, 0} }
	allowIf := func(test uint8, value int) instruction {
		return instruction{unix.BPF_JMP | test | unix.BPF_K, scratch, 0, int32(value)}
	}
	code := []instruction{
		{set, result, 0, 1},
		field(0), {and, scratch, 0, 0xffff}, allowIf(unix.BPF_JNE, unix.BPF_DEVCG_DEV_CHAR),
		field(0), {and, scratch, 0, (unix.BPF_DEVCG_ACC_READ | unix.BPF_DEVCG_ACC_WRITE) << 16}, allowIf(unix.BPF_JEQ, 0),
		field(4), allowIf(unix.BPF_JNE, nodes.Major),
		field(8),
	}
	last := -1
	for _, minor := range nodes.Minors {
		last = max(last, minor)
	}
	code = append(code, allowIf(unix.BPF_JGE, last+1))
	for minor := range last + 1 {
		if slices.Contains(minors, minor) || !slices.Contains(nodes.Minors, minor) {
			code = append(code, allowIf(unix.BPF_JEQ, minor))
		}
	}
	code = append(code, instruction{set, result, 0, 0})
	for i := range code {
		class := code[i].code & 7
		if class == unix.BPF_JMP {
			code[i].offset = int16(len(code) - i - 1)
		}
	}
	return append(code, instruction{code: exit})
}
