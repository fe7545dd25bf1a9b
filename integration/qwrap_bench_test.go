package integration

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/probe"
)

// The benchmarks take their own samples, and report each figure also as a share of its goal.

func medianMs(samples int, sample func() time.Duration) float64 {
	times := make([]time.Duration, samples)
	for i := range times {
		times[i] = sample()
	}
	slices.Sort(times)
	return float64(times[samples/2]) / float64(time.Millisecond)
}

func (w workstation) probeMs() float64 {
	h := w.hook()
	return medianMs(21, func() time.Duration {
		began := time.Now()
		_, err := h.Probe(context.Background(), probe.Occupancy)
		w.Check(err)
		return time.Since(began)
	})
}

func (w workstation) bare(argv ...string) *exec.Cmd {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = []string{}
	return cmd
}

// BenchmarkQwrapOverhead is the time that qwrap adds to /bin/true, beyond the probe. The goal is 10 ms.
func BenchmarkQwrapOverhead(b *testing.B) {
	w := newWorkstation(b, 8, "")
	timed := func(argv ...string) float64 {
		return medianMs(201, func() time.Duration {
			time.Sleep(10 * time.Millisecond) // for the last keeper to end
			began := time.Now()
			w.Check(w.bare(argv...).Run())
			return time.Since(began)
		})
	}
	for b.Loop() {
		direct, wrapped := timed("/bin/true"), timed(w.Bin("qwrap"), "/bin/true")
		added := wrapped - direct - w.probeMs()
		b.ReportMetric(added, "added-ms")
		b.ReportMetric(wrapped/direct, "x-direct")
		b.ReportMetric(added/10, "of-goal")
	}
}

// cpuTime is what the processes have used so far.
func cpuTime(line []*exec.Cmd) (total time.Duration) {
	for _, waiter := range line {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", waiter.Process.Pid))
		for _, thread := range threads {
			data, _ := os.ReadFile(thread)
			running, _, _ := strings.Cut(string(data), " ")
			ns, _ := strconv.ParseInt(running, 10, 64)
			total += time.Duration(ns)
		}
	}
	return total
}

// BenchmarkQwrapLine measures a line of waiters for one GPU: the share of a core that they use while nothing
// happens, and the time from killing the holder to the first output of the next command, beyond one probe.
func BenchmarkQwrapLine(b *testing.B) {
	for _, length := range []int{10, 100, 1000} {
		b.Run(fmt.Sprint(length), func(b *testing.B) {
			w := newWorkstation(b, 1, "")
			holder := w.hold("").Cmd
			var line []*exec.Cmd
			var outputs []*bufio.Reader
			join := func() {
				cmd := w.bare(w.Bin("qwrap"), "/bin/sh", "-c", "echo; exec /bin/sleep 600")
				out, err := cmd.StdoutPipe()
				w.Check(err)
				cmd.Stderr = cmd.Stdout
				w.Check(cmd.Start())
				b.Cleanup(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() }) // the last first
				line, outputs = append(line, cmd), append(outputs, bufio.NewReader(out))
				_, err = outputs[len(outputs)-1].ReadString('\n') // its place
				w.Check(err)
			}
			for range length {
				join()
			}
			time.Sleep(5 * time.Second)
			for b.Loop() {
				idleTime := max(20*time.Second, time.Duration(length)*500*time.Millisecond) // about the last waiter's pause
				before := cpuTime(line)
				time.Sleep(idleTime)
				idle := 100 * float64(cpuTime(line)-before) / float64(idleTime)
				b.ReportMetric(idle, "%cpu-in-all")
				b.ReportMetric(idle/float64(length), "%cpu/waiter")

				b.ReportMetric(medianMs(21, func() time.Duration {
					join()
					time.Sleep(300 * time.Millisecond)
					began := time.Now()
					w.Check(holder.Process.Kill())
					for said := ""; said != "\n"; {
						var err error
						said, err = outputs[0].ReadString('\n')
						w.Check(err)
					}
					holder, line, outputs = line[0], line[1:], outputs[1:]
					return time.Since(began)
				})-w.probeMs(), "handover-ms")
			}
		})
	}
}
