// Package jobfile decodes the execd's own record of a job, which spares a call to the qmaster.
//
// Submitters control the strings in that file, so it is read field by field from the first
// byte to the last, and never searched. A file in none of the known formats is an error,
// and the caller asks qstat.
package jobfile

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
)

var errUnknown = errors.New("the job file is of an unknown format")

const (
	sizeLimit   = 16 << 20
	slaveStatus = 0x20000
)

// Positions of the fields that are read.
const (
	jobNumber, jobName, jobSubmitted, jobOwner, jobUID, jobRequests         = 0, 1, 17, 20, 21, 45
	jobProject, jobGroup, jobAccount                                        = 10, 22, 24
	taskNumber, taskStatus, taskParallel, taskQueues                        = 0, 1, 5, 7
	queueName, queueHost, queueSlots, queueSettings                         = 0, 2, 3, 4
	settingProlog, settingStarter                                           = 9, 11
	requestName, requestType, requestText, requestAmount, requestConsumable = 0, 2, 3, 4, 6

	// Only Open Cluster Scheduler has these. The last field of a grant is its host.
	setScope, setRequests                          = 0, 1
	taskGrants                                     = 8
	grantName, grantUnits                          = 1, 3
	unitID, unitAmount90, unitAmount91             = 0, 1, 3
	environmentFirstTask, environmentIgnoresSlaves = 8, 14
)

// Job is one task of a job, as dispatched to this host.
type Job struct {
	Dialect                 Dialect
	Name, Owner             string
	UID                     int
	Project, Account, Group string
	Submitted               time.Time
	Parallel                bool
	Master                  bool // whether this is the job's first host
	SpansHosts              bool
	Requests                []Request // the hard ones
	Environment             Environment
	Queues                  []Queue // those on this host
	// Granted holds, by resource map, the ids that the job has on this host.
	Granted map[string][]string
}

// Request is one entry of -l.
type Request struct {
	Name, Text string
	Amount     float64
	Type       int
	Consumable int
	Scope      Scope
}

// Scope says which tasks of a parallel job a request is for, as Open Cluster Scheduler numbers it.
type Scope int

// The scopes.
const (
	AllTasks Scope = iota
	MasterTask
	SlaveTasks
)

// Environment holds the settings of a parallel environment that decide how requests with a scope are booked.
type Environment struct {
	JobIsFirstTask bool // job_is_first_task
	IgnoresSlaves  bool // ign_sreq_on_mhost
}

// Queue is a job's slots in one queue instance.
type Queue struct {
	Name            string // queue@host
	Slots           int
	Prolog, Starter string
}

// Path is where an execd keeps the record of a task, for as long as the task is on its host.
func Path(spool string, job, task int64) string {
	digits := fmt.Sprintf("%010d", job)
	return filepath.Join(spool, "jobs", digits[:2], digits[2:6], fmt.Sprintf("%s.%d", digits[6:], task))
}

// List names, as JOB.TASK, the tasks of which an execd has a record.
func List(spool string) (ids []string) {
	paths, _ := filepath.Glob(filepath.Join(spool, "jobs", "*", "*", "*.*"))
	for _, path := range paths {
		digits := strings.TrimPrefix(path, filepath.Join(spool, "jobs"))
		ids = append(ids, strings.TrimLeft(strings.ReplaceAll(digits, "/", ""), "0"))
	}
	return ids
}

// Read decodes the record of a task from an execd's spool directory.
func Read(spool string, job, task int64) (Job, error) {
	data, err := files.Read(Path(spool, job, task), sizeLimit)
	if err != nil {
		return Job{}, err
	}
	return decode(data, job, task)
}

// decode reads a file's content, which must describe the given task.
func decode(data []byte, jobID, taskID int64) (Job, error) {
	for _, f := range formats() {
		u := &unpacker{data: data, dialect: f.dialect, budget: valueLimit}
		if u.uint32() != 0 || u.uint32() != f.version {
			continue
		}
		if f.dialect == OpenCluster91 {
			u.text() // the sender's credentials, empty in a file
		}
		e := u.element(f.kinds(), 0)
		job := u.job(e)
		for _, task := range u.listAt(e, f.jobTasks) {
			if u.intAt(task, taskNumber) == taskID {
				u.addTask(&job, task, f)
			}
		}
		if u.intAt(e, jobNumber) == jobID && !u.bad && len(u.data) == 0 && len(job.Queues) > 0 {
			return job, nil
		}
	}
	return Job{}, errUnknown
}

func (u *unpacker) job(e element) Job {
	job := Job{Dialect: u.dialect, Name: u.stringAt(e, jobName), Owner: u.stringAt(e, jobOwner), UID: int(u.intAt(e, jobUID))}
	job.Project, job.Account, job.Group = u.stringAt(e, jobProject), u.stringAt(e, jobAccount), u.stringAt(e, jobGroup)
	if !u.dialect.IsOpenCluster() {
		job.Submitted = time.Unix(u.intAt(e, jobSubmitted), 0)
		job.Requests = u.requests(u.listAt(e, jobRequests), AllTasks)
		return job
	}
	job.Submitted = time.UnixMicro(u.intAt(e, jobSubmitted))
	for _, set := range u.listAt(e, jobRequests) {
		job.Requests = append(job.Requests, u.requests(u.listAt(set, setRequests), Scope(u.intAt(set, setScope)))...)
	}
	return job
}

func (u *unpacker) requests(entries []element, scope Scope) (all []Request) {
	for _, r := range entries {
		all = append(all, Request{
			Name: u.stringAt(r, requestName), Text: u.stringAt(r, requestText), Amount: u.floatAt(r, requestAmount),
			Type: int(u.intAt(r, requestType)), Consumable: int(u.intAt(r, requestConsumable)), Scope: scope,
		})
	}
	return all
}

func (u *unpacker) addTask(job *Job, task element, f format) {
	job.Master, job.Parallel = u.intAt(task, taskStatus) != slaveStatus, u.stringAt(task, taskParallel) != ""
	job.SpansHosts = !job.Master
	// The job's first host is on top. Any other is known by its queues, since only those come with their settings.
	host := ""
	for _, q := range u.listAt(task, taskQueues) {
		if job.Master || len(u.field(q, queueSettings, object).elements) > 0 {
			host = cmp.Or(host, u.stringAt(q, queueHost))
		}
		if u.stringAt(q, queueHost) != host {
			job.SpansHosts = true
			continue
		}
		queue := Queue{Name: u.stringAt(q, queueName), Slots: int(u.intAt(q, queueSlots))}
		for _, settings := range u.field(q, queueSettings, object).elements {
			queue.Prolog, queue.Starter = u.stringAt(settings, settingProlog), u.stringAt(settings, settingStarter)
		}
		job.Queues = append(job.Queues, queue)
	}
	if !u.dialect.IsOpenCluster() {
		return
	}
	for _, e := range u.field(task, f.taskEnvironment, object).elements {
		job.Environment = Environment{u.intAt(e, environmentFirstTask) != 0, u.intAt(e, environmentIgnoresSlaves) != 0}
	}
	job.Granted = u.grants(task, host)
}

// grants leaves out the id that comes with an amount of 0, which stays free for other jobs.
func (u *unpacker) grants(task element, host string) map[string][]string {
	unitAmount := unitAmount90
	if u.dialect == OpenCluster91 {
		unitAmount = unitAmount91
	}
	granted := map[string][]string{}
	for _, g := range u.listAt(task, taskGrants) {
		name := u.stringAt(g, grantName)
		for _, unit := range u.listAt(g, grantUnits) {
			if u.stringAt(g, len(g)-1) == host && u.intAt(unit, unitAmount) > 0 {
				granted[name] = append(granted[name], u.stringAt(unit, unitID))
			}
		}
	}
	return granted
}
