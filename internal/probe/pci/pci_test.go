package pci

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

func TestBusID(t *testing.T) {
	for in, want := range map[string]string{
		"00000000:3B:00.0": "0000:3b:00.0", "3b:00.1": "0000:3b:00.1", " 0000:3b:00\n": "0000:3b:00.0", "00010000:01:00.0": "10000:01:00.0",
		"": "", "N/A": "", "0:0:0:0.0": "", "0000:100:00.0": "", "0000:03:00.0+": "",
	} {
		if got := BusID(in); got != want {
			t.Errorf("BusID(%q) = %q, want %q", in, got, want)
		}
	}
}

func TestSysfs(t *testing.T) {
	root := t.TempDir()
	devices := filepath.Join(root, "bus")
	add := func(path string, attributes map[string]string) {
		err := errors.Join(os.MkdirAll(filepath.Join(root, path), 0o755), os.MkdirAll(devices, 0o755),
			os.Symlink("../"+path, filepath.Join(devices, filepath.Base(path))))
		for name, value := range attributes {
			err = errors.Join(err, os.WriteFile(filepath.Join(root, path, name), []byte(value+"\n"), 0o644))
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	add("devices/pci0000:00/0000:00:06.0", map[string]string{"numa_node": "-1", "vendor": "0x10de", "class": "0x040300"})
	if len(NVIDIACards(devices)) > 0 {
		t.Error("an audio device counts as a card")
	}
	add("devices/pci0000:80/0000:80:01.0/0000:81:00.0/0000:82:00.0",
		map[string]string{"numa_node": "1", "local_cpulist": "8-15", "vendor": "0x10de", "class": "0x030200"})
	if len(NVIDIACards(devices)) != 1 {
		t.Error("the card was not found")
	}
	for id, want := range map[string]Place{
		"0000:82:00.0": {Bridges: []string{"pci0000:80", "0000:80:01.0", "0000:81:00.0"}, NUMANode: new(1), CPUs: "8-15"},
		"0000:00:06.0": {Bridges: []string{"pci0000:00"}},
		"0000:99:00.0": {},
	} {
		if got := Locate(devices, id); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, want %+v", id, got, want)
		}
	}
}

func FuzzBusID(f *testing.F) {
	f.Add("00000000:3B:00.0")
	f.Add("3b:00")
	f.Fuzz(func(t *testing.T, s string) {
		if id := BusID(s); BusID(id) != id {
			t.Errorf("%q became %q, then %q", s, id, BusID(id))
		}
	})
}
