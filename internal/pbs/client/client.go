package client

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

func (c Conf) Command(name string, args ...string) run.Command {
	return run.Command{Path: filepath.Join(c.Exec, "bin", name), Args: args, Dir: "/", Timeout: clientTimeout}
}

func (c Conf) Call(ctx context.Context, name string, args ...string) (string, error) {
	out, err := c.Command(name, args...).Output(ctx)
	return string(out), err
}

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

func (c Conf) Vnodes(ctx context.Context) (Records, error) {
	out, err := c.Call(ctx, "pbsnodes", "-av")
	if Says(err, "no node list") {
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

type Records []Record

// ParseRecords reads headings, each followed by indented "name = value" lines.
// A tab at the start of a line continues the line before.
func ParseRecords(out string) Records {
	var all Records
	for line := range strings.Lines(strings.ReplaceAll(out, "\n\t", "")) {
		line = strings.TrimRight(line, "\r\n")
		if name, value, ok := strings.Cut(line, " = "); ok && line[0] == ' ' && len(all) > 0 {
			all[len(all)-1].Values[strings.TrimSpace(name)] = value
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
		return slices.Contains([]string{"Hook", "Node", "Queue", "Resource", "Server"}, words[0])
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

func (r Record) Available(resource string) string { return r.Values["resources_available."+resource] }

func (r Record) Is(attribute string) bool { return strings.EqualFold(r.Values[attribute], "true") }

func (r Record) Owner() string {
	user, _, _ := strings.Cut(r.Values["Job_Owner"], "@")
	return user
}

// Items splits a list at its commas.
func Items(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' || r == '\t' })
}
