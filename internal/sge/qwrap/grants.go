package qwrap

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/wrap"
)

// The grants of a resource map are read from the execd's job files, or else from qstat.
// SGE_HGR_gpu will not do: it is the same on all hosts of a job, and a submitter can set it.

// loadConfig has no error, since an unreadable configuration has stopped qwrap before it gets here.
func loadConfig() config.Config {
	tree, _ := install.Find()
	cfg, _ := config.Load(tree.Config(), install.Host())
	return cfg
}

// execd is the spool directory of the execd that runs this job, or empty outside a job.
func (w Scheduler) execd() string {
	dir, _, found := strings.Cut(w.getenv("SGE_JOB_SPOOL_DIR"), "/"+client.ActiveJobs+"/")
	if !found {
		return ""
	}
	return dir
}

// ownID is JOB.TASK, with no JOB outside one.
func (w Scheduler) ownID() string {
	if w.isArray() {
		return w.getenv("JOB_ID") + "." + w.getenv("SGE_TASK_ID")
	}
	return w.getenv("JOB_ID") + ".1"
}

func splitID(id string) (job, task int64) {
	first, second, _ := strings.Cut(id, ".")
	job, _ = strconv.ParseInt(first, 10, 64)
	task, _ = strconv.ParseInt(second, 10, 64)
	return job, task
}

func (w Scheduler) readJob(id string) (jobfile.Job, error) {
	job, task := splitID(id)
	return jobfile.Read(w.execd(), job, task)
}

// ownBooking is this job's on this host. shown is what qstat -xml -j says of the job, if anything.
func (w Scheduler) ownBooking(shown []byte) client.Booking {
	if job, err := w.readJob(w.ownID()); err == nil {
		return client.Booking(job)
	}
	details, _ := client.ParseDetails(shown)
	if len(details) != 1 {
		return client.Booking{}
	}
	_, task := splitID(w.ownID())
	return details[0].Booking(task, cmp.Or(w.getenv("HOSTNAME"), install.Host()))
}

// grantOf names the devices that a job has of a map, and says whether it is booked none on this host.
// With neither, the scheduler has left the choice open.
func grantOf(b client.Booking, cfg config.Config) (devices []string, none bool) {
	request, err := b.Request(cfg, func() (client.Charge, error) { return client.Charge{}, nil })
	return request.Granted, err == nil && len(b.Queues) > 0 && request.Count == 0 && len(request.Granted) == 0
}

// Neighbours implements wrap.Scheduler.
func (w Scheduler) Neighbours(ctx context.Context, host string) ([]wrap.Neighbour, error) {
	c, err := client.Find(w.Environ)
	if err != nil && w.getenv("SGE_ROOT") == "" {
		return nil, errors.ErrUnsupported
	}
	resource := string(loadConfig().Resource)
	granted, known := w.spooledGrants(resource)
	var rows []client.Listed
	if err == nil {
		rows, err = c.Jobs(ctx, "-s", "rs", "-q", "*@"+host+"*") // with or without a domain
	}
	rows = slices.DeleteFunc(rows, func(row client.Listed) bool {
		_, at, _ := strings.Cut(row.Queue, "@")
		return install.ShortHost(at) != host
	})
	if err == nil && !known {
		granted, err = askGrants(ctx, c, rows, resource, host)
	}
	neighbours := withoutOwn(granted, w.ownID())
	for _, row := range rows {
		if row.ID != w.getenv("JOB_ID") {
			neighbours = append(neighbours, wrap.Neighbour{ID: rowID(row), Name: row.Name, Owner: row.Owner})
		}
	}
	return neighbours, err
}

func rowID(row client.Listed) string { return row.ID + "." + cmp.Or(row.Tasks, "1") }

// appendGrant adds a job that has ids of a map.
func appendGrant(all []wrap.Neighbour, id string, b client.Booking, resource string) []wrap.Neighbour {
	devices := client.DeviceNames(b.Granted[resource])
	if len(devices) == 0 {
		return all
	}
	return append(all, wrap.Neighbour{ID: id, Owner: b.Owner, Granted: devices})
}

// spooledGrants reads the grants of all jobs on this host. That works inside a job whose own file is of a known format.
func (w Scheduler) spooledGrants(resource string) (all []wrap.Neighbour, known bool) {
	own, err := w.readJob(w.ownID())
	if err != nil || !own.Dialect.IsOpenCluster() {
		return nil, err == nil
	}
	entries, err := os.ReadDir(filepath.Join(w.execd(), client.ActiveJobs))
	for _, entry := range entries {
		if job, err := w.readJob(entry.Name()); err == nil {
			all = appendGrant(all, entry.Name(), client.Booking(job), resource)
		}
	}
	return all, err == nil
}

// askGrants asks the qmaster for the grants of the jobs on a host.
func askGrants(ctx context.Context, c client.Client, rows []client.Listed, resource, host string) (all []wrap.Neighbour, err error) {
	var jobs []string
	for _, row := range rows {
		if row.AsksFor(resource) && !slices.Contains(jobs, row.ID) {
			jobs = append(jobs, row.ID)
		}
	}
	if len(jobs) == 0 {
		return nil, nil
	}
	details, err := c.Details(ctx, jobs...)
	for _, d := range details {
		for _, task := range d.Tasks.Items {
			id := strconv.FormatInt(d.Number, 10) + "." + strconv.FormatInt(task.Number, 10)
			all = appendGrant(all, id, d.Booking(task.Number, host), resource)
		}
	}
	return all, err
}

// withoutOwn leaves out the job's own devices. Where the scheduler has granted one twice, the two jobs then take turns.
func withoutOwn(all []wrap.Neighbour, id string) []wrap.Neighbour {
	i := slices.IndexFunc(all, func(n wrap.Neighbour) bool { return n.ID == id })
	if i < 0 {
		return all
	}
	own := all[i].Granted
	all = slices.Delete(all, i, i+1)
	for i := range all {
		all[i].Granted = slices.DeleteFunc(all[i].Granted, func(device string) bool { return slices.Contains(own, device) })
	}
	return all
}
