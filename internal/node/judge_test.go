package node

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
)

func TestJudge(t *testing.T) {
	now := time.Now()
	used := func(mib int64) gpu.Device { return gpu.Device{MemoryUsedMiB: &mib} }
	running := func(kind gpu.ProcessType, name string) gpu.Device {
		return gpu.Device{MemoryUsedMiB: new(int64(200)), Processes: []gpu.Process{{PID: 7, Type: kind, Name: name}}}
	}
	xid := func(age time.Duration) gpu.Device {
		return gpu.Device{Health: gpu.Health{Xids: []gpu.Xid{{Code: 79, Time: now.Add(-age)}}}}
	}
	resumed := ledger.Resumption{ID: "GPU-a", Boot: "this", Time: now.Add(-time.Minute), ECCErrors: 2}
	ecc := func(n uint64) gpu.Device { return gpu.Device{Health: gpu.Health{ECCErrors: n}} }
	for _, test := range []struct {
		name    string
		card    gpu.Device
		gpus    config.GPUs
		resumed ledger.Resumption
		want    gpu.State
		reason  string
	}{
		{name: "a card that reports nothing", want: gpu.Free},
		{name: "no process list, 10 MiB", card: used(10), want: gpu.Free},
		{name: "no process list, 91 MiB", card: used(91), want: gpu.Busy, reason: "91 MiB"},
		{name: "no process list, a desktop", card: gpu.Device{Display: new(true), MemoryUsedMiB: new(int64(200))}, want: gpu.Free},
		{name: "a display server", card: running(gpu.Graphics, "Xorg"), want: gpu.Free},
		{name: "a display, excluded", card: running(gpu.Graphics, "Xorg"), gpus: config.GPUs{Exclude: []config.Selector{{Name: "display"}}},
			want: gpu.Unavailable, reason: "display"},
		{name: "excluded by UUID", gpus: config.GPUs{Exclude: []config.Selector{{Name: "gpu-a"}}},
			want: gpu.Unavailable, reason: "excluded"},
		{name: "excluded by index", gpus: config.GPUs{Exclude: []config.Selector{{Name: "0"}}}, want: gpu.Unavailable, reason: "excluded"},
		{name: "an MPS server", card: running(gpu.Compute, "nvidia-cuda-mps-server"),
			want: gpu.Busy, reason: "process 7 (nvidia-cuda-mps-server)"},
		{name: "a shared MPS server", card: running(gpu.Compute, "nvidia-cuda-mps-server"),
			gpus: config.GPUs{SharedMPS: true}, want: gpu.Free},
		{name: "MIG without slices", card: gpu.Device{MIG: true}, want: gpu.Unavailable, reason: "no slices"},
		{name: "a recent Xid", card: xid(time.Hour), want: gpu.Unavailable, reason: "Xid 79"},
		{name: "a lapsed Xid", card: xid(25 * time.Hour), want: gpu.Free},
		{name: "an Xid before a resume", card: xid(time.Hour), resumed: resumed, want: gpu.Free},
		{name: "an Xid after a resume", card: xid(time.Second), resumed: resumed, want: gpu.Unavailable},
		{name: "ECC errors before a resume", card: ecc(2), resumed: resumed, want: gpu.Free},
		{name: "further ECC errors", card: ecc(3), resumed: resumed, want: gpu.Unavailable},
		{name: "as many after a reboot", card: ecc(2), resumed: ledger.Resumption{ID: "GPU-a", Boot: "last", ECCErrors: 2},
			want: gpu.Unavailable},
	} {
		cfg := config.Default()
		cfg.GPUs.Exclude, cfg.GPUs.SharedMPS = test.gpus.Exclude, test.gpus.SharedMPS
		test.card.UUID = "GPU-a"
		facts := Facts{Now: now, Boot: "this", Cards: []gpu.Device{test.card}, Ledger: &ledger.Ledger{},
			Drains: ledger.Drains{Resumptions: []ledger.Resumption{test.resumed}}}
		if g := Judge(facts, cfg)[0]; g.State != test.want || !strings.Contains(g.Reason, test.reason) {
			t.Errorf("%s: got %s: %s", test.name, g.State, g.Reason)
		}
	}
}

func TestIndicesFollowTheBusAndGiveWayToUUIDs(t *testing.T) {
	card := func(uuid, bus string, minor int) gpu.Device { return gpu.Device{UUID: uuid, BusID: bus, Minor: &minor} }
	all := []gpu.Device{card("GPU-c", "0000:81:00.0", 0), card("GPU-a", "0000:03:00.0", 2), card("GPU-b", "0000:0a:00.0", 1)}
	ledger := &ledger.Ledger{}
	ledger.Remember(all)
	last := func(cards []gpu.Device, numbering Numbering) string {
		view := Judge(Facts{Cards: cards, Ledger: ledger}, config.Default())
		a := view.Assign([]gpu.Device{view[2].Device}, gpu.Share{}, numbering)
		return fmt.Sprintf("%s %s %s", a.Visible, a.Labels, a.IDs)
	}
	replaced := []gpu.Device{all[0], all[1], card("GPU-new", "0000:0a:00.0", 1)}
	for _, test := range [][2]string{
		{last(all, Numbering{}), "2 2 GPU-c"}, {last(all, Numbering{FromZero: true}), "0 2 GPU-c"}, {last(all, Numbering{UUIDs: true}), "GPU-c 2 GPU-c"},
		{last(all[:2], Numbering{}), "GPU-c 2 GPU-c"}, {last(replaced, Numbering{}), "2 2 GPU-c"},
	} {
		if test[0] != test[1] {
			t.Errorf("got %q, want %q", test[0], test[1])
		}
	}
}

func TestHolders(t *testing.T) {
	slices := []gpu.Device{{UUID: "MIG-a"}, {UUID: "MIG-b"}}
	busy := []gpu.Process{{PID: 7, Type: gpu.Compute}}
	cards := []gpu.Device{{UUID: "GPU-0", BusID: "0"}, {UUID: "GPU-1", BusID: "1", MIG: true, Slices: slices},
		{UUID: "GPU-2", BusID: "2", Processes: busy}}
	leased := func(state ledger.State, held ledger.Held) *ledger.Ledger {
		return &ledger.Ledger{Leases: []ledger.Lease{{Owner: ledger.Owner{Job: "7.1"}, State: state, GPUs: []ledger.Held{held}}}}
	}
	gates := func(names ...string) claim.List {
		list := claim.List{}
		for _, name := range names {
			list[name] = "1"
		}
		return list
	}
	whole := ledger.Held{ID: "GPU-0"}
	for name, c := range map[string]struct {
		Facts
		want   string // for each unit, its state's first letter and its number of holders
		booked int
	}{
		"nothing":                    {want: "f0 f0 f0 b1"},
		"a reserved lease":           {Facts{Ledger: leased(ledger.Reserved, whole)}, "l1 f0 f0 b1", 1},
		"a suspended job":            {Facts{Ledger: leased(ledger.Suspended, whole)}, "l1 f0 f0 b1", 1},
		"an ended job":               {Facts{Ledger: leased(ledger.Ended, whole)}, "l1 f0 f0 b1", 0},
		"a released lease":           {Facts{Ledger: leased(ledger.Released, whole)}, "f0 f0 f0 b1", 0},
		"a job and its qwrap":        {Facts{Ledger: leased(ledger.Running, whole), Gates: gates("GPU-0+1")}, "l2 f0 f0 b1", 1},
		"a slice":                    {Facts{Ledger: leased(ledger.Running, ledger.Held{ID: "MIG-a", Card: "GPU-1"})}, "f0 l1 f0 b1", 1},
		"a card that is split since": {Facts{Ledger: leased(ledger.Running, ledger.Held{ID: "GPU-1"})}, "f0 l1 l1 b1", 0},
		"a slice that is gone":       {Facts{Ledger: leased(ledger.Running, ledger.Held{ID: "MIG-x", Card: "GPU-0"})}, "l1 f0 f0 b1", 0},
		"the same, of an old lease":  {Facts{Ledger: leased(ledger.Running, ledger.Held{ID: "MIG-x", Label: "1:0"})}, "f0 l1 l1 b1", 0},
		"the same, of an old claim":  {Facts{Gates: gates("MIG-x")}, "l1 l1 l1 l1", 0},
		"only a guest is left":       {Facts{Gates: gates("GPU-0+2")}, "l1 f0 f0 b1", 0},
		"a hook's gates":             {Facts{Gates: gates("GPU-0", "grant/GPU-0")}, "l1 f0 f0 b1", 0},
		"a job's name":               {Facts{Names: []NamedJob{{Name: "G0-a"}, {Name: "g1+3_a"}, {Name: "g01_a"}}}, "b1 f0 f0 b1", 0},
		"a scheduler's grant":        {Facts{Names: []NamedJob{{Granted: []string{"0", "MIG-b"}}}}, "b1 f0 b1 b1", 0},
		"a holder that has gone":     {Facts{Explained: map[string]bool{"GPU-2": true}}, "f0 f0 f0 f0", 0},
		"inside an allocation": {Facts{InAllocation: true, Ledger: leased(ledger.Running, whole), Gates: gates("MIG-b")},
			"f0 f0 l1 f0", 0},
	} {
		c.Cards, c.Ledger = cards, cmp.Or(c.Ledger, &ledger.Ledger{})
		view := Judge(c.Facts, config.Default())
		var got []string
		for _, u := range view {
			got = append(got, fmt.Sprintf("%.1s%d", u.State, len(u.Holders)))
		}
		if strings.Join(got, " ") != c.want || view.Count().Booked != c.booked {
			t.Errorf("%s: got %v, with %d booked", name, got, view.Count().Booked)
		}
	}
}

func TestACardThatAConfinedJobCannotSeeIsNoFault(t *testing.T) {
	stored := &ledger.Ledger{Seen: []ledger.Card{{UUID: "GPU-a"}}}
	for _, confined := range []bool{false, true} {
		if u := Judge(Facts{Ledger: stored, Confined: confined}, config.Default())[0]; u.State != gpu.Unavailable || (u.Fault == "") != confined {
			t.Errorf("confined %v: got %+v", confined, u)
		}
	}
}
