// Package qwrap is Grid Engine as qwrap sees it.
package qwrap

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/wrap"
)

// qwrap remembers these in a job's context, which a requeue keeps and qresub copies.
const (
	nameKey  = "qwrap_name" // a digest of the name that qwrap gave, since a value cannot hold a comma
	triesKey = "qwrap_tries"
)

// Scheduler is Grid Engine as qwrap sees it, from inside a job or from a user's shell.
type Scheduler struct{ Environ []string }

func (w Scheduler) getenv(name string) string { return proc.Getenv(w.Environ, name) }

func (w Scheduler) isArray() bool {
	_, err := strconv.Atoi(w.getenv("SGE_TASK_ID")) // "undefined" outside arrays
	return err == nil
}

// spooled returns the lines of a file in the job's spool directory.
func (w Scheduler) spooled(name string) []string {
	data, _ := files.Read(filepath.Join(w.getenv("SGE_JOB_SPOOL_DIR"), name), client.SpoolLimit)
	return strings.Split(string(data), "\n")
}

// Job implements wrap.Scheduler.
func (w Scheduler) Job() (wrap.Job, bool) {
	if _, err := strconv.ParseUint(w.getenv("JOB_ID"), 10, 64); err != nil || w.getenv("SGE_JOB_SPOOL_DIR") == "" {
		return wrap.Job{}, false
	}
	settings, shepherd := w.spooled("config"), w.spooled("pid")[0]
	scratch, _ := proc.Lookup(settings, "tmpdir")
	script, _ := proc.Lookup(settings, "script_file")
	_, remote := proc.Lookup(settings, "qrsh_control_port")
	_, parallelTask := proc.Lookup(settings, "pe_task_id")
	return wrap.Job{
		ID: w.ownID(), Name: w.getenv("JOB_NAME"), Alias: "SGE_GPU", Run: shepherd, Scratch: scratch,
		// The tasks of a parallel job, like those of an array, have one name between them.
		Array:       w.isArray() || parallelTask,
		Interactive: remote || parallelTask || script == "INTERACTIVE",
		Whole:       shepherd == strconv.Itoa(os.Getppid()),
	}, true
}

// Details implements wrap.Scheduler.
func (w Scheduler) Details(ctx context.Context) (wrap.Details, error) {
	var d wrap.Details
	out, err := w.run(ctx, "qstat", "-xml", "-j", w.getenv("JOB_ID"))
	if err == nil {
		d, err = parseDetails(out, w.Environ, w.spooled("environment"))
	}
	// The execd's file tells the grant also on a host that may not ask the qmaster.
	if b, cfg := w.ownBooking(out), loadConfig(); b.AsksForMap(string(cfg.Resource)) {
		d.Granted, d.NoneGranted = grantOf(b, cfg)
		// Only the job's own script narrows a grant. A value that the job began with may be meant for another host.
		began, found := proc.Lookup(w.spooled("environment"), ledger.VisibleVariable)
		d.Carried = d.Carried || len(d.Granted) > 0 && found && began == w.getenv(ledger.VisibleVariable)
	}
	return d, err
}

type xmlVariable struct {
	Name  string `xml:"VA_variable"`
	Value string `xml:"VA_value"`
}

type xmlDependent struct {
	Job string `xml:"JRE_job_number"`
}

func variableList(list client.Items[xmlVariable]) (entries []string) {
	for _, v := range list.Items {
		entries = append(entries, v.Name+"="+v.Value)
	}
	return entries
}

// parseDetails reads `qstat -xml -j`. spooled is the job's environment file.
func parseDetails(data []byte, environ, spooled []string) (wrap.Details, error) {
	var doc struct {
		Jobs client.Items[struct {
			Name      string                     `xml:"JB_job_name"`
			Variables client.Items[xmlVariable]  `xml:"JB_env_list"`
			Context   client.Items[xmlVariable]  `xml:"JB_context"`
			Held      client.Items[xmlDependent] `xml:"JB_jid_successor_list"`
			TasksHeld client.Items[xmlDependent] `xml:"JB_ja_ad_successor_list"`
		}] `xml:"djob_info"`
	}
	if err := client.DecodeXML(data, &doc); err != nil {
		return wrap.Details{}, err
	}
	if len(doc.Jobs.Items) != 1 {
		return wrap.Details{}, errors.New("qstat does not know the job")
	}
	job := doc.Jobs.Items[0]
	notes, submitted := variableList(job.Context), variableList(job.Variables)
	digest, _ := proc.Lookup(notes, nameKey)
	tries, _ := proc.Lookup(notes, triesKey)
	d := wrap.Details{Name: job.Name, Given: digest == nameDigest(job.Name)}
	d.Tries, _ = strconv.Atoi(tries)
	d.Tries = max(d.Tries, 0)
	if held := slices.Concat(job.Held.Items, job.TasksHeld.Items); len(held) > 0 {
		d.Harm = fmt.Sprintf("job %s depends on it", held[0].Job)
	}

	// A prolog appends its variables, so one that it set to the submitted value is there twice.
	carried := func(name string) bool {
		value, _ := proc.Lookup(environ, name)
		was, found := proc.Lookup(submitted, name)
		entries := slices.DeleteFunc(slices.Clone(spooled), func(line string) bool { return !strings.HasPrefix(line, name+"=") })
		return found && was == value && len(entries) <= 1
	}
	d.Carried = carried(ledger.VisibleVariable)
	// The sge-gpuprolog scripts set this one.
	if !carried("SGE_GPU") {
		d.Granted = client.DeviceNames(strings.Fields(strings.ReplaceAll(proc.Getenv(environ, "SGE_GPU"), ",", " ")))
	}
	return d, nil
}

func nameDigest(name string) string {
	digest := fnv.New32a()
	digest.Write([]byte(name))
	return fmt.Sprintf("%08x", digest.Sum32())
}

// Rename implements wrap.Scheduler.
func (w Scheduler) Rename(ctx context.Context, name string, given bool) error {
	note := []string{"-dc", nameKey}
	if given {
		note = []string{"-ac", nameKey + "=" + nameDigest(name)}
	}
	return w.alter(ctx, append(note, "-N", name)...)
}

// Postpone implements wrap.Scheduler. It takes two calls, since a site with a server JSV
// may allow -ac and not -a. qresub has no -a, but copies the job's.
func (w Scheduler) Postpone(ctx context.Context, tries int, until time.Time) error {
	if err := w.alter(ctx, "-ac", triesKey+"="+strconv.Itoa(tries)); err != nil {
		return err
	}
	c, err := client.Find(w.Environ)
	if err != nil {
		return err
	}
	return c.Delay(ctx, w.getenv("JOB_ID"), until)
}

// Resubmit implements wrap.Scheduler.
func (w Scheduler) Resubmit(ctx context.Context) (string, error) {
	out, err := w.run(ctx, "qresub", w.getenv("JOB_ID"))
	// Your job 13 ("train") has been submitted
	for word := range strings.FieldsSeq(string(out)) {
		if strings.Trim(word, "0123456789") == "" {
			return word, err
		}
	}
	return "(see qstat)", err
}

// Requeue implements wrap.Scheduler.
func (w Scheduler) Requeue(context.Context) error {
	if forbidden, _ := proc.Lookup(w.spooled("config"), "forbid_reschedule"); forbidden == "1" {
		return errors.New("the cluster has FORBID_RESCHEDULE set")
	}
	return nil
}

func (w Scheduler) alter(ctx context.Context, args ...string) error {
	_, err := w.run(ctx, "qalter", append(args, w.getenv("JOB_ID"))...)
	return err
}

func (w Scheduler) run(ctx context.Context, name string, args ...string) ([]byte, error) {
	c, err := client.Find(w.Environ)
	if err != nil {
		return nil, err
	}
	return c.Run(ctx, name, args...)
}
