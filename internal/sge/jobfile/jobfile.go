// Package jobfile decodes the execd's own record of a job, which spares a call to the qmaster.
//
// Submitters control the strings in that file, so it is read field by field from the first
// byte to the last, and never searched. Only the layout of Son of Grid Engine 8.1 is known;
// any other is ErrUnknown, and the caller asks qstat.
package jobfile

import (
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
)

// ErrUnknown is returned for a file that is not exactly of the known layout.
var ErrUnknown = errors.New("the job file is of an unknown format")

const (
	sizeLimit   = 16 << 20
	packVersion = 0x10020000
	slaveStatus = 0x20000
	// jobLayout lists the job's fields, the only ones that the file does not describe:
	// u number, s string, l list, o object, d double, - reference.
	jobLayout = "usullllllssssssusuuususussuuuuululllusouulllullllulsllssllllllllls-lluuuulldddddduuul"
)

// Positions of the fields that are read.
const (
	jobNumber, jobName, jobSubmitted, jobOwner, jobUID, jobRequests, jobTasks = 0, 1, 17, 20, 21, 45, 64
	taskNumber, taskStatus, taskParallel, taskGrants                          = 0, 1, 5, 7
	grantQueue, grantHost, grantSlots, grantSettings                          = 0, 2, 3, 4
	queueProlog, queueStarter                                                 = 9, 11
	requestName, requestType, requestText, requestAmount, requestConsumable   = 0, 2, 3, 4, 6
)

// Job is one task of a job, as dispatched to this host.
type Job struct {
	Number, Task int64
	Name, Owner  string
	UID          int
	Submitted    time.Time
	Parallel     bool
	Master       bool      // whether this is the job's first host
	Requests     []Request // the hard ones
	Grants       []Grant   // those on this host
}

// Request is one entry of -l.
type Request struct {
	Name, Text string
	Amount     float64
	Type       int
	Consumable int
}

// Grant is a job's slots in one queue instance.
type Grant struct {
	Queue           string // queue@host
	Slots           int
	Prolog, Starter string
}

// Read decodes the record of a task from an execd's spool directory.
func Read(spool string, job, task int64) (Job, error) {
	digits := fmt.Sprintf("%010d", job)
	data, err := files.Read(filepath.Join(spool, "jobs", digits[:2], digits[2:6], fmt.Sprintf("%s.%d", digits[6:], task)), sizeLimit)
	if err != nil {
		return Job{}, err
	}
	return Decode(data, job, task)
}

// Decode reads a file's content, which must describe the given task.
func Decode(data []byte, jobID, taskID int64) (Job, error) {
	u := &unpacker{data: data, budget: valueLimit}
	if u.uint32() != 0 || u.uint32() != packVersion {
		return Job{}, ErrUnknown
	}
	kinds := map[rune]kind{'u': number, 's': str, 'l': list, 'o': object, 'd': double, '-': reference}
	var layout []kind
	for _, letter := range jobLayout {
		layout = append(layout, kinds[letter])
	}
	e := u.element(layout, 0)
	job := Job{
		Number: u.intAt(e, jobNumber), Name: u.stringAt(e, jobName), Owner: u.stringAt(e, jobOwner),
		UID: int(u.intAt(e, jobUID)), Submitted: time.Unix(u.intAt(e, jobSubmitted), 0),
	}
	for _, r := range u.field(e, jobRequests, list).elements {
		job.Requests = append(job.Requests, Request{
			Name: u.stringAt(r, requestName), Text: u.stringAt(r, requestText), Amount: u.floatAt(r, requestAmount),
			Type: int(u.intAt(r, requestType)), Consumable: int(u.intAt(r, requestConsumable)),
		})
	}
	for _, task := range u.field(e, jobTasks, list).elements {
		if u.intAt(task, taskNumber) != taskID {
			continue
		}
		job.Task, job.Master = taskID, u.intAt(task, taskStatus) != slaveStatus
		job.Parallel = u.stringAt(task, taskParallel) != ""
		// The master host gets all of the job's grants, its own first. Any other gets only its own.
		grants := u.field(task, taskGrants, list).elements
		for _, g := range grants {
			if u.stringAt(g, grantHost) != u.stringAt(grants[0], grantHost) {
				continue
			}
			grant := Grant{Queue: u.stringAt(g, grantQueue), Slots: int(u.intAt(g, grantSlots))}
			for _, queue := range u.field(g, grantSettings, object).elements {
				grant.Prolog, grant.Starter = u.stringAt(queue, queueProlog), u.stringAt(queue, queueStarter)
			}
			job.Grants = append(job.Grants, grant)
		}
	}
	if u.bad || len(u.data) > 0 || job.Number != jobID || len(job.Grants) == 0 {
		return Job{}, ErrUnknown
	}
	return job, nil
}
