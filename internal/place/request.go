// Package place chooses GPUs. It is pure: the same candidates and request give the same answer.
package place

import "github.com/gpulease/gpulease/internal/gpu"

// Policy ranks devices that are equally well linked.
type Policy string

// The policies. The zero value is Packed.
const (
	// Packed keeps well-linked sets, and the larger cards, for later jobs.
	Packed          Policy = ""
	MostMemory      Policy = "memory"
	MostMemoryShare Policy = "share"
	FewestProcesses Policy = "processes"
)

// Request says what a job or command needs.
type Request struct {
	Count int
	// Only, when set, limits the choice to the devices with these labels, UUIDs or bus ids.
	Only []string
	// Granted names, as Only does, the devices that a scheduler has chosen. Others are taken only where those cannot be.
	Granted []string
	// Prefer lists card indices to take when they are free and fit.
	Prefer []int

	MinMemoryMiB     int64   // compared with the advertised size
	MinFreeMemoryMiB int64   // not in use now
	Model            string  // as gpu.Device.IsModel reads it
	MinCapability    float64 // 7.5
	NoDisplay        bool
	Whole            bool // no MIG slice
	// Kinds, when set, limits the choice to these kinds.
	Kinds []gpu.Kind
	// Counters are those against which the scheduler has booked the job. Each must cover its devices.
	Counters []Counter

	// ShareMiB asks for that much of one device's memory, in place of the whole device.
	ShareMiB int64
	// OnlyShared keeps a share to the devices that are set aside for shares.
	OnlyShared bool
	// Others holds the requests of jobs that have reached this host too, and have nothing yet.
	Others []Request

	// Failed holds, by identity, why devices have failed this request's health check.
	Failed map[string]string
	// Kept holds, by identity, for whom devices are kept while they are free.
	Kept map[string]string
	// Wish holds, by identity, -1 for a device to take before others, and 1 for one to take only if no other will do.
	Wish map[string]int
	// Allocation names what the candidates belong to, if that is not the host: "job 12.1".
	Allocation string

	Policy Policy
	// Share takes the least-used leased or busy devices when too few are free.
	// A device in exclusive compute mode is never shared.
	Share bool
}

// HasFilter reports whether the request asks for some kinds of device only.
func (r Request) HasFilter() bool {
	return r.MinMemoryMiB > 0 || r.Model != "" || r.MinCapability > 0 || r.Whole || len(r.Kinds)+len(r.Counters) > 0
}
