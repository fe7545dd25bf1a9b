package wrap

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpulease/gpulease/internal/place"
)

// Busy says what to do when too few GPUs are free.
type Busy string

// The choices. Auto resubmits a job where that does no harm, and waits outside a job.
const (
	Auto     Busy = "auto"
	Wait     Busy = "wait"
	Resubmit Busy = "resub"
	Requeue  Busy = "requeue"
	Fail     Busy = "fail"
)

// Options is what a command line asks for.
type Options struct {
	// Request has a Count of 0 when none was given.
	Request place.Request
	// Picked is set when Request.Policy was chosen, and not left to qwrap.
	Picked bool

	Busy    Busy
	Timeout time.Duration // spent in line before Busy applies
	Tries   int
	Delay   time.Duration // before the first of the tries

	// Time is the longest that the command may run, or 0.
	Time             time.Duration
	Note             string
	NoGuests, Detach bool
	// Variables holds the NAME=VALUE words before the command.
	Variables []string

	CPU, Shell, PerRank bool
	Check               bool
	CheckWith           string // takes the place of the configured test
	Literal, Quiet      bool
	Command             []string
}

// The statuses that qwrap ends with when it has run nothing.
const (
	StatusUsage    = 2
	StatusNoGPU    = 75 // EX_TEMPFAIL
	StatusRequeue  = 99
	statusCannot   = 126
	statusNotFound = 127
)

// Exit is an ending with a status of its own. Any other error stands for StatusNoGPU.
type Exit struct {
	Status int
	Err    error // nil when there is nothing to say
}

func (e *Exit) Error() string {
	if e.Err == nil {
		return ""
	}
	return e.Err.Error()
}

func (e *Exit) Unwrap() error { return e.Err }

func exit(status int, format string, args ...any) error {
	return &Exit{status, fmt.Errorf(format, args...)}
}

// Status is the exit status for the result of a flow.
func Status(err error) int {
	if exit, ok := errors.AsType[*Exit](err); ok {
		return exit.Status
	}
	if err != nil {
		return StatusNoGPU
	}
	return 0
}
