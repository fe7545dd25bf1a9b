package gpu

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// gridEngine is a disposable cell, whose one execution host has this machine's GPUs.
type gridEngine struct {
	host
	*cluster.Cell
	cuda   string
	probed probed // the last idle card
}

func (h host) testGridEngine(t *testing.T) {
	g := gridEngine{host: h, probed: h.install(t).probeCard(h.last().UUID)}
	g.Cell = cluster.StartCell(t, cluster.Options{Settings: h.settings(`interval = "1s"`)})
	g.cuda = installCUDA(g.Installation)
	run := func(name string, check func(*testing.T)) {
		t.Run(name, func(sub *testing.T) {
			g.T = sub // the cell reports its errors there
			defer func() { g.T = t }()
			g.Configure(h.settings(`interval = "1s"`))
			g.awaitIdle()
			check(sub)
		})
	}
	run("job", g.testJob)
	run("h_vmem", g.testMemoryLimit)
	run("usage", g.testUsage)
	run("confinement", g.testConfinement)
	run("prolog-time", g.testPrologTime)
}

// awaitIdle waits until no job is left and the cards are free. The driver's load figure lags behind a job's end.
func (g gridEngine) awaitIdle() {
	g.T.Helper()
	g.AssertClean()
	g.Await("the GPUs to be free", func() bool {
		var status struct{ GPUs []card }
		g.Check(json.Unmarshal([]byte(g.On("node1").Must("gpulease", "status", "--json")), &status))
		return len(slices.DeleteFunc(status.GPUs, func(c card) bool { return c.State != "free" })) == len(g.idle)
	})
}

// submit starts a job that runs lines of shell, and asks by its name for the last idle card.
func (g gridEngine) submit(request, lines string) (job string) {
	g.T.Helper()
	script := g.Write("job.sh", fmt.Sprintf("#!/bin/bash\nexec >%s/$JOB_ID 2>&1\n%s\necho end\n", g.Path("out"), lines))
	return g.Alice().Qsub("-N", "G"+g.last().Label+"-test", "-l", request, script)
}

// output waits for all jobs to end, and returns what one has printed.
func (g gridEngine) output(job string) string {
	g.T.Helper()
	g.awaitIdle()
	out, ended := strings.CutSuffix(g.Read("out", job), "end\n")
	if !ended {
		g.T.Fatalf("job %s did not run to its end: %s%s", job, out, g.Alice().Log(job))
	}
	return out
}

func (g gridEngine) runJob(request, lines string) string {
	g.T.Helper()
	return g.output(g.submit(request, lines))
}

func (g gridEngine) testJob(t *testing.T) {
	uuid := g.last().UUID
	withoutGPU := g.submit("gpu=0", g.cuda+" list")
	expectGPUs(t, "a job for one GPU, after its GPULEASE_UUIDS", g.runJob("gpu=1", "echo $GPULEASE_UUIDS; "+g.cuda+" run"), uuid, uuid)
	expectGPUs(t, "a job for no GPU", g.output(withoutGPU))
	if len(g.idle) > 1 {
		expectGPUs(t, "a job for all idle GPUs", g.runJob(fmt.Sprint("gpu=", len(g.idle)), g.cuda+" run"), uuids(g.idle)...)
	}
}

// Grid Engine puts h_vmem on the hooks too, as a limit on address space. CUDA itself may
// reserve addresses for all memory of the host and its cards, so it gets a far higher limit.
func (g gridEngine) testMemoryLimit(t *testing.T) {
	uuid := g.last().UUID
	got := g.runJob("gpu=1,h_vmem=500M", "echo $(ulimit -v) $GPULEASE_UUIDS")
	if got != "512000 "+uuid+"\n" {
		t.Errorf("the limit and the GPU of a job with h_vmem=500M: %q", got)
	}

	var system syscall.Sysinfo_t
	g.Check(syscall.Sysinfo(&system))
	memoryMiB := int(system.Totalram>>20) * int(system.Unit)
	for _, c := range g.cards {
		memoryMiB += c.TotalMiB
	}
	request := fmt.Sprintf("gpu=1,h_vmem=%dG", 64+4*memoryMiB/1024)
	expectGPUs(t, "a job with "+request, g.runJob(request, g.cuda+" run"), uuid)
}

func (g gridEngine) testUsage(t *testing.T) {
	g.Configure(g.settings(fmt.Sprintf("interval = \"1s\"\n[metrics]\ntextfile = %q", g.Path("out/metrics"))))
	job := g.submit("gpu=1", g.cuda+" hold "+g.Path("out/measured"))
	defer g.Signal("measured")
	// A card that lacks a figure has no sample of it.
	reaches := func(metric string, least float64) bool {
		sample := regexp.MustCompile(metric + `\{.*job_id="` + job + `\.1".*\} (.*)`).FindStringSubmatch(g.Read("out/metrics"))
		if sample == nil {
			return false
		}
		value, err := strconv.ParseFloat(sample[1], 64)
		return err == nil && value >= least
	}
	hasMemory, hasLoad := g.probed.UsedMiB != nil, g.probed.Utilization != nil
	g.Await("the sensor to see the job's memory and load", func() bool {
		return g.Read("out", job) != "" && (!hasMemory || reaches("memory_used_bytes", holdMiB<<20)) && (!hasLoad || reaches("utilization_ratio", 0.5))
	})
	g.Signal("measured")
	expectGPUs(t, "the measured job", g.output(job), g.last().UUID)
	summary := regexp.MustCompile(`gpulease: GPU .*: held .*`).FindString(g.Alice().Log(job))
	if summary == "" {
		t.Errorf("the job's log has no usage line: %s", g.Alice().Log(job))
	}
	t.Log(summary)

	type row struct {
		Job     string
		Percent float64 `json:"efficiency_percent"`
		PeakMiB int     `json:"peak_memory_mib"`
		KWh     float64 `json:"energy_kwh"`
	}
	var report struct{ Rows []row }
	var i int
	g.Await("the job's usage record", func() bool {
		g.Check(json.Unmarshal([]byte(g.Alice().Must("gpulease", "usage", "--json")), &report))
		i = slices.IndexFunc(report.Rows, func(r row) bool { return r.Job == job+".1" })
		return i >= 0
	})
	usage := report.Rows[i]
	if hasLoad && usage.Percent <= 0 || hasMemory && usage.PeakMiB < holdMiB {
		t.Errorf("the record misses the job's load or its %d MiB: %+v", holdMiB, usage)
	}
	if g.probed.EnergyMJ != nil && usage.KWh <= 0 {
		t.Errorf("the record shows no energy: %+v", usage)
	}
}

func canConfine() bool {
	mounts, _ := cluster.Exec("findmnt", "-n", "-t", "cgroup,cgroup2", "-O", "rw")
	return os.Geteuid() == 0 && (strings.Contains(mounts, "cgroup2") || strings.Contains(mounts, "devices"))
}

func (g gridEngine) testConfinement(t *testing.T) {
	if !canConfine() {
		t.Skip("confinement needs root and a writable cgroup hierarchy")
	}
	g.Configure(g.settings("interval = \"1s\"\n[confine]\nenabled = true"))
	uuid, withoutVariable := g.last().UUID, "env -u CUDA_VISIBLE_DEVICES "+g.cuda+" list"
	withoutGPU := g.submit("gpu=0", withoutVariable)
	out := g.runJob("gpu=1", fmt.Sprintf("%s run; %s >%s; gpulease status --json >%s", g.cuda, withoutVariable, g.Path("out/listed"), g.Path("out/status")))
	expectGPUs(t, "a confined job", out, uuid)
	expectGPUs(t, "a confined job that unsets CUDA_VISIBLE_DEVICES", g.Read("out/listed"), uuid)
	cards := parseStatus(t, g.Read("out/status"))
	if !slices.Equal(uuids(cards), uuids(g.cards)) || slices.ContainsFunc(cards, func(c card) bool { return c.Fault }) {
		t.Errorf("a confined job's status must have every card, and no fault: %+v", cards)
	}
	for _, c := range cards {
		if c.UUID != uuid && slices.Contains(uuids(g.idle), c.UUID) && !strings.Contains(c.Reason, "hidden from this job") {
			t.Errorf("a confined job's status does not call GPU %s hidden: %s %s", c.Label, c.State, c.Reason)
		}
	}
	expectGPUs(t, "a confined job for no GPU that unsets CUDA_VISIBLE_DEVICES", g.output(withoutGPU))
}

// timingLoop runs the hooks as a shepherd does, in turn with other commands, and prints the microseconds of each.
const timingLoop = `cd "$1"; export JOB_ID=$2 SGE_JOB_SPOOL_DIR=$PWD
launch=$3 smi=$4 libraries=$5
measure() { local start=${EPOCHREALTIME/.}; "${@:2}" >>output 2>&1 || { tail -n 5 output error; exit 1; }; echo "$1 $((${EPOCHREALTIME/.} - start))"; }
for ((round = 0; round < 21 && SECONDS < 20; round++)); do
	: >environment
	measure empty /bin/true
	measure prolog "$launch" prolog
	measure epilog "$launch" epilog
	LD_LIBRARY_PATH=$libraries measure nvidia-smi "$smi" -L
done`

// testPrologTime requires that the prolog gives out a GPU. Its time is only reported.
func (g gridEngine) testPrologTime(t *testing.T) {
	// The hooks run on a copy of a real job's spool files, under a shell with the shepherd's name.
	job := g.submit("gpu=1", g.Work()+" until copied")
	g.Started(job)
	g.Root().MustSh(fmt.Sprintf("mkdir %s; cp -r %s %s %[1]s; cp /bin/bash %[1]s/sge_shepherd",
		g.Path("execd"), g.Spool("node1", "jobs"), g.Spool("node1", "active_jobs")))
	g.Signal("copied")
	g.awaitIdle()
	g.Configure(g.settings(""))
	if os.Geteuid() == 0 { // as /run is; the mount ends with the cell
		g.Root().Must("mount", "-t", "tmpfs", "-o", "mode=755", "state", g.Path("state/node1"))
	}

	spool := "execd/active_jobs/" + job + ".1"
	out := g.On("node1").Must(g.Path("execd/sge_shepherd"), "-ec", timingLoop, "loop",
		g.Path(spool), job, g.Libexec("launch"), nvidiaSMI(), os.Getenv("LD_LIBRARY_PATH"))
	if !strings.Contains(g.Read(spool, "environment"), "GPULEASE_UUIDS="+g.last().UUID) {
		t.Fatalf("the timed prolog gave out no GPU: %s", g.Read(spool, "environment"))
	}
	times := map[string][]float64{}
	for line := range strings.Lines(out) {
		var name string
		var micros float64
		_, err := fmt.Sscan(line, &name, &micros)
		g.Check(err)
		times[name] = append(times[name], micros/1000)
	}
	median := func(name string) float64 { return slices.Sorted(slices.Values(times[name]))[len(times[name])/2] }
	added := func(name string) float64 { return median(name) - median("empty") }
	t.Logf("medians of %d, beyond an empty program: prolog %.1f ms, epilog %.1f ms, nvidia-smi -L %.1f ms",
		len(times["prolog"]), added("prolog"), added("epilog"), added("nvidia-smi"))
	t.Logf("the prolog takes %.2f times as long as nvidia-smi -L; the goal is at most 1.5", added("prolog")/added("nvidia-smi"))
}
