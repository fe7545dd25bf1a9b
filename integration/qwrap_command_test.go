package integration

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// eachWay runs a test with qwrap becoming the command, and with qwrap as its parent.
func eachWay(t *testing.T, test func(t *testing.T, w workstation, qwrap string)) {
	t.Parallel()
	for name, qwrap := range map[string]string{"direct": "qwrap ", "checked": "qwrap --check-with true "} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newWorkstation(t, 1, ""), qwrap)
		})
	}
}

func TestQwrapIsTransparent(t *testing.T) {
	eachWay(t, func(t *testing.T, w workstation, qwrap string) {
		w.prints(qwrap+`printf '[%s]' '' 'a b' $'\xff\n' --help -- '*'`, "[][a b][\xff\n][--help][--][*]")
		w.prints("echo in | "+qwrap+"sh -c 'cat; echo err >&2; echo three >&3' 2>e 3>f; cat e f", "in\nerr\nthree")
		w.prints("ulimit -Sn 200; umask 027; "+qwrap+"sh -c 'ulimit -Sn; umask'", "200\n0027")
		w.prints("echo 'echo plain $1' >script; chmod +x script; "+qwrap+"./script a", "plain a")
		w.prints("nohup "+qwrap+"sh -c 'kill -HUP $$; echo alive'", "alive")
		w.prints(qwrap+`sh -c 'exec cat /proc/$$/task/$$/children'`, "")
		w.expect("exec "+qwrap+"sh -c 'exit 99'", 99)
		for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGSEGV, syscall.SIGUSR1, syscall.SIGKILL} {
			w.expect(fmt.Sprintf("ulimit -c 0; exec %ssh -c 'kill -%d $$'", qwrap, sig), -int(sig))
		}

		s := w.start("exec " + qwrap + `sh -c 'trap "echo one" USR1; trap "echo two" USR2; trap "exit 5" TERM; echo ready; while :; do sleep 0.05; done'`)
		w.says(s, "ready")
		w.Check(s.Process.Signal(syscall.SIGUSR1))
		w.says(s, "one")
		w.Check(s.Process.Signal(syscall.SIGUSR2))
		w.says(s, "two")
		w.Check(s.Process.Signal(syscall.SIGTERM))
		out, code := w.finish(s)
		equal(t, "output", out, "ready\none\ntwo\n")
		equal(t, "status", code, 5)
	})
}

func TestQwrapPassesOnIgnoredAndBlockedSignals(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 1, "")
	const with, show = "env --ignore-signal=QUIT,USR1,PIPE --block-signal=TERM,USR2 ", "grep -E '^Sig(Blk|Ign)' /proc/self/status"
	want, _ := w.finish(w.start(with + show))
	contains(t, want, "4800\n")
	w.prints(with+"qwrap "+show, strings.TrimSpace(want))
	w.prints(with+"qwrap --check-with true "+show, strings.TrimSpace(want))
}

// keeperOf finds the keeper that watches a command, once it has left the command's session.
func (w workstation) keeperOf(pid int) (keeper proc.Process) {
	w.T.Helper()
	w.Await("the keeper", func() bool {
		return slices.ContainsFunc(proc.All(), func(p proc.Process) bool {
			keeper = p
			args := proc.Arguments(p.PID)
			return p.Session == p.PID && len(args) > 2 && args[0] == w.Bin("qwrap") && args[1] == claim.KeeperFlag && strings.HasPrefix(args[2], fmt.Sprint(pid, ","))
		})
	})
	return keeper
}

func TestQwrapClaimLastsWhileTheCommandLives(t *testing.T) {
	eachWay(t, func(t *testing.T, w workstation, qwrap string) {
		begin := func(first string) (*started, int) {
			s := w.start("exec " + qwrap + `bash -c '` + first + ` echo "$$ runs"; exec sleep 600'`)
			w.says(s, " runs")
			pid, err := strconv.Atoi(strings.Fields(s.output())[0])
			w.Check(err)
			command, err := proc.Stat(pid)
			w.Check(err)
			t.Cleanup(func() { _ = command.Signal(syscall.SIGKILL) })
			return s, pid
		}
		end := func(s *started, pid int) {
			if s.Process.Pid != pid {
				w.release(s) // qwrap itself
			}
			w.expect("qwrap --busy fail true", 75)
			waiter := w.queue("", 1)
			w.Check(syscall.Kill(pid, syscall.SIGKILL))
			w.says(waiter, "holds 0.")
			w.release(waiter)
		}

		s, pid := begin(`for fd in {3..99}; do eval "exec $fd>&-"; done;`)
		keeper := w.keeperOf(pid)
		for _, sig := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTERM, syscall.SIGHUP} {
			w.Check(syscall.Kill(keeper.PID, sig))
		}
		// More visitors than any backlog takes.
		for gates, id, visit := w.hook().Gates, w.status().GPUs[0].UUID, 0; visit < unix.SOMAXCONN+100; visit++ {
			w.Await("the gate to answer", func() bool { _, err := gates.Peer(id); return err == nil })
		}
		end(s, pid)

		s, pid = begin("")
		keeper = w.keeperOf(pid)
		w.Check(keeper.Signal(syscall.SIGKILL))
		w.Await("the keeper's end", func() bool { return !keeper.Alive() })
		end(s, pid)
	})
}

func TestQwrapKeeperHoldsNoStream(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 1, "")
	s := w.start(`qwrap sh -c 'exec sleep 600 >&- 2>&- 3>&-' 2>&1 3>&1 | { cat; echo closed; }`)
	w.says(s, "closed")
	w.expect("qwrap --busy fail true", 75, "sleep 600")
}

// terminal is an interactive bash on a pseudo-terminal.
type terminal struct {
	workstation
	shell  *started
	master *os.File
	seen   int
}

func (w workstation) terminal() *terminal {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	w.Check(err)
	w.Check(unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	w.Check(err)
	slave, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	w.Check(err)
	defer slave.Close()
	cmd := w.command("SHELL=/bin/sh exec bash --norc --noediting -i")
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr.Setctty = slave, slave, slave, true
	term := &terminal{workstation: w, shell: w.launch(cmd), master: master}
	screen, err := os.OpenFile(term.shell.log, os.O_WRONLY, 0)
	w.Check(err)
	go func() { _, _ = io.Copy(screen, master); _ = screen.Close(); _ = master.Close() }()
	return term
}

// press types keys, and waits for the screen to show something new.
func (t *terminal) press(keys, want string) {
	t.T.Helper()
	_, err := t.master.WriteString(keys)
	t.Check(err)
	t.Await(fmt.Sprintf("%q after %q", want, keys), func() bool {
		at := strings.Index(t.shell.output()[t.seen:], want)
		if at >= 0 {
			t.seen += at + len(want)
		}
		return at >= 0
	})
}

func TestQwrapOnATerminal(t *testing.T) {
	eachWay(t, func(t *testing.T, w workstation, qwrap string) {
		term := w.terminal()
		echo := w.Write("echo", "#!/bin/sh\ntest -t 0 && test -t 1 && echo on a terminal\nwhile read -r line; do echo \"read $line\"; done\n")
		term.press("PS1='ready''> '\n", "ready> ")
		term.press(qwrap+echo+"\n", "on a terminal")
		term.press("one\n", "read one")
		term.press("\x1a", "Stopped")
		w.expect("qwrap --busy fail true", 75)
		term.press("fg\n", echo)
		term.press("two\n", "read two")
		term.press("\x03", "ready> ")
		term.press("echo status $?\n", "status 130")

		// Ctrl-C arrives once, and ends a waiter.
		count := w.Write("count", "#!/bin/sh\ntrap 'n=$((n+1))' INT\necho counting\nuntil [ \"$n\" ]; do sleep 0.05; done\nsleep 0.2\necho got $n\n")
		term.press(qwrap+count+"\n", "counting")
		term.press("\x03", "got 1")
		holder := w.hold("")
		term.press(qwrap+"true\n", "number 1 in line")
		term.press("\x03", "ready> ")
		term.press("echo status $?\n", "status 130")
		w.release(holder)

		term.press(qwrap+"--shell\n", "this shell holds GPU 0")
		term.press("echo sees $CUDA_VISIBLE_DEVICES\n", "sees 0")
		w.expect("qwrap --busy fail true", 75)
		term.press("exit 4\n", "ready> ")
		term.press("echo status $?\n", "status 4")
		w.expect("qwrap --busy fail true", 0)
	})
}
