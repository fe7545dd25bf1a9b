// Package status describes a host or a cluster, for people and as JSON.
package status

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
)

// Report is one host. Its JSON is what `gpulease status --json` prints; null means unknown.
type Report struct {
	Host    string   `json:"host"`
	GPUs    []GPU    `json:"gpus"`
	Waiters []Waiter `json:"waiters"`
	// Reservations has those in force and those to come.
	Reservations []Reservation `json:"reservations"`
}

// Reservation keeps GPUs for a user, or for a group, whose name then begins with @.
type Reservation struct {
	ID    string    `json:"id"`
	GPUs  []string  `json:"gpus"`
	For   string    `json:"for"`
	From  time.Time `json:"from"`
	Until time.Time `json:"until"`
	Note  string    `json:"note"`
}

// NewReservations describes those of a host with these units.
func NewReservations(all []ledger.Reservation, units []gpu.Device) []Reservation {
	described := []Reservation{}
	for _, r := range all {
		covered := slices.DeleteFunc(slices.Clone(units), func(d gpu.Device) bool { return !r.Covers(d, units) })
		described = append(described, Reservation{r.ID, gpu.Labels(covered), r.For, r.From, r.Until, r.Note})
	}
	return described
}

// GPU is one device of a report.
type GPU struct {
	Index          int       `json:"index"`
	Label          string    `json:"label"` // the index, or "1:0" for a MIG slice
	UUID           string    `json:"uuid"`  // the bus id where there is none
	BusID          string    `json:"bus_id"`
	Vendor         string    `json:"vendor"`
	Name           string    `json:"name"`
	MemoryTotalMiB *int64    `json:"memory_total_mib"`
	MemoryUsedMiB  *int64    `json:"memory_used_mib"`
	Utilization    *int      `json:"utilization_percent"`
	Processes      *int      `json:"process_count"`
	State          gpu.State `json:"state"`
	Reason         string    `json:"reason"`
	// Fault is set for a device that is out of service, even while a job still holds it.
	Fault    bool `json:"fault"`
	Excluded bool `json:"excluded"`
	// Shared is set for a device that is set aside for shares.
	Shared bool `json:"shared"`
	// Ended is set while something that an ended job left behind keeps the device.
	Ended     bool `json:"ended"`
	Suspended bool `json:"suspended"`
	// IdleSeconds is how long a held device has done nothing.
	IdleSeconds *int64 `json:"idle_seconds"`
	// Holder is the first of Holders.
	Holder
	Holders []Share `json:"holders"`
	// plain is set where the reason only says who the holder is.
	plain bool
	// advice is the end of the reason, which works only on this host. resumable is set if that is to resume the device.
	advice    string
	resumable bool
}

// Holder is whoever has a device, or waits for one.
type Holder struct {
	Job     string    `json:"job"`
	JobName string    `json:"job_name"` // a job's name, or qwrap's command
	User    string    `json:"user"`
	PID     int       `json:"pid,omitempty"` // of a qwrap command
	Since   time.Time `json:"since,omitzero"`
	Note    string    `json:"note,omitempty"`
	// Until is when a command with a time limit, or a reservation, ends.
	Until time.Time `json:"until,omitzero"`

	UID  int `json:"-"` // of a qwrap command
	idle map[string]time.Duration
}

// Share is one holder's part of a device.
type Share struct {
	Holder
	MemoryMiB *int64 `json:"memory_mib"` // nil for the whole device
	// UsedMiB is what the processes of a share use, where that is known.
	UsedMiB   *int64 `json:"used_mib"`
	OverShare bool   `json:"over_share"`
	gate      string
}

// Waiter is a qwrap command or a job that waits for GPUs.
type Waiter struct {
	Holder
	Count int `json:"gpus"`
	// Reason says in a few words why a job waits.
	Reason string `json:"reason,omitempty"`
	// LatestStart is known where all that come first have time limits.
	LatestStart time.Time `json:"latest_start,omitzero"`
	gate        string
}

// New describes a view. claimant says who holds a gate.
func New(host string, view node.View, claimant func(gate string) Holder) Report {
	report := Report{Host: host, GPUs: []GPU{}, Waiters: []Waiter{}, Reservations: []Reservation{}}
	for _, u := range view {
		row := GPU{
			Index: u.Index, Label: u.Label(), UUID: cmp.Or(u.UUID, u.ID()), BusID: u.BusID, Vendor: u.VendorName(), Name: u.Name,
			Holders:        []Share{},
			MemoryTotalMiB: u.MemoryTotalMiB, MemoryUsedMiB: u.MemoryUsedMiB, Utilization: u.Utilization,
			State: u.State, Reason: u.Reason, Fault: u.Fault != "" && !u.Excluded, Excluded: u.Excluded, Shared: u.Shared,
		}
		row.advice, row.resumable = u.Advice, u.Resumable
		if u.Processes != nil {
			row.Processes = new(len(u.Computing()))
		}
		row.plain = u.State == gpu.Leased && u.Fault == "" && len(u.Shares()) == 0
		if u.Shared && u.State == gpu.Free {
			row.Reason = "set aside for shares"
		}
		for _, h := range u.Holders {
			share := Share{UsedMiB: h.UsedMiB, OverShare: h.OverShare(), gate: h.Gate}
			if h.Share.MiB > 0 {
				share.MemoryMiB = &h.Share.MiB
				if !slices.ContainsFunc(u.Shares(), func(first node.Holder) bool { return first.Gate == h.Gate }) {
					continue // a qwrap inside a share that is listed
				}
			}
			if l := h.Lease; l != nil {
				share.Holder = Holder{Job: l.Job, JobName: l.Name, User: l.User, Since: l.Started, idle: l.IdleTimes()}
				row.Holders = append(row.Holders, share)
				row.Ended, row.Suspended = row.Ended || h.Over && !h.Booked, row.Suspended || l.State == ledger.Suspended
				row.plain = row.plain && h.Booked && !h.Over && !row.Suspended
			} else if h.Kind == node.Command {
				share.Holder = claimant(h.Gate)
				row.Holders = append(row.Holders, share)
			} else if h.Kind == node.Reserved && len(row.Holders) == 0 {
				r := u.Reservation
				share.Holder = Holder{User: r.For, JobName: "(reservation " + r.ID + ")", Since: r.From, Until: r.Until, Note: r.Note}
				row.Holders, row.plain = append(row.Holders, share), false
			}
			if idle, known := share.idle[u.ID()]; known && (row.IdleSeconds == nil || int64(idle.Seconds()) < *row.IdleSeconds) {
				row.IdleSeconds = new(int64(idle.Seconds()))
			}
		}
		if len(row.Holders) > 0 {
			row.Holder = row.Holders[0].Holder
		}
		report.GPUs = append(report.GPUs, row)
	}
	return report
}

// Claimant says who held a gate when the report was made.
func (r Report) Claimant(gate string) Holder {
	for _, g := range r.GPUs {
		if i := slices.IndexFunc(g.Holders, func(s Share) bool { return s.gate == gate }); i >= 0 {
			return g.Holders[i].Holder
		}
	}
	return Holder{}
}
