package integration

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// split turns a card into slices of these sizes, named after a generation.
func split(card *gpu.Device, generation string, sizesMiB ...int64) {
	card.MIG, card.Slices = true, nil
	for i, size := range sizesMiB {
		card.Slices = append(card.Slices, gpu.Device{
			UUID: fmt.Sprint("MIG-", generation, i), MemoryTotalMiB: &size, MemoryUsedMiB: new(int64(0)), Processes: []gpu.Process{},
		})
	}
}

func (w workstation) gates() claim.Gates { return claim.ForHost(w.Path("state", install.Host())) }

func TestAWaiterKeepsBackOnlySlicesThatItCouldUse(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	w.cards(1, func(c []gpu.Device) { split(&c[0], "a", 40000, 10000, 10000) })
	holder := w.hold("--min-memory 30G")
	large := w.queue("--min-memory 30G", 1)
	w.prints("qwrap --quiet --busy fail printenv GPULEASE_GPUS", "0:1")
	w.release(holder)
	w.says(large, "holds 0:0.")
}

func TestWaitersThatDoNotTakeTheirTurnHoldNobodyUp(t *testing.T) {
	t.Parallel()
	t.Run("a sweep is stopped", func(t *testing.T) {
		t.Parallel()
		w := newWorkstation(t, 1, "")
		holder := w.hold("")
		var sweep []*started
		for i := range 20 {
			sweep = append(sweep, w.queue("", i+1))
		}
		last := w.queue("", 21)
		for _, s := range sweep {
			w.Check(s.Process.Signal(syscall.SIGSTOP))
		}
		w.release(holder)
		w.says(last, "holds 0.")
		for _, s := range sweep {
			w.Check(s.Process.Signal(syscall.SIGCONT))
		}
		w.expect("qwrap --busy fail true", 75)
		w.release(last)
		w.says(sweep[0], "holds 0.") // it has kept its place
	})
	t.Run("its messages are not read", func(t *testing.T) {
		t.Parallel()
		w := newWorkstation(t, 1, "")
		holder := w.hold("")
		unread, full, err := os.Pipe()
		w.Check(err)
		defer unread.Close()
		defer full.Close()
		size, err := unix.FcntlInt(full.Fd(), unix.F_GETPIPE_SZ, 0)
		w.Check(err)
		_, err = full.Write(make([]byte, size))
		w.Check(err)
		blocked := w.command("exec qwrap touch ran")
		blocked.Stdout, blocked.Stderr = full, full
		first := w.launch(blocked)
		w.Await("the blocked waiter", func() bool { return len(w.status().Waiters) == 1 })
		second := w.queue("", 2)
		w.release(holder)
		w.says(second, "holds 0.")
		w.finish(first)
		w.expect("test -e ran", 0)
	})
	for name, gates := range map[string][]string{
		"it is a name of an earlier release, with nothing behind it": {"line/0/1/1"},
		"it answers, but sees the GPUs otherwise":                    {fmt.Sprintf("line/0.%s.0.0/1/1", strconv.FormatInt(int64(os.Geteuid()), 36))},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorkstation(t, 1, "")
			for _, name := range gates {
				gate, err := w.gates().Bind(name)
				w.Check(err)
				defer gate.Close()
				claim.Serve(gate, claim.Answers{Number: func() (int, bool) { return 0, true }})
			}
			waiter := w.queue("", 2)
			contains(t, waiter.output(), "kept for number 1")
			w.says(waiter, "holds 0.")
		})
	}
}

func TestWaitersFollowTheConfiguration(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 3, "[gpus]\nexclude = [1, 2]")
	holder := w.hold("")
	var line []*started
	for i, flags := range []string{"--gpu 0", "--gpu 0", "", "", ""} {
		line = append(line, w.queue(flags, i+1))
	}
	w.Configure("[gpus]\nexclude = [0]")
	for _, s := range line[:2] {
		out, code := w.finish(s)
		equal(t, "the status of a waiter for the excluded GPU", code, 75)
		contains(t, out, "excluded by the configuration")
	}
	w.says(line[2], "holds 1.")
	w.says(line[3], "holds 2.")
	w.release(holder)
	w.release(line[3])
	w.says(line[4], "holds 2.")
}

func TestSleepersWakeWhenAGPUIsResumed(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	w := newWorkstation(t, 2, "")
	w.expect("gpulease drain 0 1", 0)
	var line []*started
	for i, flags := range []string{"-n 2", "-n 2", "", "", ""} {
		line = append(line, w.queue(flags, i+1))
	}
	w.expect("gpulease resume 1", 0)
	for _, s := range line[2:] {
		w.says(s, "holds 1.")
		w.release(s)
	}
	w.expect("gpulease resume 0", 0)
	w.says(line[0], "holds 0,1.")
}

func TestAWaitersMessageIsShortAndSaidOnce(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	use := func(mib int64) {
		w.cards(8, func(c []gpu.Device) {
			for i := range c {
				c[i].MemoryUsedMiB = new(mib + int64(i))
			}
		})
	}
	use(1000)
	waiter := w.start("exec qwrap --timeout 5s true")
	w.says(waiter, "waiting")
	use(2000)
	out, _ := w.finish(waiter)
	first, _, _ := strings.Cut(out, "\n")
	if strings.Count(out, "waiting") != 1 || strings.Contains(first, "GPU 3") {
		t.Errorf("got %s", out)
	}
	contains(t, first, "GPU 0: used from outside", "see gpulease status")
}

func TestStatusNamesTheLiveHolder(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	w := newWorkstation(t, 1, "")
	w.finish(w.startAs(61101, "qwrap sh -c 'sleep 600 >/dev/null 2>&1 & echo $! >pid'"))
	pid, err := strconv.Atoi(strings.TrimSpace(w.Read("out/pid")))
	w.Check(err)
	defer func() { _ = syscall.Kill(pid, syscall.SIGKILL) }()
	out, _ := w.finish(w.startAs(61102, "gpulease status"))
	contains(t, out, fmt.Sprintf("pid %d ", pid), "61101", "sleep 600")

	// Without its keeper nobody accepts connections to the gate, and the backlog fills.
	w.expect("kill -KILL $(pgrep -u 61101 -f -- '^"+w.Bin("qwrap")+" --keeper')", 0)
	w.Await("the backlog to fill", func() bool {
		for range 1000 {
			if _, err := w.gates().Peer("GPU-" + install.Host() + "-0"); err != nil {
				return true
			}
		}
		return false
	})
	holder := w.status().GPUs[0]
	equal(t, "the holder", fmt.Sprint(holder.User, " ", holder.PID), fmt.Sprint("61101 ", pid))
	w.Check(syscall.Kill(pid, syscall.SIGKILL))
	w.expect("qwrap true", 0)
}

func TestQwrapAsAContainersFirstProcess(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	w := newWorkstation(t, 1, "")
	const container = "unshare --pid --fork --kill-child --mount-proc qwrap "
	w.expect(container+`perl -e 'fork or exit; 1 while wait > 0; exit 3'`, 3)

	stop := func(s *started) {
		w.expect(fmt.Sprintf("kill -TERM $(pgrep -P %d)", s.Process.Pid), 0)
		_, code := w.finish(s)
		equal(t, "the status after SIGTERM", code, 143)
	}
	holder := w.start("exec " + container + "sh -c 'echo holds; exec sleep 600'")
	w.says(holder, "holds")
	waiter := w.start("exec " + container + "true")
	w.says(waiter, "number 1 in line")
	equal(t, "the holder", w.status().GPUs[0].JobName, "sleep 600")
	stop(waiter)
	stop(holder)
	w.expect("qwrap true", 0)
}
