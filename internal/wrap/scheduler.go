// Package wrap holds qwrap's flows: it claims GPUs without root, waits for them in line,
// and runs a command on them. It knows a scheduler only through Scheduler.
package wrap

import (
	"context"
	"errors"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/place"
)

// Scheduler is what qwrap asks of a batch system. Making one must cost nothing, since
// qwrap makes them all on every start. Each method that calls a server has its own deadline.
// One that the system cannot serve returns errors.ErrUnsupported, and qwrap does without.
type Scheduler interface {
	// Job returns the job that this process runs in, from the environment and local files.
	Job() (job Job, inside bool)
	// Details asks the server about that job.
	Details(ctx context.Context) (Details, error)
	// Neighbours lists the other jobs that run on a host. It is called outside jobs too,
	// and returns nothing, at once, where the environment shows no sign of this system.
	// Beside an error it may return those that it knows of.
	Neighbours(ctx context.Context, host string) ([]Neighbour, error)

	// Rename changes the job's name. given says that the name is qwrap's, not the owner's;
	// Details must report that in every later run and copy of the job.
	Rename(ctx context.Context, name string, given bool) error
	// Postpone records the count of tries for the job's next run or copy, and keeps that
	// from starting before a time. After an error qwrap spends the delay in the job.
	Postpone(ctx context.Context, tries int, until time.Time) error
	// Resubmit queues a copy of the job and returns its id.
	// An error that wraps *run.TimeoutError means that there may be a copy all the same.
	Resubmit(ctx context.Context) (id string, err error)
	// Requeue prepares for the job to run again under its id, or says why it cannot.
	// qwrap then ends with status 99.
	Requeue(ctx context.Context) error

	// Submit hands a script to the system so that it runs under qwrap, or returns ErrAbsent.
	// It may replace this process, by Exec.
	Submit(ctx context.Context, s Submission) error
}

// ErrAbsent is returned by Submit on a host without the system's client programs.
var ErrAbsent = errors.New("this host has no qsub")

// Job is the scheduler job that qwrap runs in.
type Job struct {
	ID   string // as lease.Owner.Job has it
	Name string // at its start, for when the server cannot be asked
	// Alias is the scheduler's customary second name for CUDA_VISIBLE_DEVICES, if any.
	Alias string
	// GPURequest is qsub's option for one GPU, where that is not -l RESOURCE=1.
	GPURequest string
	// Run tells this run from the job's earlier ones on this host.
	Run string
	// Scratch is a directory of the job's own, in which its qwraps agree on its fate.
	Scratch string
	// Array is set for a task of an array, which is neither renamed nor resubmitted.
	Array bool
	// Interactive is set where a person waits, so that the job can only wait too.
	Interactive bool
	// Whole is set when this process is the job's first, so that its status is the job's.
	Whole bool
}

// Details is what only the server knows of a job.
type Details struct {
	Name  string
	Given bool // the name is the one that qwrap last gave
	Tries int  // as Postpone last recorded it
	// Harm says why a copy under a new id would do harm, as in "job 14 depends on it".
	Harm string
	// Carried is set when CUDA_VISIBLE_DEVICES merely came along from the submitter's shell.
	Carried bool
	// Granted names the devices that the scheduler or another tool assigned to the job
	// in some other variable than CUDA_VISIBLE_DEVICES: indices or UUIDs.
	Granted []string
	// NoneGranted is set where the scheduler chooses the devices, and has given the job none on this host.
	NoneGranted bool
}

// Neighbour is a running job. Of the tasks of the caller's own array, only the grants count, and not the name.
type Neighbour struct {
	ID    string // as Job.ID has it
	Name  string
	Owner string
	// Granted names the devices of this host that the scheduler has chosen for the job: indices or UUIDs.
	Granted []string
}

// Submission is the request of `qwrap [OPTIONS] submit ARGS`.
type Submission struct {
	Qwrap   string   // the path of this program
	Options []string // qwrap's own, for the job
	Args    []string // qsub's options, the script, and its arguments

	// Request is what the job must ask for where gpulease's hooks run. Its Count is 0 if it need not ask.
	Request place.Request
	Config  config.Config
	Tell    func(line string)
}
