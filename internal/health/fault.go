// Package health decides whether a GPU is healthy: by what the driver reports, and by a site's own test.
package health

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Baseline says which of a device's errors no longer count.
type Baseline struct {
	Xids      []uint16  // the codes that count at all
	ECCErrors uint64    // this many were there when the GPU was resumed
	XidsUntil time.Time // those logged up to then came before a resume, or are too old
}

// Fault says why a device must not be given out, with what to do. It is empty for a healthy one.
func Fault(d gpu.Device, old Baseline) string {
	switch {
	case d.Lost != "":
		return "lost: " + d.Lost + "; check the card and the kernel log"
	case d.Problem != "":
		return d.Problem
	case d.NeedsReset:
		return "the driver says that it needs a reset; reset it with nvidia-smi -r, or reboot the host"
	case d.Fabric != "":
		return "its NVSwitch fabric is " + d.Fabric + "; see that nvidia-fabricmanager runs, in the driver's version"
	case d.Unreadable:
		return "the driver's answer does not show whether it is in use; " +
			"compare nvidia-smi -q -x with the formats in the manual's page on probing"
	case d.RemapFailed:
		return "row remapping failed; replace the card"
	case d.RemapPending:
		return "row remapping is pending; reset it with nvidia-smi -r, or reboot"
	case d.ECCErrors != 0 && d.ECCErrors != old.ECCErrors:
		return fmt.Sprintf("uncorrected ECC errors (%d since the driver loaded); reset it, or run gpulease resume %s",
			d.ECCErrors, d.Label())
	case d.ComputeMode == gpu.ModeProhibited:
		return "its compute mode is prohibited; change it with nvidia-smi -c DEFAULT"
	}
	for _, xid := range slices.Backward(d.Xids) {
		if slices.Contains(old.Xids, uint16(xid.Code)) && (xid.Time.IsZero() || xid.Time.After(old.XidsUntil)) {
			return fmt.Sprintf("the driver logged Xid %d; check the card, then run gpulease resume %s", xid.Code, d.Label())
		}
	}
	return ""
}
