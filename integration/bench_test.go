package integration

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/status"
)

func middle(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// standIn prepares a spool directory for jobs 1 to count, each a copy of a real job that asked
// for one GPU. It returns a shell that the hooks take for a shepherd, and the real job.
func standIn(c *cluster.Cell, count int) (shepherd, job string) {
	job = c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end")
	c.Started(job)
	record := []byte(c.Read("cell/spool/execd/node1/jobs/00/0000/0001.1"))
	for n := 1; n <= count; n++ {
		const numberOffset = 27
		binary.BigEndian.PutUint32(record[numberOffset:], uint32(n))
		c.Write(fmt.Sprintf("execd/jobs/00/0000/%04d.1", n), string(record))
		for _, name := range []string{"config", "environment", "error"} {
			c.Write(fmt.Sprintf("execd/active_jobs/%d.1/%s", n, name), c.Read("cell/spool/execd/node1/active_jobs/1.1", name))
		}
	}
	c.Root().Must("cp", "/bin/bash", c.Path("sge_shepherd"))
	return c.Path("sge_shepherd"), job
}

// contender is a line of shell, and the name of its metric.
type contender struct{ name, line string }

// timeHooks runs the whole prolog, the whole epilog and others in turn, as the shepherd of job 2, while job 1 runs.
// It reports and returns the median time that each takes beyond an empty program's.
func timeHooks(b *testing.B, c *cluster.Cell, shepherd string, others ...contender) map[string]float64 {
	launch := c.Libexec("launch")
	commands := append([]contender{{"empty", "/bin/true"}, {"prolog", launch + " prolog"}, {"epilog", launch + " epilog"}}, others...)
	loop := fmt.Sprintf("cd %s; export JOB_ID=1 SGE_JOB_SPOOL_DIR=$PWD; for round in {1..201}; do : >environment\n", c.Path("execd/active_jobs/2.1"))
	for _, command := range commands {
		loop += fmt.Sprintf(`start=${EPOCHREALTIME/.}; %s >/dev/null 2>&1; echo %s $((${EPOCHREALTIME/.} - start))`+"\n", command.line, command.name)
	}
	times := map[string][]float64{}
	for line := range strings.Lines(c.On("node1").Must(shepherd, "-ec", loop+"done")) {
		name, micros, _ := strings.Cut(strings.TrimSpace(line), " ")
		n, err := strconv.ParseFloat(micros, 64)
		c.Check(err)
		times[name] = append(times[name], n/1000)
	}
	added := map[string]float64{}
	for _, command := range commands[1:] {
		added[command.name] = middle(times[command.name]) - middle(times["empty"])
		b.ReportMetric(added[command.name], command.name+"-ms")
	}
	b.ReportMetric(0, "ns/op")
	return added
}

// stateInMemory puts node1's state on a tmpfs, as /run is.
func stateInMemory(c *cluster.Cell) {
	c.Root().Must("mount", "-t", "tmpfs", "-o", "mode=755", "state", c.Path("state/node1"))
}

// BenchmarkPrologDelay uses simulated GPUs. GPUPROLOG may name a checkout of the sge-gpuprolog scripts.
func BenchmarkPrologDelay(b *testing.B) {
	c := cluster.StartCell(b, cluster.Options{GPUs: 4})
	stateInMemory(c)
	shepherd, job := standIn(c, 2)
	script := c.Write("execd/job_scripts/1", "")
	c.Root().Must("cp", "/bin/true", script)
	others := []contender{
		{"qstat", "qstat -xml -j " + job},
		{"starter", "SGE_STARTER_SHELL_PATH=/bin/sh SGE_STARTER_SHELL_START_MODE=unix_behavior " + c.Libexec("starter") + " " + script},
	}
	peer := os.Getenv("GPUPROLOG")
	if peer != "" {
		c.Write("cell/bin/nvidia-smi", "#!/bin/sh\nfor n in 0 1 2 3; do echo \"GPU $n: T10 (UUID: GPU-$n)\"; done\n")
		for _, hook := range []string{"prolog", "epilog"} {
			source, err := os.ReadFile(peer + "/" + hook + ".sh")
			c.Check(err)
			others = append(others, contender{"script-" + hook, c.Write(hook+".sh", strings.ReplaceAll(string(source), "/tmp/", c.Dir+"/"))})
		}
	}
	added := timeHooks(b, c, shepherd, others...)
	b.ReportMetric(added["prolog"]/added["qstat"], "prolog/qstat")
	if peer != "" {
		b.ReportMetric(added["prolog"]/added["script-prolog"], "prolog/script")
		b.ReportMetric((added["prolog"]+added["starter"])/added["script-prolog"], "prolog+starter/script")
		b.ReportMetric(added["epilog"]/added["script-epilog"], "epilog/script")
	}
}

// BenchmarkConcurrentPrologs starts up to 128 prologs at once on 16 GPUs. All beyond 16 are refused,
// which also costs a qalter. Growth is linear if the last 64 cost no more each than the 48 before.
func BenchmarkConcurrentPrologs(b *testing.B) {
	c := cluster.StartCell(b, cluster.Options{GPUs: 17}) // the real job holds one
	shepherd, _ := standIn(c, 129)
	total := map[int][]float64{}
	for range 7 {
		for _, count := range []int{16, 64, 128} {
			out := c.On("node1").MustSh(fmt.Sprintf(`cd %[1]s; mkfifo -m 600 ../done; exec 3<>../done; rm ../done
				start=${EPOCHREALTIME/.}
				for n in {2..%[2]d}; do (cd $n.1; exec env -i %[3]s -c '%[4]s prolog 2>/dev/null; echo $? >&3; read -r <&4') 4<>%[5]s & done
				for n in {2..%[2]d}; do read -r -u 3 status; echo $status; done
				echo $((${EPOCHREALTIME/.} - start)); kill $(jobs -p); wait`,
				c.Path("execd/active_jobs"), count+1, shepherd, c.Libexec("launch"), idleFifo(c)))
			fields := strings.Fields(out)
			if winners := strings.Count(" "+strings.Join(fields[:count], "  ")+" ", " 0 "); winners != min(count, 16) {
				b.Fatalf("%d of %d prologs won: %s", winners, count, out)
			}
			micros, _ := strconv.ParseFloat(fields[count], 64)
			total[count] = append(total[count], micros/1000)
			c.Await("the sweep", func() bool { return len(c.Ledger("node1").Leases) == 1 })
			c.Root().Must("rm", "-rf", c.Path("state/node1/refused")) // a job that is refused twice waits for a load report
		}
	}
	for count, times := range total {
		b.ReportMetric(middle(times), fmt.Sprint("ms-for-", count))
	}
	b.ReportMetric((middle(total[128])-middle(total[64]))/64/((middle(total[64])-middle(total[16]))/48), "growth/linear")
	b.ReportMetric(0, "ns/op")
}

// idleFifo is a pipe on which a stand-in shepherd waits at no cost.
func idleFifo(c *cluster.Cell) string {
	c.Root().MustSh("[[ -p " + c.Path("idle") + " ]] || mkfifo " + c.Path("idle"))
	return c.Path("idle")
}

// BenchmarkSensor measures answers and memory over 10,000 requests, then the processor time
// of two minutes with a request every 40 s.
func BenchmarkSensor(b *testing.B) {
	in := cluster.Install(b, 8, "")
	sensor := cluster.StartSensor(in)
	var answers []float64
	var warm float64
	for n := range 12_000 {
		if n == 2000 {
			warm = sensor.ResidentMiB()
		}
		start := time.Now()
		sensor.Ask()
		answers = append(answers, time.Since(start).Seconds()*1000)
	}
	b.ReportMetric(middle(answers), "answer-ms")
	b.ReportMetric(slices.Sorted(slices.Values(answers))[len(answers)*99/100], "answer-p99-ms")
	b.ReportMetric(sensor.ResidentMiB(), "resident-MiB")
	b.ReportMetric(sensor.ResidentMiB()/warm, "memory-after/before")

	ticks := func() (sum float64) { // its own and its children's, in hundredths of a second
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", sensor.PID))
		in.Check(err)
		for _, field := range strings.Fields(string(stat))[13:17] {
			n, _ := strconv.ParseFloat(field, 64)
			sum += n
		}
		return sum
	}
	before, start := ticks(), time.Now()
	for range 3 {
		time.Sleep(40 * time.Second)
		sensor.Ask()
	}
	b.ReportMetric((ticks()-before)/time.Since(start).Seconds(), "%-of-a-core")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkFortyFourExecds checks and times set-up, doctor and the cluster view on real execds.
func BenchmarkFortyFourExecds(b *testing.B) {
	c := cluster.StartCell(b, cluster.Options{Hosts: 44, Bare: true})
	total := 0
	for i, host := range c.Hosts {
		c.SetGPUs(host, cluster.GPUs(host, 1+i%4))
		total += 1 + i%4
	}
	timed := func(unit string, args ...string) string {
		start := time.Now()
		out := c.Root().Must("gpulease", args...)
		b.ReportMetric(time.Since(start).Seconds(), unit)
		return out
	}
	contains(b, timed("setup-s", "setup", "sge", "--queue", "all.q", "--apply"), fmt.Sprint(total, " GPUs can be had"))
	contains(b, timed("doctor-s", "doctor"), fmt.Sprintf("on 44 hosts the sensor reports: %d GPUs", total))
	job := c.Alice().Qsub("-t", fmt.Sprint("1-", total+1), "-l", "gpu=1", c.Work(), "until", "end")
	c.Await("every GPU to show its job", func() bool {
		var view status.Cluster
		c.Check(json.Unmarshal([]byte(timed("view-s", "status", "--cluster", "--json")), &view))
		held := 0
		for _, host := range view.Hosts {
			held += len(slices.DeleteFunc(host.GPUs, func(g status.Brief) bool { return !strings.HasPrefix(g.Job, job+".") }))
		}
		return len(view.Hosts) == 44 && held == total && len(view.Waiting) == 1
	})
	c.Signal("end")
	c.AssertClean()
	b.ReportMetric(0, "ns/op")
}
