package gpu

import (
	"bufio"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

func (h host) testQwrap(t *testing.T) {
	m := h.install(t)
	// The driver's load figure lags behind a program's end, so qwrap may have to wait.
	qwrap := func(args ...string) string {
		return m.run(append([]string{m.Bin("qwrap"), "--quiet", "--timeout", "1m"}, args...)...)
	}
	for _, c := range h.idle {
		expectGPUs(t, "qwrap --gpu "+c.Label, qwrap("--gpu", c.Label, m.cuda, "run"), c.UUID)
	}
	expectGPUs(t, "qwrap with all idle GPUs", qwrap("-n", strconv.Itoa(len(h.idle)), m.cuda, "run"), uuids(h.idle)...)
	expectGPUs(t, "qwrap --cpu", m.run(m.Bin("qwrap"), "--cpu", m.cuda, "list"))
}

// startOutside computes on a card without gpulease, until stop is called or the test ends.
func (m machine) startOutside(uuid string) (stop func()) {
	m.t.Helper()
	output, input, err := os.Pipe()
	m.Check(err)
	defer output.Close()
	cmd := exec.Command(m.cuda, "hold", m.Path("never"))
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{"CUDA_VISIBLE_DEVICES=" + uuid}, input, input
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	m.Check(cmd.Start())
	input.Close()
	stop = func() { _ = cmd.Process.Kill() }
	go func() { _ = cmd.Wait() }()
	m.t.Cleanup(stop)
	m.Check(output.SetReadDeadline(time.Now().Add(time.Minute)))
	line, err := bufio.NewReader(output).ReadString('\n')
	if line != uuid+"\n" {
		m.t.Fatalf("the CUDA program did not start on %s: %q, %v", uuid, line, err)
	}
	return stop
}

func (h host) testOutsideUse(t *testing.T) {
	m, uuid := h.install(t), h.last().UUID
	stop := m.startOutside(uuid)
	t.Log(m.awaitState(uuid, "busy").Reason)
	m.compareUse(uuid)
	out := m.run("sh", "-c", `"$@"; echo "status $?"`, "sh", m.Bin("qwrap"), "--gpu", uuid, "--busy", "fail", "true")
	if !strings.HasSuffix(out, "status 75\n") {
		t.Errorf("qwrap did not refuse a busy GPU: %s", out)
	}

	// The driver lists no process of another PID namespace, which is what a container meets.
	t.Run("from-a-container", func(t *testing.T) {
		container := []string{"unshare", "--pid", "--fork", "--mount-proc"}
		if os.Geteuid() != 0 {
			container = append(container, "--map-current-user")
		}
		if _, err := try(append(container, "true")...); err != nil {
			t.Skip("no PID namespace can be made here: ", err)
		}
		t.Log(h.install(t).awaitState(uuid, "busy", container...).Reason)
	})

	m.Configure(h.settings(`source = "nvidia-smi"`))
	m.awaitState(uuid, "busy")
	m.Configure(h.settings(`source = "nvml"`))
	stop()
	m.awaitState(uuid, "free")
}

// compareUse checks nvmlprobe's memory and processes of a busy card against nvidia-smi's.
func (m machine) compareUse(uuid string) {
	c := m.probeCard(uuid)
	cards, err := querySMI("gpu", "uuid", "memory.used")
	m.Check(err)
	for _, row := range cards {
		if row["uuid"] == uuid {
			compareMiB(m.t, "the memory in use", c.UsedMiB, row["memory.used"], holdMiB/4)
		}
	}
	processes, err := querySMI("compute-apps", "gpu_uuid", "pid")
	m.Check(err)
	var pids []string
	for _, p := range c.Processes {
		pids = append(pids, strconv.Itoa(p.PID))
	}
	for _, row := range processes {
		if row["gpu_uuid"] == uuid && row["pid"] != "" && !slices.Contains(pids, row["pid"]) {
			m.t.Errorf("nvidia-smi lists process %s, and nvmlprobe only %q", row["pid"], pids)
		}
	}
}
