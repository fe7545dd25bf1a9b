package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/status"
)

var (
	soakJobs = flag.Int("soak.jobs", 120, "how many jobs the soak runs, before those that take every GPU at its end")
	soakSeed = flag.Uint64("soak.seed", 1, "what fixes the soak's jobs and the order of its faults")
)

const (
	soakGPUs = 8
	// jobsPerFault is lower in a soak that is too short to have every fault otherwise.
	jobsPerFault = 10
)

// soak is a cluster under load and under faults.
type soak struct {
	*cluster.Cell
	run           string // the path of runScript
	random, sizes *rand.Rand
	log           soakLog
	restarts      map[string][]time.Time // of each host's execd
	inTransit     map[string]time.Time   // by job
	resumeAt      time.Time              // for the suspended jobs
	layout        int                    // of splitCard
	count         map[string]int

	background sync.WaitGroup
	mu         sync.Mutex
	cards      map[string][]gpu.Device // what the driver would say; guarded by mu
	later      []string                // what the background has counted; guarded by mu
}

// startSoak sets a cluster up with the first release, or with today's in a checkout that has no history.
func startSoak(t *testing.T) *soak {
	cluster.NeedRoot(t)
	s := &soak{
		Cell:   cluster.StartCell(t, cluster.Options{Hosts: 3, GPUs: soakGPUs, Bare: true}),
		random: rand.New(rand.NewPCG(*soakSeed, 0)), sizes: rand.New(rand.NewPCG(*soakSeed, 1)), log: soakLog{harmed: map[string]string{}},
		restarts: map[string][]time.Time{}, inTransit: map[string]time.Time{}, count: map[string]int{}, cards: map[string][]gpu.Device{},
	}
	s.run = s.Write("run", fmt.Sprintf(runScript, s.Path("out/runs"), s.Work()))
	s.Write("nested", fmt.Sprintf(nestedScript, s.run))
	s.Write("check", "#!/bin/sh\nexec sleep 0.05\n")
	s.Root().Must("mkdir", "-m", "777", s.Path("out/job-logs"))
	for _, host := range s.Hosts {
		s.cards[host] = cluster.GPUs(host, soakGPUs)
		s.Root().Must("mount", "--mkdir=0755", "-t", "tmpfs", "-o", "size=256k,mode=755", "state", filepath.Dir(s.stateDir(host)))
		for index := range soakGPUs {
			s.log.cards = append(s.log.cards, soakCard{host, index})
		}
	}
	s.split(true)
	s.configure(soakConfig{})
	if hasHistory() {
		installRelease(s.Installation)
		s.count["upgrades"]++
	}
	s.Setup()
	s.log.from = time.Now()
	return s
}

func TestSoak(t *testing.T) {
	t.Parallel()
	s := startSoak(t)
	defer s.background.Wait()
	defer s.Signal("stop")
	defer s.Signal("old")
	s.wrapUntilStopped()
	s.upgrade()
	faults := s.faults()
	step := min(jobsPerFault, (*soakJobs-len(s.log.jobs))/len(faults)+1)
	// Each round has every fault once, in an order of its own.
	for len(s.log.jobs) < *soakJobs {
		for n, i := range s.random.Perm(len(faults)) {
			if n == len(faults)/3 {
				s.Signal("old")
			}
			s.topUp(step, true)
			faults[i].inject(s.Hosts[s.random.IntN(len(s.Hosts))])
			s.count[faults[i].name]++
		}
	}
	s.configure(usualConfig())
	s.split(true)
	s.Signal("stop")
	s.awaitJobs()
	s.background.Wait()
	s.fill()
	s.awaitJobs()
	s.AssertClean()
	for _, host := range s.Hosts {
		s.Await("all of "+host+" to be free", func() bool {
			var stored ledger.Ledger // only the cell sees its file system
			return json.Unmarshal([]byte(s.Root().Must("cat", s.stateDir(host)+"/ledger.json")), &stored) == nil && len(stored.Leases) == 0 &&
				!slices.ContainsFunc(s.Status(host).GPUs, func(g status.GPU) bool { return g.State != gpu.Free })
		})
	}
	s.report(s.readLog())
}

// awaitJobs waits for all jobs to end, for as long as some do.
func (s *soak) awaitJobs() {
	for left := strings.Count(s.tend(), "\n"); left > 0; {
		before := left
		s.Await("a job to end", func() bool { left = strings.Count(s.tend(), "\n"); return left < before })
	}
}

func (s *soak) countLater(what string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.later = append(s.later, what)
}

// tend does an administrator's work, and returns the list of jobs. The checks see to it that every queue error has a known cause.
func (s *soak) tend() string {
	if _, err := s.Root().Sh(`qselect -qs E >/dev/null 2>&1 && qmod -cq '*'`); err == nil {
		s.count["times that queues were reopened"]++
	}
	listing := s.Root().Must("qstat", "-u", "*")
	for line := range strings.Lines(listing) {
		switch f := strings.Fields(line); {
		case len(f) < 8 || f[0] == "job-ID":
		case strings.Contains(f[4], "E"):
			s.T.Fatalf("a job is in error: %s", line)
		case strings.Contains(f[4], "s") && time.Now().After(s.resumeAt):
			_, _ = s.Root().Run("qmod", "-usj", f[0])
		case strings.HasSuffix(f[4], "t"):
			s.rescue(f[0]+".1", strings.TrimPrefix(f[7], "all.q@"))
		}
	}
	return listing
}

// rescue requeues a job that never reaches its host: one that is sent to a dead execd
// stays in transit for ever if the qmaster restarts before it has sent it again.
func (s *soak) rescue(job, host string) {
	if _, err := os.Stat(s.Spool(host, "active_jobs", job)); err == nil || s.inTransit[job].IsZero() {
		s.inTransit[job] = time.Now()
	} else if time.Since(s.inTransit[job]) > 20*time.Second {
		_, _ = s.Root().Run("qmod", "-f", "-rj", job)
		s.count["jobs stranded in transit"] += s.harm("execd killed", job)
		s.inTransit[job] = time.Now()
	}
}

func (s *soak) report(l soakLog) {
	for _, finding := range l.findings() {
		s.T.Error(finding)
	}
	if len(l.queueErrors) == 0 && s.count["times that queues were reopened"] > 0 {
		s.T.Error("queues were in error, but the qmaster's log names no job")
	}
	_, byCause := l.wrongEndings()
	maps.Copy(s.count, byCause)
	for _, what := range s.later {
		s.count[what]++
	}
	for _, hosts := range l.sentBack {
		s.count[fmt.Sprintf("jobs sent back %2d times", len(hosts))]++
	}
	s.count["usage records"] = len(l.records)
	_, longest := l.idleCards()
	lines := fmt.Sprintf("seed %d: %d jobs in %v; a GPU was idle beside a job that fits for at most %v",
		*soakSeed, len(l.jobs), l.to.Sub(l.from).Round(time.Second), longest)
	for _, what := range slices.Sorted(maps.Keys(s.count)) {
		lines += fmt.Sprintf("\n%5d  %s", s.count[what], what)
	}
	s.T.Log(lines)
}

// The soak must be able to fail: with a prolog that sees no lease and takes no gate, jobs meet on a GPU.
func TestSoakCatchesBrokenLocking(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	s := cluster.StartCell(t, cluster.Options{GPUs: soakGPUs})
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
