package integration

import (
	"encoding/csv"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/usage"
)

func TestUsageOverTwoHosts(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 2, Bare: true})
	c.Configure(fmt.Sprintf("interval = \"1s\"\n[metrics]\ntextfile = %q", c.Path("out/{host}.prom")))
	cards := cluster.GPUs("node1", 2)
	cards[0].Utilization, cards[0].EnergyMJ, cards[1].Utilization = new(80), new(uint64(1000)), new(0)
	c.SetGPUs("node1", cards)
	c.Setup()

	alice, bob := c.Alice(), c.Root().As("bob")
	train := alice.Qsub("-N", "=train", "-l", "gpu=2", "-q", "all.q@node1", c.Work(), "until", "measured")
	c.Started(train)
	owner := strings.TrimSpace(alice.Must("id", "-un"))
	cards[0].MemoryUsedMiB, cards[0].EnergyMJ = new(int64(3000)), new(uint64(1000+9_000_000))
	c.SetGPUs("node1", cards)
	// The round that writes this line has metered the job too.
	labels := fmt.Sprintf(`{gpu="0",uuid="GPU-node1-0",job_id="%s.1",job_name="=train",user=%q}`, train, owner)
	c.Await("the job in the textfile", func() bool {
		return strings.Contains(c.Read("out/node1.prom"), "gpulease_gpu_memory_used_bytes"+labels+" 3145728000\n")
	})
	textfile := c.Read("out/node1.prom")
	contains(t, textfile, "gpulease_gpu_utilization_ratio"+labels+" 0.8\n", `gpulease_gpus{state="leased"} 2`)
	t.Run("promtool", func(t *testing.T) {
		if _, err := exec.LookPath("promtool"); err != nil {
			cluster.Missing(t, "promtool is not installed; Debian has it in the package prometheus")
		}
		check := exec.CommandContext(t.Context(), "promtool", "check", "metrics")
		check.Stdin = strings.NewReader(textfile)
		if out, err := check.CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, out)
		}
	})

	cards[0].MemoryUsedMiB = new(int64(0))
	c.SetGPUs("node1", cards)
	c.Signal("measured")
	brief := bob.Qsub("-N", "brief", "-l", "gpu=1", "-q", "all.q@node2", c.Work())
	cpu := bob.Qsub(c.Work())
	c.AssertClean()
	contains(t, alice.Log(train), "gpulease: GPU 0 (Tesla T10): held ", "mean utilisation 80%, peak memory 3000 MiB, energy 2.5 Wh\n",
		"gpulease: GPU 1 (Tesla T10): held ", "mean utilisation 0%, peak memory 0 MiB, energy unknown; it sat idle")
	contains(t, bob.Log(brief), "gpulease: GPU 0 (Tesla T10): held ", "mean utilisation unknown", "energy unknown\n")
	equal(t, "the log of a job without GPUs", bob.Log(cpu), "")

	var report usageReport
	c.Await("both records", func() bool {
		c.Check(json.Unmarshal([]byte(alice.Must("gpulease", "usage", "--json", "--since", "1h")), &report))
		return len(report.Rows) >= 2
	})
	equal(t, "jobs", report.Total.Jobs, 2)
	row := report.Rows[0]
	if row.Efficiency == nil || row.Waiting == nil || row.Turnaround == nil || row.GPUHours <= 0 || *row.Turnaround < *row.Waiting {
		t.Fatalf("the first row: %+v", row)
	}
	equal(t, "the first row", fmt.Sprintln(row.Job, row.Name, row.User, row.Hosts, *row.Efficiency), train+".1 =train "+owner+" [node1] 40\n")

	contains(t, alice.Must("gpulease", "usage", "--by", "host"), "GPU-HOURS", "\nnode1  1 ", "\nnode2  1 ", "\ntotal  2 ")
	rows, err := csv.NewReader(strings.NewReader(alice.Must("gpulease", "usage", "--csv", c.Path("data/usage-node1.jsonl")))).ReadAll()
	if err != nil || len(rows) != 2 || rows[1][1] != "'=train" {
		t.Errorf("the CSV of one host: %q, %v", rows, err)
	}
	c.Await("the textfile to show free GPUs", func() bool {
		return strings.Contains(c.Read("out/node1.prom"), `gpulease_gpus{state="free"} 2`)
	})
}

func TestAFullDataDirFailsNoJob(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 1, Bare: true})
	c.Configure(fmt.Sprintf("[metrics]\ntextfile = %q", c.Path("data/gpulease.prom")))
	// The mount is in the cell's own namespace, and ends with it.
	c.Root().MustSh(fmt.Sprintf("mkdir -p %s && mount -t tmpfs -o size=64k,mode=755 full %[1]s && head -c 64k /dev/zero >%[1]s/ballast", c.Path("data")))
	c.Setup()
	recorded := func() string { return c.Alice().Must("gpulease", "usage", "--csv") }

	for range 2 {
		job := c.Alice().Qsub("-N", "full", "-l", "gpu=1", c.Work())
		c.AwaitEnd(job)
		equal(t, "the GPU after a job", statesOf(c.Status("node1")), "free")
		contains(t, c.Alice().Log(job), "gpulease: GPU 0 (Tesla T10): held ")
	}
	equal(t, "jobs finished", len(c.Finished()), 2)
	equal(t, "lines of the report on a full disk", strings.Count(recorded(), "\n"), 1)

	c.Root().Must("rm", c.Path("data/ballast"))
	c.Alice().Qsub("-N", "roomy", "-l", "gpu=1", c.Work())
	c.Await("a record once there is room", func() bool { return strings.Contains(recorded(), ",roomy,") })
	equal(t, "records that had to wait", strings.Count(recorded(), ",full,"), 2)
	if report := recorded(); strings.Contains(report, "damaged") {
		t.Errorf("the full disk left damage:\n%s", report)
	}
}

// usageReport is what gpulease usage --json prints.
type usageReport struct {
	Rows  []usage.Row
	Total usage.Row
}

func TestAJobIsCountedUnderItsProject(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Settings: "interval = '1s'"})
	c.Root().Must("qconf", "-Aprj", c.Write("project", "name vision\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n"))
	if cluster.IsOCS() {
		c.Root().MustSh(`cd "$HOME"; qconf -sconf | sed 's/^reporting_params */&usage_patterns=gpu:gpu_* /' >global; qconf -Mconf global`)
	}
	alice := c.Alice()
	job := alice.Qsub("-P", "vision", "-A", "grant7", "-l", "gpu=2", c.Work(), "until", "end")
	c.Started(job)
	c.Await("the running job in a report", func() bool {
		return strings.Contains(alice.Must("gpulease", "usage", "--by", "project"), "\nvision ")
	})
	contains(t, alice.Must("gpulease", "usage"), "running")
	c.Signal("end")
	c.AssertClean()
	group := strings.TrimSpace(alice.Must("id", "-gn"))
	for by, key := range map[string]string{"project": "vision", "account": "grant7", "group": group, "queue": "all.q", "model": "T10"} {
		contains(t, alice.Must("gpulease", "usage", "--csv", "--by", by), "\n"+key+",1,")
	}
	if cluster.IsOCS() {
		c.Await("the GPU time in the scheduler's accounting", func() bool {
			out, _ := alice.Run("qacct", "-j", job)
			return strings.Contains(out, "gpu_seconds")
		})
	}
}
