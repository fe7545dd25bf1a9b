package integration

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/probetest"
	"github.com/gpulease/gpulease/internal/status"
)

// recordedHost is output of a real nvidia-smi, and what gpulease must make of it.
type recordedHost struct {
	file    string
	phase   string // of a transcript
	list    string // nvidia-smi -L, for a split card that was recorded without it
	states  string // of each card or slice
	reasons string // a part of the reason for each that is not free, with | between them
	gib     int    // the size under which the largest free device is sold
	gets    string // the devices of a job that asks for that size, and for as many as can go together
}

func ownHosts() []recordedHost {
	return []recordedHost{
		{file: "h200-idle.xml", states: "free", gib: 141, gets: "0"},
		{file: "h200-busy.xml", states: "busy", reasons: "(hold)"},
	}
}

func otherHosts() []recordedHost {
	const eightFree, allEight = "free free free free free free free free", "0,1,2,3,4,5,6,7"
	a100List := "GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-513536b6-7d19-9063-b049-1e69664bb298)\n"
	for i := range 4 {
		a100List += fmt.Sprintf("  MIG 1g.20gb Device %d: (UUID: MIG-%[1]d)\n", i)
	}
	return []recordedHost{
		{file: "k8s-test-infra/qx-a100.xml", states: "free", gib: 40, gets: "0"},
		{file: "k8s-test-infra/qx-b200.xml", states: eightFree, gib: 180, gets: allEight},
		{file: "k8s-test-infra/qx-gb200.xml", states: "free free free free", gib: 186, gets: "0,1,2,3"},
		// From NVIDIA's mock. The card that is not lost has failed to remap a row.
		{file: "k8s-test-infra/qx-gb200-lost.xml", states: "unavailable unavailable", reasons: "remapping failed|GPU is lost"},
		{file: "k8s-test-infra/qx-h100.xml", states: eightFree, gib: 80, gets: allEight},
		{file: "k8s-test-infra/qx-l40s.xml", states: "free", gib: 48, gets: "0"},
		{file: "k8s-test-infra/qx-t4.xml", states: "free", gib: 16, gets: "0"},
		{file: "nvidia_gpu_exporter/h100-mig.txt", phase: "idle", states: "free free free free", gib: 40, gets: "0:0"},
		{file: "nvidia_gpu_exporter/h100-mig.txt", phase: "load", states: "busy free free free", reasons: "(gpu_burn)", gib: 20, gets: "0:1"},
		// The first two slices share 71 GB, one third to two thirds.
		{file: "nvidia_gpu_exporter/h200-mig.txt", phase: "idle", states: "free free free free free", gib: 48, gets: "0:1"},
		{file: "nvidia_gpu_exporter/h200-mig.txt", phase: "load", states: "free busy free free free", reasons: "(gpu_burn)", gib: 35, gets: "0:2"},
		{file: "telegraf/a100-sxm4-v12.xml", list: a100List, states: "free free free free", gib: 20, gets: "0:0"},
		{file: "telegraf/a10g.xml", states: "free", gib: 24, gets: "0"},
		{file: "telegraf/gtx-1070-ti.xml", states: "free", gib: 4, gets: "0"},
		{file: "telegraf/quadro-p400.xml", states: "free", gib: 2, gets: "0"},
		{file: "telegraf/rtx-3080-v12.xml", states: "free", gib: 10, gets: "0"},
		{file: "telegraf/rtx-3080-v13.xml", states: "busy", reasons: "9184 MiB of memory that no listed process explains"},
		{file: "telegraf/rtx-3090-v12.xml", states: "free", gib: 24, gets: "0"},
		{file: "telegraf/rtx-4000-sff-ada-v13.xml", states: "busy", reasons: "(python)"},
		{file: "telegraf/tesla-t4.xml", states: "busy", reasons: "(python)"},
	}
}

func TestOurRecordedHosts(t *testing.T) {
	t.Parallel()
	runRecordedHosts(t, ownHosts())
}

func TestOtherPeoplesRecordedHosts(t *testing.T) {
	t.Parallel()
	captures := os.DirFS(filepath.Join(probetest.ReferenceDir(t), "captures"))
	expected := slices.Concat(ownHosts(), otherHosts())
	err := fs.WalkDir(captures, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || entry.Name() == "LICENSE" || entry.Name() == "README.md" {
			return err
		}
		if !slices.ContainsFunc(expected, func(h recordedHost) bool { return h.file == path }) {
			t.Errorf("the recording %s has no expectation", path)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	runRecordedHosts(t, otherHosts())
}

// replay makes a host's nvidia-smi print the recording.
func (h recordedHost) replay(c *cluster.Cell, host string) {
	xml, list := probetest.Recording(c.T, h.file), h.list
	if h.phase != "" {
		xml, list = probetest.Transcript(c.T, h.file, h.phase)
	}
	c.Write("smi/"+host+".xml", xml)
	c.Write("smi/"+host+".list", list)
	c.Write("smi/"+host, "#!/bin/sh\ncase $* in\n'-q -x') exec cat $0.xml ;;\n-L) exec cat $0.list ;;\nesac\nexit 2\n")
}

// runRecordedHosts makes each recording a host of one cell, and sends a job to each.
func runRecordedHosts(t *testing.T, recordings []recordedHost) {
	c := cluster.StartCell(t, cluster.Options{Hosts: len(recordings), Bare: true})
	c.Configure(fmt.Sprintf("[probe]\nsource = \"nvidia-smi\"\nnvidia_smi = %q\nsysfs = %q\n[job]\nannounce = false\nsummary = false",
		c.Path("smi/{host}"), c.Path("sys")))
	for i, h := range recordings {
		h.replay(c, c.Hosts[i])
	}
	c.Setup()

	// Work would take cards of different hosts for one, since the recordings' UUIDs are masked alike.
	script := c.Write("job", "#!/bin/sh\necho $GPULEASE_GPUS\n")
	var jobs, running, waiting []string
	for i, h := range recordings {
		host, name := c.Hosts[i], h.file+" "+h.phase
		report := c.Status(host)
		withheld := slices.DeleteFunc(slices.Clone(report.GPUs), func(g status.GPU) bool { return g.State == gpu.Free })
		for n, reason := range strings.Split(h.reasons, "|") {
			if n < len(withheld) {
				contains(t, withheld[n].Reason, reason)
			}
		}
		equal(t, "the states of "+name, statesOf(report), h.states)

		loads := c.Root().Must("env", "SGE_SINGLE_LINE=1", "qconf", "-se", host)
		_, loads, _ = strings.Cut(strings.ReplaceAll(loads, "\n", ","), "load_values")
		contains(t, name+loads, fmt.Sprintf("gpu=%d,", strings.Count(h.states, "free")),
			fmt.Sprintf("gpu_total=%d,", len(report.GPUs)), fmt.Sprintf("gpu_mem=%dM,", h.gib*1024))

		job := c.Alice().Qsub("-q", "all.q@"+host, "-l", fmt.Sprintf("gpu=%d,gpu_mem=%dG", max(count(h.gets), 1), h.gib), script)
		jobs = append(jobs, job)
		if h.gets == "" {
			waiting = append(waiting, job)
		} else {
			running = append(running, job)
		}
	}
	if t.Failed() {
		t.FailNow() // some job would wait for ever
	}
	c.AwaitEnd(running...)
	for _, job := range waiting {
		c.Reason(job, "gpu=0")
	}
	for i, h := range recordings {
		log := strings.TrimSpace(c.Alice().Log(jobs[i]))
		equal(t, "the job's GPUs on "+h.file+" "+h.phase, log[strings.LastIndex(log, "\n")+1:], h.gets)
		equal(t, "a slice is announced on "+h.file, strings.Contains(log, "is a MIG slice"), strings.Contains(h.gets, ":"))
	}
	c.Alice().Must("qdel", waiting...)
	c.AssertClean()
}
