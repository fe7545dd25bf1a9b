package place

import (
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
)

// A pair's closeness packs four counts into one number. On up to 64 GPUs, the sum of one count
// never overflows into the next, so sums over sets compare in this order.
const (
	onNVLink  = 1 << 46 // the pair has an NVLink path at all
	perNVLink = 1 << 28
	perBridge = 1 << 12 // PCI bridges above both cards
	sameNode  = 1

	maxNVLinks = 63
	maxBridges = 15
)

// closeness says how well two devices can talk to each other. MIG slices have no peer access.
func closeness(a, b *gpu.Device) int64 {
	if a == b || a.Slice != nil || b.Slice != nil {
		return 0
	}
	var sum int64
	direct := max(a.NVLinks[b.BusID], b.NVLinks[a.BusID])
	switched := min(a.NVLinks[gpu.NVSwitch], b.NVLinks[gpu.NVSwitch])
	links := max(direct, switched)
	if links > 0 {
		sum += onNVLink + perNVLink*int64(min(links, maxNVLinks))
	}
	for i := range min(len(a.Bridges), len(b.Bridges), maxBridges) {
		if !strings.EqualFold(a.Bridges[i], b.Bridges[i]) {
			break
		}
		sum += perBridge
	}
	if a.NUMANode != nil && b.NUMANode != nil && *a.NUMANode == *b.NUMANode {
		sum += sameNode
	}
	return sum
}
