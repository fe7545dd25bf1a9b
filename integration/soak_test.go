package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

var (
	soakJobs = flag.Int("soak.jobs", 150, "how many jobs the soak runs")
	soakSeed = flag.Uint64("soak.seed", 1, "what fixes the soak's jobs and the order of its faults")
)

const soakGPUs = 8

// soak is a cluster under load and under faults.
type soak struct {
	*cluster.Cell
	random *rand.Rand
	jobs   []string
	// excused holds the jobs whose shepherd, launcher or execd was killed.
	// What becomes of those is the scheduler's verdict.
	excused  map[string]bool
	count    map[string]int
	restarts map[string][]time.Time // of each host's execd

	background sync.WaitGroup
	mu         sync.Mutex
	cards      map[string][]gpu.Device // what the driver would say; guarded by mu
}

func startSoak(t *testing.T) *soak {
	cluster.NeedRoot(t)
	s := &soak{
		Cell:   cluster.StartCell(t, cluster.Options{Hosts: 3, GPUs: soakGPUs}),
		random: rand.New(rand.NewPCG(*soakSeed, 0)), excused: map[string]bool{}, count: map[string]int{}, cards: map[string][]gpu.Device{},
		restarts: map[string][]time.Time{},
	}
	// The check also makes the hooks live long enough to be hit.
	s.Configure(fmt.Sprintf("timeout = \"1s\"\n[health]\ncheck = %q", s.Write("check", "#!/bin/sh\nexec sleep 0.05\n")))
	for _, host := range s.Hosts {
		s.cards[host] = cluster.GPUs(host, soakGPUs)
		s.Root().Must("mount", "-t", "tmpfs", "-o", "size=256k,mode=755", "state", s.Path("state", host))
	}
	return s
}

// submit tops the waiting jobs up, with sizes and lengths that the seed fixes.
func (s *soak) submit(sizes *rand.Rand, total int) {
	waiting := strings.Count(s.Root().Must("qstat", "-u", "*", "-s", "p"), "\n")
	var line string
	for range min(80-waiting, total-len(s.jobs)) {
		line += fmt.Sprintf("qsub -terse -r y -j y -o /dev/null -l gpu=%d %s 0.%d\n", []int{0, 1, 1, 1, 1, 1, 2, 2, 3}[sizes.IntN(9)], s.Work(), sizes.IntN(10))
	}
	if line != "" {
		s.jobs = append(s.jobs, strings.Fields(s.Root().As([]string{"alice", "bob"}[len(s.jobs)%2]).MustSh(line))...)
	}
}

// wrapUntilStopped keeps a user on each host running commands through qwrap.
func (s *soak) wrapUntilStopped() {
	for _, host := range s.Hosts {
		s.background.Go(func() {
			_, _ = s.On(host).As("bob").Sh(fmt.Sprintf("until [[ -e %s ]]; do qwrap --timeout 5s %s 0.3; sleep 1; done >/dev/null 2>&1", s.Path("out/stop"), s.Work()))
		})
	}
}

func TestSoak(t *testing.T) {
	t.Parallel()
	s, started := startSoak(t), time.Now()
	defer s.background.Wait()
	defer s.Signal("stop")
	s.wrapUntilStopped()
	sizes, faults := rand.New(rand.NewPCG(*soakSeed, 1)), s.faults()
	// Each round has every fault once, in an order of its own.
	for len(s.jobs) < *soakJobs {
		for _, i := range s.random.Perm(len(faults)) {
			s.submit(sizes, min(*soakJobs, len(s.jobs)+20))
			faults[i].inject(s.Hosts[s.random.IntN(len(s.Hosts))])
			s.count[faults[i].name]++
			s.reopen()
		}
	}
	inTransit := map[string]time.Time{}
	s.Await("the jobs to end", func() bool {
		s.reopen()
		listing := s.Root().Must("qstat", "-u", "*")
		s.rescue(listing, inTransit)
		return listing == ""
	})
	s.Signal("stop")
	s.background.Wait()
	s.AssertClean()
	for _, host := range s.Hosts {
		s.Await("all of "+host+" to be free", func() bool {
			return !slices.ContainsFunc(s.Status(host).GPUs, func(g status.GPU) bool { return g.State != gpu.Free })
		})
	}
	s.judge()
	t.Logf("seed %d: %d jobs in %v; %v", *soakSeed, len(s.jobs), time.Since(started).Round(time.Second), s.count)
}

// reopen clears the errors that killed shepherds and launchers cause. judge checks that there were no others.
func (s *soak) reopen() {
	if _, err := s.Root().Sh(`qselect -qs E >/dev/null 2>&1 && qmod -cq '*'`); err == nil {
		s.count["times that queues were reopened"]++
	}
}

// rescue requeues the jobs that never reached their host: one that is sent to a dead execd
// stays in transit for ever if the qmaster restarts before it has sent it again.
func (s *soak) rescue(listing string, since map[string]time.Time) {
	for line := range strings.Lines(listing) {
		f := strings.Fields(line)
		if len(f) < 8 || f[4] != "t" && f[4] != "Rt" {
			continue
		}
		job, host := f[0], strings.TrimPrefix(f[7], "all.q@")
		if _, err := os.Stat(s.Spool(host, "active_jobs", job+".1")); err == nil || since[job].IsZero() {
			since[job] = time.Now()
		} else if time.Since(since[job]) > 20*time.Second {
			_, _ = s.Root().Run("qmod", "-f", "-rj", job)
			s.count["jobs that the scheduler stranded in transit"]++
			s.excused[job], since[job] = true, time.Now()
		}
	}
}

func (s *soak) judge() {
	messages := s.Read("cell/spool/qmaster/messages")
	// A restarted execd may give a new job the group of an older one, whose shepherd then kills both.
	for _, match := range regexp.MustCompile(`(?m)^(.{19}).* job (\d+)\.1 failed on host (\w+) .* died through signal KILL`).FindAllStringSubmatch(messages, -1) {
		when, err := time.ParseInLocation("01/02/2006 15:04:05", match[1], time.Local)
		s.Check(err)
		if slices.ContainsFunc(s.restarts[match[3]], func(t time.Time) bool { return when.Sub(t) > -time.Second && when.Sub(t) < 15*time.Second }) {
			s.excused[match[2]] = true
		}
	}
	finished := map[string]int{}
	for _, task := range s.Finished() {
		job, _, _ := strings.Cut(task, ".")
		if finished[job]++; strings.HasPrefix(job, "pid") {
			s.count["qwrap commands run"]++
		}
	}
	for _, job := range s.jobs {
		switch {
		case finished[job] == 1:
		case s.excused[job]:
			s.count["jobs lost or rerun by the scheduler's verdict"]++
		default:
			s.T.Errorf("job %s finished %d times", job, finished[job])
		}
	}
	failures := regexp.MustCompile(`marked QERROR as result of job (\d+)`).FindAllStringSubmatch(messages, -1)
	if len(failures) == 0 && s.count["times that queues were reopened"] > 0 {
		s.T.Error("queues were in error, but the qmaster's log names no job")
	}
	for _, match := range failures {
		if s.count["queue errors by the scheduler's verdict"]++; !s.excused[match[1]] {
			s.T.Errorf("job %q put a queue into error", match[1])
		}
	}
}

// The soak must be able to fail: with a prolog that sees no lease and takes no gate, jobs meet on a GPU.
func TestSoakCatchesBrokenLocking(t *testing.T) {
	t.Parallel()
	s := startSoak(t)
	overlay := map[string]map[string]string{"Replace": {}}
	for file, edits := range map[string][]string{
		"node/judge.go": {"range f.Ledger.Leases {", "range f.Ledger.Leases[:0] {"},
		"claim/hold.go": {"for _, d := range units {", "for _, d := range units[:0] {"},
	} {
		path := filepath.Join(cluster.Checkout(), "internal", file)
		source, err := os.ReadFile(path)
		s.Check(err)
		for i := 0; i < len(edits); i += 2 {
			if !strings.Contains(string(source), edits[i]) {
				t.Fatalf("%s no longer has %q; break its locking in another way", file, edits[i])
			}
		}
		overlay["Replace"][path] = s.Write("broken/"+file, strings.NewReplacer(edits...).Replace(string(source)))
	}
	data, err := json.Marshal(overlay)
	s.Check(err)
	_, err = cluster.Exec("env", "CGO_ENABLED=0", "go", "build", "-C", cluster.Checkout(), "-trimpath", "-buildvcs=false",
		"-overlay", s.Write("broken/overlay.json", string(data)), "-o", s.Path("broken/prolog"), "./prolog")
	s.Check(err)
	s.Check(os.Rename(s.Path("broken/prolog"), s.Libexec("prolog")))
	s.Await("the jobs to detect double use", func() bool {
		// One cycle sends an array's tasks together, however slow the machine is.
		s.AwaitEnd(s.Alice().Qsub("-t", "1-4", "-q", "all.q@node1", "-l", "gpu=1", s.Work(), "3"))
		return s.Doubles() != ""
	})
}
