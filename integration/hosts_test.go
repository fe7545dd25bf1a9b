package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/probetest"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

func statesOf(report status.Report) string {
	var states []string
	for _, g := range report.GPUs {
		states = append(states, string(g.State))
	}
	return strings.Join(states, " ")
}

func TestABrokenCheckQuarantinesNothing(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 3})
	c.Configure(fmt.Sprintf("[health]\ncheck = %q", c.Path("check")))
	runJob := func(states string) (log, doctor string) {
		t.Helper()
		job := c.Alice().Qsub("-l", "gpu=1", c.Work())
		c.AssertClean()
		equal(t, "runs of the job", len(c.Starts(job)), 1)
		equal(t, "the states after it", statesOf(c.Status("node1")), states)
		doctor, _ = c.On("node1").Run("gpulease", "doctor")
		return c.Alice().Log(job), doctor
	}

	log, doctor := runJob("free free free")
	contains(t, log, "could not be tested before", "no such file")
	contains(t, doctor, "warn   health check", "jobs here run untested")

	c.Write("check", "#!/bin/sh\nexit 209\n") // built for other cards
	log, doctor = runJob("free free free")
	contains(t, log, "could not be tested before", "status 209")
	contains(t, doctor, "warn   health check: it could not test", "status 209")

	c.Write("check", "#!/bin/sh\nexit 1\n")
	log, doctor = runJob("free free free")
	contains(t, log, "fails alike on every GPU")
	contains(t, doctor, "FAULT  health check: it fails alike on every GPU", "status 1")
	log, _ = runJob("free free free")
	contains(t, log, "as it does on every GPU of this host")

	c.Write("check", "#!/bin/sh\n")
	_, doctor = runJob("free free free")
	equal(t, "doctor names a check that passes again", strings.Contains(doctor, "health check"), false)

	c.Write("check", "#!/bin/sh\n[ $GPULEASE_GPUS != 0 ]\n")
	runJob("unavailable free free")
}

func TestAUsersLimitsExcuseNoFailedCheck(t *testing.T) {
	t.Parallel()
	const failsOnTheFirst = "#!/bin/sh\n[ $GPULEASE_GPUS != 0 ] || exit 255\n"
	t.Run("qsub", func(t *testing.T) {
		c := cluster.StartCell(t, cluster.Options{GPUs: 2})
		c.Configure(fmt.Sprintf("[health]\ncheck = %q", c.Write("check", failsOnTheFirst)))
		for _, limit := range []string{"h_cpu=100000", "h_fsize=1G", "h_vmem=8G"} {
			job := c.Alice().Qsub("-l", "gpu=1,"+limit, c.Work())
			c.AssertClean()
			equal(t, "the GPU with "+limit, c.Started(job).GPUs, "1")
			equal(t, "the states with "+limit, statesOf(c.Status("node1")), "unavailable free")
			c.On("node1").Must("gpulease", "resume", "0")
		}
	})
	t.Run("qwrap", func(t *testing.T) {
		for _, limit := range []string{"-t 100000", "-f 100000", "-v 60000000"} {
			w := newWorkstation(t, 1, "")
			w.expect("ulimit "+limit+"; qwrap --busy fail --check-with "+w.Write("check", failsOnTheFirst)+" true", 75, "failed the health check")
		}
	})
}

func TestASitesListsReplaceTheDefaults(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	w.cards(4, func(cards []gpu.Device) {
		cards[0].Xids, cards[1].Xids = []gpu.Xid{{Code: 79}}, []gpu.Xid{{Code: 13}}
		cards[2].Processes = []gpu.Process{{PID: 7, Type: gpu.Compute, Name: "chrome"}}
		cards[3].Processes = []gpu.Process{{PID: 8, Type: gpu.Compute, Name: "viewer2"}}
	})
	for settings, want := range map[string]string{
		"": "unavailable free free busy",
		"[health]\nxids = [13]\n[gpus]\ndesktop_programs = [\"viewer*\"]":              "free unavailable busy free",
		"[health]\nxids = []\n[gpus]\ndesktop_programs = []":                           "free free busy busy",
		"[hosts.\"*\"]\nhealth.xids = [13]\ngpus.desktop_programs = [\"viewer*\"]":     "free unavailable busy free",
		"[hosts.\"other\"]\nhealth.xids = [13]\ngpus.desktop_programs = [\"viewer*\"]": "unavailable free free busy",
	} {
		w.Configure(settings)
		equal(t, "the states with "+settings, statesOf(w.status()), want)
	}
}

func TestASlowDriverStillRunsJobs(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Bare: true})
	library, err := probetest.Build(c.Dir)
	c.Check(err)
	configure := func(more string) {
		c.Configure(fmt.Sprintf("[probe]\nsource = \"nvml\"\nnvml = %q\nsysfs = %q\n%s", library, c.Path("sys"), more))
	}
	// Each probe takes longer than the execd waits for a report.
	c.Check(library.SetState("slow 2000\ngpu GPU-a\npersistence 0"))
	configure("")
	c.Setup()
	equal(t, "the job's GPU", c.Started(c.Alice().Qsub("-l", "gpu=1", c.Work())).Visible, "0")
	c.AssertClean()
	doctor, _ := c.On("node1").Run("gpulease", "doctor")
	contains(t, doctor, "persistence mode is off", "nvidia-persistenced")

	// Whether or not doctor's own, longer deadline is enough, it names the cure.
	configure(`timeout = "1s"`)
	doctor, _ = c.On("node1").Run("gpulease", "doctor")
	_, fault, _ := strings.Cut(doctor, "FAULT  driver: ")
	contains(t, fault, "turn persistence mode on", "raise timeout under [probe]")
}

func TestDoctorReportsACardThatTheDriverDoesNotHave(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	const card = "sys/bus/pci/devices/0000:03:00.0/"
	w.Write(card+"vendor", "0x10de\n")
	w.Write(card+"class", "0x030200\n")
	w.Check(os.Symlink("../drivers/vfio-pci", w.Path(card, "driver")))
	smi := w.Write("nvidia-smi", "#!/bin/sh\necho No devices were found\nexit 6\n")
	w.Configure(fmt.Sprintf("[probe]\nsource = \"nvidia-smi\"\nnvidia_smi = %q\nsysfs = %q", smi, w.Path("sys")))
	w.expect("gpulease doctor", 1, "no GPU is found", "the NVIDIA card at 0000:03:00.0 is on the PCI bus", "its driver is vfio-pci")
}

func TestAUnifiedMemoryCardIsAskedForBySize(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	w.SetGPUs(install.Host(), []gpu.Device{{UUID: "GPU-a", Name: "NVIDIA GB10", Processes: []gpu.Process{}}})
	w.prints("qwrap --quiet --busy fail --min-memory 512M printenv GPULEASE_GPUS", "0")
	w.expect("qwrap --busy fail --min-memory 100000G true", 75, "has only")
}
