package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

const alice, bob, carol = 61101, 61102, 61103

func newGroup(t *testing.T, gpus int, settings string) workstation {
	t.Helper()
	t.Parallel()
	cluster.NeedRoot(t)
	return newWorkstation(t, gpus, settings)
}

// ask starts a user's command that holds its GPUs until it is released, and waits until it says something.
func (w workstation) ask(uid uint32, flags, part string) *started {
	w.T.Helper()
	s := w.startAs(uid, "exec qwrap "+flags+` sh -c 'echo "holds $GPULEASE_GPUS."; exec sleep 600'`)
	w.says(s, part)
	return s
}

func (w workstation) expectAs(uid uint32, line string, want int, parts ...string) string {
	w.T.Helper()
	out, got := w.finish(w.startAs(uid, line))
	if got != want {
		w.T.Errorf("%s: status %d, want %d:\n%s", line, got, want, out)
	}
	contains(w.T, out, parts...)
	return out
}

func (w workstation) usage(uid uint32, flags string) (report usageReport) {
	w.T.Helper()
	w.Check(json.Unmarshal([]byte(w.expectAs(uid, "gpulease usage --json "+flags+" 2>/dev/null", 0)), &report))
	return report
}

var sweepSize = flag.Int("sweep.commands", 40, "the number of commands in one user's sweep")

func TestASweepKeepsNobodyWaiting(t *testing.T) {
	w := newGroup(t, 8, "")
	var sweep []*started
	for i := range *sweepSize {
		sweep = append(sweep, w.ask(alice, "", map[bool]string{true: "holds", false: "in line"}[i < 8]))
	}
	var others []*started
	for i := range uint32(4) {
		others = append(others, w.ask(bob+i, "", fmt.Sprint("number ", i+1, " in line")))
	}
	second := w.ask(bob, "", "in line")
	for i, other := range others {
		w.release(sweep[i])
		w.says(other, "holds")
	}
	w.release(sweep[4]) // the sweep holds three, and bob one
	w.says(second, "holds")
	for _, other := range append(others, second) {
		w.release(other)
	}
	for i := 8; i < len(sweep); i++ { // all GPUs are used again, in the sweep's own order
		w.says(sweep[i], "holds")
		if i >= 12 {
			w.release(sweep[i-7])
		}
	}
}

func TestTurnsAlternateOnOneGPU(t *testing.T) {
	for order, want := range map[string][]int{"fair": {2, 0, 3, 1}, "arrival": {0, 1, 2, 3}} {
		t.Run(order, func(t *testing.T) {
			w := newGroup(t, 1, fmt.Sprintf("[qwrap]\norder = %q", order))
			holder := w.ask(alice, "", "holds")
			var line []*started
			for _, uid := range []uint32{alice, alice, bob, bob} {
				line = append(line, w.ask(uid, "", "in line"))
			}
			for _, next := range want {
				w.release(holder)
				holder = line[next]
				w.says(holder, "holds")
			}
		})
	}
}

func TestALargeRequestIsNotOvertaken(t *testing.T) {
	w := newGroup(t, 4, "")
	w.ask(bob, "", "holds")
	var sweep []*started
	for i := range 6 {
		sweep = append(sweep, w.ask(alice, "", map[bool]string{true: "holds", false: "in line"}[i < 3]))
	}
	large := w.ask(bob, "-n 3", "number 1 in line")
	w.release(sweep[0])
	w.Await("the large request to gather", func() bool {
		gates, _ := w.gates().List()
		return slices.ContainsFunc(slices.Collect(maps.Keys(gates)), func(name string) bool { return strings.HasSuffix(name, "/true") })
	})
	w.release(sweep[1])
	late := w.ask(carol, "", "in line")
	time.Sleep(6 * time.Second) // longer than a waiter may leave a GPU untaken
	w.release(sweep[2])
	w.says(large, "holds")
	w.release(large)
	for _, s := range []*started{late, sweep[3], sweep[4]} {
		w.says(s, "holds")
	}
}

func TestAnotherUsersStoppedWaiterHoldsNobodyUp(t *testing.T) {
	w := newGroup(t, 1, "")
	holder, next, stopped := w.ask(alice, "", "holds"), w.ask(alice, "", "in line"), w.ask(bob, "", "number 1")
	w.Check(stopped.Process.Signal(syscall.SIGSTOP))
	w.release(holder)
	w.says(next, "holds")
}

func TestLimitsOnAUser(t *testing.T) {
	w := newGroup(t, 6, fmt.Sprintf("[qwrap]\nmax_gpus = 2\nmax_time = '1h'\n[qwrap.users.%d]\nmax_time = 'unlimited'\n"+
		"[qwrap.groups.%d]\nmax_gpus = 3", bob, carol))
	w.expectAs(alice, "qwrap -n 3 true", 75, "you may hold 2 GPUs at most")
	w.expectAs(alice, "qwrap --time 2h true", 2, "1h00m at most")
	w.expectAs(alice, "qwrap true", 0, "ends the command after 1h00m")
	w.expectAs(bob, "qwrap --time 2h true", 0)
	w.expectAs(carol, "qwrap -n 3 true", 0)

	var all []*started
	for range 5 { // at the same moment
		all = append(all, w.startAs(alice, "exec qwrap sleep 600"))
	}
	w.Await("three to wait", func() bool { return len(w.status().Waiters) == 3 })
	last := w.ask(alice, "", "you may hold only 2 GPUs at a time")
	w.expectAs(carol, "qwrap --busy fail -n 3 true", 0)
	leased := slices.DeleteFunc(w.status().GPUs, func(g status.GPU) bool { return g.State != gpu.Leased })
	equal(t, "the GPUs that alice holds", len(leased), 2)
	for _, s := range all {
		w.release(s)
	}
	w.says(last, "holds")
}

func TestATimeLimitFreesTheGPU(t *testing.T) {
	w := newGroup(t, 1, "")
	stubborn := w.startAs(alice, `exec qwrap --time 4s --note 'my paper' sh -c 'setsid sleep 600 & trap "echo asked" TERM; echo holds
		while :; do sleep 0.1; done'`)
	w.says(stubborn, "holds")
	next := w.ask(bob, "--time 1h --note second", "at the latest")
	w.ask(carol, "", "at the latest")
	if out, _ := w.finish(w.start("gpulease status")); !stubborn.over() {
		contains(t, out, "[my paper]", "[second]", "left)", "at the latest")
	}
	out, code := w.finish(stubborn)
	equal(t, "its ending", code, -int(syscall.SIGKILL))
	contains(t, out, "is over in 2s", "asked")
	w.says(next, "holds")
	w.Await("the new holder's end", func() bool { return !w.status().GPUs[0].Until.IsZero() })
	report := w.status()
	equal(t, "carol's latest start", report.Waiters[0].LatestStart.Unix(), report.GPUs[0].Until.Unix())
}

func TestDetachedCommands(t *testing.T) {
	w := newGroup(t, 1, "")
	holder := w.ask(bob, "", "holds")
	session := w.startAs(alice, `qwrap --detach --note first X=7 sh -c 'echo "ran $X on $GPULEASE_GPUS"; exit 3'
		qwrap --detach sh -c 'sleep 600 & echo began; wait'; qwrap --detach touch never; echo done; sleep 600`)
	w.says(session, "done")
	contains(t, session.output(), "1\n", "its log is /")
	w.Check(syscall.Kill(-session.Process.Pid, syscall.SIGHUP)) // as at logout
	w.expectAs(alice, "qwrap --list", 0, "1   waiting", "3   waiting", "# first")
	w.expectAs(bob, "qwrap --cancel 1", 2, "no detached command 1")
	w.expectAs(alice, "qwrap --cancel 3 && qwrap --status 3", 0, "cancelled")
	w.expectAs(alice, "qwrap --detach -n 2 true", 75, "only 1 that could serve")
	w.expectAs(alice, "qwrap --detach missing", 127)
	w.release(holder)
	w.expectAs(alice, "qwrap --follow 1", 3, "ran 7 on 0")
	follower := w.startAs(alice, "qwrap --follow 2")
	w.says(follower, "began")
	w.expectAs(alice, "qwrap --status 2; gpulease status", 0, "running", "qwrap --detach sh -c")
	w.expectAs(alice, "qwrap --cancel 2; qwrap --wait 2", 143)
	w.finish(follower)
	w.expectAs(alice, "qwrap --timeout 1m test ! -e never", 0)
}

func TestReservations(t *testing.T) {
	w := newGroup(t, 3, "")
	idOf := func(out string) string {
		return regexp.MustCompile(`reservation (r\w{5})\b`).FindStringSubmatch(out)[1]
	}
	running := w.ask(bob, "--gpu 0", "holds")
	first := idOf(w.expectAs(0, fmt.Sprintf("gpulease reserve 0 --for %d --until 1h --note thesis", alice), 0, "held by 61102"))
	w.expectAs(0, fmt.Sprintf("gpulease reserve 1 --for @%d --from 2h --until 1h", carol), 0)
	w.expectAs(0, "gpulease reserve 0,2 --from 30m --until 1h", 1, "overlaps", first)
	w.expectAs(0, "gpulease reserve 2 --until '2020-01-31 18:00:00'", 1, "not after the start")
	w.says(running, "GPU 0 is now reserved for 61101")
	w.release(running)
	w.Check(os.RemoveAll(w.Path("state"))) // as at a reboot
	w.expectAs(bob, "gpulease status", 0, "reserved for 61101 until", "thesis", "@61103")
	w.expectAs(bob, "qwrap --busy fail --share --gpu 0 true", 75, "reserved for 61101")
	waiters := []*started{w.ask(bob, "--gpu 0", "in line"), w.ask(bob, "--gpu 0", "in line"), w.ask(bob, "--gpu 0", "in line")}
	w.expectAs(alice, "qwrap --busy fail printenv GPULEASE_GPUS", 0, "0")
	equal(t, "without a time", w.expectAs(bob, "qwrap printenv GPULEASE_GPUS", 0), "2\n")
	equal(t, "with a short time", w.expectAs(bob, "qwrap --time 1h --gpu 1 printenv GPULEASE_GPUS", 0), "1\n")
	w.expectAs(bob, "qwrap --gpu 1 true", 0, "GPU 1 is reserved for @61103 from")
	w.expectAs(alice, "gpulease reserve --cancel "+first, 1, "ask root")
	w.expectAs(0, "gpulease reserve --cancel "+first, 0)
	for _, s := range waiters {
		w.says(s, "holds 0")
		w.release(s)
	}

	w.expectAs(bob, "gpulease reserve 2 --until 1h", 1, "allow_users")
	w.Configure("[reserve]\nallow_users = true\nmax_time = '2h'")
	w.expectAs(bob, "gpulease reserve 2 --until 1h", 1, "gpulease setup host --apply")
	w.expectAs(0, "gpulease setup host --apply", 0)
	for flags, want := range map[string]string{
		"2 --until 3h": "2h00m at most", "0 2 --until 1h": "the limit is 1", "2 --from 30d --until 1h": "ahead",
		"2 --until 1h --for 61101": "only root", "2 --until 1h --for no-such": "no user or group",
	} {
		w.expectAs(bob, "gpulease reserve "+flags, 1, want)
	}
	own := idOf(w.expectAs(bob, "gpulease reserve 2 --until 1h", 0))
	w.expectAs(alice, "gpulease reserve 2 --until 1h", 1, "overlaps")
	// A file that is written by hand counts for no more than the command would allow.
	w.expectAs(alice, `cd ../data/reservations; for f in *.json; do sed s/-2\"/-0\"/g "$f" >"$f.a.json"
		sed 's/-2"/-0"/g; s/61102/61101/g; s/"until":"2/"until":"3/' "$f" >"$f.b.json"; mkfifo "$f.c.json"; ! rm -f "$f"; done`, 0)
	equal(t, "reservations", len(w.status().Reservations), 2)
	w.expectAs(bob, "gpulease reserve --cancel "+own+" && qwrap --busy fail -n 3 --time 1m true", 0)
}

func TestReleaseEndsAClaim(t *testing.T) {
	w := newGroup(t, 2, "")
	holder := w.startAs(alice, `exec qwrap -n 2 sh -c 'setsid sleep 600 & echo holds; exec sleep 600'`)
	w.says(holder, "holds")
	waiter, release := w.ask(bob, "", "in line"), "gpulease release "
	w.expectAs(bob, fmt.Sprint(release, holder.Process.Pid), 1, "belongs to 61101")
	w.expectAs(bob, fmt.Sprint(release, waiter.Process.Pid), 0, "no longer waits")
	w.finish(waiter)
	w.expectAs(alice, fmt.Sprint(release, holder.Process.Pid, " && qwrap --timeout 1m -n 2 true"), 0, "its claim is released")

	w.finish(w.startAs(alice, `qwrap sh -c '(trap "" TERM; exec sleep 600) >/dev/null 2>&1 &'`))
	w.expectAs(0, fmt.Sprint(release, "--force ", w.status().GPUs[0].PID, " && qwrap --timeout 1m -n 2 true"), 0, "its claim is released")
	w.cards(2, func(c []gpu.Device) { c[1].Processes = []gpu.Process{{PID: 1, Type: gpu.Compute}} })
	w.expectAs(0, release+"1", 1, "without qwrap")
	w.expectAs(bob, release+"4194305", 0, "holds nothing")
}

func TestGuestsCanBeRefused(t *testing.T) {
	w := newGroup(t, 1, "")
	w.ask(alice, "--no-guests", "holds")
	w.expectAs(bob, "qwrap --share --busy fail true", 75, "takes no guests")
	w.Configure("[qwrap]\nallow_share = false")
	w.expectAs(bob, "qwrap --share true", 2, "turned off")
}

func TestCommandsLeaveRecordsThatNobodyElseCanChange(t *testing.T) {
	w := newGroup(t, 1, "")
	w.expectAs(carol, "qwrap true; gpulease usage", 0, "1 job", "gpulease setup host --apply")
	w.expectAs(alice, "gpulease setup host --apply", 1, "root")
	w.expectAs(0, "gpulease setup host --apply; gpulease setup host", 0, "Done", "Nothing to change")
	holder := w.ask(alice, "--note thesis", "holds")
	waiter := w.startAs(bob, "qwrap qwrap true --token secret")
	w.says(waiter, "in line")
	equal(t, "running", w.usage(bob, "").Total.Running, 1)
	time.Sleep(time.Second)
	w.release(holder)
	w.finish(waiter)
	w.Await("the records", func() bool { return w.usage(0, "").Total.Running == 0 })
	rows := w.usage(0, "").Rows
	if len(rows) != 2 || rows[0].Name != "thesis" || rows[1].User != "61102" || rows[1].Name != "qwrap" || *rows[1].Waiting < 1 {
		t.Errorf("got %+v", rows)
	}
	w.expectAs(bob, `cd ../data/users; for f in *.61101.*; do sed 's/"job":"/&forged/' "$f" >usage-forged.jsonl; ! rm -f "$f"; done
		mkfifo usage-pipe.jsonl; ln -s /dev/zero usage-link.jsonl; truncate -s 1T usage-zero.jsonl; mkdir d; cp usage-forged.jsonl d`, 0)
	rows = w.usage(0, "--by user --user 61101").Rows
	equal(t, "alice's jobs", fmt.Sprint(len(rows), rows[0].Jobs), "1 1")
	w.expectAs(0, "gpulease setup host --undo --apply", 0)
	equal(t, "alice's jobs after the undo", w.usage(0, "--user 61101").Total.Jobs, 1)
}

func TestSmallTraps(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 0, "")
	w.cards(3, func(c []gpu.Device) {
		c[0].UUID, c[1].UUID, c[2].UUID = "GPU-3f2a9c01-aa", "GPU-3f2a77e5-bb", "GPU-12345678-cc"
	})
	w.Write("tools/mine", "#!/bin/sh\necho mine $A $DEVICE\n")
	w.prints("A=old qwrap A='a b' DEVICE=cuda:{gpu} PATH="+w.Path("tools")+" mine", "mine a b cuda:0")
	w.prints("qwrap CUDA_VISIBLE_DEVICES=2 printenv GPULEASE_GPUS", "2")
	w.expect("qwrap A=1", 2, "no command")
	w.expect(`qwrap -q echo 'print(f"on {gpu}")'`, 0, "--literal", "on 0")
	w.prints(`qwrap --literal echo 'print(f"on {gpu}")'`, `print(f"on {gpu}")`)
	w.prints(`qwrap echo --device=cuda:{gpu} '${gpu} x'`, "--device=cuda:0 ${gpu} x")
	w.prints("qwrap --gpu 3F2A7,gpu-3f2a9,12345678 printenv GPULEASE_GPUS", "0,1,2")
	w.expect("qwrap --gpu 3f2a true", 2, "several UUIDs")

	if _, err := exec.LookPath("tmux"); err != nil {
		cluster.Missing(t, "no tmux")
	}
	const tmux = "tmux -S socket -f /dev/null "
	defer w.expect(tmux+"kill-server", 0)
	w.prints("qwrap "+tmux+"new -d 'sleep 600'", "")
	w.expect("qwrap "+tmux+"new -d true", 0, "a tmux server runs already")
}

func TestTheGuideForAGroup(t *testing.T) {
	w := newGroup(t, 5, "")
	names := strings.NewReplacer("alice", "61102", "@vision", "@61103")
	w.Configure(codeBlocks(w.Installation, "workstation.md", "toml")[0])
	w.Write("prefix/bin/python", "#!/bin/sh\nexec $work 0\n")
	for _, block := range shellBlocks(w.Installation, "workstation.md") {
		var own string
		for line := range strings.Lines(names.Replace(block)) {
			if command, asRoot := strings.CutPrefix(line, "sudo "); asRoot {
				w.expectAs(0, command, 0)
			} else {
				own += strings.Replace(line, "sleep 1\n", "until gpulease status | grep -q \"pid $! \"; do sleep 0.1; done\n", 1)
			}
		}
		if out := w.expectAs(alice, "set -e\n"+own, 0); strings.Contains(own, "release") && strings.Contains(out, "holds nothing") {
			t.Error(out)
		}
	}
	w.Await("all commands of the guide", func() bool { return len(w.Finished()) == 11 })
	equal(t, "double use", w.Doubles(), "")
	equal(t, "reservations", len(w.status().Reservations), 3)
}
