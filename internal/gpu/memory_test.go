package gpu

import "testing"

func TestNominalMiB(t *testing.T) {
	for _, c := range []struct {
		name          string
		totalMiB, gib int64
	}{
		{"Quadro P400", 1998, 2},
		{"NVIDIA GeForce RTX 3080", 10240, 10},
		{"Tesla K80", 11441, 12},
		{"Tesla T4", 15360, 16},
		{"NVIDIA RTX 4000 SFF Ada Generation", 20475, 20},
		{"NVIDIA A10G", 23028, 24},
		{"NVIDIA A100-SXM4-40GB", 40960, 40},
		{"NVIDIA L40S", 46068, 48},
		{"NVIDIA H100 PCIe", 81559, 80},
		{"NVIDIA H100 80GB HBM3", 81559, 80},
		{"NVIDIA H100 NVL", 95830, 94},
		{"NVIDIA GH200 480GB", 97871, 96}, // the name gives the CPU's memory
		{"NVIDIA GB10", 122570, 128},
		{"NVIDIA H200", 143771, 141},
		{"NVIDIA B200", 183359, 180},
		{"NVIDIA GB200", 189471, 186},
		{"NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9984, 10},
		{"NVIDIA H200 MIG 1g.18gb", 16384, 18},
		{"NVIDIA H200 MIG 3g.71gb", 71424, 71},
		{"NVIDIA H200 MIG 1c.3g.71gb", 23808, 24}, // a third of what the name says
		{"a size in no list", 55*1024 - 100, 55},
	} {
		if got := (Device{Name: c.name, MemoryTotalMiB: &c.totalMiB}).NominalMiB(); got != c.gib*1024 {
			t.Errorf("%s with %d MiB: got %d MiB, want %d GiB", c.name, c.totalMiB, got, c.gib)
		}
	}
	if got := (Device{Name: "NVIDIA A100-SXM4-40GB"}).NominalMiB(); got != 0 {
		t.Errorf("unknown memory: got %d MiB", got)
	}
}

func TestACardMeetsARequestForItsOwnTotal(t *testing.T) {
	for total := int64(1); total < 400<<10; total += 37 {
		if got := (Device{MemoryTotalMiB: &total}).NominalMiB(); got < total || got > total*109/100+512 {
			t.Fatalf("a total of %d MiB counts as %d", total, got)
		}
	}
}

func TestFreeMiBLeavesOutTheReserve(t *testing.T) {
	card := Device{MemoryTotalMiB: new(int64(183359)), MemoryReservedMiB: 728}
	if free := card.FreeMiB(); free != nil {
		t.Errorf("got %d MiB free, though the use is unknown", *free)
	}
	for used, want := range map[int64]int64{0: 182631, 1000: 181631, 183359: 0} {
		card.MemoryUsedMiB = &used
		if got := *card.FreeMiB(); got != want {
			t.Errorf("with %d MiB used: got %d free, want %d", used, got, want)
		}
	}
}

func TestDrivesDisplay(t *testing.T) {
	xorg := func(mib int64) []Process { return []Process{{Type: Graphics, MemoryMiB: &mib}} }
	for name, c := range map[string]struct {
		card Device
		want bool
	}{
		"a screen":                  {Device{Display: new(true)}, true},
		"Xorg without a screen":     {Device{Display: new(false), Processes: xorg(300)}, false},
		"unknown, with a small use": {Device{Processes: xorg(22)}, false},
		"unknown, with a desktop":   {Device{Processes: xorg(300)}, true},
		"unknown, with a job":       {Device{Processes: []Process{{Type: Compute, MemoryMiB: new(int64(300))}}}, false},
	} {
		if got := c.card.DrivesDisplay(); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
