package amd

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// findModel looks a card up in libdrm's list, whose lines are "73BF,\tC0,\tAMD Radeon RX 6900 XT".
// Without a revision, it finds a name only if all revisions have the same.
func findModel(list string, device uint64, revision string) string {
	wanted, err := strconv.ParseUint(strings.TrimPrefix(revision, "0x"), 16, 8)
	prefix := fmt.Sprintf("%04X,", device)
	var found []string
	for line := range strings.Lines(list) {
		rest, ok := strings.CutPrefix(line, prefix)
		listed, name, _ := strings.Cut(rest, ",")
		if ok && (err != nil || strings.EqualFold(strings.TrimSpace(listed), fmt.Sprintf("%02X", wanted))) {
			found = append(found, strings.TrimSpace(name))
		}
	}
	if len(slices.Compact(found)) != 1 {
		return ""
	}
	return found[0]
}

// model is the name on the board, or else libdrm's, or else that of the instruction set.
func (r reading) model(dir string, device uint64, target string) string {
	name := word(dir + "/product_name")
	if name == "" {
		revision := word(dir + "/revision")
		for _, list := range r.modelLists() {
			name = cmp.Or(name, findModel(list, device, revision))
		}
	}
	return text.Cut(cmp.Or(name, "AMD "+cmp.Or(target, fmt.Sprintf("device %04x", device))), 64)
}
