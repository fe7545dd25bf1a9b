// Package status describes a host or a cluster, for people and as JSON.
package status

import (
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/node"
)

// Report is one host. Its JSON is what `gpulease status --json` prints; null means unknown.
type Report struct {
	Host    string   `json:"host"`
	GPUs    []GPU    `json:"gpus"`
	Waiters []Waiter `json:"waiters"`
}

// GPU is one device of a report.
type GPU struct {
	Index          int       `json:"index"`
	Label          string    `json:"label"` // the index, or "1:0" for a MIG slice
	UUID           string    `json:"uuid"`  // the bus id where there is none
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
	// Ended is set while something that an ended job left behind keeps the device.
	Ended bool `json:"ended"`
	Holder
}

// Holder is whoever has a device, or waits for one.
type Holder struct {
	Job     string    `json:"job"`
	JobName string    `json:"job_name"` // a job's name, or qwrap's command
	User    string    `json:"user"`
	PID     int       `json:"pid,omitempty"` // of a qwrap command
	Since   time.Time `json:"since,omitzero"`
}

// Waiter is a qwrap command or a job that waits for GPUs.
type Waiter struct {
	Holder
	Count int `json:"gpus"`
}

// New describes a view. claimant says who holds the gate of a device; it may be nil.
func New(host string, view node.View, claimant func(id string) Holder) Report {
	report := Report{Host: host, GPUs: []GPU{}, Waiters: []Waiter{}}
	for _, g := range view {
		row := GPU{
			Index: g.Index, Label: g.Label(), UUID: g.ID(), Name: g.Name,
			MemoryTotalMiB: g.MemoryTotalMiB, MemoryUsedMiB: g.MemoryUsedMiB, Utilization: g.Utilization,
			State: g.State, Reason: g.Reason, Fault: g.Fault != "" && !g.Excluded, Excluded: g.Excluded,
		}
		if g.Processes != nil {
			row.Processes = new(len(g.Computing()))
		}
		if l := g.Lease; l != nil {
			row.Holder, row.Ended = Holder{Job: l.Job, JobName: l.Name, User: l.User, Since: l.Started}, !g.Booked
		} else if g.Gated && claimant != nil {
			row.Holder = claimant(g.ID())
		}
		report.GPUs = append(report.GPUs, row)
	}
	return report
}
