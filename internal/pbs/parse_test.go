package pbs

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/files"
)

func recorded(t testing.TB, name string) string {
	data, err := os.ReadFile("../../integration/pbs/testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func spread() booking {
	return booking{
		"(node1[gpu]:ncpus=1:gpu=1)+(node1[gpu]:ncpus=1:gpu=1)+(node1[cpu]:ncpus=6+node1[gpu]:gpu=1)+(node2:ncpus=1:gpu=2)",
		"node1.lab:15002/0+node1.lab:15002/1+node1.lab:15002/2*0+Node2.lab:15002/0",
		`2:gpu=1:gpu_mem=1gb+ncpus=6:gpu=1:gpu_mem=20g:note="a+b:c"+1:gpu=2:gpu_type=A100*:gpu_cc=8`,
	}
}

func TestShare(t *testing.T) {
	for _, c := range []struct {
		booking
		names     []string
		want      place.Request
		elsewhere int
		err       string
	}{
		{booking: spread(), want: place.Request{Count: 3, MinMemoryMiB: 20480}, elsewhere: 2},
		{booking: spread(), names: []string{"node2"}, want: place.Request{Count: 2, Model: "A100*", MinCapability: 8}, elsewhere: 3},
		{booking: spread(), names: []string{"node3"}, err: "not among its hosts"},
		{booking: booking{"(a:ngpus=2:biggpu=1)", "a/0", ""}},
		{booking: booking{"(a:gpu=-1)+(a:GPU=1)", "a/0+a/1", ""}, want: place.Request{Count: 1}},
		{booking: booking{"(a:gpu=99999999999999999999)", "a/0", ""}, want: place.Request{Count: countLimit}},
		{booking: booking{"(a:gpu=0.5)", "a/0", ""}, err: "type=long"},
		{booking: booking{"(a:gpu=1)+(a:gpu=1)", "a/0+a/1", "1:gpu_type=T4+1:gpu_type=A*"}, err: "place=scatter"},
		{booking: booking{"(a:gpu=1)+(b:gpu=1)", "a/0", ""}, err: "does not match"},
	} {
		got, elsewhere, err := c.share("gpu", c.names)
		if (err == nil) != (c.err == "") || !strings.Contains(fmt.Sprint(err), c.err) {
			t.Errorf("%v: the error is %v, want %q", c.booking, err, c.err)
		} else if err == nil {
			same(t, got, c.want)
			same(t, elsewhere, c.elsewhere)
		}
	}
}

func TestParseSize(t *testing.T) {
	for value, want := range map[string]int64{"20gb": 20480, "20G": 20480, "31457280kb": 30720, "1": 1, "0b": 0, "1mw": 8, "1tb": 1 << 20} {
		got, err := parseSize(value)
		same(t, got, want)
		same(t, err, nil)
	}
	if _, err := parseSize("gb"); err == nil {
		t.Error("a unit alone is accepted")
	}
}

func TestSettingsFillVnodes(t *testing.T) {
	vnodes := parseVnodes("$configversion 2\r\nn[0]: resources_available.gpu = 1\nn[1]: resources_available.gpu = 2\r\n"+
		"#n[2]: resources_available.gpu = 2\nn: resources_available.gpu = 0\nn[0]: resources_available.gpu=2\n", "gpu")
	counts := slices.DeleteFunc(offer{Usable: 3}.settings("gpu", "n", vnodes), func(s setting) bool { return s.resource != "gpu" })
	same(t, counts, []setting{{"n[1]", "gpu", "long", "2"}, {"n[0]", "gpu", "long", "1"}})
}

func TestEveryModelNameFindsItsCard(t *testing.T) {
	for _, name := range []string{"NVIDIA A100-SXM4-40GB", "NVIDIA GeForce RTX 3090", "NVIDIA TITAN X (Pascal)"} {
		card := gpu.Device{Name: name}
		for _, published := range modelNames([]string{card.Model()}) {
			if !card.IsModel(published) {
				t.Errorf("%s does not match %s", published, name)
			}
		}
	}
	same(t, modelNames([]string{"RTX_3090"}), []string{"RTX*", "RTX_3090", "RTX_3090*"})
}

func TestCgroupsConflicts(t *testing.T) {
	const (
		off    = `{"cgroup": {"devices": {"enabled": false}}}`
		wide   = `{"cgroup": {"devices": {"enabled": true, "allow": ["b *:* rwm", "c *:* rwm"]}}}`
		narrow = `{"cgroup": {"devices": {"enabled": true, "allow": ["c 1:* rwm", ["nvidiactl", "rwm", "*"]]}}}`
	)
	for _, c := range []struct {
		config       string
		resource     resources
		split, works bool
	}{
		{narrow, "ngpus", false, true}, {narrow, "ngpus", true, false}, {narrow, "gpu", false, false},
		{wide, "gpu", true, true}, {off, "ngpus", false, false}, {off, "gpu", false, true},
	} {
		if problem, fix := parseCgroups(c.config).conflict(c.resource, c.split); (problem == "") != c.works || (fix == "") != c.works {
			t.Errorf("%+v: %q, %q", c, problem, fix)
		}
	}
}

func TestAttributesCannotBeImitated(t *testing.T) {
	out := recorded(t, "printjob.txt")
	values, err := parseAttributes(out, "")
	same(t, err, nil)
	same(t, values["exec_vnode"], "(node1:gpu=2:ncpus=1)")
	_, err = parseAttributes(strings.Replace(out, "PBS_O_QUEUE=", "A=\nexec_vnode = (node1:gpu=4)\n,PBS_O_QUEUE=", 1), "")
	same(t, errors.Is(err, errRequest), true)
}

func TestTorqueRequest(t *testing.T) {
	for limits, want := range map[string]int{"neednodes=1:ppn=2:gpus=2:shared,nodes=1": 2, "gpu=3,walltime=01:00:00": 3, "nodes=n1+n2:gpus=1": 0, "": 0} {
		got, err := torqueRequest(limits, "", "gpu", "n1")
		same(t, err, nil)
		same(t, got.Count, want)
	}
}

func TestCopyOptions(t *testing.T) {
	job := parseRecords(recorded(t, "qstat-f.txt")).find("5.master")
	same(t, strings.Join(copyOptions(job, "submit", ""), " "), "-f -C  -q submit -N waiting -j n -k n -m a -p 0 -P _pbs_project_default "+
		"-o master:/home/alice/ -e master:/home/alice/ -l place=pack -l select=1:gpu=9:ncpus=1")
}

func TestWrapScript(t *testing.T) {
	cmd := exec.Command("/bin/sh")
	script := wrapScript("a.sh", "#!/bin/sh\r\n#PBS -l mem=1gb\r\necho \"it's $1\"\r\n#PBS -q late\r\n", []string{"env"}, []string{"$x y"})
	cmd.Stdin, cmd.Env = strings.NewReader(script), []string{"TMPDIR=" + t.TempDir()}
	out, err := cmd.CombinedOutput()
	same(t, err, nil)
	same(t, string(out), "it's $x y\n")
	same(t, strings.HasPrefix(script, "#!/bin/sh\n#PBS -l mem=1gb\n#PBS -N a.sh\nscript="), true)

	options, command := splitQsub([]string{"-V", "-l", "mem=1gb", "-Ntrain", "-hq", "long", "a.sh", "-x"})
	same(t, len(options), 6)
	same(t, command, []string{"a.sh", "-x"})
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { clear(p); return len(p), nil }

func TestEndlessEventIsRefused(t *testing.T) {
	_, err := readEvent(zeros{})
	same(t, errors.Is(err, files.ErrTooLarge), true)
}

func TestStoredFormats(t *testing.T) {
	conf := Conf{Home: t.TempDir()}
	h := home(conf.Home)
	for path, content := range map[string]string{
		h.own("notes.json"): `{"version":1,"time":"2026-01-02T03:04:05Z","config":"","problem":"none"}`,
		conf.madeFile():     `{"version":1,"resources":["gpu"],"scheduled":["gpu"],"operators":["root@n1"],"queues":["gpuq"],"default_queue":"workq","cycle":"600"}`,
	} {
		same(t, errors.Join(os.MkdirAll(path[:strings.LastIndex(path, "/")], 0o755), os.WriteFile(path, []byte(content), 0o644)), nil)
	}
	same(t, h.readNotes(), notes{1, time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), new(""), "none"})
	m, err := conf.readMade()
	same(t, err, nil)
	same(t, m, made{1, []string{"gpu"}, []string{"gpu"}, []string{"root@n1"}, []string{"gpuq"}, new("workq"), "600"})
}

func TestHostsOf(t *testing.T) {
	hosts := hostsOf(parseRecords(`a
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
	same(t, hosts, []status.Host{
		{Name: "a", Problem: "PBS has it as offline", GPUs: []status.Brief{{Label: "0", State: gpu.Free, Model: "T4"}}},
		{Name: "silent", Problem: "it has never reported its GPUs; run gpulease doctor there", GPUs: []status.Brief{}},
	})
}

// BenchmarkCluster reads and prints one recorded host many times over, with a waiting job for each.
func BenchmarkCluster(b *testing.B) {
	vnode, _, _ := strings.Cut(recorded(b, "pbsnodes.txt"), "\n\n")
	for _, hosts := range []int{100, 1000} {
		var vnodes strings.Builder
		for i := range hosts {
			vnodes.WriteString(strings.ReplaceAll(vnode, "node1", fmt.Sprint("node", i)) + "\n\n")
		}
		jobs := strings.Repeat(recorded(b, "qstat-f.txt"), hosts)
		b.Run(fmt.Sprint(hosts, " hosts"), func(b *testing.B) {
			for b.Loop() {
				c := status.Cluster{Hosts: hostsOf(parseRecords(vnodes.String()), "gpu"), Waiting: waitersOf(parseRecords(jobs), "gpu")}
				if c.Print(io.Discard, time.Now(), false); len(c.Hosts) != hosts || len(c.Waiting) != hosts {
					b.Fatal("hosts or jobs are missing")
				}
			}
		})
	}
}

func FuzzShare(f *testing.F) {
	f.Add(spread().vnodes, spread().hosts, spread().chunks)
	f.Add("(a:gpu=1)", "a/0", "99999999999:gpu_mem=1pw:gpu_cc=inf")
	f.Fuzz(func(t *testing.T, vnodes, hosts, chunks string) {
		r, _, err := booking{vnodes, hosts, chunks}.share("gpu", nil)
		if err == nil && (r.Count < 0 || r.Count > countLimit || r.MinMemoryMiB < 0) {
			t.Errorf("the request is %+v", r)
		}
		same(t, strings.Join(split(chunks, '+'), "+"), chunks)
	})
}

func FuzzClientOutput(f *testing.F) {
	for _, name := range []string{"qstat-f.txt", "pbsnodes.txt", "hooks.txt", "server.txt", "printjob.txt"} {
		f.Add(recorded(f, name))
	}
	f.Fuzz(func(t *testing.T, out string) {
		all := parseRecords(out)
		if _, err := json.Marshal(status.Cluster{Hosts: hostsOf(all, "gpu"), Waiting: waitersOf(all, "gpu")}); err != nil {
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
		parseSettings(content)
		parseResourcedef(content)
		parseCgroups(content).conflict("gpu", false)
		names, start, end := scheduledResources(content)
		same(t, strings.Join(items(content[start:end]), " "), strings.Join(names, " "))
		if parseAlarm(withoutAlarm(content)) < 0 {
			t.Error("a number is negative")
		}
	})
}

func FuzzEvent(f *testing.F) {
	f.Add("format=1\x00event=begin\x00id=1[2].server\x00run_count=1\x00Job_Name=a\nreject\tx\x00")
	f.Fuzz(func(t *testing.T, question string) {
		e, err := readEvent(strings.NewReader(question))
		if err == nil && e["event"] != "periodic" && strings.Contains(e["id"]+e.run(), "/") {
			t.Errorf("%q leaves its directory", e["id"])
		}
		var a answer
		a.add("reject", question)
		same(t, strings.Count(a.String(), "\n")+strings.Count(a.String(), "\t"), 2)
	})
}

func FuzzSubmit(f *testing.F) {
	f.Add("-l mem=1gb -V a.sh x", "#!/bin/sh\n#PBS -N x\ntrue\n")
	f.Fuzz(func(t *testing.T, line, script string) {
		options, command := splitQsub(strings.Fields(line))
		same(t, len(options)+len(command), len(strings.Fields(line)))
		wrapScript(line, script, options, command)
	})
}

func FuzzJobRecord(f *testing.F) {
	f.Add(recorded(f, "qstat-f.txt"))
	f.Fuzz(func(t *testing.T, out string) {
		for _, r := range parseRecords(out) {
			same(t, copyOptions(r, "", "")[0], "-f")
			submitEnviron(parseVariables(r.values["Variable_List"]), strings.Fields(out))
		}
		xmlTexts(out)
	})
}

func FuzzScriptInput(f *testing.F) {
	for _, seed := range []string{recorded(f, "printjob.txt"), "n-gpu0\n", "nodes=1:gpus=2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, out string) {
		if values, _ := parseAttributes(out, ""); !strings.Contains(out, values["exec_vnode"]) {
			t.Error("an attribute comes from nowhere")
		}
		if request, _ := torqueRequest(out, out, "gpu", "n"); request.Count < 0 {
			t.Error("the count is negative")
		}
	})
}

func FuzzVnodes(f *testing.F) {
	f.Add("n[gpu]: resources_available.gpu = 4\n")
	f.Fuzz(func(t *testing.T, content string) {
		vnodes := parseVnodes(content, "gpu")
		same(t, len(offer{Usable: 4}.settings("gpu", "n", vnodes)), 1+4*len(vnodes))
	})
}
