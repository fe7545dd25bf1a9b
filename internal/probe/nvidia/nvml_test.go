package nvidia

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/pci"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

// Bus ids in these tests are in a domain that no real card has, so that sysfs adds nothing.
const richCard = `driver 550.54
gpu GPU-a
bus 0000FEED:3B:00.0
name NVIDIA H200
minor 3
capability 86
total 143771
reserved 615
used 30
utilization 40
energy 1234
persistence 1
display 1
mode 3
compute 10 20 /usr/bin/nvidia-cuda-mps-server
compute 11 -1 /opt/my app/edge --type=gpu --dir=/a/b
graphics 11 5 /opt/my app/edge
graphics 12 10 /usr/lib/xorg/Xorg`

func prober(t testing.TB, source config.Source) Prober {
	p := Prober{Config: config.Default().Probe, Helper: "/missing/nvmlprobe", StateDir: t.TempDir()}
	p.Config.Source, p.Config.NvidiaSMI = source, "/missing/nvidia-smi"
	p.Config.Sysfs = config.Path(t.TempDir()) // this host's own cards would count as lost
	return p
}

func probed(t testing.TB, p Prober, depth probe.Depth) gpu.Inventory {
	t.Helper()
	inventory, err := p.Probe(t.Context(), depth)
	probetest.Check(t, err)
	return inventory
}

func script(t *testing.T, name, body string) string {
	path := filepath.Join(t.TempDir(), name)
	probetest.Check(t, os.WriteFile(path, []byte("#!/bin/sh\n"+body+"\n"), 0o755))
	return path
}

func buildHelper(t testing.TB) string {
	if _, err := exec.LookPath("cc"); err != nil {
		t.Skip("needs a C compiler")
	}
	path := filepath.Join(t.TempDir(), "nvmlprobe")
	build := exec.Command("go", "build", "-buildvcs=false", "-o", path, "../../../nvmlprobe")
	build.Env = append(os.Environ(), "CGO_ENABLED=1", "GOARCH=")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return path
}

// fake is the real nvmlprobe on a fake library.
type fake struct {
	Prober
	probetest.Library
}

func newFake(t testing.TB, helper string, without ...string) fake {
	library, err := probetest.Build(t.TempDir(), without...)
	probetest.Check(t, err)
	f := fake{prober(t, config.Auto), library}
	f.Helper, f.Config.NVML = helper, config.Path(library)
	return f
}

func (f fake) cards(t testing.TB, depth probe.Depth, state string) []gpu.Device {
	t.Helper()
	probetest.Check(t, f.SetState(state))
	return probed(t, f.Prober, depth).GPUs
}

func TestNVML(t *testing.T) {
	f := newFake(t, buildHelper(t))
	for name, test := range map[string]func(*testing.T, fake){
		"everything": testEverything, "occupancy": testOccupancy, "metered": testMetered, "health": testHealth, "lost": testLost,
		"unsupported": testUnsupported, "old driver": testOldDriver, "MIG": testMIG, "NVLinks": testNVLinks,
		"fallback": testFallback, "hang": testHang, "no driver": testNoDriver, "compute mode": testComputeMode,
		"fabric": testFabric, "MPS clients": testMPSClients, "system memory": testSystemMemory, "slow driver": testSlowDriver,
	} {
		t.Run(name, func(t *testing.T) { test(t, f) })
	}
}

func testEverything(t *testing.T, f fake) {
	probetest.Check(t, f.SetState(richCard))
	f.Config.Simulate = "/ignored/unless/the/source/says/so"
	inventory := probed(t, f.Prober, probe.Full)
	if inventory.Source != "nvml" || inventory.Fallback != "" {
		t.Errorf("source %q, fallback %q", inventory.Source, inventory.Fallback)
	}
	probetest.WantJSON(t, inventory, `{'driver':'550.54','gpus':[{'uuid':'GPU-a','bus_id':'feed:3b:00.0','minor':3,'name':'NVIDIA H200',
		'compute_capability':8.6,'memory_total_mib':143771,'memory_used_mib':30,'memory_reserved_mib':615,'utilization_percent':40,'energy_mj':1234,
		'processes':[{'pid':10,'type':'compute','name':'nvidia-cuda-mps-server','memory_mib':20},
		{'pid':11,'type':'compute','name':'edge'},{'pid':12,'type':'graphics','name':'Xorg','memory_mib':10}],
		'display':true,'persistence':true,'compute_mode':'exclusive_process'}]}`)
	probetest.WantJSON(t, f.cards(t, probe.Full, ""), "[]")
}

func testOccupancy(t *testing.T, f fake) {
	cards := f.cards(t, probe.Occupancy, "trace\ngpu GPU-a\nnvlink switch\ngpu GPU-b")
	if len(cards) != 2 || cards[0].Processes == nil || !slices.Contains(f.Calls(), "nvmlDeviceGetUUID") {
		t.Fatalf("cards %+v after calls %v", cards, f.Calls())
	}
	for _, costly := range []string{"Energy", "DriverVersion", "NvLink", "RetiredPages"} {
		if strings.Contains(strings.Join(f.Calls(), " "), costly) {
			t.Errorf("a claim asked for %s", costly)
		}
	}
}

func testMetered(t *testing.T, f fake) {
	card := f.cards(t, probe.Metered, richCard)[0]
	probetest.WantJSON(t, card.EnergyMJ, "1234")
}

func testHealth(t *testing.T, f fake) {
	for line, want := range map[string]string{
		"":                                    "{}",
		"ecc 2":                               "{'ecc_errors':2}",
		"remap_pending 1":                     "{'remap_pending':true}",
		"retire_pending 1":                    "{'remap_pending':true}",
		"remap_failed 1":                      "{'remap_failed':true}",
		"recovery 1":                          "{'needs_reset':true}",
		"recovery 2":                          "{'needs_reset':true}",
		"recovery 3":                          "{}",
		"fail nvmlDeviceGetMemoryInfo_v2 16":  "{'needs_reset':true}",
		"fail nvmlDeviceGetTotalEccErrors 15": "{'lost':'GPU is lost'}",
		"fail nvmlDeviceGetMemoryInfo_v2 999\nfail nvmlDeviceGetMemoryInfo 999": "{'lost':'Unknown Error'}",
	} {
		cards := f.cards(t, probe.Occupancy, "gpu GPU-a\nbus feed:01:00.0\n"+line+"\ngpu GPU-b\nbus feed:02:00.0")
		probetest.WantJSON(t, []gpu.Health{cards[0].Health, cards[1].Health}, "["+want+",{}]")
	}
}

func testFabric(t *testing.T, f fake) {
	const completed = "fabric_state 3\n"
	for _, c := range []struct {
		state, want string
		from        int // the first form of the query that shows it
	}{
		{state: "fabric_state 0"},
		{state: completed},
		{state: completed + "fabric_summary 1\nfabric_mask 170"},
		{state: completed + "fabric_summary 3\nfabric_mask 1"}, // less bandwidth
		{state: "fabric_state 1", want: gpu.FabricNotReady},
		{state: "fabric_state 2", want: gpu.FabricNotReady},
		{state: completed + "fabric_status 23", want: gpu.FabricFailed},
		{state: completed + "fabric_mask 16", want: gpu.FabricUnhealthy, from: 2},
		{state: completed + "fabric_summary 2", want: gpu.FabricUnhealthy, from: 3},
	} {
		for version := max(c.from, 1); version <= 3; version++ {
			cards := f.cards(t, probe.Occupancy,
				fmt.Sprintf("fabric_version %d\ngpu GPU-a\n%s\ngpu GPU-b\n%s", version, c.state, completed))
			if cards[0].Fabric != c.want || cards[1].Fabric != "" {
				t.Errorf("%q in version %d: got %q and %q, want %q on the first card", c.state,
					version, cards[0].Fabric, cards[1].Fabric, c.want)
			}
		}
	}
}

func testMPSClients(t *testing.T, f fake) {
	card := f.cards(t, probe.Occupancy,
		"gpu GPU-a\ncompute 10 30 nvidia-cuda-mps-server\nmps 11 900 train\nmps 12 800 both\ncompute 12 800 both")[0]
	probetest.WantJSON(t, card.Processes, `[{'pid':10,'type':'compute','name':'nvidia-cuda-mps-server','memory_mib':30},
		{'pid':12,'type':'compute','name':'both','memory_mib':800},{'pid':11,'type':'compute','name':'train','memory_mib':900}]`)
}

func testSystemMemory(t *testing.T, f fake) {
	const noMemory = "fail nvmlDeviceGetMemoryInfo_v2 3\nfail nvmlDeviceGetMemoryInfo 3"
	for state, want := range map[string]string{
		"addressing 1":                            "system=false total=4096 unreadable=false",
		"addressing 2":                            "system=true total=4096 unreadable=false",
		"name NVIDIA GH200 480GB":                 "system=true total=4096 unreadable=false",
		"name NVIDIA GB10\n" + noMemory:           fmt.Sprintf("system=true total=%d unreadable=false", hostMemoryMiB(t)),
		"name NVIDIA GeForce GT 710\n" + noMemory: "system=false total=? unreadable=false",
		"name NVIDIA GH200 480GB\nfail nvmlDeviceGetComputeRunningProcesses_v3 3": "system=true total=4096 unreadable=true",
	} {
		card := f.cards(t, probe.Occupancy, "gpu GPU-a\n"+state)[0]
		if got := fmt.Sprintf("system=%v total=%s unreadable=%v", card.SystemMemory, known(card.MemoryTotalMiB), card.Unreadable); got != want {
			t.Errorf("%q: got %s, want %s", state, got, want)
		}
	}
}

func testSlowDriver(t *testing.T, f fake) {
	probetest.WantJSON(t, len(f.cards(t, probe.Occupancy, "slow 300\ngpu GPU-a")), "1")
	f.Config.Timeout.Duration = 100 * time.Millisecond
	probetest.Check(t, f.SetState("slow 60000\ngpu GPU-a"))
	_, err := f.Probe(t.Context(), probe.Occupancy)
	probetest.WantError(t, err, "no answer", "persistence mode", "timeout under [probe]")
}

func testLost(t *testing.T, f fake) {
	if exists("/proc/driver/nvidia/gpus") {
		t.Skip("the real cards would lend their names")
	}
	var got []string
	for _, unit := range gpu.Units(f.cards(t, probe.Full, "gpu GPU-a\ngone\ngpu GPU-b\ngpu GPU-c\ngone\ngpu GPU-d\nlost\ngpu GPU-e")) {
		got = append(got, unit.ID()+" "+unit.Lost)
	}
	probetest.WantJSON(t, got, "['+ GPU is lost','GPU-b ','0000:02:00.0+ GPU is lost','0000:04:00.0 GPU is lost','GPU-e ']")
}

// optional lists every function of the fake that nvmlprobe must do without.
func optional() []string {
	names := []string{"nvmlSystemGetDriverVersion", "nvmlSystemGetProcessName", "nvmlDeviceSetComputeMode", "nvmlDeviceSetMemoryLimits_v1"}
	for name := range strings.FieldsSeq(`UUID Name PciInfo_v3 MinorNumber CudaComputeCapability MemoryInfo MemoryInfo_v2
		ComputeRunningProcesses ComputeRunningProcesses_v3 GraphicsRunningProcesses_v3 DisplayActive PersistenceMode
		TotalEnergyConsumption UtilizationRates ComputeMode TotalEccErrors RemappedRows RetiredPagesPendingStatus FieldValues
		MigMode MaxMigDeviceCount MigDeviceHandleByIndex NvLinkState NvLinkRemoteDeviceType NvLinkRemotePciInfo_v2
		MPSComputeRunningProcesses_v3 GpuFabricInfoV GpuFabricInfo AddressingMode GpuInstanceId`) {
		names = append(names, "nvmlDeviceGet"+name)
	}
	return names
}

func testUnsupported(t *testing.T, f fake) {
	const cards = "gpu a\nbus feed:01:00.0\ngpu b\nbus feed:02:00.0\ngpu c\nbus feed:03:00.0"
	const want = "[{'bus_id':'feed:01:00.0','unreadable':true},{'bus_id':'feed:02:00.0','unreadable':true},{'bus_id':'feed:03:00.0','unreadable':true}]"
	refusals := ""
	for _, name := range optional() {
		if !strings.Contains(name, "GetPciInfo") {
			refusals += "fail " + name + " 3\n"
		}
	}
	probetest.WantJSON(t, f.cards(t, probe.Full, refusals+cards), want)
	bare := newFake(t, f.Helper, optional()...)
	probetest.WantJSON(t, bare.cards(t, probe.Full, cards), want)
	probetest.WantError(t, bare.SetComputeMode(t.Context(), "feed:01:00.0", gpu.ModeExclusive), "cannot set")
	probetest.WantError(t, bare.LimitMemory(t.Context(), "feed:01:00.0", "/group", 1), "driver 615")
}

func testOldDriver(t *testing.T, f fake) {
	f = newFake(t, f.Helper, "nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlSystemGetProcessName",
		"nvmlDeviceGetGraphicsRunningProcesses_v3", "nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetMigDeviceHandleByIndex")
	cards := f.cards(t, probe.Occupancy,
		"gpu a\nused 5\nreserved 1\ncompute 7 2 x\ncompute 8 3 y\nnvlink switch\nnvlink 0000:02:00.0\ngpu b\ngpu c\nslice MIG-c")
	probetest.WantJSON(t, cards[0].MemoryUsedMiB, "6")
	probetest.WantJSON(t, cards[0].Processes, "[{'pid':7,'type':'compute','memory_mib':2},{'pid':8,'type':'compute','memory_mib':3}]")
	probetest.WantJSON(t, cards[0].NVLinks, "{'0000:02:00.0':1,'switch':1}")
	probetest.WantJSON(t, cards[2].Slices, "null")
}

func testMIG(t *testing.T, f fake) {
	cards := f.cards(t, probe.Occupancy,
		"gpu GPU-a\nslice MIG-1\ninstance 5\ntotal 100\ncompute 5 9 train\nslice MIG-2\nname A100 MIG 1g.5gb\ngpu GPU-b\ngpu GPU-c\nmig 1")
	probetest.WantJSON(t, []bool{cards[0].MIG, cards[1].MIG, cards[2].MIG}, "[true,false,true]")
	probetest.WantJSON(t, cards[0].Slices, `[{'uuid':'MIG-1','name':'NVIDIA Fake','memory_total_mib':100,'memory_used_mib':0,
		'processes':[{'pid':5,'type':'compute','name':'train','memory_mib':9}],'gpu_instance':5},
		{'uuid':'MIG-2','name':'A100 MIG 1g.5gb','memory_total_mib':4096,'memory_used_mib':0,'processes':[]}]`)
}

func testNVLinks(t *testing.T, f fake) {
	cards := f.cards(t, probe.Occupancy, "gpu a\nnvlink 00000000:0B:00.0\nnvlink 00000000:0B:00.0\ngpu b\nnvlink switch\ngpu c")
	probetest.WantJSON(t, []map[string]int{cards[0].NVLinks, cards[1].NVLinks, cards[2].NVLinks}, "[{'0000:0b:00.0':2},{'switch':1},null]")
}

func testFallback(t *testing.T, f fake) {
	f.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", "echo '"+report(smiGPU(1, ""))+"'"))
	fallsBack := func(p Prober, why string) {
		t.Helper()
		if got := probed(t, p, probe.Occupancy); got.Source != "nvidia-smi" || len(got.GPUs) != 1 || !strings.Contains(got.Fallback, why) {
			t.Errorf("got %+v, want a fallback for %q", got, why)
		}
		p.Config.Source = config.NVML
		_, err := p.Probe(t.Context(), probe.Occupancy)
		probetest.WantError(t, err, why)
	}
	probetest.Check(t, f.SetState("gpu a\ncrash nvmlDeviceGetUUID"))
	fallsBack(f.Prober, "signal 11")
	probetest.Check(t, f.SetState("fail nvmlInit_v2 18"))
	fallsBack(f.Prober, "version mismatch")
	fallsBack(withHelper(f.Prober, script(t, "nvmlprobe", "ulimit -v 50000; exec "+f.Helper+` "$@"`)), "nvmlprobe")
	fallsBack(withHelper(f.Prober, script(t, "nvmlprobe", "echo hello")), "output of nvmlprobe")
	fallsBack(withHelper(f.Prober, "/missing/nvmlprobe"), "no such file")
	f.Config.NVML = "/missing/libnvidia-ml.so.1"
	fallsBack(f.Prober, "cannot open shared object")
	f.Config.NVML = "libc.so.6"
	fallsBack(f.Prober, "is not NVML")
}

func withHelper(p Prober, helper string) Prober {
	p.Helper = helper
	return p
}

func testHang(t *testing.T, f fake) {
	mark := filepath.Join(t.TempDir(), "ran")
	f.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", "touch "+mark))
	f.Config.Timeout.Duration = 200 * time.Millisecond
	probetest.Check(t, f.SetState("gpu a\nhang nvmlDeviceGetMemoryInfo_v2"))
	if _, err := f.Probe(t.Context(), probe.Occupancy); !probe.TimedOut(err) || errors.Is(err, probe.ErrNoDriver) || exists(mark) {
		t.Errorf("error %v; nvidia-smi ran: %v", err, exists(mark))
	}
}

func testNoDriver(t *testing.T, f fake) {
	if exists("/proc/driver/nvidia") || len(pci.NVIDIACards("/sys/bus/pci/devices")) > 0 {
		t.Skip("needs a host without NVIDIA hardware")
	}
	want := func(noDriver bool) {
		t.Helper()
		if _, err := f.Probe(t.Context(), probe.Occupancy); err == nil || errors.Is(err, probe.ErrNoDriver) != noDriver {
			t.Errorf("got %v, want ErrNoDriver: %v", err, noDriver)
		}
	}
	probetest.Check(t, f.SetState("crash nvmlInit_v2"))
	want(false)
	probetest.Check(t, f.SetState("fail nvmlInit_v2 9"))
	want(true)
	f.Config.NVML = ""
	want(true)
	f.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", "exit 9"))
	want(true)
	f.Config.NvidiaSMI = config.Path(script(t, "nvidia-smi", "exit 1"))
	want(false)
}

func testComputeMode(t *testing.T, f fake) {
	const state = "gpu GPU-x\ngpu GPU-y\ngpu GPU-z\nfail nvmlDeviceSetComputeMode 4\ngpu GPU-w\nfail nvmlDeviceGetComputeMode 3"
	probetest.Check(t, f.SetState(state))
	probetest.Check(t, f.SetComputeMode(t.Context(), "GPU-y", gpu.ModeExclusive))
	cards := f.cards(t, probe.Occupancy, state)
	probetest.WantJSON(t, []gpu.ComputeMode{cards[0].ComputeMode, cards[1].ComputeMode}, "['default','exclusive_process']")
	probetest.Check(t, f.SetComputeMode(t.Context(), cards[1].BusID, gpu.ModeDefault))
	probetest.WantJSON(t, []gpu.ComputeMode{f.ComputeMode("GPU-x"), f.ComputeMode("GPU-y")}, "['','default']")

	probetest.WantError(t, f.SetComputeMode(t.Context(), "GPU-z", gpu.ModeExclusive), "GPU-z", "Insufficient Permissions")
	probetest.WantError(t, f.SetComputeMode(t.Context(), "GPU-w", gpu.ModeExclusive), "but reports none")
	probetest.WantError(t, f.SetComputeMode(t.Context(), "GPU-none", gpu.ModeExclusive), "no whole GPU")
	probetest.WantError(t, f.SetComputeMode(t.Context(), "GPU-x", "shared"), "no compute mode")
	probetest.WantError(t, f.SetComputeMode(t.Context(), "", ""), "no GPU")

	probetest.Check(t, f.SetState("gpu GPU-x\ngpu GPU-y\nlimit_error 1"))
	probetest.Check(t, f.LimitMemory(t.Context(), "GPU-x", "/group", 2))
	probetest.WantJSON(t, f.Limit("GPU-x"), "'0 2097152 /group'")
	probetest.WantError(t, f.LimitMemory(t.Context(), "GPU-y", "/group", 2), "but reports 2097153")
	f.Config.Source = config.Simulate
	probetest.WantError(t, f.SetComputeMode(t.Context(), "GPU-x", gpu.ModeExclusive), "simulated")
}

// BenchmarkProbe shows all that a probe costs beside the driver's own time.
func BenchmarkProbe(b *testing.B) {
	f := newFake(b, buildHelper(b))
	state := ""
	for i := range 8 {
		state += fmt.Sprintf("gpu GPU-%d\n", i)
	}
	probetest.Check(b, f.SetState(state))
	for b.Loop() {
		probed(b, f.Prober, probe.Occupancy)
	}
}
