package nvidia

import (
	"bytes"
	"syscall"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/probe/pci"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

func records() []string {
	return []string{
		"6,1,0,-;Linux version 6.1\n",
		"4,2,9000000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.\n",
		"4,3,10000000,-,caller=T1;NVRM: Xid (PCI:0000:3B:00): 13, Graphics Exception\n SUBSYSTEM=pci\n",
		"4,4,11000000,-;NVRM: Xid (PCI:0000:3b:00): 13, Graphics Exception\n",
		"3,5,12000000,-;NVRM: Xid (0000:03:00): 48\n",
		"4,6,13000000,-;NVRM: Xid (PCI:0000:03:00 GPU-I:05): 94, Contained\n",
		"4,6,13100000,-;NVRM: Xid (PCI:0000:05:00 GPU-I:10 GPU-CI:01): 48, pid=2, name=a, an error of one instance\n",
		"4,6,13200000,-;NVRM: Xid (PCI:0000:05:00 GPU-I:02): 48, pid=3, name=b, and of another\n",
		"4,6,13300000,-;NVRM: Xid (PCI:0000:06:00): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 00\n",
		"4,6,13400000,-;NVRM: Xid (PCI:0000:06:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 00\n",
		"12,7,14000000,-;NVRM: Xid (PCI:0000:04:00): 79, written from user space\n",
		"6,8,15000000,-;a;NVRM: Xid (PCI:0000:04:00): 79, inside another message\n",
	}
}

// A packet socket, like /dev/kmsg, gives one record a read and EAGAIN at the end.
func TestXids(t *testing.T) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_SEQPACKET|syscall.SOCK_NONBLOCK|syscall.SOCK_CLOEXEC, 0)
	probetest.Check(t, err)
	t.Cleanup(func() { _, _ = syscall.Close(fds[0]), syscall.Close(fds[1]) })
	for _, record := range records() {
		_, err := syscall.Write(fds[1], []byte(record))
		probetest.Check(t, err)
	}
	found := collectXids(t.Context(), fds[0], time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC))
	probetest.WantJSON(t, found.of("0000:3b:00.0"), "[{'code':79,'time':'2026-01-01T00:00:09Z'},{'code':13,'time':'2026-01-01T00:00:11Z'}]")
	probetest.WantJSON(t, found.of("0000:03:00.0"), "[{'code':48,'time':'2026-01-01T00:00:12Z'},{'code':94,'time':'2026-01-01T00:00:13Z','gpu_instance':5}]")
	probetest.WantJSON(t, found.of("0000:04:00.0"), "null")
	probetest.WantJSON(t, found.of("0000:05:00.0"), `[{'code':48,'time':'2026-01-01T00:00:13.1Z','gpu_instance':10},
		{'code':48,'time':'2026-01-01T00:00:13.2Z','gpu_instance':2}]`)
	probetest.WantJSON(t, found.of("0000:06:00.0"), "[{'code':149,'time':'2026-01-01T00:00:13.4Z'}]")
}

func FuzzParseXid(f *testing.F) {
	for _, record := range records() {
		f.Add([]byte(record))
	}
	f.Fuzz(func(t *testing.T, record []byte) {
		boot := time.Unix(1e9, 0)
		busID, xid, ok := parseXid(record, boot)
		if ok && (pci.BusID(busID) != busID || xid.Time.Before(boot) || !bytes.Contains(record, []byte(";NVRM: Xid"))) {
			t.Errorf("got %q, %+v", busID, xid)
		}
	})
}
