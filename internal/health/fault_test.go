package health

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

func TestFault(t *testing.T) {
	now := time.Now()
	baseline := Baseline{Xids: config.Default().Health.Xids, ECCErrors: 2, XidsUntil: now.Add(-time.Hour)}
	with := func(h gpu.Health) gpu.Device { return gpu.Device{Health: h} }
	logged := func(xids ...gpu.Xid) gpu.Device { return with(gpu.Health{Xids: xids}) }
	for name, c := range map[string]struct {
		card gpu.Device
		want string // a part of the reason, or nothing for a healthy card
	}{
		"healthy":            {gpu.Device{}, ""},
		"lost":               {with(gpu.Health{Lost: "GPU is lost", NeedsReset: true}), "lost: GPU is lost"},
		"reset":              {with(gpu.Health{NeedsReset: true}), "needs a reset"},
		"fabric":             {with(gpu.Health{Fabric: gpu.FabricNotReady}), "fabric is not ready; see that nvidia-fabricmanager runs"},
		"unreadable":         {gpu.Device{Unreadable: true}, "does not show whether it is in use"},
		"remapping failed":   {with(gpu.Health{RemapFailed: true}), "replace the card"},
		"remapping pending":  {with(gpu.Health{RemapPending: true}), "is pending"},
		"cleared ECC errors": {with(gpu.Health{ECCErrors: 2}), ""},
		"new ECC errors":     {with(gpu.Health{ECCErrors: 3}), "ECC errors (3"},
		"prohibited":         {gpu.Device{ComputeMode: gpu.ModeProhibited}, "prohibited"},
		"a program's Xids":   {logged(gpu.Xid{Code: 13}, gpu.Xid{Code: 94}, gpu.Xid{Code: 154}), ""},
		"an unknown Xid":     {logged(gpu.Xid{Code: 999}), ""},
		"a hardware Xid":     {logged(gpu.Xid{Code: 79, Time: now}, gpu.Xid{Code: 31, Time: now}), "Xid 79"},
		"the latest of two":  {logged(gpu.Xid{Code: 48}, gpu.Xid{Code: 95}), "Xid 95"},
		"an old Xid":         {logged(gpu.Xid{Code: 79, Time: now.Add(-2 * time.Hour)}), ""},
	} {
		if got := Fault(c.card, baseline).String(); !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestTheDefaultXidsFollowNVIDIAsCatalogue(t *testing.T) {
	catalogue, err := os.ReadFile(filepath.Join(probetest.ReferenceDir(t), "xid-catalogue.tsv"))
	if err != nil {
		t.Fatal(err)
	}
	withholds := map[string]bool{
		"RESET_GPU": true, "RESTART_BM": true, "RESTART_VM": true, "CHECK_MECHANICALS": true, "CONTACT_SUPPORT": true,
		"WORKFLOW_XID_48": true, "WORKFLOW_NVLINK_ERR": true, "WORKFLOW_NVLINK5_ERR": true,
		"IGNORE": false, "RESTART_APP": false, "-": false, "UPDATE_SWFW": false,
		// These follow another error, or are logged for a change that the driver also reports by itself.
		"WORKFLOW_XID_45": false, "XID_154": false, "CHECK_UVM": false,
	}
	var want []uint16
	for line := range strings.Lines(string(catalogue)) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		number, action, _ := strings.Cut(strings.TrimSpace(line), "\t")
		code, err := strconv.ParseUint(number, 10, 16)
		hardware, known := withholds[action]
		if err != nil || !known {
			t.Errorf("no rule for the line %q", line)
		}
		if hardware {
			want = append(want, uint16(code))
		}
	}
	if got := config.Default().Health.Xids; !slices.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}
