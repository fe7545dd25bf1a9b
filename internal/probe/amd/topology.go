package amd

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/probe"
)

// properties is a file of the compute driver, KFD. A key that is missing reads as 0.
type properties map[string]uint64

// parseProperties reads lines of a name and a decimal, and skips any other.
func parseProperties(text string) properties {
	p := make(properties, 64)
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		if n, err := strconv.ParseUint(value, 10, 64); err == nil {
			p[name] = n
		}
	}
	return p
}

// node is a GPU or a partition, as KFD lists it.
type node struct {
	properties
	number int
	dir    string
	// rank is ROCm's number for it. It is nil for a node that the caller cannot open.
	rank *int
	// gpuID is the key into the process files, or "".
	gpuID string
	// bytes is its memory, or nil.
	bytes *int64
}

func (n node) isGPU() bool { return n.properties["simd_count"] > 0 }
func (n node) minor() int  { return int(n.properties["drm_render_minor"] & (1<<20 - 1)) }

// address is the bus id with the function bits as KFD has them. On a split card they hold the partition's number.
func (n node) address() (device string, function int) {
	location := n.properties["location_id"]
	return fmt.Sprintf("%04x:%02x:%02x", uint32(n.properties["domain"]), location>>8&0xff, location>>3&0x1f), int(location & 7)
}

// partition is its number on a split card. Some drivers put that into the top bits.
func (n node) partition() int {
	_, function := n.address()
	return max(function, int(n.properties["location_id"]>>28&0xf))
}

// target is the instruction set, such as gfx90a, or "".
func (n node) target() string {
	version := n.properties["gfx_target_version"]
	if version == 0 {
		return ""
	}
	return fmt.Sprintf("gfx%d%d%x", version/10000, version/100%100, version%100)
}

// builtIn reports whether the node is the graphics of a desktop or laptop processor. An MI300A is not.
func (n node) builtIn() bool {
	return n.properties["cpu_cores_count"] > 0 && !n.isMI300() || slices.Contains(strings.Fields(
		"gfx801 gfx810 gfx902 gfx909 gfx90c gfx1013 gfx1033 gfx1035 gfx1036 gfx1037 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153"), n.target())
}

// isMI300 includes its successors.
func (n node) isMI300() bool {
	version := n.properties["gfx_target_version"]
	return version >= 90400 && version < 100000
}

func (h Host) readNode(number int) (node, error) {
	dir := h.path(topologyDir, "nodes", strconv.Itoa(number))
	text, err := read(dir + "/properties")
	n := node{properties: parseProperties(text), number: number, dir: dir}
	if _, known := n.properties["simd_count"]; err == nil && !known { // a GPU that is skipped would shift the ranks of the others
		err = fmt.Errorf("%s/properties has no simd_count", dir)
	}
	return n, err
}

// readNodes lists the GPU nodes in ROCm's order. hidden is set if the caller cannot open some GPU.
func (h Host) readNodes() (nodes []node, hidden bool, err error) {
	dir := h.path(topologyDir, "nodes")
	if _, err := list(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, false, err
	}
	numbers := numbered(dir)
	if len(numbers) > probe.DeviceLimit {
		return nil, false, fmt.Errorf("%s has more than %d nodes", dir, probe.DeviceLimit)
	}
	rank := 0
	for _, number := range numbers {
		n, err := h.readNode(number)
		switch {
		case errors.Is(err, unix.EPERM): // the caller's cgroup denies this GPU
			hidden = true
			continue
		case err != nil:
			return nil, false, err
		case !n.isGPU():
			continue
		case h.Hides(n.minor()):
			hidden = true
		default:
			n.rank = new(rank)
			rank++
		}
		n.gpuID = word(n.dir + "/gpu_id")
		if size := parseProperties(word(n.dir + "/mem_banks/0/properties"))["size_in_bytes"]; size > 0 && size < 1<<62 {
			n.bytes = new(int64(size))
		}
		nodes = append(nodes, n)
	}
	return nodes, hidden, nil
}

// The types of a link.
const (
	pcieLink = 2
	xgmiLink = 11
)

// xgmiSpeed is the bandwidth of one link, as KFD states it.
const xgmiSpeed = 50000

// links counts a node's XGMI links by the peer's number, and finds the number of its processor's node.
// A split card has a link for each other partition of the host, and only the first is read.
func (n node) links(split bool) (xgmi map[int]int, processor *int) {
	xgmi = map[int]int{}
	numbers := []int{0}
	if !split {
		numbers = numbered(n.dir + "/io_links")
	}
	for _, number := range numbers {
		link := parseProperties(word(n.dir + "/io_links/" + strconv.Itoa(number) + "/properties"))
		to := int(link["node_to"] & 0xffff)
		switch {
		case link["type"] == xgmiLink && !split:
			xgmi[to] = int(min(max(link["max_bandwidth"]/xgmiSpeed, 1), 64))
		case link["type"] == pcieLink && processor == nil:
			processor = &to
		}
	}
	return xgmi, processor
}
