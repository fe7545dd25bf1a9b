package client

import (
	"context"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

// Request is what a listed job asks for, as if it got one host. resource is the complex for GPUs.
func (l Listed) Request(cfg config.Config, resource ComplexEntry) place.Request {
	queue := l.Queue
	if queue == "" && len(l.Queues) == 1 {
		queue = l.Queues[0]
	}
	b := Booking{Master: true, Queues: []jobfile.Queue{{Name: queue, Slots: l.Slots}}}
	b.Environment.JobIsFirstTask = true // qstat does not show whether the job's own task takes a slot
	for scope, requests := range [][]ListedRequest{
		jobfile.AllTasks: l.Requests, jobfile.MasterTask: l.MasterRequests, jobfile.SlaveTasks: l.SlaveRequests,
	} {
		for _, r := range requests {
			b.Requests = append(b.Requests, jobfile.Request{
				Name: r.Name, Text: r.Value, Amount: ParseAmount(r.Value), Consumable: int(resource.Consumption()), Scope: jobfile.Scope(scope),
			})
		}
	}
	request, _ := b.Request(cfg, func() (Charge, error) { return resource.ByDefault(), nil })
	return request
}

// ContextName is the entry in a job's context that says why it is not started.
const ContextName = "gpulease"

// HeldAtSubmission begins that entry for a job that the JSV has held.
const HeldAtSubmission = "at submission because "

// Pending is what only qstat -j shows of a job that waits.
type Pending struct {
	ID          string `xml:"JB_job_number"`
	Reservation int    `xml:"JB_ar"`
	TaskLimit   int    `xml:"JB_ja_task_concurrency"`
	Start       string `xml:"JB_execution_time"`
	Context     Items[struct {
		Name  string `xml:"VA_variable"`
		Value string `xml:"VA_value"`
	}] `xml:"JB_context"`
	Tasks Items[PendingTask] `xml:"JB_ja_tasks"`
}

// PendingTask is a task that has been dispatched at least once.
type PendingTask struct {
	Number int `xml:"JAT_task_number"`
	Errors Items[struct {
		Text string `xml:"QIM_message"`
	}] `xml:"JAT_message_list"`
}

// NotBefore is the time of qsub -a.
func (p Pending) NotBefore() time.Time { return parseStamp(p.Start) }

// Note is our entry in the job's context, or empty.
func (p Pending) Note() string {
	for _, entry := range p.Context.Items {
		if entry.Name == ContextName {
			return entry.Value
		}
	}
	return ""
}

// Pending asks the qmaster about jobs. It leaves out those that have ended.
func (c Client) Pending(ctx context.Context, jobs ...string) ([]Pending, error) {
	out, err := c.inUTC().Run(ctx, "qstat", "-xml", "-j", strings.Join(jobs, ","))
	if err != nil {
		return nil, err
	}
	return ParsePending(out)
}

// ParsePending reads the output of qstat -xml -j.
func ParsePending(data []byte) ([]Pending, error) {
	var doc struct {
		Jobs Items[Pending] `xml:"djob_info"`
	}
	err := DecodeXML(data, &doc)
	return doc.Jobs.Items, err
}
