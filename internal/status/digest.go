package status

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// A digest is a host's report in pages, each of which a scheduler can carry in a string resource:
//
//	v1/~TIME~ORDER~PROBLEM/0~leased~T10~12.1~alice/1~free/2~busy~~~~used+from+outside
//
// The first entry has the time of the report, and the latest order that the host has dealt with. Each device follows,
// with the fields below. The model and the size are left out where they repeat those before.
// "/~job~user~MIB~SINCE" is a further holder, and "/problem~TEXT" stands for a host that cannot tell.
// "/more~N" ends a page that another should follow, and counts the devices left. Times are seconds in base 36.
// Fields are only ever added at the end, so that hosts and head nodes of different releases understand each other.
const digestVersion = "v1"

const (
	fieldLabel = iota
	fieldState
	fieldModel
	fieldJob
	fieldUser
	fieldReason
	fieldPool // excluded or shared
	fieldShareMiB
	fieldSince
	fieldUsedMiB
	fieldUtilization
	fieldIdleSeconds
	fieldTotalMiB
	fieldFault // resumable or faulty
	fieldCount
)

const (
	excluded, shared  = "x", "s"
	resumable, faulty = "r", "f"
	timeBase          = 36
	// smallestPage keeps below the 1,000 bytes that Grid Engine 8.1.9 allows a load value.
	smallestPage = 950
	largestPage  = 8000
)

// Room is how much of a digest a scheduler can carry.
type Room struct{ Pages, PageBytes int }

// InLoadValues is the room in a number of Grid Engine's load values.
func InLoadValues(count int) Room { return Room{count, smallestPage} }

// InOneResource is the room in a resource of PBS.
func InOneResource() Room { return Room{1, largestPage} }

func writeTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return strconv.FormatInt(t.Unix(), timeBase)
}

func readTime(field string) time.Time {
	seconds, err := strconv.ParseInt(field, timeBase, 36)
	if err != nil {
		return time.Time{}
	}
	return time.Unix(seconds, 0)
}

func writeNumber[T int | int64](n *T) string {
	if n == nil {
		return ""
	}
	return strconv.FormatInt(int64(*n), 10)
}

func readNumber[T int | int64](field string) *T {
	n, err := strconv.ParseInt(field, 10, 32)
	if err != nil {
		return nil
	}
	return new(T(n))
}

// ProblemDigest stands for a host that cannot tell the state of its GPUs.
func ProblemDigest(problem string, now time.Time) string {
	for limit := 400; ; limit /= 2 {
		digest := digestVersion + text.Entry("", writeTime(now)) + text.Entry("problem", text.Cut(problem, limit))
		if len(digest) <= smallestPage {
			return digest
		}
	}
}

// Digest shortens the reasons, then leaves out the last devices, until the report fits.
func (r Report) Digest(room Room, order ledger.OrderResult, now time.Time) (pages []string) {
	head := text.Entry("", writeTime(now), strconv.FormatInt(order.ID, timeBase), text.Cut(order.Problem, 70))
	for _, reasonLimit := range []int{160, 60, 20, 0} {
		var whole bool
		pages, whole = paginate(head, r.entries(reasonLimit), room)
		if whole {
			break
		}
	}
	return pages
}

// entries holds, for each device, its own entry and those of its further holders.
func (r Report) entries(reasonLimit int) (devices [][]string) {
	var previous [fieldCount]string
	for _, g := range r.GPUs {
		f := g.fields(reasonLimit)
		short := f
		for _, i := range []int{fieldModel, fieldTotalMiB} {
			if f[i] == previous[i] {
				short[i] = ""
			}
		}
		entries := []string{text.Entry(short[:]...)}
		for _, other := range g.Holders[min(1, len(g.Holders)):] {
			entries = append(entries, text.Entry("", other.Job, other.User, writeNumber(other.MemoryMiB), writeTime(other.Since)))
		}
		devices, previous = append(devices, entries), f
	}
	return devices
}

func (g GPU) fields(reasonLimit int) [fieldCount]string {
	d, first := gpu.Device{Name: g.Name, MemoryTotalMiB: g.MemoryTotalMiB}, Share{}
	if len(g.Holders) > 0 {
		first = g.Holders[0]
	}
	f := [fieldCount]string{
		fieldLabel: g.Label, fieldState: string(g.State), fieldModel: cmp.Or(d.Model(), "unknown"), fieldJob: g.Job, fieldUser: g.User,
		fieldReason: text.Cut(strings.TrimSuffix(g.remark(), g.advice), reasonLimit), fieldShareMiB: writeNumber(first.MemoryMiB),
		fieldSince: writeTime(g.Since), fieldUsedMiB: writeNumber(g.MemoryUsedMiB), fieldUtilization: writeNumber(g.Utilization),
		fieldIdleSeconds: writeNumber(g.IdleSeconds), fieldTotalMiB: strconv.FormatInt(d.NominalMiB(), 10),
	}
	if g.Excluded {
		f[fieldPool] = excluded
	} else if g.Shared {
		f[fieldPool] = shared
	}
	if g.resumable {
		f[fieldFault] = resumable
	} else if g.Fault {
		f[fieldFault] = faulty
	}
	return f
}

// paginate reports whether every entry has found room.
func paginate(head string, devices [][]string, room Room) (pages []string, whole bool) {
	page := digestVersion + head
	for i, entries := range devices {
		for k, entry := range entries {
			more := text.Entry("more", strconv.Itoa(len(devices)-i-min(k, 1)))
			fits := func() bool { return len(page)+len(entry)+len(more) <= room.PageBytes }
			if !fits() {
				pages, page = append(pages, page+more), digestVersion
			}
			if len(pages) == room.Pages || !fits() {
				return pages, false
			}
			page += entry
		}
	}
	return append(pages, page), true
}

// remark is the reason, unless it only repeats who the holder is.
func (g GPU) remark() string {
	if g.plain {
		return ""
	}
	return g.Reason
}

// ParseDigest reads the pages that a host published. What it cannot read becomes the host's Problem.
func ParseDigest(name string, pages ...string) Host {
	host := Host{Name: name, GPUs: []Brief{}}
	for i, page := range pages {
		entries := strings.Split(page, "/")
		understood := entries[0] == digestVersion && len(page) <= largestPage
		if !understood && i == 0 {
			host.Problem = fmt.Sprintf("its report %q is not understood; install the same gpulease everywhere", text.Cut(page, 20))
		}
		if !understood {
			break
		}
		host.Omitted = 0
		for _, entry := range entries[1:] {
			host.read(entry)
		}
		if !strings.HasPrefix(entries[len(entries)-1], "more~") { // a later page is one of an earlier report
			break
		}
	}
	return host
}

func (h *Host) read(entry string) {
	var f [fieldCount]string
	text.ReadEntry(entry, f[:])
	switch {
	case f[0] == "problem":
		h.Problem = f[1]
	case f[0] == "more":
		h.Omitted, _ = strconv.Atoi(f[1])
	case f[0] == "" && len(h.GPUs) == 0:
		h.Reported, h.LastOrder.Problem = readTime(f[1]), f[3]
		h.LastOrder.ID, _ = strconv.ParseInt(f[2], timeBase, 64)
	case f[0] == "":
		last := &h.GPUs[len(h.GPUs)-1]
		last.Holders = append(last.Holders, BriefHolder{f[1], f[2], readNumber[int64](f[3]), readTime(f[4])})
	default:
		h.GPUs = append(h.GPUs, h.readDevice(f))
	}
}

func (h *Host) readDevice(f [fieldCount]string) Brief {
	var previous Brief
	if len(h.GPUs) > 0 {
		previous = h.GPUs[len(h.GPUs)-1]
	}
	b := Brief{
		Label: f[fieldLabel], State: gpu.State(f[fieldState]), Model: cmp.Or(f[fieldModel], previous.Model),
		Job: f[fieldJob], User: f[fieldUser], Reason: f[fieldReason], Holders: []BriefHolder{},
		Excluded: f[fieldPool] == excluded, Shared: f[fieldPool] == shared, Fault: slices.Contains([]string{resumable, faulty}, f[fieldFault]),
		MemoryTotalMiB: cmp.Or(readNumber[int64](f[fieldTotalMiB]), previous.MemoryTotalMiB),
		MemoryUsedMiB:  readNumber[int64](f[fieldUsedMiB]), Utilization: readNumber[int](f[fieldUtilization]),
		IdleSeconds: readNumber[int64](f[fieldIdleSeconds]),
	}
	if f[fieldTotalMiB] == "0" {
		b.MemoryTotalMiB = nil
	}
	if b.User != "" {
		b.Holders = append(b.Holders, BriefHolder{b.Job, b.User, readNumber[int64](f[fieldShareMiB]), readTime(f[fieldSince])})
	}
	switch f[fieldFault] {
	case resumable:
		b.Reason = join(b.Reason, text.Command("gpulease", "resume", "--host", h.Name, b.Label)+" ends that")
	case faulty:
		b.Reason = join(b.Reason, "gpulease status on "+h.Name+" says what to do")
	}
	return b
}
