package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/pbstest"
	"github.com/gpulease/gpulease/internal/status"
)

func TestStoredFormats(t *testing.T) {
	conf := client.Conf{Home: t.TempDir()}
	h := client.Home(conf.Home)
	for path, content := range map[string]string{
		h.Own("notes.json"): `{"version":1,"time":"2026-01-02T03:04:05Z","config":"","problem":"none"}`,
		undoFile(conf): `{"version":1,"resources":["gpu"],"scheduled":["gpu"],"operators":["root@n1"],` +
			`"queues":["gpuq"],"default_queue":"workq","cycle":"600"}`,
	} {
		pbstest.Same(t, errors.Join(os.MkdirAll(path[:strings.LastIndex(path, "/")], 0o755), os.WriteFile(path, []byte(content), 0o644)),
			nil)
	}
	want := hook.Notes{Version: 1, Time: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Config: new(""), Problem: "none"}
	pbstest.Same(t, hook.ReadNotes(h.NotesFile()), want)
	m, err := readUndoRecord(conf)
	pbstest.Same(t, err, nil)
	pbstest.Same(t, m, undoRecord{
		Version: 1, Resources: []string{"gpu"}, Scheduled: []string{"gpu"}, Operators: []string{"root@n1"},
		Queues: []string{"gpuq"}, DefaultQueue: new("workq"), Cycle: "600",
	})
}

func TestHostsOf(t *testing.T) {
	hosts := hostsOf(client.ParseRecords(`a
     state = free
     resources_available.host = a
     resources_available.gpu_state = v1/0~free~T4
a[gpu]
     state = offline
     resources_available.host = a
     resources_available.gpu = 1
cpu
     resources_available.gpu_state = v1
silent
     resources_available.gpu = 4
`), "gpu")
	pbstest.Same(t, hosts, []status.Host{
		{Name: "a", Problem: "PBS has it as offline", GPUs: []status.Brief{
			{Label: "0", State: gpu.Free, Model: "T4", Holders: []status.BriefHolder{}},
		}},
		{Name: "silent", Problem: "it has never reported its GPUs; run gpulease doctor there", GPUs: []status.Brief{}},
	})
}

// BenchmarkCluster reads and prints one recorded host many times over, with a waiting job for each.
func BenchmarkCluster(b *testing.B) {
	vnode, _, _ := strings.Cut(pbstest.Recorded(b, "pbsnodes.txt"), "\n\n")
	for _, hosts := range []int{100, 1000} {
		var vnodes strings.Builder
		for i := range hosts {
			vnodes.WriteString(strings.ReplaceAll(vnode, "node1", fmt.Sprint("node", i)) + "\n\n")
		}
		jobs := strings.Repeat(pbstest.Recorded(b, "qstat-f.txt"), hosts)
		b.Run(fmt.Sprint(hosts, " hosts"), func(b *testing.B) {
			for b.Loop() {
				c := clusterView(hostsWithKinds(client.ParseRecords(vnodes.String()), "gpu"), client.ParseRecords(jobs), "gpu")
				if c.Print(io.Discard, time.Now(), false); len(c.Hosts) != hosts || len(c.Waiting) != hosts {
					b.Fatal("hosts or jobs are missing")
				}
			}
		})
	}
}

func FuzzClientOutput(f *testing.F) {
	for _, name := range []string{"qstat-f.txt", "pbsnodes.txt", "hooks.txt", "server.txt", "printjob.txt"} {
		f.Add(pbstest.Recorded(f, name))
	}
	f.Fuzz(func(t *testing.T, out string) {
		all := client.ParseRecords(out)
		if _, err := json.Marshal(clusterView(hostsWithKinds(all, "gpu"), all, "gpu")); err != nil {
			t.Error(err)
		}
	})
}

func FuzzConfigurationFiles(f *testing.F) {
	for _, seed := range []string{
		"PBS_EXEC=/opt/pbs\r\n", "resources: \"ncpus, mem\"\n", alarmMark + "$prologalarm 100\n",
		"gpu type=long flag=nh\n", `{"cgroup": {"devices": {"enabled": "vntype in: gpu", "allow": [[]]}}}`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		client.ParseSettings(content)
		parseResourcedef(content)
		mom.ParseCgroups(content).Conflict("gpu", false)
		names, start, end := scheduledResources(content)
		pbstest.Same(t, strings.Join(client.Items(content[start:end]), " "), strings.Join(names, " "))
		if mom.ParseAlarm(withoutAlarm(content)) < 0 {
			t.Error("a number is negative")
		}
	})
}
