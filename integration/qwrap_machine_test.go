package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// workstation is this machine, with qwrap and no scheduler.
type workstation struct{ *cluster.Installation }

func newWorkstation(t testing.TB, gpus int, settings string) workstation {
	t.Helper()
	return workstation{cluster.Install(t, gpus, settings)}
}

func (w workstation) cards(count int, change func(cards []gpu.Device)) {
	cards := cluster.GPUs(install.Host(), count)
	change(cards)
	w.SetGPUs(install.Host(), cards)
}

// started is a line of shell that runs in the background.
type started struct {
	*exec.Cmd
	log   string
	ended chan struct{}
}

// command prepares a line of bash, in which $work is the harness's job.
func (w workstation) command(line string) *exec.Cmd {
	cmd := exec.Command("/bin/bash", "-c", line)
	cmd.Dir = w.Path("out")
	cmd.Env = []string{"PATH=" + w.Bin("") + ":" + run.SystemPath, "work=" + w.Work(), "SGE_TASK_ID=1"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	return cmd
}

func (w workstation) start(line string) *started { return w.launch(w.command(line)) }

// startAs needs root.
func (w workstation) startAs(uid uint32, line string) *started {
	cmd := w.command(line)
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uid, Gid: uid}
	return w.launch(cmd)
}

func (w workstation) launch(cmd *exec.Cmd) *started {
	w.T.Helper()
	log, err := os.CreateTemp(w.Dir, "log")
	w.Check(err)
	defer log.Close()
	if cmd.Stdout == nil {
		cmd.Stdout, cmd.Stderr = log, log
	}
	w.Check(cmd.Start())
	s := &started{Cmd: cmd, log: log.Name(), ended: make(chan struct{})}
	go func() { _ = cmd.Wait(); close(s.ended) }()
	w.T.Cleanup(func() {
		if !s.over() {
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
			<-s.ended
		}
	})
	return s
}

func (s *started) over() bool {
	select {
	case <-s.ended:
		return true
	default:
		return false
	}
}

func (s *started) output() string {
	data, _ := os.ReadFile(s.log)
	return string(data)
}

// finish waits for the end, and returns the output and a status that is minus the signal after one.
func (w workstation) finish(s *started) (string, int) {
	w.T.Helper()
	w.Await(fmt.Sprint("the end of ", s.Args), s.over)
	if ending := s.ProcessState.Sys().(syscall.WaitStatus); ending.Signaled() {
		return s.output(), -int(ending.Signal())
	}
	return s.output(), s.ProcessState.ExitCode()
}

// expect runs a line, which must end with a status and print all the parts.
func (w workstation) expect(line string, want int, parts ...string) {
	w.T.Helper()
	out, got := w.finish(w.start(line))
	if got != want {
		w.T.Errorf("%s: status %d, want %d:\n%s", line, got, want, out)
	}
	contains(w.T, out, parts...)
}

// prints runs a line, which must succeed and print just this.
func (w workstation) prints(line, want string) {
	w.T.Helper()
	if out, code := w.finish(w.start(line)); code != 0 || strings.TrimSpace(out) != want {
		w.T.Errorf("%s: status %d and %q, want %q", line, code, out, want)
	}
}

func (w workstation) says(s *started, part string) {
	w.T.Helper()
	w.Await(fmt.Sprintf("%q from %s", part, s.Args), func() bool { return strings.Contains(s.output(), part) || s.over() })
	contains(w.T, s.output(), part)
}

// hold runs a command under qwrap until it is released.
func (w workstation) hold(flags string) *started {
	w.T.Helper()
	s := w.start("exec qwrap " + flags + ` sh -c 'echo "holds $GPULEASE_GPUS."; exec sleep 600'`)
	w.says(s, "holds")
	return s
}

// queue is hold for a command that has to wait.
func (w workstation) queue(flags string, number int) *started {
	w.T.Helper()
	s := w.start("exec qwrap " + flags + ` sh -c 'echo "holds $GPULEASE_GPUS."; exec sleep 600'`)
	w.says(s, fmt.Sprintf("number %d in line", number))
	return s
}

func (w workstation) release(s *started) {
	w.Check(s.Process.Kill())
	w.finish(s)
}

func (w workstation) status() (report status.Report) {
	w.T.Helper()
	out, _ := w.finish(w.start("gpulease status --json"))
	w.Check(json.Unmarshal([]byte(out), &report))
	return report
}

func (w workstation) hook() hook.Hook {
	cfg, err := config.Load(w.Config(), install.Host())
	w.Check(err)
	return hook.Hook{Node: node.New(w.Tree, cfg)}
}

// book gives a job a lease as a prolog would, with a process as its shepherd.
func (w workstation) book(job string, count, shepherd int) ledger.Lease {
	w.T.Helper()
	witness, err := proc.Stat(shepherd)
	w.Check(err)
	l, err := w.hook().Acquire(context.Background(), hook.Job{
		Owner:   ledger.Owner{Job: job, Run: "1", User: "alice", UID: os.Getuid(), Witness: ledger.Witness{Process: witness.ID}},
		Request: place.Request{Count: count},
	})
	w.Check(err)
	return l
}

const showGPUs = " printenv CUDA_VISIBLE_DEVICES"

func TestQwrapChoosesByTheUsersRule(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	w.cards(5, func(c []gpu.Device) {
		size := func(i int, total, used int64) { c[i].MemoryTotalMiB, c[i].MemoryUsedMiB = &total, &used }
		size(0, 98304, 0)
		size(1, 49152, 4096)
		size(2, 8192, 0)
		size(3, 24576, 100)
		c[0].Display, c[3].Name, c[3].Capability = new(true), "NVIDIA A100-PCIE", 8.0
		c[1].Processes = []gpu.Process{{PID: 2, Type: gpu.Graphics, Name: "Xorg", MemoryMiB: new(int64(4096))}}
		c[1].Display = new(false)
		c[4].Processes = []gpu.Process{{PID: 1, Type: gpu.Compute}}
	})
	for flags, want := range map[string]string{
		"": "1", "--pick share": "2", "--gpu 0": "0", "--gpu 3,2": "2,3", "-n 3": "1,2,3", "-n 4": "0,1,2,3",
		"--gpu gpu-" + install.Host() + "-2": "2", "--model 'a100*'": "3", "--min-capability 7.5": "3",
		"--min-memory 64G": "0", "--min-free 45G": "0", "--pick packed --min-memory 20GiB": "3",
	} {
		w.prints("qwrap "+flags+showGPUs, want)
	}
	w.prints("qwrap --gpu 2,3 echo {gpu} -d={gpus} '${gpu}'; qwrap --literal echo {gpu}", "0 -d=0,1 ${gpu}\n{gpu}")
	w.expect("qwrap --busy fail --gpu 4 true", 75, "used from outside: process 1")
	// What can never be met does not wait.
	w.expect("qwrap -n 6 true", 75, "only 5")
	w.expect("qwrap -n 5 --no-display true", 75, "GPU 0: it drives a display")
	w.expect("qwrap --gpu 9 true", 75, "GPU 9: not on this host")
	w.expect("qwrap --model 'H100*' true", 75, "none that fits")
	w.expect("qwrap --gpu 4 no-such-program", 127, "command not found")
	w.expect("qwrap --gpu 4 /etc/passwd", 126, "cannot be run")
	w.expect("qwrap --busy later true", 2, "--help")
}

func TestQwrapServesFirstComeFirst(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 4, "")
	first, second := w.hold("-n 2"), w.hold("")
	large := w.queue("-n 4", 1)
	contains(t, large.output(), fmt.Sprintf("pid %d (", first.Process.Pid))
	small := w.queue("", 2)
	contains(t, small.output(), "GPU 3: kept for number 1 in line")
	w.expect("qwrap --busy fail true", 75, "kept for number 2")
	w.expect("qwrap --timeout 0.1 true", 75, "number 3 in line", "gave up")

	report := w.status()
	if holder := report.GPUs[0]; holder.PID != first.Process.Pid || holder.JobName != "sleep 600" || holder.Since.IsZero() || holder.User == "" {
		t.Errorf("the holder is %+v", holder)
	}
	if len(report.Waiters) != 2 || report.Waiters[0].Count != 4 || report.Waiters[1].PID != small.Process.Pid {
		t.Errorf("the waiters are %+v", report.Waiters)
	}

	w.release(first)
	w.release(second)
	w.says(large, "holds 0,1,2,3.")
	equal(t, "the later waiter has run", strings.Contains(small.output(), "holds 0."), false)
	w.release(large)
	w.says(small, "holds 0.")
}

func TestQwrapWaitersHoldUpOnlyWhatTheyCanUse(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 3, "")
	holder := w.hold("--gpu 0")
	w.release(func() *started {
		particular := w.queue("--gpu 0", 1)
		w.prints("qwrap"+showGPUs, "1")
		return particular
	}())

	all := w.queue("-n 3", 1)
	behind := w.queue("", 2)
	w.Check(all.Process.Signal(syscall.SIGSTOP))
	w.says(behind, "holds 1.")
	w.Check(all.Process.Signal(syscall.SIGCONT))
	w.release(behind)

	w.cards(3, func(c []gpu.Device) { c[2].NeedsReset = true })
	w.release(holder)
	w.says(all, "needs a reset")
	w.expect("qwrap true", 0)
	w.cards(3, func(c []gpu.Device) { c[2].Processes = []gpu.Process{{PID: 1}} })
	w.says(all, "used from outside")
	w.cards(3, func([]gpu.Device) {})
	w.says(all, "holds 0,1,2.")
}

func TestQwrapSpreadsSimultaneousStarts(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 4, "")
	w.expect(`for i in {1..16}; do qwrap -q -n $((i % 8 ? 1 : 4)) $work 0.1 & done; wait`, 0)
	equal(t, "finished", len(w.Finished()), 16)
	equal(t, "double use", w.Doubles(), "")
}

func TestTheGPUsOfACommandThatHasEndedAreSeenToBeFree(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 16, "")
	w.expect(`for i in {1..30}; do qwrap -n 16 --busy fail true || exit; done`, 0)

	// Other sockets make the kernel's list long, and the keeper lets go at some moment while that is read.
	others := claim.Bound{}
	defer others.Close()
	for n := range 900 {
		w.Check(others.Add(claim.ForHost(w.Dir), strconv.Itoa(n)))
	}
	for round := range 40 {
		command, host := w.hold("-n 16"), w.hook()
		keeper := w.keeperOf(command.Process.Pid)
		w.Check(keeper.Signal(syscall.SIGSTOP))
		w.release(command)
		time.AfterFunc(time.Duration(round)*20*time.Microsecond, func() { _ = keeper.Signal(syscall.SIGCONT) })
		gates, _, err := host.Holdings()
		w.Check(err)
		equal(t, fmt.Sprint("the GPUs that are held in round ", round), len(gates.Holds()), 0)
	}
}

func TestWhatAKeeperStartsHoldsNoGPU(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 1, "")
	// A mail program delivers in the background too.
	mail := w.Write("mail", fmt.Sprintf("#!/bin/sh\ntail -f /dev/null --pid=%d >/dev/null 2>&1 &\necho $! >%s\n", os.Getpid(), w.Path("out/mailer")))
	w.Configure(fmt.Sprintf("interval = '1s'\n[idle]\nwarn_after = '1s'\nnotify = %q\n", mail))
	w.cards(1, func(c []gpu.Device) { c[0].Utilization = new(0) })
	w.expect("qwrap sh -c 'until [ -s mailer ]; do sleep 0.1; done'", 0, "has been idle")
	w.expect("qwrap --busy fail true", 0)
	w.expect("kill $(cat mailer)", 0)
}

func TestQwrapSharesOnlyWhenAsked(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 3, "")
	w.book("7.1", 1, w.start("exec sleep 600").Process.Pid)
	holder := w.hold("-n 2")
	contains(t, w.hold("--share").output(), "shares GPU 1", "holds 1.")
	contains(t, w.hold("--share").output(), "holds 2.")
	w.release(holder)
	w.expect("qwrap --busy fail true", 75, "held by job 7.1", "(sleep 600)")
	equal(t, "the state of a GPU that only a guest holds", w.status().GPUs[1].State, gpu.Leased)
	w.cards(3, func(c []gpu.Device) { c[1].Processes = []gpu.Process{{PID: 1}, {PID: 2}} })
	w.prints("qwrap -q --share --pick processes"+showGPUs, "2")
}

func TestQwrapRespectsTheLedger(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 1, "")
	w.book("7.1", 1, w.start("exec sleep 600").Process.Pid)
	waiter := w.queue("", 1)
	contains(t, waiter.output(), "held by job 7.1 of alice")
	w.Check(w.hook().Release(t.Context(), "7.1", ""))
	w.says(waiter, "holds 0.")
	w.release(waiter)

	w.Write("state/"+install.Host()+"/ledger.json", `{"version": 1, "lea`)
	w.expect("qwrap true", 75, "is corrupt")
}

func TestQwrapStaysInsideAnAllocation(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 4, "")
	uuid := "GPU-" + install.Host() + "-3"
	w.prints("CUDA_VISIBLE_DEVICES=2,3 qwrap"+showGPUs, "2")
	w.prints("CUDA_VISIBLE_DEVICES="+uuid+" qwrap"+showGPUs, uuid)
	w.expect("CUDA_VISIBLE_DEVICES=2 qwrap -n 2 true", 75, "CUDA_VISIBLE_DEVICES=2")
	w.expect("CUDA_VISIBLE_DEVICES=2 qwrap --gpu 0 true", 75, "GPU 0: not in it")
	w.expect("CUDA_VISIBLE_DEVICES= qwrap true", 75, "allows no GPU")

	w.prints("qwrap --gpu 1,3 qwrap qwrap"+showGPUs, "1")
	w.prints("qwrap --gpu 1,3 env CUDA_VISIBLE_DEVICES=3 qwrap"+showGPUs, "3")
	w.prints("qwrap --gpu 3 sh -c 'env -i $(command -v qwrap) /usr/bin/printenv CUDA_VISIBLE_DEVICES; true'", "3")
	w.expect("qwrap qwrap -n 2 true", 75, "outer qwrap")
	w.expect("qwrap --cpu qwrap true", 75, "--cpu")
	w.expect(`qwrap --gpu 1,3 bash -c 'for i in {1..6}; do qwrap -q $work 0.1 & done; wait'`, 0)
	equal(t, "double use", w.Doubles(), "")
	for _, start := range w.Starts("") {
		equal(t, "inside GPUs 1 and 3", start.Visible == "1" || start.Visible == "3", true)
	}

	// These have no variables, as after a bare qlogin.
	inJob := func(job string, count int, line string) (string, int) {
		s := w.start("until [ -e " + job + " ]; do sleep 0.05; done; " + line)
		w.book(job, count, s.Process.Pid)
		w.Signal(job)
		defer func() { w.Check(w.hook().Release(t.Context(), job, "")) }()
		return w.finish(s)
	}
	w.hold("--gpu 0")
	out, _ := inJob("1.1", 2, "qwrap -n 2"+showGPUs+"; MPI_LOCALRANKID=1 qwrap --per-rank"+showGPUs+"; qwrap -n 3 true")
	contains(t, out, "1,2\n2\n", "allocation of job 1.1")
	out, code := inJob("2.1", 0, "qwrap true")
	contains(t, out, "-l gpu=1")
	equal(t, "status", code, 75)
	w.Configure("[qwrap]\nallow_unbooked = true")
	out, _ = inJob("3.1", 0, "CUDA_VISIBLE_DEVICES= qwrap"+showGPUs)
	equal(t, "an unbooked job's GPU", out, "1\n")
}

func TestQwrapGivesEachRankOneGPU(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 4, "")
	w.prints(`qwrap --gpu 1,3 sh -c 'for r in 0 1 2; do OMPI_COMM_WORLD_LOCAL_RANK=$r qwrap --per-rank printenv GPULEASE_GPUS; done'`, "1\n3\n1")
	w.Write("gpus/"+install.Host()+".json", "a probe would fail")
	w.prints("CUDA_VISIBLE_DEVICES=2,0 MV2_COMM_WORLD_LOCAL_RANK=1 qwrap --per-rank"+showGPUs, "0")
	w.expect("MPI_LOCALRANKID=0 qwrap --per-rank true", 75, "has none")
	w.expect("CUDA_VISIBLE_DEVICES=0 qwrap --per-rank true", 2, "mpirun")
}

func TestQwrapUnderOpenMPI(t *testing.T) {
	t.Parallel()
	if _, err := run.Find("mpirun.openmpi"); err != nil {
		t.Skip("Open MPI is not installed")
	}
	newWorkstation(t, 4, "").prints("qwrap --gpu 1,3 mpirun.openmpi --allow-run-as-root --oversubscribe -n 2 qwrap --per-rank"+showGPUs+" 2>errors | sort", "1\n3")
}

func TestQwrapRunsCPUWorkNicely(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	w.prints(`CUDA_VISIBLE_DEVICES=1 qwrap --cpu sh -c 'echo "[${CUDA_VISIBLE_DEVICES-unset}]" $(nice); qwrap --inside'`, "[] 19")
	w.expect("qwrap --inside", 1)
	w.expect("qwrap true", 75, "none that fits")
}

func TestQwrapChecksGPUs(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 3, "")
	test := w.Write("check", "#!/bin/sh\necho $GPULEASE_GPUS >>"+w.Path("out/tested")+"\nexit $(cat "+w.Path("out")+"/verdict$GPULEASE_GPUS 2>/dev/null || echo 0)\n")
	w.expect("qwrap --check true", 2, "--check-with")
	w.Configure("[health]\ncheck = " + strconv.Quote(test))
	w.Check(os.MkdirAll(w.Path("state", install.Host()), 0o755))

	slow := w.start("exec qwrap --check-with " + w.Write("slow", "#!/bin/sh\necho $$ >"+w.Path("out/slow")+"\nexec sleep 600\n") + " true")
	w.Await("the slow test", func() bool { return w.Read("out/slow") != "" })
	w.Check(slow.Process.Signal(syscall.SIGTERM))
	_, code := w.finish(slow)
	equal(t, "status after a signal", code, -int(syscall.SIGTERM))
	w.expect("kill -0 $(cat slow)", 1)

	w.expect("echo 1 >verdict0; qwrap --check sh -c 'echo on $GPULEASE_GPUS; exit 3'", 3, "GPU 0 is not used", "on 1")
	equal(t, "tests", w.Read("out/tested"), "0\n1\n1\n")
	w.expect("qwrap --check sh -c 'echo 1 >verdict1'", 0, "results may be wrong. GPU 1")
	w.expect("echo 25 >verdict2; qwrap --check-with "+test+showGPUs, 0, "could not be tested before", "2\n")
	w.expect("echo 255 >verdict2; qwrap --check --gpu 2 true", 75, "failed the health check")
	equal(t, "a GPU is in service", slices.ContainsFunc(w.status().GPUs, func(g status.GPU) bool { return g.State != gpu.Unavailable }), false)
}

func TestQwrapClaimsBelongToTheirUser(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	const owner, other = 61101, 61102
	w := newWorkstation(t, 2, "")
	holder := w.startAs(owner, "exec qwrap --gpu 0 sh -c 'echo holds $GPULEASE_QWRAP; exec sleep 600'")
	w.says(holder, "/")
	w.book("7.1", 1, w.start("exec sleep 600").Process.Pid)
	state := w.Path("state", install.Host())

	out, code := w.finish(w.startAs(other, fmt.Sprintf(
		"gpulease release --force 7.1; rm -f %s/ledger.json; kill -0 %d; GPULEASE_LEASE=7.1/1 qwrap --busy fail true", state, holder.Process.Pid)))
	equal(t, "status", code, 75)
	contains(t, out, "held by 61101", "held by job 7.1")
	// The variables of another user's claim, as sudo -E would keep them, give no right to it.
	marker := strings.TrimSpace(strings.TrimPrefix(holder.output(), "holds"))
	_, code = w.finish(w.startAs(other, "GPULEASE_QWRAP="+marker+" GPULEASE_UUIDS=GPU-"+install.Host()+"-0 qwrap --busy fail true"))
	equal(t, "status with another's variables", code, 75)

	w.release(holder)
	w.says(w.startAs(other, "USER=root LOGNAME=root exec qwrap sh -c 'echo holds; exec sleep 600'"), "holds")
	equal(t, "the holder", w.status().GPUs[0].User, "61102")
}

func TestSharedWorkstationExample(t *testing.T) {
	t.Parallel()
	settings, err := os.ReadFile(example("shared-workstation", "gpulease.toml"))
	w := newWorkstation(t, 0, string(settings))
	w.Check(err)
	old := func(usedMiB int64) {
		w.cards(3, func(c []gpu.Device) {
			c[0].Display, c[0].Processes = new(true), []gpu.Process{{PID: 1, Type: gpu.Graphics, Name: "Xorg"}}
			c[2].UUID, c[2].Processes, c[2].MemoryUsedMiB = "", nil, &usedMiB
		})
	}
	old(91)
	program := w.Write("train", "#!/bin/sh\necho \"$@\" >>arguments\nexec $work 0.2\n")
	w.expect(example("shared-workstation", "sweep.sh")+" "+program+" 1 2 3 4 5", 0)
	equal(t, "runs", len(w.Finished()), 5)
	equal(t, "double use", w.Doubles(), "")
	contains(t, w.Read("out/arguments"), "--device 0 --seed 5")
	equal(t, "the display card was used", slices.ContainsFunc(w.Starts(""), func(s cluster.Start) bool { return s.GPUs == "0" }), false)
	w.prints("qwrap --gpu 2 printenv GPULEASE_UUIDS", "0000:05:00.0")
	w.expect("qwrap -n 3 true", 75, "drives a display")
	old(900)
	w.expect("qwrap -n 2 --timeout 0 true", 75, "900 MiB")
}
