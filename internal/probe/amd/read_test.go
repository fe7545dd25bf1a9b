package amd

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/health"
	"github.com/gpulease/gpulease/internal/probe/amd/amdtest"
)

const models = "# a comment\n740F,\t02,\tAMD Instinct MI210\n73BF,\tC0,\tAMD Radeon RX 6900 XT\n73BF,\tC1,\tAMD Radeon RX 6800 XT\n"

func hostOf(s amdtest.Sysfs) Host {
	s.Write("amdgpu.ids", models)
	return Host{Sysfs: s.Dir, Models: []string{s.Dir + "/amdgpu.ids"}, Hides: func(int) bool { return false }}
}

func unitsOf(t *testing.T, h Host) []gpu.Device {
	t.Helper()
	inventory, err := h.Read()
	if err != nil {
		t.Fatal(err)
	}
	return gpu.Units(inventory.GPUs)
}

func show[T any](value *T) string {
	if value == nil {
		return "?"
	}
	return fmt.Sprint(*value)
}

func summary(d gpu.Device) string {
	return fmt.Sprintf("%s %s rank %s minor %s [%s] %s, %s of %s MiB, load %s, %s mJ, node %s", d.Label(), d.ID(), show(d.Rank),
		show(d.Minor), d.UUID, d.Name, show(d.MemoryUsedMiB), show(d.MemoryTotalMiB), show(d.Utilization), show(d.EnergyMJ), show(d.NUMANode))
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %v\nwant %v", what, got, want)
	}
}

func TestRecordings(t *testing.T) {
	type expected struct {
		units int
		last  string
	}
	recordings := map[string]expected{
		"mi210-8gpu": {8, "7 0000:e3:00.0 rank 4 minor 132 [GPU-aea834aa2723eb57] AMD Instinct MI210, ? of ? MiB, load ?, ? mJ, node 1"},
		"mi308x-cpx": {32, "7:3 0001:c9:00.0-p3 rank 31 minor 187 [] AMD gfx942 partition, ? of 49136 MiB, load ?, ? mJ, node 1"},
		"vega10-old-kernel": {
			1, "0 0000:19:00.0 rank 0 minor 128 [GPU-c34ec50444dd0a6c] AMD device 6860, ? of 16368 MiB, load ?, ? mJ, node 0",
		},
		"phoenix-apu": {1, "0 0000:64:00.0 rank 0 minor 128 [] AMD gfx1103, 201 of 29977 MiB, load 0, ? mJ, node ?"},
		"rx6900xt":    {1, "0 0000:0c:00.0 rank 0 minor ? [] AMD Radeon RX 6900 XT, 637 of 16368 MiB, load 3, 269957 mJ, node ?"},
		"intel-b580":  {},
	}
	archives, _ := filepath.Glob(amdtest.Recordings(t) + "/*.tar.gz")
	equal(t, "recordings", len(archives), len(recordings))
	for name, want := range recordings {
		s := amdtest.Unpack(t, name, t.TempDir())
		units := unitsOf(t, hostOf(s))
		got := expected{units: len(units)}
		for _, d := range units {
			got.last = summary(d)
			equal(t, name+" is built in", d.BuiltIn, name == "phoenix-apu")
			equal(t, name+" is lost", d.Lost, "")
		}
		equal(t, name, got, want)
		equal(t, name+" is found by auto", proberOf(s, "").Present(), want.units > 0)
	}
}

func TestTheHivesOfTheMI210Recording(t *testing.T) {
	units := unitsOf(t, hostOf(amdtest.Unpack(t, "mi210-8gpu", t.TempDir())))
	for i, a := range units {
		for j, b := range units {
			equal(t, fmt.Sprint("a link from ", i, " to ", j), a.NVLinks[b.BusID] > 0, i != j && i/4 == j/4)
		}
	}
}

func TestEnergy(t *testing.T) {
	for _, test := range []struct{ what, file, want string }{
		{"format 1.3", amdtest.Metrics(3, 24, 1_000_000), "15259"},
		{"format 1.5", amdtest.Metrics(5, 88, 1_000_000), "15259"},
		{"a later format", amdtest.Metrics(9, 24, 1_000_000), "?"},
		{"no counter", amdtest.Metrics(3, 24, 0), "?"},
		{"all ones", amdtest.Metrics(3, 24, 1<<64-1), "?"},
		{"a short file", amdtest.Metrics(3, 24, 1)[:30], "?"},
	} {
		energy, _ := parseMetrics([]byte(test.file))
		equal(t, test.what, show(energy), test.want)
	}
}

func TestFaults(t *testing.T) {
	const page = "0x00000001 : 0x00001000 : "
	card := amdtest.Card{Bus: 3}
	for _, test := range []struct{ file, text, want string }{
		{"ras/umc_err_count", "ue: 0\nce: 12\nde: 0", ""},
		{"ras/umc_err_count", "ue: 2\nce: 0", "uncorrected ECC errors (2 "},
		{"ras/gfx_err_count", "Query currently inaccessible", "as during a reset"},
		{"ras/gpu_vram_bad_pages", page + "R", ""},
		{"ras/gpu_vram_bad_pages", page + "R\n" + page + "P", "not retired yet"},
		{"ras/gpu_vram_bad_pages", page + "F\n" + page + "P", "replace the card"},
	} {
		s, _ := amdtest.New(t, t.TempDir(), card)
		s.Write(card.File(test.file), test.text)
		d := unitsOf(t, hostOf(s))[0]
		if fault := health.Fault(d, health.Baseline{}).Cause; !strings.Contains(fault, test.want) || test.want == "" && fault != "" {
			t.Errorf("%q: the fault is %q, want %q", test.text, fault, test.want)
		}
		equal(t, "retired pages", d.RetiredPages, strings.Count(test.text, ": R"))
	}
}

func TestASleepingCardIsNotWoken(t *testing.T) {
	card := amdtest.Card{Bus: 3}
	s, _ := amdtest.New(t, t.TempDir(), card)
	s.Write(card.File("power/runtime_status"), "suspended")
	s.Write(card.File("gpu_busy_percent"), "77")
	equal(t, "load", show(unitsOf(t, hostOf(s))[0].Utilization), "0")
}

func TestAProcessCountsOnlyWhereItComputes(t *testing.T) {
	split := amdtest.Card{Bus: 3, Partitions: 2, Target: 90402}
	s, gpus := amdtest.New(t, t.TempDir(), split, amdtest.Card{Bus: 4}, amdtest.Card{Bus: 5})
	use := func() (use string) {
		for _, d := range unitsOf(t, hostOf(s)) {
			use += fmt.Sprintf("%d/%s ", len(d.Processes), show(d.MemoryUsedMiB))
		}
		return use
	}
	s.Write(split.File("mem_info_vram_used"), fmt.Sprint(285<<20))
	equal(t, "idle", use(), "0/0 0/0 0/10 0/10 ")
	s.Write(split.File("mem_info_vram_used"), fmt.Sprint((288+900)<<20))
	equal(t, "memory that may be on either partition", use(), "0/900 0/900 0/10 0/10 ")
	s.Compute(os.Getpid(), gpus[1], 900, gpus)
	s.Write(fmt.Sprint(amdtest.ProcessDir, "/", os.Getpid(), "/vram_", gpus[2].Hash), fmt.Sprint(2<<20))
	s.Write(fmt.Sprint(amdtest.ProcessDir, "/", os.Getpid(), "/vram_", gpus[3].Hash), fmt.Sprint(100<<20))
	equal(t, "a queue, a glance, and memory alone", use(), "0/0 1/900 0/10 1/10 ")

	s.Remove(amdtest.NodesDir + "/3/gpu_id")
	equal(t, "unreadable without its key", unitsOf(t, hostOf(s))[2].Unreadable, true)
}

func TestIdentityOutlastsAChangeOfUniqueID(t *testing.T) {
	ids := func(id uint64) string {
		s, _ := amdtest.New(t, t.TempDir(), amdtest.Card{Bus: 4, UniqueID: id}, amdtest.Card{Bus: 3, UniqueID: id + 9, Partitions: 2})
		return strings.Join(gpu.IDs(unitsOf(t, hostOf(s))), " ")
	}
	for _, id := range []uint64{0, 1, 1<<64 - 10} {
		equal(t, "identities", ids(id), "0000:03:00.0-p0 0000:03:00.0-p1 0000:04:00.0")
	}
}

func TestACardThatTheComputeDriverDropsKeepsItsIndex(t *testing.T) {
	passed := amdtest.Card{Bus: 5}
	s, _ := amdtest.New(t, t.TempDir(), amdtest.Card{Bus: 3}, amdtest.Card{Bus: 4}, passed)
	s.Remove(amdtest.NodesDir + "/1")
	s.Remove(amdtest.NodesDir + "/3")
	s.Write(passed.File("uevent"), "DRIVER=vfio-pci\nPCI_ID=1002:740F")
	inventory, err := hostOf(s).Read()
	units := gpu.Units(inventory.GPUs)
	if err != nil || len(units) != 2 || units[0].Lost == "" || units[1].Index != 1 || *units[1].Rank != 0 {
		t.Errorf("got %+v, %v", units, err)
	}
	equal(t, "unused", fmt.Sprint(inventory.Unused), "[{0000:05:00.0 vfio-pci}]")
}

func TestHiddenGPUsAreNotLost(t *testing.T) {
	s, gpus := amdtest.New(t, t.TempDir(), amdtest.Card{Bus: 3}, amdtest.Card{Bus: 4, Partitions: 4})
	h := hostOf(s)
	h.Hides = func(minor int) bool { return minor != gpus[3].Minor }
	units := unitsOf(t, h)
	equal(t, "units", len(units), 1)
	equal(t, "the one left", fmt.Sprint(units[0].ID(), " ", *units[0].Slice, *units[0].Rank), "0000:04:00.0-p2 2 0")
}

func TestConfinementLeavesOtherMakersNodesAlone(t *testing.T) {
	s, _ := amdtest.New(t, t.TempDir(), amdtest.Card{Bus: 3})
	s.Write("class/drm/renderD129/device/vendor", "0x8086")
	s.Write("class/drm/renderD300/device/vendor", pciVendor)
	minors := proberOf(s, "").GPUMinors()
	for minor, want := range map[int]bool{0: true, 128: true, 129: false, 255: true, 300: true} {
		equal(t, fmt.Sprint("minor ", minor), slices.Contains(minors, minor), want)
	}
}

func TestAnUnclearNodeFailsTheProbe(t *testing.T) {
	for text, want := range map[string]string{"rubbish": "has no simd_count", strings.Repeat("x", fileLimit): "too large"} {
		s, _ := amdtest.New(t, t.TempDir(), amdtest.Card{Bus: 3}, amdtest.Card{Bus: 4})
		s.Write(amdtest.NodesDir+"/1/properties", text)
		if _, err := hostOf(s).Read(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// FuzzRead puts any text into each file that is parsed.
func FuzzRead(f *testing.F) {
	card := amdtest.Card{Bus: 3}
	files := []string{"amdgpu.ids", amdtest.ProcessDir + "/1/vram_1000", amdtest.ProcessDir + "/1/queues/0/gpuid"}
	for _, name := range []string{"properties", "gpu_id", "mem_banks/0/properties", "io_links/0/properties"} {
		files = append(files, amdtest.NodesDir+"/1/"+name)
	}
	for _, name := range strings.Fields(`uevent product_name revision gpu_metrics gpu_busy_percent mem_info_vram_total mem_info_vram_used
		current_compute_partition ras/umc_err_count ras/gpu_vram_bad_pages`) {
		files = append(files, card.File(name))
	}
	s, _ := amdtest.New(f, f.TempDir(), card, amdtest.Card{Bus: 4, Partitions: 2})
	s.Remove(card.File("product_name"))
	h := hostOf(s)
	for i := range files {
		f.Add(uint8(i), "simd_count 1\nlocation_id 18446744073709551615\ntype 11\nsize_in_bytes 1\nue: 3\n1 : 2 : F\nPCI_ID=1002:740F\n")
		f.Add(uint8(i), amdtest.Metrics(5, 88, 1<<63))
	}
	f.Fuzz(func(t *testing.T, file uint8, text string) {
		s, name := amdtest.Sysfs{T: t, Dir: s.Dir}, files[int(file)%len(files)]
		defer s.Write(name, word(h.path(name)))
		s.Write(name, text)
		inventory, err := h.Read()
		if err != nil {
			return
		}
		seen := map[string]bool{}
		for _, d := range gpu.Units(inventory.GPUs) {
			if seen[d.ID()] || d.Lost == "" && (d.Rank == nil || seen[show(d.Rank)]) || d.NominalMiB() < 0 {
				t.Errorf("a unit is unclear: %s", summary(d))
			}
			seen[d.ID()], seen[show(d.Rank)] = true, true
		}
	})
}
