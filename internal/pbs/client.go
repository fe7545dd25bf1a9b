package pbs

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/run"
)

const (
	clientTimeout = 30 * time.Second
	// jobsPerCall keeps a command line far below the kernel's limit.
	jobsPerCall = 1000
)

func (c Conf) command(name string, args ...string) run.Command {
	return run.Command{Path: filepath.Join(c.Exec, "bin", name), Args: args, Dir: "/", Timeout: clientTimeout}
}

func (c Conf) call(ctx context.Context, name string, args ...string) (string, error) {
	out, err := c.command(name, args...).Output(ctx)
	return string(out), err
}

func (c Conf) qmgr(ctx context.Context, directive string) error {
	_, err := c.call(ctx, "qmgr", "-c", directive)
	return err
}

// says reports whether a client failed with one of these phrases.
func says(err error, phrases ...string) bool {
	exit, ok := errors.AsType[*run.ExitError](err)
	return ok && slices.ContainsFunc(phrases, func(p string) bool { return strings.Contains(exit.Stderr, p) })
}

// list asks qmgr for objects. PBS reports an empty list as a failure.
func (c Conf) list(ctx context.Context, what string) (records, error) {
	out, err := c.call(ctx, "qmgr", "-c", "list "+what)
	if says(err, "No Active", "Unknown resource", "Unknown queue") {
		err = nil
	}
	return parseRecords(out), err
}

func (c Conf) vnodes(ctx context.Context) (records, error) {
	out, err := c.call(ctx, "pbsnodes", "-av")
	if says(err, "no node list") {
		err = nil
	}
	return parseRecords(out), err
}

// jobs leaves out those that have ended meanwhile.
func (c Conf) jobs(ctx context.Context, ids ...string) (records, error) {
	var all records
	for some := range slices.Chunk(ids, jobsPerCall) {
		out, err := c.call(ctx, "qstat", append([]string{"-f"}, some...)...)
		if err != nil && !says(err, "Unknown Job Id", "Job has finished") {
			return nil, err
		}
		all = append(all, parseRecords(out)...)
	}
	return all, nil
}

// record is one object as qmgr, pbsnodes and qstat -f print it. The JSON of the last two
// is not used: it guesses at types, is at times invalid, and came only with release 18.
type record struct {
	name   string
	values map[string]string
}

type records []record

// parseRecords reads headings, each followed by indented "name = value" lines.
// A tab at the start of a line continues the line before.
func parseRecords(out string) records {
	var all records
	for line := range strings.Lines(strings.ReplaceAll(out, "\n\t", "")) {
		line = strings.TrimRight(line, "\r\n")
		if name, value, ok := strings.Cut(line, " = "); ok && line[0] == ' ' && len(all) > 0 {
			all[len(all)-1].values[strings.TrimSpace(name)] = value
		} else if words := strings.Fields(line); isHeading(words) && line[0] != ' ' {
			all = append(all, record{name: words[len(words)-1], values: map[string]string{}})
		}
	}
	return all
}

func isHeading(words []string) bool {
	switch len(words) {
	case 1:
		return words[0] != "#"
	case 2:
		return slices.Contains([]string{"Hook", "Node", "Queue", "Resource", "Server"}, words[0])
	}
	return len(words) == 3 && words[0] == "Job" && words[1] == "Id:"
}

// find returns the named record. Its values are nil if there is none.
func (rs records) find(name string) record {
	for _, r := range rs {
		if r.name == name {
			return r
		}
	}
	return record{}
}

func (r record) available(resource string) string { return r.values["resources_available."+resource] }

func (r record) is(attribute string) bool { return strings.EqualFold(r.values[attribute], "true") }

func (r record) owner() string {
	user, _, _ := strings.Cut(r.values["Job_Owner"], "@")
	return user
}

// items splits a list at its commas.
func items(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' || r == '\t' })
}
