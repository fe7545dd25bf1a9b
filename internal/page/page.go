// Package page writes the status of a host or a cluster as one HTML file that loads nothing from elsewhere.
//
// The file has its data as a block of JSON. Its script puts that into the document as text, never as markup.
package page

import (
	"cmp"
	"path"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

// Page is all that the file shows. Its times are Unix seconds, where 0 means unknown.
type Page struct {
	about
	hosts        []host
	waiting      []waiter
	reservations []status.Reservation
	use          []userUse
}

type about struct {
	Title string `json:"title"`
	Made  int64  `json:"made"`
	// Days has the dates to which each user's hours belong.
	Days []string `json:"days,omitempty"`
	// RecordsMissing is set if some usage records, or all, could not be read.
	RecordsMissing bool `json:"records_missing,omitempty"`
}

type host struct {
	Name     string   `json:"host"`
	Problem  string   `json:"problem,omitempty"`
	Reported int64    `json:"reported,omitempty"`
	Omitted  int      `json:"omitted,omitempty"`
	GPUs     []device `json:"gpus"`
}

// device is a GPU or a MIG slice. A figure is nil when it is unknown.
type device struct {
	Label       string    `json:"label"`
	Model       string    `json:"model"`
	State       gpu.State `json:"state"`
	Reason      string    `json:"reason,omitempty"`
	Fault       bool      `json:"fault,omitempty"`
	Excluded    bool      `json:"excluded,omitempty"`
	Shared      bool      `json:"shared,omitempty"`
	TotalMiB    *int64    `json:"total_mib,omitempty"`
	UsedMiB     *int64    `json:"used_mib,omitempty"`
	Load        *int      `json:"load,omitempty"`
	IdleSeconds *int64    `json:"idle,omitempty"`
	Holders     []holder  `json:"holders,omitempty"`
}

type holder struct {
	User     string `json:"user,omitempty"`
	Job      string `json:"job,omitempty"`
	PID      int    `json:"pid,omitempty"`
	Name     string `json:"name,omitempty"`
	Note     string `json:"note,omitempty"`
	Since    int64  `json:"since,omitempty"`
	Until    int64  `json:"until,omitempty"`
	ShareMiB *int64 `json:"share_mib,omitempty"`
}

type waiter struct {
	holder
	Count       int    `json:"gpus"`
	Reason      string `json:"reason,omitempty"`
	LatestStart int64  `json:"latest_start,omitempty"`
}

// ForCluster describes every host that a scheduler knows.
func ForCluster(c status.Cluster, now time.Time) *Page {
	p := &Page{about: about{Title: "GPUs of the cluster", Made: now.Unix()}, waiting: newWaiters(c.Waiting)}
	for _, h := range c.Hosts {
		row := host{Name: h.Name, Problem: h.Problem, Reported: unix(h.Reported), Omitted: h.Omitted, GPUs: []device{}}
		for _, g := range h.GPUs {
			d := device{
				Label: g.Label, Model: g.Model, State: g.State, Reason: g.Reason, Fault: g.Fault, Excluded: g.Excluded, Shared: g.Shared,
				TotalMiB: g.MemoryTotalMiB, UsedMiB: g.MemoryUsedMiB, Load: g.Utilization, IdleSeconds: g.IdleSeconds,
			}
			if h.Problem != "" && d.State == gpu.Free { // no job can get it
				d.State = gpu.Unavailable
			}
			for _, b := range g.Holders {
				d.Holders = append(d.Holders, holder{User: b.User, Job: b.Job, Since: unix(b.Since), ShareMiB: b.MemoryMiB})
			}
			row.GPUs = append(row.GPUs, d)
		}
		p.hosts = append(p.hosts, row)
	}
	return p
}

// ForHost describes one host.
func ForHost(r status.Report, now time.Time) *Page {
	row := host{Name: r.Host, GPUs: []device{}}
	for _, g := range r.GPUs {
		card := gpu.Device{Name: g.Name, MemoryTotalMiB: g.MemoryTotalMiB}
		d := device{
			Label: g.Label, Model: cmp.Or(card.Model(), "unknown"), State: g.State, Fault: g.Fault, Excluded: g.Excluded, Shared: g.Shared,
			UsedMiB: g.MemoryUsedMiB, Load: g.Utilization, IdleSeconds: g.IdleSeconds,
		}
		if size := card.NominalMiB(); size > 0 {
			d.TotalMiB = &size
		}
		if !onlyNamesHolder(g) {
			d.Reason = g.Reason
		}
		for _, s := range g.Holders {
			h := newHolder(s.Holder)
			h.ShareMiB = s.MemoryMiB
			d.Holders = append(d.Holders, h)
		}
		row.GPUs = append(row.GPUs, d)
	}
	return &Page{
		about: about{Title: "GPUs of " + r.Host, Made: now.Unix()},
		hosts: []host{row}, waiting: newWaiters(r.Waiters), reservations: r.Reservations,
	}
}

// onlyNamesHolder reports whether a GPU's reason says no more than who has it.
func onlyNamesHolder(g status.GPU) bool {
	return g.State == gpu.Leased && len(g.Holders) > 0 && g.Holders[0].MemoryMiB == nil && !g.Fault && !g.Excluded && !g.Ended && !g.Suspended
}

func newWaiters(all []status.Waiter) (waiters []waiter) {
	for _, w := range all {
		waiters = append(waiters, waiter{newHolder(w.Holder), w.Count, w.Reason, unix(w.LatestStart)})
	}
	return waiters
}

func newHolder(h status.Holder) holder {
	name := h.JobName
	// A command's arguments may hold secrets, and the page leaves the host.
	// A bracket begins a remark in place of a command, since a command would have it in quotes.
	if h.PID != 0 && name != "" && name[0] != '(' {
		program, _, _ := strings.Cut(name, " ")
		name = path.Base(program)
	}
	return holder{User: h.User, Job: h.Job, PID: h.PID, Name: name, Note: h.Note, Since: unix(h.Since), Until: unix(h.Until)}
}

func unix(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.Unix()
}
