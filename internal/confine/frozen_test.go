package confine

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestIsFrozen(t *testing.T) {
	h := newHost(t, false)
	s := h.shell()
	if IsFrozen(s.pid) {
		t.Error("a running process is taken for a frozen one")
	}
	freeze := filepath.Join(h.parent, "cgroup.freeze")
	if err := os.WriteFile(freeze, []byte("1"), 0); err != nil {
		t.Skipf("this kernel cannot freeze a cgroup: %v", err)
	}
	defer func() { h.must(os.WriteFile(freeze, []byte("0"), 0)) }()
	for deadline := time.Now().Add(time.Minute); !IsFrozen(s.pid); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("a frozen process is taken for a running one")
		}
	}
}
