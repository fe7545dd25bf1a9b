// Package health decides whether a GPU is healthy: by what the driver reports, and by a site's own test.
package health

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Baseline says which of a device's errors no longer count.
type Baseline struct {
	Xids      []uint16  // the codes that count at all
	ECCErrors uint64    // this many were there when the GPU was resumed
	XidsUntil time.Time // those logged up to then came before a resume, or are too old
}

// Problem is why a device must not be given out.
type Problem struct {
	Cause string
	// Advice says what to do on the device's host. Resumable is set if that ends with gpulease resume.
	Advice    string
	Resumable bool
}

// Fault finds a device's problem. It is zero for a healthy one.
func Fault(d gpu.Device, old Baseline) Problem {
	switch {
	case d.Lost != "":
		return Problem{Cause: "lost: " + d.Lost, Advice: "check the card and the kernel log"}
	case d.Problem != "":
		return Problem{Cause: d.Problem}
	case d.NeedsReset:
		return Problem{Cause: "the driver says that it needs a reset", Advice: "reset it with nvidia-smi -r, or reboot the host"}
	case d.Fabric != "":
		return Problem{Cause: "its NVSwitch fabric is " + d.Fabric, Advice: "see that nvidia-fabricmanager runs, in the driver's version"}
	case d.Unreadable:
		return Problem{
			Cause:  "the driver's answer does not show whether it is in use",
			Advice: "compare nvidia-smi -q -x with the formats in the manual's page on probing",
		}
	case d.RemapFailed:
		return Problem{Cause: "row remapping failed", Advice: "replace the card"}
	case d.RemapPending:
		return Problem{Cause: "row remapping is pending", Advice: "reset it with nvidia-smi -r, or reboot"}
	case d.ECCErrors != 0 && d.ECCErrors != old.ECCErrors:
		return Problem{
			Cause:  fmt.Sprintf("uncorrected ECC errors (%d since the driver loaded)", d.ECCErrors),
			Advice: "reset it, or run gpulease resume " + d.Label(), Resumable: true,
		}
	case d.ComputeMode == gpu.ModeProhibited:
		return Problem{Cause: "its compute mode is prohibited", Advice: "change it with nvidia-smi -c DEFAULT"}
	}
	for _, xid := range slices.Backward(d.Xids) {
		if slices.Contains(old.Xids, uint16(xid.Code)) && (xid.Time.IsZero() || xid.Time.After(old.XidsUntil)) {
			return Problem{
				Cause:  fmt.Sprintf("the driver logged Xid %d", xid.Code),
				Advice: "check the card, then run gpulease resume " + d.Label(), Resumable: true,
			}
		}
	}
	return Problem{}
}

// String is the cause and the advice.
func (p Problem) String() string { return strings.TrimSuffix(p.Cause+"; "+p.Advice, "; ") }
