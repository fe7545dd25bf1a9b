package usage

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
)

// realistic is a job of one of 400 users in a year. Most have one GPU, and some have 2, 4 or 8, a slice or a share.
func realistic(random *rand.Rand, host, job int) Record {
	user, held := random.IntN(400), time.Duration(random.Int64N(int64(10*time.Hour)))
	started := at(job * 31).Add(time.Duration(random.IntN(1e9)))
	r := Record{
		Host: fmt.Sprintf("gpu%04d", host), Job: fmt.Sprintf("%d.1", 4_000_000+job), User: fmt.Sprintf("student%03d", user),
		Name:      fmt.Sprintf("resnet50-seed%d.sh", random.IntN(1e5)),
		Submitted: started.Add(-held / 4).Truncate(time.Second), Started: started, Ended: started.Add(held),
		Accounting: ledger.Accounting{
			Project: fmt.Sprint("project", user/10+random.IntN(2)), Account: "sge", Group: fmt.Sprint("lab", user/20),
			Queue: []string{"short.q", "long.q"}[random.IntN(2)],
		},
	}
	if job%50 == 0 {
		r.Name = `sh -c "python größe.py && echo done"`
	}
	for i := range []int{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 4, 8}[random.IntN(20)] {
		g := GPU{
			Label: fmt.Sprint(i), ID: fmt.Sprintf("GPU-5d1f0c9e-%04x-4000-8000-%012x", host, i), MemoryMiB: 48 << 10,
			Name:        []string{"NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S", "NVIDIA RTX A6000"}[host%4],
			Utilization: new(float64(random.IntN(1000)) / 10), PeakMiB: new(random.Int64N(48 << 10)),
			Joules: new(math.Round(held.Seconds() * 250)), IdleSeconds: new(math.Round(held.Seconds() * random.Float64() / 4)),
		}
		switch host % 20 {
		case 1:
			g.Label, g.Name, g.Fraction, g.Utilization, g.Joules = "0:"+g.Label, g.Name+" MIG 3g.40gb", 0.5, nil, nil
		case 2:
			g.ShareMiB, g.Fraction = 8<<10, 1.0/6
		}
		r.GPUs = append(r.GPUs, g)
	}
	return r
}

// writeRecords writes a file for each host, and returns their size together.
func writeRecords(b *testing.B, dir string, hosts, records int) (size int) {
	random := rand.New(rand.NewPCG(1, 2))
	for host := range hosts {
		f, err := os.Create(filepath.Join(dir, fmt.Sprintf("usage-gpu%04d.jsonl", host)))
		must(b, err)
		out := bufio.NewWriter(f)
		for job := host; job < records; job += hosts {
			line, err := realistic(random, host, job).Line()
			must(b, err)
			n, _ := out.Write(append(line, '\n'))
			size += n
		}
		must(b, out.Flush())
		must(b, f.Close())
	}
	return size
}

func processorTime(b *testing.B) time.Duration {
	var used syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &used))
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}

func peakMiB(b *testing.B) float64 {
	status, err := os.ReadFile("/proc/self/status")
	must(b, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	_, err = fmt.Sscan(rest, &kib)
	must(b, err)
	return kib / 1024
}

// BenchmarkReportMillionRecords reads the files of 1,000 hosts and prints a report, as gpulease usage does.
func BenchmarkReportMillionRecords(b *testing.B) {
	const records = 1_000_000
	dir := b.TempDir()
	b.Logf("%d MiB of records", writeRecords(b, dir, 1000, records)>>20)
	defer debug.SetGCPercent(debug.SetGCPercent(GCPercent))
	for _, c := range []struct {
		name  string
		by    By
		write func(Report, io.Writer) error
	}{
		{"user", ByUser, Report.WriteTable}, {"month", ByMonth, Report.WriteTable},
		{"job", ByJob, Report.WriteTable}, {"job-csv", ByJob, Report.WriteCSV}, {"job-json", ByJob, Report.WriteJSON},
	} {
		b.Run(c.name, func(b *testing.B) {
			debug.FreeOSMemory()
			must(b, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)) // resets the peak
			before := processorTime(b)
			for b.Loop() {
				history := read(b, dir)
				report := history.Report(c.by, time.Local)
				must(b, c.write(report, io.Discard))
				if report.Total.Jobs != records || history.Problems != nil {
					b.Fatalf("%d jobs, problems %q", report.Total.Jobs, history.Problems)
				}
			}
			b.ReportMetric((processorTime(b)-before).Seconds()/float64(b.N), "cpu-s/op")
			b.ReportMetric(peakMiB(b), "peak-MiB")
		})
	}
}
