package proc

import (
	"os"
	"os/exec"
	"syscall"
	"testing"
)

func TestAProcessCannotForgeItsStatus(t *testing.T) {
	p, err := parseStat("42 (a) Z 1 1 1 (b) S 7 8 9 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 1234 0 0\n")
	if want := (Process{ID: ID{42, 1234}, Name: "a) Z 1 1 1 (b", Parent: 7, Session: 9}); err != nil || p != want {
		t.Errorf("got %+v, %v", p, err)
	}
}

func TestAliveAndKillMeanOneProcess(t *testing.T) {
	child := exec.Command("sleep", "100")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	p, err := Stat(child.Process.Pid)
	if err != nil || p.Parent != os.Getpid() {
		t.Fatal(p, err)
	}
	earlier := ID{p.PID, p.Start - 1}
	if earlier.Alive() || earlier.Signal(syscall.SIGKILL) != nil || !p.Alive() {
		t.Error("an earlier holder of the pid is taken for this process")
	}
	if p.Signal(syscall.SIGKILL) != nil || child.Wait() == nil || p.Alive() {
		t.Error("the process lives on")
	}
}

func FuzzStat(f *testing.F) {
	f.Add("1 (init) S 0 1 1 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 5 0 0")
	f.Fuzz(func(t *testing.T, line string) {
		if p, err := parseStat(line); err == nil && len(p.Name) >= len(line) {
			t.Errorf("got %+v", p)
		}
	})
}
