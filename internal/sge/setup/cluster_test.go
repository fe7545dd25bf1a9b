package setup

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

const recordedDigest = "v1/0~leased~T10~12.1~alice/1~free/2~free/3~unavailable~~~~drained%3A+fan"

func recordedTime() time.Time { return time.Unix(1798199498, 0) }

// recordedLoads repeats one host of `qhost -xml -F`, as Son of Grid Engine 8.1.9 prints it.
func recordedLoads(hosts int) []byte { return loadsAt(hosts, recordedTime()) }

func loadsAt(hosts int, now time.Time) []byte {
	doc := []byte("<?xml version='1.0'?>\n<qhost>\n <host name='global'>\n   <hostvalue name='load_avg'>-</hostvalue>\n </host>\n")
	for i := range hosts {
		doc = fmt.Appendf(doc, ` <host name='node%d'>
   <hostvalue name='arch_string'>lx-amd64</hostvalue>
   <hostvalue name='num_proc'>2</hostvalue>
   <hostvalue name='m_socket'>1</hostvalue>
   <hostvalue name='m_core'>2</hostvalue>
   <hostvalue name='m_thread'>2</hostvalue>
   <hostvalue name='load_avg'>3.43</hostvalue>
   <hostvalue name='mem_total'>23.5G</hostvalue>
   <hostvalue name='mem_used'>471.2M</hostvalue>
   <hostvalue name='swap_total'>0.0</hostvalue>
   <hostvalue name='swap_used'>0.0</hostvalue>
   <resourcevalue name='gpu' dominance='hl'>2.000000</resourcevalue>
   <resourcevalue name='gpu_total' dominance='hl'>4.000000</resourcevalue>
   <resourcevalue name='gpu_launcher' dominance='hl'>static</resourcevalue>
   <resourcevalue name='gpu_state' dominance='hl'>%s</resourcevalue>
   <resourcevalue name='gpu_time' dominance='hl'>%d.000000</resourcevalue>
 </host>
`, i, recordedDigest, now.Unix())
	}
	return append(doc, "</qhost>\n"...)
}

func TestASilentSensorIsNoticed(t *testing.T) {
	loads, err := client.ParseLoads(recordedLoads(3))
	if err != nil {
		t.Fatal(err)
	}
	hosts := gpuHosts(loads, client.ComplexNames("gpu"), 40*time.Second, recordedTime().Add(time.Minute))
	if len(hosts) != 3 || hosts[2].Problem != "" || hosts[2].GPUs[0].User != "alice" || hosts[2].GPUs[3].Reason != "drained: fan" {
		t.Errorf("got %+v", hosts)
	}
	hosts = gpuHosts(loads, client.ComplexNames("gpu"), 40*time.Second, recordedTime().Add(time.Hour))
	if len(hosts) != 3 || !strings.Contains(hosts[0].Problem, "silent for 1h") || len(hosts[0].GPUs) > 0 {
		t.Errorf("got %+v", hosts)
	}
}

func queuesOf(hosts int) string {
	doc := []byte("<job_info><queue_info>")
	for i := range hosts {
		doc = fmt.Appendf(doc, `<Queue-List><name>all.q@node%d</name><qtype>BIP</qtype><slots_used>1</slots_used><slots_resv>0</slots_resv>
<slots_total>16</slots_total><arch>lx-amd64</arch><resource name="gpu" type="hl">2.000000</resource>
<resource name="slots" type="qc">15</resource><resource name="h_rt" type="qf">48:00:00</resource></Queue-List>`, i)
	}
	return string(doc) + "</queue_info></job_info>"
}

// jobsOf has a running job for each host, and as many that wait, of 50 users and for 1 to 4 GPUs.
func jobsOf(hosts int) string {
	const job = `<job_list><JB_job_number>%d</JB_job_number><JAT_prio>0.5</JAT_prio><JB_name>train</JB_name><JB_owner>user%d</JB_owner>
<state>%s</state><JB_submission_time>2026-12-25T11:58:59</JB_submission_time><queue_name>%s</queue_name><slots>1</slots>
<full_job_name>train</full_job_name><hard_request name="gpu" resource_contribution="0.000000">%d</hard_request></job_list>`
	var running, waiting []byte
	for i := range hosts {
		running = fmt.Appendf(running, job, i+1, i%50, "r", fmt.Sprint("all.q@node", i), 1)
		waiting = fmt.Appendf(waiting, job, hosts+i+1, i%50, "qw", "", 1+i%4)
	}
	return fmt.Sprintf("<job_info><queue_info>%s</queue_info><job_info>%s</job_info></job_info>", running, waiting)
}

// replay is a client whose commands print recorded answers for a cluster that is set up.
func replay(b *testing.B, hosts int) client.Client {
	dir, tree, now := b.TempDir(), install.Tree{Prefix: "/opt/g"}, time.Now()
	var instances strings.Builder
	for i := range hosts {
		fmt.Fprintf(&instances, "all.q@node%d\n", i)
	}
	for name, content := range map[string]string{
		"qconf": `case $1 in -se) f=host ;; -sconf) f=global ;; *) f=$1 ;; esac; exec cat "${0%/*}/answer$f"`,
		"qhost": `exec cat "${0%/*}/loads"`, "qselect": `exec cat "${0%/*}/instances"`,
		"qstat": `case $* in *-F*) f=queues ;; *-s\ *|*-j*) f=none ;; *) f=jobs ;; esac; exec cat "${0%/*}/$f"`,
		"none":  "<job_info/>", "queues": queuesOf(hosts), "jobs": jobsOf(hosts),
		"loads": string(loadsAt(hosts, now)), "instances": instances.String(),
		"answer-sql": "all.q\n", "answer-sconfl": "", "answer-spl": "", "answer-sckptl": "", "answer-sh": "", "answer-srqsl": "",
		"answer-help":  "SGE 8.1.9\n",
		"answer-ss":    strings.ReplaceAll(instances.String(), "all.q@", ""),
		"answer-sc":    string(recorded(b, "qconf-sc.txt")) + client.ComplexNames("gpu").Definitions(client.PerSlot).String(),
		"answerglobal": "load_report_time 00:10:00\nload_sensor " + tree.Libexec("loadsensor") + "\n",
		"answerhost": fmt.Sprintf("complex_values gpu=4\nload_values load_avg=1,gpu_total=4,gpu_launcher=static,gpu_state=%s,gpu_time=%d\n", recordedDigest,
			now.Unix()),
		"answer-sq": fmt.Sprintf("qname all.q\nprolog %s\nepilog %s\nstarter_method %s\n",
			client.HookLine{}.Format(tree, "prolog"), client.HookLine{}.Format(tree, "epilog"), tree.Libexec(client.Starter)),
	} {
		if name[0] == 'q' {
			content = "#!/bin/sh\n" + content
		}
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o755); err != nil {
			b.Fatal(err)
		}
	}
	c, err := client.Find(nil, dir)
	if err != nil {
		b.Fatal(err)
	}
	return c
}

// BenchmarkRecordedHosts shows how the time of each cluster-wide command grows.
func BenchmarkRecordedHosts(b *testing.B) {
	ctx, cfg := context.Background(), config.Default()
	for name, command := range map[string]func(client.Client, int) bool{
		"view": func(c client.Client, hosts int) bool {
			cluster, err := Cluster(ctx, c, cfg)
			cluster.Print(io.Discard, time.Now(), false)
			return err == nil && len(cluster.Hosts) == hosts && len(cluster.Waiting) == hosts && cluster.Waiting[0].Reason != ""
		},
		"doctor": func(c client.Client, hosts int) bool {
			var out strings.Builder
			Doctor(ctx, c, cfg).Print(&out)
			return strings.Contains(out.String(), fmt.Sprintf("on %d hosts the sensor reports", hosts))
		},
		"setup": func(c client.Client, _ int) bool {
			return Setup{Client: c, Tree: install.Tree{Prefix: "/opt/g"}, Config: cfg, Runner: &plan.Runner{Out: io.Discard},
				Queues: []string{"all.q"}}.Install(ctx) == nil
		},
	} {
		for _, hosts := range []int{100, 1000} {
			b.Run(fmt.Sprint(name, "/", hosts), func(b *testing.B) {
				for c := replay(b, hosts); b.Loop(); {
					if !command(c, hosts) {
						b.Fatal("wrong result")
					}
				}
			})
		}
	}
}

func TestWaitingJobsOfOpenClusterScheduler(t *testing.T) {
	for _, release := range []string{"9.0.13", "9.1.4"} {
		jobs, err := client.ParseJobs(recorded(t, "qstat-r-scopes-"+release+".xml"))
		if err != nil {
			t.Fatal(err)
		}
		var counts []int
		for _, job := range jobs {
			counts = append(counts, countGPUs(job, config.Default(), strings.Fields("gpu gpu RSMAP <= YES YES 0 0")))
			if !strings.HasPrefix(job.Submitted+job.TaskSubmitted, "2026") {
				t.Errorf("%s: job %s has no time of submission", release, job.ID)
			}
		}
		// Four slots each, with 2 GPUs for the master, 1 for each slave, and 1 for each slot.
		if got := fmt.Sprint(counts); got != "[2 3 4]" {
			t.Errorf("%s: got %s GPUs", release, got)
		}
	}
}

func FuzzClusterView(f *testing.F) {
	f.Add(recorded(f, "qstat-gt-r-parallel.xml"))
	f.Add(recordedLoads(2))
	f.Fuzz(func(t *testing.T, data []byte) {
		jobs, _ := client.ParseJobs(data)
		for _, job := range jobs {
			if count := countGPUs(job, config.Default(), nil); count < 0 {
				t.Errorf("job %s asks for %d GPUs", job.ID, count)
			}
		}
		loads, _ := client.ParseLoads(data)
		gpuHosts(loads, client.ComplexNames("gpu"), 0, recordedTime())
	})
}

func recorded(t testing.TB, name string) []byte {
	data, err := os.ReadFile("../testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return data
}
