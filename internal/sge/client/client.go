// Package client is what every part knows of Grid Engine: its commands, our complexes and hook lines,
// and how it books a request. Quirks are those of Son of Grid Engine 8.1.9 unless another product is named.
package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/run"
)

// clientTimeout is needed because a client waits for minutes on a frozen qmaster.
const clientTimeout = 20 * time.Second

// Client runs qconf, qstat and their kin.
type Client struct {
	dirs    []string // in the order of search
	Environ []string
}

// Run runs a command and returns its standard output. It does so in "/", since a hook starts in the job's directory.
func (c Client) Run(ctx context.Context, name string, args ...string) ([]byte, error) {
	out, err := run.Command{Path: c.Path(name), Args: args, Env: c.Environ, Dir: "/", Timeout: clientTimeout}.Output(ctx)
	if exit, ok := errors.AsType[*run.ExitError](err); ok {
		exit.Stderr = refusals(cmp.Or(exit.Stderr, string(out))) // some go to standard output
	}
	return out, err
}

// refusals leaves out the lines in which qconf lists what it did change, since they can crowd out the cause.
func refusals(message string) string {
	isChange := func(line string) bool {
		words := strings.Fields(line)
		return len(words) > 1 && strings.Contains(words[0], "@") && slices.Contains([]string{"added", "modified", "removed"}, words[1])
	}
	return strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(message)), isChange), "")
}

// DecodeXML copes with the control characters and stray bytes that Grid Engine
// copies into its XML from users' arguments and variables.
func DecodeXML[T any](data []byte, into *T) error {
	data = bytes.Map(func(r rune) rune {
		if r < ' ' && r != '\n' && r != '\t' || r == 0xFFFE || r == 0xFFFF {
			return '?'
		}
		return r
	}, data)
	if err := xml.Unmarshal(data, into); err != nil {
		return fmt.Errorf("the answer of Grid Engine is not understood: %w", err)
	}
	return nil
}

// Listed is one row of qstat.
type Listed struct {
	ID        string          `xml:"JB_job_number"`
	Tasks     string          `xml:"tasks"` // empty outside arrays
	Name      string          `xml:"JB_name"`
	Owner     string          `xml:"JB_owner"`
	State     string          `xml:"state"`
	Queue     string          `xml:"queue_name"` // queue@host; empty while the job waits
	Slots     int             `xml:"slots"`
	Submitted string          `xml:"JB_submission_time"` // only while the job waits
	Requests  []ListedRequest `xml:"hard_request"`
	Queues    []string        `xml:"hard_req_queue"`
	Started   string          `xml:"JAT_start_time"`
	Project   string          `xml:"JB_project"` // only with -ext
	Parallel  struct {
		Name string `xml:"name,attr"` // may be a pattern
	} `xml:"requested_pe"`
	// After has the jobs that must end first, and TasksAfter the arrays whose tasks must.
	After      []string `xml:"predecessor_jobs"`
	TasksAfter []string `xml:"ad_predecessor_jobs"`

	// Open Cluster Scheduler has another name for the time, and requests for one scope of a parallel job.
	TaskSubmitted  string          `xml:"JAT_submission_time"`
	MasterRequests []ListedRequest `xml:"master_hard_request"`
	SlaveRequests  []ListedRequest `xml:"slave_hard_request"`
}

// AsksFor reports whether the job has a hard request for a complex, in any scope.
func (l Listed) AsksFor(name string) bool {
	return slices.ContainsFunc(slices.Concat(l.Requests, l.MasterRequests, l.SlaveRequests), func(r ListedRequest) bool {
		return r.Name == name
	})
}

// ListedRequest is a hard request, spelt as the user typed it.
type ListedRequest struct {
	Name  string `xml:"name,attr"`
	Value string `xml:",chardata"`
}

// Jobs lists every user's jobs. args are further options of qstat.
func (c Client) Jobs(ctx context.Context, args ...string) ([]Listed, error) {
	out, err := c.Run(ctx, "qstat", append([]string{"-r", "-xml", "-u", "*"}, args...)...)
	if err != nil {
		return nil, err
	}
	return ParseJobs(out)
}

// ParseJobs reads the output of qstat -r -xml.
func ParseJobs(data []byte) ([]Listed, error) {
	var doc struct {
		Running []Listed `xml:"queue_info>job_list"`
		Waiting []Listed `xml:"job_info>job_list"`
	}
	err := DecodeXML(data, &doc)
	return append(doc.Running, doc.Waiting...), err
}

// Words runs a command that prints one name a line. qconf fails on an empty list.
func (c Client) Words(ctx context.Context, name string, args ...string) ([]string, error) {
	out, err := c.Run(ctx, name, args...)
	if exit, ok := errors.AsType[*run.ExitError](err); ok && strings.HasPrefix(exit.Stderr, "no ") {
		return nil, nil
	}
	return strings.Fields(string(out)), err
}

// Items is a list in qstat's XML. The name of its elements differs between products.
type Items[T any] struct {
	Items []T `xml:",any"`
}

const (
	// ActiveJobs is the directory in an execd's spool that has one for each job.
	ActiveJobs = "active_jobs"
	// SpoolLimit is the most that is read of a file there.
	SpoolLimit = 16 << 20
)

// Delay keeps a job from starting again before a time.
func (c Client) Delay(ctx context.Context, job string, until time.Time) error {
	_, err := c.inUTC().Run(ctx, "qalter", "-a", until.UTC().Round(time.Second).Format("200601021504.05"), job)
	return err
}

// inUTC is for the commands that read or print a time with no zone.
func (c Client) inUTC() Client {
	c.Environ = append(slices.Clone(c.Environ), "TZ=UTC0")
	return c
}
