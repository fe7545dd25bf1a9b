// Package why says why a job waits, and when it starts at the latest. It is pure, and knows no scheduler.
package why

import (
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/status"
)

// Cluster is what a scheduler knows at one time.
type Cluster struct {
	Now   time.Time
	Hosts []Host
	// Running has the jobs that have started, and Waiting the others, in the order in which the scheduler tries them.
	Running []Run
	Waiting []Job
	// Complete is set where Running has every user's jobs. A holder that is not among them has then ended.
	Complete bool
}

// Host is an execution host, with or without GPUs.
type Host struct {
	status.Host
	// Stocks is nil where the kinds are unknown.
	Stocks place.Stocks
	// Unmanaged is set for a host with GPUs that gpulease does not look after.
	Unmanaged bool
}

// Run is a job or task that has started.
type Run struct {
	ID   string // as the hosts' reports name it
	User string
	// Request is what it has on Host, which is its first.
	Host      string
	Request   place.Request
	Since     time.Time
	Limit     time.Duration // 0 for none
	Suspended bool
}

// Job is a job that waits, or those tasks of an array that are in one state.
type Job struct {
	ID, Name, User string
	Submitted      time.Time
	Tasks          int // 0 outside arrays
	// GPUs is the number that the cluster view shows.
	GPUs int
	// Request must be met Parts times, each time on one host. With Apart, no two of those are the same host.
	Request place.Request
	Parts   int
	Apart   bool
	Limit   time.Duration // 0 for none
	// Access is nil if nothing is known to bar the job from a host. Jobs that are alike share one, and are examined once.
	Access *Access

	// Stop is nil for a job that the scheduler tries to start.
	Stop *Stop
	// SentBack is the latest refusal by a host, or nil.
	SentBack *Refusal
	// Remark is what the scheduler itself says.
	Remark Remark
}

// Access has a Bar for each of the cluster's hosts, in their order.
type Access struct{ Bars []Bar }

// Bar is what keeps a job from a host, apart from the GPUs there. The zero value bars nothing.
type Bar struct {
	Kind BarKind
	Text string
}

// BarKind goes from the slightest to the most lasting.
type BarKind int

// The kinds, each with an example of its Text.
const (
	Open      BarKind = iota
	Booked            // the scheduler counts too few GPUs
	Lacking           // "h_vmem"
	OverQuota         // "the rule gpus/1 allows gpu=1, and 1 is in use"
	Closed            // "queue all.q is disabled"
	Forbidden         // "its -q leaves them out"
)

// Stop is why the scheduler does not try a job.
type Stop struct {
	Kind StopKind
	// Text is the error, the jobs that must end first, or the like. It is empty where that is unknown.
	Text  string
	Until time.Time // of a Delay, where it is known
	// Command ends the stop.
	Command string
}

// StopKind says what Stop's Text is.
type StopKind int

// The kinds.
const (
	Failed        StopKind = iota // the error
	Held                          // who has set the hold, or why
	Dependent                     // the jobs
	Delayed                       // nothing
	TaskLimit                     // how many tasks may run at once
	InReservation                 // its name
	Unexamined                    // nothing: there are too many unlike jobs to examine each
)

// Refusal is a host's reason for not starting a job.
type Refusal struct{ Host, Cause string }

// ParseRefusal reads the note that a host leaves on a job: "... not started on HOST[ at TIME]: CAUSE". It is nil for any other text.
func ParseRefusal(note string) *Refusal {
	_, rest, _ := strings.Cut(note, " not started on ")
	where, cause, found := strings.Cut(rest, ": ")
	if !found {
		return nil
	}
	host, _, _ := strings.Cut(where, " ")
	cause, _, _ = strings.Cut(cause, "\n")
	return &Refusal{Host: host, Cause: cause}
}

// Remark is a scheduler's own reason.
type Remark struct {
	Kind RemarkKind
	Text string
}

// RemarkKind says how much a Remark weighs against what the hosts report.
type RemarkKind int

// The kinds.
const (
	Other    RemarkKind = iota // counts only while fitting GPUs are free
	Behind                     // the same, and names the order of jobs as the cause
	Quota                      // counts even while the GPUs are taken
	NotTried                   // the same, for a stopped queue and the like
)

// Answer is why one job waits.
type Answer struct {
	// Short is a few words for a table. Reason is a sentence or two, and Advice says what to change.
	Short, Reason, Advice string
	// LatestStart holds if no other job overtakes this one. It is zero where time limits do not tell.
	LatestStart time.Time
}
