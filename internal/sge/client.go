// Package sge holds all that gpulease knows of Grid Engine: how a hook finds its job and
// the job's request, the load sensor, qwrap's commands, set-up and checks.
// Quirks are those of Son of Grid Engine 8.1.9 unless another product is named.
package sge

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// clientTimeout is needed because a client waits for minutes on a frozen qmaster.
const clientTimeout = 20 * time.Second

// Client runs qconf, qstat and their kin.
type Client struct {
	dir     string
	environ []string
}

// FindClient finds the commands that go with an environment. It looks for qconf,
// since other schedulers have a qstat too. dirs are searched first.
func FindClient(environ []string, dirs ...string) (Client, error) {
	get := func(name string) string { value, _ := proc.Lookup(environ, name); return value }
	dirs = append(dirs, get("SGE_BINARY_PATH"))
	dirs = append(dirs, filepath.SplitList(get("PATH"))...)
	if root := get("SGE_ROOT"); root != "" {
		arches, _ := filepath.Glob(filepath.Join(root, "bin", "lx*"))
		dirs = append(dirs, arches...)
	}
	qconf, err := run.Find("qconf", dirs...)
	if err != nil {
		return Client{}, errors.New("the Grid Engine commands are not found; source $SGE_ROOT/default/common/settings.sh")
	}
	return Client{dir: filepath.Dir(qconf), environ: append(slices.Clone(environ), "SGE_SINGLE_LINE=1")}, nil
}

// Path is where a command is.
func (c Client) Path(name string) string { return filepath.Join(c.dir, name) }

// Run runs a command and returns its standard output. It does so in "/", since a hook starts in the job's directory.
func (c Client) Run(ctx context.Context, name string, args ...string) ([]byte, error) {
	out, err := run.Command{Path: c.Path(name), Args: args, Env: c.environ, Dir: "/", Timeout: clientTimeout}.Output(ctx)
	if exit, ok := errors.AsType[*run.ExitError](err); ok && exit.Stderr == "" {
		exit.Stderr = string(out) // some refusals go to standard output
	}
	return out, err
}

// decodeXML copes with the control characters and stray bytes that Grid Engine
// copies into its XML from users' arguments and variables.
func decodeXML[T any](data []byte, into *T) error {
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
	return parseJobs(out)
}

func parseJobs(data []byte) ([]Listed, error) {
	var doc struct {
		Running []Listed `xml:"queue_info>job_list"`
		Waiting []Listed `xml:"job_info>job_list"`
	}
	err := decodeXML(data, &doc)
	return append(doc.Running, doc.Waiting...), err
}

// words runs a command that prints one name a line. qconf fails on an empty list.
func (c Client) words(ctx context.Context, name string, args ...string) ([]string, error) {
	out, err := c.Run(ctx, name, args...)
	if exit, ok := errors.AsType[*run.ExitError](err); ok && strings.HasPrefix(exit.Stderr, "no ") {
		return nil, nil
	}
	return strings.Fields(string(out)), err
}
