package client

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/sys/run"
)

const (
	clientTimeout = 30 * time.Second
	// jobsPerCall keeps a command line far below the kernel's limit.
	jobsPerCall = 1000
)

// TimeLayout is how qsub -a and qalter -a take a time.
const TimeLayout = "200601021504.05"

// Command is one of the scheduler's commands, with a deadline.
func (c Conf) Command(name string, args ...string) run.Command {
	return run.Command{Path: filepath.Join(c.Bin, name), Args: args, Dir: "/", Timeout: clientTimeout}
}

// Call runs a command and returns its output.
func (c Conf) Call(ctx context.Context, name string, args ...string) (string, error) {
	out, err := c.Command(name, args...).Output(ctx)
	return string(out), err
}

// Qmgr runs one directive.
func (c Conf) Qmgr(ctx context.Context, directive string) error {
	_, err := c.Call(ctx, "qmgr", "-c", directive)
	return err
}

// Says reports whether a client failed with one of these phrases.
func Says(err error, phrases ...string) bool {
	exit, ok := errors.AsType[*run.ExitError](err)
	return ok && slices.ContainsFunc(phrases, func(p string) bool { return strings.Contains(exit.Stderr, p) })
}

// List asks qmgr for objects. PBS reports an empty list as a failure.
func (c Conf) List(ctx context.Context, what string) (Records, error) {
	out, err := c.Call(ctx, "qmgr", "-c", "list "+what)
	if Says(err, "No Active", "Unknown resource", "Unknown queue") {
		err = nil
	}
	return ParseRecords(out), err
}

// Vnodes lists PBS's vnodes, or TORQUE's nodes.
func (c Conf) Vnodes(ctx context.Context) (Records, error) {
	option := "-av"
	if c.Dialect == TORQUE {
		option = "-a"
	}
	out, err := c.Call(ctx, "pbsnodes", option)
	if Says(err, "no node list", "No nodes found") {
		err = nil
	}
	return ParseRecords(out), err
}

// Jobs leaves out those that have ended meanwhile.
func (c Conf) Jobs(ctx context.Context, ids ...string) (Records, error) {
	var all Records
	for some := range slices.Chunk(ids, jobsPerCall) {
		out, err := c.Call(ctx, "qstat", append([]string{"-f"}, some...)...)
		if err != nil && !Says(err, "Unknown Job Id", "Job has finished") {
			return nil, err
		}
		all = append(all, ParseRecords(out)...)
	}
	return all, nil
}

// Record is one object as qmgr, pbsnodes and qstat -f print it. The JSON of the last two
// is not used: it guesses at types, is at times invalid, and came only with release 18.
type Record struct {
	Name   string
	Values map[string]string
}

// Records is the output of one command.
type Records []Record

// ParseRecords reads headings, each followed by indented "name = value" lines.
// A tab at the start of a line continues the line before.
func ParseRecords(out string) Records {
	var all Records
	for line := range strings.Lines(strings.ReplaceAll(out, "\n\t", "")) {
		line = strings.TrimRight(line, "\r\n")
		if name, value, ok := strings.Cut(line, " = "); ok && line[0] == ' ' && len(all) > 0 {
			values, name := all[len(all)-1].Values, strings.TrimSpace(name)
			values[name] = cmp.Or(values[name], value) // a later one is from a job's variable
		} else if words := strings.Fields(line); isHeading(words) && line[0] != ' ' {
			all = append(all, Record{Name: words[len(words)-1], Values: map[string]string{}})
		}
	}
	return all
}

func isHeading(words []string) bool {
	switch len(words) {
	case 1:
		return words[0] != "#"
	case 2:
		return slices.Contains([]string{"Hook", "Node", "Queue", "Resource", "Sched", "Server"}, words[0])
	}
	return len(words) == 3 && words[0] == "Job" && words[1] == "Id:"
}

// Find returns the named record. Its values are nil if there is none.
func (rs Records) Find(name string) Record {
	for _, r := range rs {
		if r.Name == name {
			return r
		}
	}
	return Record{}
}

// Available is how much of a resource an object has.
func (r Record) Available(resource string) string { return r.Values["resources_available."+resource] }

// Is reports whether an attribute is true.
func (r Record) Is(attribute string) bool { return strings.EqualFold(r.Values[attribute], "true") }

// Owner is the user who has submitted a job.
func (r Record) Owner() string {
	user, _, _ := strings.Cut(r.Values["Job_Owner"], "@")
	return user
}

// Time reads one of a job's times. It is zero if the job has none.
func (r Record) Time(attribute string) time.Time {
	t, _ := time.ParseInLocation(time.ANSIC, r.Values[attribute], time.Local)
	return t
}

// Items splits a list at its commas.
func Items(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' || r == '\t' })
}

// Rename changes a job's name, as another user if one is given. It cuts the name to what the server takes.
func (c Conf) Rename(ctx context.Context, id, name string, as *syscall.Credential) (err error) {
	const longest, longestBefore13 = 230, 15
	for _, limit := range []int{longest, longestBefore13} {
		qalter := c.Command("qalter", "-N", name[:min(len(name), limit)], id)
		qalter.As = as
		_, err = qalter.Output(ctx)
		if !Says(err, "illegal -N") {
			break
		}
	}
	return err
}
