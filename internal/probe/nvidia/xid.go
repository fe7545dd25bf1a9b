package nvidia

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

const (
	recordSize  = 8 << 10 // a read into less than one record fails
	recordLimit = 1 << 19 // what a log buffer of 32 MiB holds
)

// xidsByCard holds the latest time of each code, by bus id, so that a flood of one
// application's errors neither grows it nor pushes a hardware error out.
type xidsByCard map[string]map[xidKind]gpu.Xid

// xidKind is a code, and its MIG GPU instance or -1.
type xidKind struct{ code, instance int }

// readXids reads the kernel's log buffer, without waiting. Where it may not, it finds nothing.
func readXids(ctx context.Context) xidsByCard {
	fd, err := unix.Open("/dev/kmsg", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer func() { _ = unix.Close(fd) }()
	var up unix.Timespec // the log's clock, too, stands still during a suspend
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &up)
	return collectXids(ctx, fd, time.Now().Round(0).Add(-time.Duration(up.Nano())))
}

// collectXids takes one record from each read of fd.
func collectXids(ctx context.Context, fd int, boot time.Time) xidsByCard {
	found := xidsByCard{}
	record := make([]byte, recordSize)
	for i := 0; i < recordLimit && ctx.Err() == nil; i++ {
		n, err := unix.Read(fd, record)
		if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.EINTR) {
			continue // EPIPE: the buffer overran us, and reading goes on at its oldest record
		}
		if n <= 0 {
			break
		}
		if busID, xid, ok := parseXid(record[:n], boot); ok {
			if found[busID] == nil {
				found[busID] = map[xidKind]gpu.Xid{}
			}
			found[busID][xidKind{xid.Code, *cmp.Or(xid.Instance, new(-1))}] = xid
		}
	}
	return found
}

// parseXid reads a record such as
//
//	4,1523,86400123456,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=2, GPU has fallen off the bus.
//
// It takes only a message that the kernel wrote and that starts so: users choose their
// processes' names, and those appear inside other messages.
func parseXid(record []byte, boot time.Time) (busID string, xid gpu.Xid, ok bool) {
	header, message, _ := bytes.Cut(record, []byte(";"))
	message, ok = bytes.CutPrefix(message, []byte("NVRM: Xid ("))
	if !ok {
		return "", gpu.Xid{}, false
	}
	fields := strings.Split(string(header)+",,", ",")
	address, rest, _ := strings.Cut(string(message), "): ")
	_, facilityErr := strconv.ParseUint(fields[0], 10, 3) // 0 to 7 are the kernel's priorities
	micros, timeErr := strconv.ParseUint(fields[2], 10, 53)
	code, codeErr := strconv.ParseUint(rest[:strings.IndexAny(rest+",", ", \n")], 10, 16)
	address, instance, _ := strings.Cut(strings.TrimPrefix(address, "PCI:"), " ") // MIG adds " GPU-I:05"
	busID = pci.BusID(address)
	// The driver has recovered from an NVLink error that it calls Nonfatal.
	recovered := code >= 144 && code <= 150 && strings.Contains(rest, " Nonfatal ") && !strings.Contains(rest, " Fatal ")
	if busID == "" || recovered || cmp.Or(facilityErr, timeErr, codeErr) != nil {
		return "", gpu.Xid{}, false
	}
	at := boot.Add(time.Duration(micros) * time.Microsecond)
	return busID, gpu.Xid{Code: int(code), Time: at, Instance: smallNumber(strings.TrimPrefix(instance, "GPU-I:"))}, true
}

// of lists a card's Xids, the oldest first.
func (x xidsByCard) of(busID string) []gpu.Xid {
	return slices.SortedFunc(maps.Values(x[busID]), func(a, b gpu.Xid) int { return cmp.Or(a.Time.Compare(b.Time), a.Code-b.Code) })
}
