package job

import "testing"

func FuzzHostfile(f *testing.F) {
	f.Add("node2 2 all.q@node2 UNDEFINED\nnode3 1 all.q@node3 UNDEFINED\n")
	f.Fuzz(func(t *testing.T, content string) {
		if slots, hosts, err := parseHostfile(content); err == nil && (len(hosts) == 0 || len(slots) == 0) {
			t.Errorf("accepted %q", content)
		}
	})
}
