package ledger

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Witness names what shows a job to be alive. Any one part is enough.
type Witness struct {
	Process proc.ID `json:"process,omitzero"`
	File    string  `json:"file,omitempty"`
	// Until covers the time before the scheduler has created File.
	Until time.Time `json:"until,omitzero"`
}

// Alive reports whether the job may still run. In doubt it does.
func (w Witness) Alive(now time.Time) bool {
	if now.Before(w.Until) || w.Process.PID > 0 && w.Process.Alive() {
		return true
	}
	if w.File == "" {
		return false
	}
	_, err := os.Stat(w.File)
	return !errors.Is(err, fs.ErrNotExist)
}

// Marks is how a job's processes are known after their parents have died.
type Marks struct {
	Groups   []int `json:"groups,omitempty"` // supplementary groups that only this job carries
	Sessions []int `json:"sessions,omitempty"`
	// Since is when the job began, in the ticks of proc.ID. Older processes are not its own.
	Since uint64 `json:"since,omitempty"`
}

// markLimit bounds a job that starts tasks without end. The newest are kept.
const markLimit = 256

// Add takes in the marks of a further task.
func (t *Marks) Add(task Marks) {
	merge := func(have, more []int) []int {
		for _, n := range more {
			if !slices.Contains(have, n) {
				have = append(have, n)
			}
		}
		return have[max(0, len(have)-markLimit):]
	}
	t.Groups, t.Sessions = merge(t.Groups, task.Groups), merge(t.Sessions, task.Sessions)
	if t.Since == 0 || task.Since != 0 && task.Since < t.Since {
		t.Since = task.Since
	}
}

// Owns reports whether a process belongs to the job. Groups and session ids are used again
// by later jobs, so the key in the process's environment decides whenever there is one.
func (l Lease) Owns(p proc.Process) bool {
	if p.Start < l.Marks.Since {
		return false
	}
	uid, groups, err := proc.Credentials(p.PID)
	if err != nil || uid != l.UID {
		return false
	}
	if !p.Blocked { // or reading its memory could block too, at every sweep
		if key, found := proc.Lookup(proc.Environ(p.PID), KeyVariable); found {
			return key == l.Key()
		}
	}
	return slices.Contains(l.Marks.Sessions, p.Session) ||
		slices.ContainsFunc(groups, func(g int) bool { return slices.Contains(l.Marks.Groups, g) })
}

// Survivors lists the job's processes, apart from the caller and those above it.
func (l Lease) Survivors() []proc.Process {
	own := proc.Ancestors(os.Getpid())
	return slices.DeleteFunc(proc.All(), func(p proc.Process) bool {
		return slices.ContainsFunc(own, func(a proc.Process) bool { return a.ID == p.ID }) || !l.Owns(p)
	})
}

// Above returns the lease of the job that a process runs in, or nil: the one whose witness
// is among its ancestors, or whose session one of them is in.
func (l *Ledger) Above(pid int, now time.Time) *Lease {
	for _, p := range proc.Ancestors(pid) {
		for i, lease := range l.Leases {
			inSession := slices.Contains(lease.Marks.Sessions, p.Session) && p.Start >= lease.Marks.Since
			if (lease.Witness.Process == p.ID || inSession) && !lease.Over(now) {
				return &l.Leases[i]
			}
		}
	}
	return nil
}
