package confine

import (
	"strings"
	"testing"
)

const (
	v2Mount      = "46 36 0:42 / /sys/fs/cgroup rw,relatime shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
	devicesMount = "41 36 0:37 / /cg/devices rw - cgroup cgroup rw,devices\n"
	memoryMount  = "40 36 0:36 / /cg/memory rw - cgroup cgroup rw,memory\n"
	subtreeMount = `41 36 0:37 /docker/a\040b /cg/my\040devices rw - cgroup none rw,freezer,devices` + "\n"
)

func TestLocate(t *testing.T) {
	for _, c := range []struct{ name, cgroups, mounts, want, problem string }{
		{"v2", "0::/system.slice/sge.service\n", v2Mount, "/sys/fs/cgroup/system.slice/sge.service", ""},
		{"v2 root", "0::/\n", v2Mount, "/sys/fs/cgroup", ""},
		{"hybrid", "5:devices:/pbs/1:2\n0::/x\n", v2Mount + devicesMount, "/cg/devices/pbs/1:2", ""},
		{"v1 without devices", "4:memory:/m\n0::/x\n", memoryMount + v2Mount, "/sys/fs/cgroup/x", ""},
		{"mounted subtree", "5:freezer,devices:/docker/a b/job\n", subtreeMount, "/cg/my devices/job", ""},
		{"the mount that shows it", "5:devices:/other\n", devicesMount + subtreeMount, "/cg/devices/other", ""},
		{"beside the subtree", "5:devices:/docker/a bc\n", subtreeMount, "", "outside"},
		{"outside the namespace", "0::/../x\n", v2Mount, "", "outside"},
		{"nothing mounted", "0::/\n", memoryMount, "", "turn [confine] off"},
		{"not listed", "4:memory:/\n", v2Mount, "", "has none"},
	} {
		got, err := locate(c.cgroups, c.mounts)
		if got != c.want || (err == nil) != (c.problem == "") || err != nil && !strings.Contains(err.Error(), c.problem) {
			t.Errorf("%s: got %q, %v; want %q, %q", c.name, got, err, c.want, c.problem)
		}
	}
}

func FuzzLocate(f *testing.F) {
	f.Add("0::/a\n", v2Mount)
	f.Add("5:devices:/docker/a b/../x\n", subtreeMount+devicesMount)
	f.Fuzz(func(t *testing.T, cgroups, mountinfo string) {
		if dir, err := locate(cgroups, mountinfo); err != nil && dir != "" {
			t.Errorf("both %q and %v", dir, err)
		}
	})
}

func FuzzDirectoryName(f *testing.F) {
	f.Add("12[3].server", "12_5b3_5d.server")
	f.Add("../a", "a\nb")
	f.Add(strings.Repeat("é", 300)+"1", strings.Repeat("é", 300)+"2")
	f.Fuzz(func(t *testing.T, a, b string) {
		name := directoryName(a)
		if len(name) > 255 || strings.ContainsAny(name, "/\n\x00") || (Group{"/" + name}).check() != nil {
			t.Errorf("%q became %q", a, name)
		}
		if a != b && name == directoryName(b) {
			t.Errorf("%q and %q share %q", a, b, name)
		}
	})
}

func FuzzNarrow(f *testing.F) {
	f.Add("a *:* rwm\n")
	f.Add("c 195:* rwm\nc *:* m\nb *:* m\nc *:3 r\n")
	f.Fuzz(func(t *testing.T, list string) {
		allow, _ := splitWildcards(list, gpuNodes())
		for _, rule := range allow {
			if rest, ok := strings.CutPrefix(rule, "c 195:"); ok && !strings.HasPrefix(rest, "254 ") && !strings.HasPrefix(rest, "255 ") {
				t.Errorf("%q allows a GPU", rule)
			}
		}
	})
}
