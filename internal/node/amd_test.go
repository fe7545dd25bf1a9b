package node

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/probe/amd"
	"github.com/gpulease/gpulease/internal/probe/amd/amdtest"
	"github.com/gpulease/gpulease/internal/sys/install"
)

func amdNode(s amdtest.Sysfs, source config.Source) *Node {
	var cfg config.Config
	cfg.Probe.Source, cfg.Probe.Sysfs = source, config.Path(s.Dir)
	return New(install.Tree{Prefix: s.Dir}, cfg)
}

func judgeAMD(t *testing.T, s amdtest.Sysfs) View {
	t.Helper()
	inventory, err := amd.Host{Sysfs: s.Dir, Hides: func(int) bool { return false }}.Read()
	if err != nil {
		t.Fatal(err)
	}
	return Judge(Facts{Cards: inventory.GPUs, Ledger: &ledger.Ledger{}}, config.Config{})
}

// randomAMDHost has cards in any order, whole or split, with or without ids. The compute driver may have dropped one.
func randomAMDHost(t *testing.T, random *rand.Rand) (amdtest.Sysfs, []amdtest.GPU) {
	var cards []amdtest.Card
	for _, bus := range random.Perm(200)[:1+random.IntN(6)] {
		cards = append(cards, amdtest.Card{
			Bus: bus + 1, Partitions: []int{0, 0, 0, 2, 4}[random.IntN(5)], OwnIDs: random.IntN(2) == 0,
			UniqueID: []uint64{0, 7, random.Uint64(), random.Uint64() >> 20}[random.IntN(4)],
		})
	}
	s, gpus := amdtest.New(t, t.TempDir(), cards...)
	if len(cards) > 1 && cards[0].Partitions == 0 && random.IntN(3) == 0 {
		s.Remove(amdtest.NodesDir + "/1")
		gpus = gpus[1:]
	}
	return s, gpus
}

// inheritedFilters is what qsub -V may bring along.
func inheritedFilters(random *rand.Rand) (environ []string) {
	for _, name := range []string{"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"} {
		for _, prefix := range []string{"", "APPTAINERENV_"} {
			if random.IntN(2) == 0 {
				environ = append(environ, prefix+name+"="+[]string{"", "0", "3,1", "GPU-ab"}[random.IntN(4)])
			}
		}
	}
	return environ
}

// inCleanContainer is what Apptainer passes on with --cleanenv.
func inCleanContainer(environ []string) (inside []string) {
	for _, entry := range environ {
		if bare, found := strings.CutPrefix(entry, "APPTAINERENV_"); found {
			inside = append(inside, bare)
		}
	}
	return inside
}

// expectSight requires that each runtime that the variables are meant for sees just own.
func expectSight(t *testing.T, what string, own, openable []amdtest.GPU, environ []string, openMP bool) {
	t.Helper()
	byMinor := func(a, b amdtest.GPU) int { return cmp.Compare(a.Minor, b.Minor) }
	for _, runtime := range []amdtest.Runtime{amdtest.HIP, amdtest.OpenCL, amdtest.OpenMP} {
		for _, environ := range [][]string{environ, inCleanContainer(environ)} {
			got := slices.SortedFunc(slices.Values(runtime.Sees(openable, environ)), byMinor)
			if (openMP || runtime != amdtest.OpenMP) && !slices.Equal(got, slices.SortedFunc(slices.Values(own), byMinor)) {
				t.Fatalf("%s: %s sees %v of %v, want %v, with %q", what, runtime, got, openable, own, environ)
			}
		}
	}
}

func TestAJobSeesExactlyItsOwnAMDGPUs(t *testing.T) {
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 0))
		s, gpus := randomAMDHost(t, random)
		view := judgeAMD(t, s)
		units := view.Where(func(u Unit) bool { return u.State == gpu.Free }).Devices()
		if len(units) != len(gpus) {
			t.Fatalf("seed %d: %d units are free, want %d", seed, len(units), len(gpus))
		}
		for round := range 64 {
			n, confined := amdNode(s, config.AMD), round&1 != 0
			n.Config.Job.ROCRFilter, n.Config.Job.UUIDs = round&2 != 0, round&4 != 0
			var held []gpu.Device
			var own []amdtest.GPU
			for _, i := range random.Perm(len(units))[:random.IntN(min(len(units), 4)+1)] {
				d := units[i]
				isUnit := func(g amdtest.GPU) bool { return g.BusID == d.BusID && g.Partition == *cmp.Or(d.Slice, new(0)) }
				held, own = append(held, d), append(own, gpus[slices.IndexFunc(gpus, isUnit)])
			}
			openable := slices.DeleteFunc(slices.Clone(gpus), func(g amdtest.GPU) bool {
				return confined && !slices.ContainsFunc(held, func(d gpu.Device) bool { return *d.Minor == g.Minor })
			})
			a := view.Assign(held, gpu.Share{}, n.Numbering(confined))
			export := func(a ledger.Assignment) []string { return a.Variables(n.Tree).Apply(inheritedFilters(random)) }
			what, filtered := fmt.Sprintf("seed %d, round %d", seed, round), n.Config.Job.ROCRFilter

			expectSight(t, what, own, openable, export(a), filtered || confined || len(own) == 0)
			for i := range own {
				expectSight(t, what+", one rank", own[i:i+1], openable, export(a.One(i)), filtered)
			}
			a.Visible = a.Runtime
			expectSight(t, what+", outside the cgroup", own, gpus, export(a), filtered)
		}
	}
}

func TestAHostGivesOutOneMakersCards(t *testing.T) {
	s, _ := amdtest.New(t, t.TempDir(), amdtest.Card{Bus: 3})
	if amdNode(s, config.Auto).nvidiaProber().Present() {
		t.Skip("this machine has NVIDIA's driver")
	}
	expect := func(source config.Source, want string) {
		t.Helper()
		n := amdNode(s, source)
		other, _ := n.OtherVendor()
		variables := strings.Join(View{}.Assign(nil, gpu.Share{}, n.Numbering(false)).Variables(n.Tree).Set, " ")
		if got := fmt.Sprint(n.Vendor().Title, "/", other, " ", strings.Contains(variables, "ROCR_")); got != want {
			t.Errorf("source %s: got %q, want %q", source, got, want)
		}
	}
	expect(config.Auto, "AMD/ true")
	s.Write("bus/pci/devices/0000:09:00.0/vendor", "0x10de")
	s.Write("bus/pci/devices/0000:09:00.0/class", "0x030000")
	expect(config.Auto, "NVIDIA/AMD false")
	expect(config.AMD, "AMD/NVIDIA true")
	s.AddNode(1, amdtest.Card{Bus: 3, Target: 100306}, amdtest.GPU{Minor: 128})
	expect(config.Auto, "NVIDIA/ false")
}

func TestBuiltInGraphicsIsGivenOutOnlyAlone(t *testing.T) {
	builtIn := amdtest.Card{Bus: 9, Target: 110003}
	for want, cards := range map[gpu.State][]amdtest.Card{gpu.Free: {builtIn}, gpu.Unavailable: {builtIn, {Bus: 3}}} {
		s, _ := amdtest.New(t, t.TempDir(), cards...)
		view := judgeAMD(t, s)
		if last := view[len(view)-1]; last.State != want || last.Excluded != (want != gpu.Free) {
			t.Errorf("with %d cards it is %s: %s", len(cards), last.State, last.Reason)
		}
	}
}
