package hook

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const writerVariable = "GPULEASE_TEST_WRITER"

// The writer must stay on the main thread, which is the one that is traced.
func init() {
	if os.Getenv(writerVariable) != "" {
		runtime.LockOSThread()
	}
}

func TestMain(m *testing.M) {
	dir := os.Getenv(writerVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	h := openHost(dir)
	job := h.job(2, 2)
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), unix.SIGUSR1) // tells the tracer to start counting
	_, acquired := h.Acquire(context.Background(), job)
	// Release saves the same way, but first reads all of /proc, which is slow under a tracer.
	if _, revoked := h.Revoke(context.Background(), job.Job, true); acquired != nil || revoked != nil {
		unix.Exit(1)
	}
	unix.Exit(0)
}

// writerDies runs the writer, and kills it as it enters its nth system call that could change
// a file or a gate. It reports false if the writer finished first.
func writerDies(t *testing.T, dir string, n int) bool {
	runtime.LockOSThread() // only the thread that started a process can trace it
	defer runtime.UnlockOSThread()
	writer := exec.Command(os.Args[0])
	writer.Env = []string{writerVariable + "=" + dir, "GODEBUG=asyncpreemptoff=1"}
	writer.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
	if err := writer.Start(); err != nil {
		t.Skip("no process can be traced here:", err)
	}
	defer func() { _ = writer.Process.Release() }()
	pid, resume, entering := writer.Process.Pid, unix.PtraceCont, false
	for {
		var status unix.WaitStatus
		_, err := unix.Wait4(pid, &status, 0, nil)
		must(t, err)
		signal := 0
		switch {
		case status.Exited() && status.ExitStatus() != 0:
			t.Fatal("the writer failed")
		case status.Exited() || status.Signaled():
			return status.Signaled()
		case status.StopSignal() == unix.SIGUSR1:
			resume = unix.PtraceSyscall
			must(t, unix.PtraceSetOptions(pid, unix.PTRACE_O_TRACESYSGOOD))
		case status.StopSignal() == unix.SIGTRAP|0x80:
			if entering = !entering; entering && changesState(pid) {
				if n--; n == 0 {
					must(t, unix.Kill(pid, unix.SIGKILL))
					continue
				}
			}
		case status.StopSignal() != unix.SIGTRAP:
			signal = int(status.StopSignal())
		}
		must(t, resume(pid, signal))
	}
}

func changesState(pid int) bool {
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", pid))
	var call, dir, path, flags uint64
	_, _ = fmt.Sscan(string(line), &call, &dir, &path, &flags)
	switch call {
	case unix.SYS_WRITE, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2, unix.SYS_UNLINKAT, unix.SYS_LINKAT, unix.SYS_MKDIRAT,
		unix.SYS_FCHMOD, unix.SYS_FCHMODAT, unix.SYS_FLOCK, unix.SYS_BIND, unix.SYS_LISTEN:
		return true
	}
	return call == unix.SYS_OPENAT && flags&unix.O_CREAT != 0
}

func TestTheWriterMayDieAtEveryStep(t *testing.T) {
	for _, damaged := range []bool{false, true} {
		steps := 0
		for died := true; died; {
			steps++
			h := openHost(t.TempDir())
			h.simulate(t)
			first, err := h.Acquire(t.Context(), h.job(1, 1))
			must(t, err)
			if damaged {
				must(t, os.WriteFile(h.Store.StateDir+"/ledger.json", []byte("{"), 0o644))
			}
			died = writerDies(t, h.dir, steps)
			if ledger, err := h.Store.Read(); err == nil && ledger.Find("job1", "") == nil || err != nil && !damaged {
				t.Fatalf("after step %d, the ledger is %+v, %v", steps, ledger, err)
			}
			// The killed job is gone. All that the first job does not hold must be free at once.
			must(t, os.RemoveAll(h.job(2, 0).Witness.File))
			if rest, err := h.Acquire(t.Context(), h.job(3, gpuCount-1)); err != nil || rest.Held(first.GPUs[0].ID) != nil {
				t.Fatalf("after step %d, the next job got %+v, %v", steps, rest.Assignment, err)
			}
		}
		if t.Logf("killed at each of %d steps", steps-1); steps < 30 {
			t.Error("too few steps were traced")
		}
	}
}
