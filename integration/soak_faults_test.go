package integration

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// fault is one kind of harm. It has passed, or passes by itself, when inject returns.
type fault struct {
	name   string
	inject func(host string)
}

func (s *soak) faults() []fault {
	return []fault{
		{"prolog hunts", func(string) { s.count["prologs killed"] += len(s.kill("prolog")) }},
		{"epilog hunts", func(string) { s.count["epilogs killed"] += len(s.kill("epilog")) }},
		{"launcher hunts", func(string) { s.count["launchers killed"] += s.harm("launcher killed", s.kill("launch")...) }},
		{"shepherd hunts", func(string) { s.count["shepherds killed"] += s.harm("shepherd killed", s.kill("sge_shepherd")...) }},
		{"sensors killed", func(host string) { _, _ = s.Root().Sh("kill -KILL " + s.SensorPID(host)) }},
		{"execds killed", s.restartExecd},
		{"qmaster restarts", func(string) {
			s.Root().MustSh(`pid=$(pgrep -x sge_qmaster); kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done; sge_qmaster >/dev/null 2>&1`)
			s.Await("the qmaster", func() bool { _, err := s.Root().Run("qstat"); return err == nil })
		}},
		{"qmaster freezes", func(string) {
			s.Root().MustSh(`pid=$(pgrep -x sge_qmaster); kill -STOP $pid; sleep 3; kill -CONT $pid`)
		}},
		{"hung probes", func(host string) {
			s.withDriver(host, func() {
				s.Check(syscall.Mkfifo(s.Path("gpus/pipe"), 0o644))
				s.Check(os.Rename(s.Path("gpus/pipe"), s.Path("gpus", host+".json")))
				time.Sleep(2 * time.Second)
			})
		}},
		{"vanished GPUs", func(host string) {
			gone := s.random.IntN(soakGPUs)
			s.withDriver(host, func() {
				s.SetGPUs(host, slices.Delete(slices.Clone(s.cards[host]), gone, gone+1))
				time.Sleep(2 * time.Second)
			})
		}},
		{"full state directories", func(host string) {
			s.Root().MustSh(fmt.Sprintf("for n in {1..20}; do cat /dev/zero >>%s 2>/dev/null || sleep 0.1; done; rm %[1]s", s.Path("state", host, "filler")))
		}},
		{"torn ledgers", func(host string) { s.Root().Must("truncate", "-c", "-s", "50", s.stateDir(host)+"/ledger.json") }},
		{"removed state directories", func(host string) { _, _ = s.Root().Run("rm", "-rf", s.stateDir(host)) }}, // hooks may write meanwhile
		{"slices changed", func(string) { s.split(s.random.IntN(3) > 0) }},
		{"slices changed", func(string) { s.split(s.random.IntN(3) > 0) }},
		{"configurations", s.reconfigure},
		{"reservations", s.reserve},
		{"suspensions", s.suspend},
		{"outside uses", s.useFromOutside},
	}
}

// kill looks for a few seconds for a process of a name, in the cell's own process namespace, and
// kills one. It returns its task, from the nearest process above it that works in a spool directory:
// a shepherd's child has the shepherd's name for a moment, but not its directory.
func (s *soak) kill(name string) []string {
	return strings.Fields(s.Root().MustSh(fmt.Sprintf(`for try in {1..100}; do
		pid=$(pgrep -nx %s) || { sleep 0.02; continue; }
		above=$pid
		while cd -P /proc/$above/cwd && [[ $PWD != */active_jobs/* ]] && read -r _ _ _ above _ </proc/$above/stat; do :; done
		if [[ $PWD == */active_jobs/* ]] && kill -KILL $pid; then echo "${PWD##*/}"; break; fi
		cd /
	done 2>/dev/null`, name)))
}

// harm notes what was done to some jobs, unless something was done to them before. It returns their number.
func (s *soak) harm(cause string, jobs ...string) int {
	for _, job := range jobs {
		s.log.harmed[job] = cmp.Or(s.log.harmed[job], cause)
	}
	return len(jobs)
}

func (s *soak) restartExecd(host string) {
	s.restarts[host] = append(s.restarts[host], time.Now())
	s.harm("execd killed", strings.Fields(s.On(host).MustSh(fmt.Sprintf(
		`pid=$(cat %s); kill -KILL $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done; ls %s; sge_execd >/dev/null 2>&1
		until [[ $(cat %[1]s) != "$pid" ]]; do sleep 0.1; done`, s.Spool(host, "execd.pid"), s.Spool(host, "active_jobs"))))...)
}

// withDriver runs change, then lets the host's driver tell the truth.
func (s *soak) withDriver(host string, change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.SetGPUs(host, s.cards[host])
}

// useFromOutside starts a process that the driver alone knows of. Nothing can stop a stranger
// from taking a GPU in the very moment of a grant, so a claim covers its first seconds.
func (s *soak) useFromOutside(host string) {
	name := fmt.Sprint("outside", s.count["outside uses"])
	s.background.Go(func() {
		user := s.On(host).As("alice")
		claim := s.Path("out", name+".claim")
		out, _ := user.Sh(fmt.Sprintf(`qwrap -n 1 --gpu 0,1,2,3 --timeout 10s sh -c 'echo $GPULEASE_UUIDS >%s; until [ -e %s ]; do sleep 0.2; done' >/dev/null 2>&1 &
			until [[ -s %[1]s ]] || ! kill -0 $! 2>/dev/null; do sleep 0.1; done; cat %[1]s 2>/dev/null`, claim, s.Path("out", name)))
		id := strings.TrimSpace(out)
		if id == "" {
			return
		}
		show := func(processes ...gpu.Process) {
			s.withDriver(host, func() {
				s.cards[host][slices.IndexFunc(s.cards[host], func(d gpu.Device) bool { return d.UUID == id })].Processes = append([]gpu.Process{}, processes...)
			})
		}
		show(gpu.Process{PID: 4242, Type: gpu.Compute})
		_, _ = user.Sh(fmt.Sprintf("(sleep 5; touch %s) & GPULEASE_UUIDS=%s JOB_ID=%s %s 10", s.Path("out", name), id, name, s.run))
		show()
	})
}
