package client

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// Detail is a job as qstat -xml -j shows it.
type Detail struct {
	Number      int64                `xml:"JB_job_number"`
	Name        string               `xml:"JB_job_name"`
	Owner       string               `xml:"JB_owner"`
	UID         int                  `xml:"JB_uid"`
	Project     string               `xml:"JB_project"`
	Account     string               `xml:"JB_account"`
	Group       string               `xml:"JB_group"`
	Submitted   string               `xml:"JB_submission_time"`
	Environment string               `xml:"JB_pe"` // may be a pattern
	Requests    Items[detailRequest] `xml:"JB_hard_resource_list"`
	Sets        Items[requestSet]    `xml:"JB_request_set_list"` // Open Cluster Scheduler's, in place of Requests
	Tasks       Items[detailTask]    `xml:"JB_ja_tasks"`
}

type requestSet struct {
	Scope    jobfile.Scope        `xml:"JRS_scope"`
	Requests Items[detailRequest] `xml:"JRS_hard_resource_list"`
}

type detailRequest struct {
	Name       string        `xml:"CE_name"`
	Text       string        `xml:"CE_stringval"`
	Amount     float64       `xml:"CE_doubleval"`
	Type       int           `xml:"CE_valtype"`
	Consumable int           `xml:"CE_consumable"`
	Scope      jobfile.Scope `xml:"-"`
}

type detailTask struct {
	Number int64              `xml:"JAT_task_number"`
	Grants Items[detailGrant] `xml:"JAT_granted_resources_list"`
}

type detailGrant struct {
	Name  string `xml:"GRU_name"`
	Host  string `xml:"GRU_host"`
	Units Items[struct {
		ID     string `xml:"RESL_value"`
		Amount string `xml:"RESL_amount"`
	}] `xml:"GRU_resource_map_list"`
}

// Details asks the qmaster about jobs. It leaves out those that qstat does not show:
// qstat ends with 0 for an unknown job, and on Son of Grid Engine also for a host that may not ask.
func (c Client) Details(ctx context.Context, jobs ...string) ([]Detail, error) {
	out, err := c.inUTC().Run(ctx, "qstat", "-xml", "-j", strings.Join(jobs, ","))
	if err != nil {
		return nil, err
	}
	return ParseDetails(out)
}

// ParseDetails reads the output of qstat -xml -j.
func ParseDetails(data []byte) ([]Detail, error) {
	var doc struct {
		Jobs Items[Detail] `xml:"djob_info"`
	}
	err := DecodeXML(data, &doc)
	return doc.Jobs.Items, err
}

// Booking is one task's on one host. The caller adds the task's queues there.
func (d Detail) Booking(task int64, host string) Booking {
	b := Booking{
		Name: d.Name, Owner: d.Owner, UID: d.UID, Project: d.Project, Account: d.Account, Group: d.Group,
		Submitted: parseStamp(d.Submitted), Granted: map[string][]string{},
	}
	for _, set := range append([]requestSet{{Requests: d.Requests}}, d.Sets.Items...) {
		for _, r := range set.Requests.Items {
			r.Scope = set.Scope
			b.Requests = append(b.Requests, jobfile.Request(r))
		}
	}
	for _, t := range d.Tasks.Items {
		for _, g := range t.Grants.Items {
			for _, unit := range g.Units.Items {
				// An id with the amount 0 stays free for other jobs.
				if t.Number == task && install.ShortHost(g.Host) == install.ShortHost(host) && unit.Amount != "0" {
					b.Granted[g.Name] = append(b.Granted[g.Name], unit.ID)
				}
			}
		}
	}
	return b
}

// parseStamp reads a date in UTC, or a count of seconds or of the finer units of later products.
func parseStamp(stamp string) time.Time {
	n, err := strconv.ParseInt(stamp, 10, 64)
	if err != nil || n <= 0 {
		date, _ := time.Parse("2006-01-02T15:04:05", stamp)
		return date
	}
	for n > 1e11 {
		n /= 1000
	}
	return time.Unix(n, 0)
}
