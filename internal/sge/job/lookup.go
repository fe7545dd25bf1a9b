package job

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// BookingOf reads a booking from the execd's own record of the job.
func BookingOf(job jobfile.Job) client.Booking {
	b := client.Booking{
		Name: job.Name, Owner: job.Owner, UID: job.UID, Submitted: job.Submitted,
		Requests: job.Requests, Slots: map[string]int{}, Master: job.Master,
	}
	for _, g := range job.Grants {
		queue, _, _ := strings.Cut(g.Queue, "@")
		b.Slots[queue] += g.Slots
	}
	return b
}

// AskBooking gets a booking from the qmaster, for a job file that is not understood.
// host is this host, as Grid Engine names it; it is not needed on the job's master host.
func AskBooking(ctx context.Context, c client.Client, s Spool, resource, host string) (client.Booking, error) {
	slots, master, err := s.masterSlots()
	if err == nil {
		host = master
	} else if slots, err = askSlots(ctx, c, s, host); err != nil {
		return client.Booking{}, err
	}
	out, err := c.Run(ctx, "qstat", "-xml", "-j", strconv.FormatInt(s.Job, 10))
	if err != nil {
		return client.Booking{}, err
	}
	b, err := parseDetail(out, s, resource, host)
	b.Slots, b.Master = slots, master != ""
	return b, err
}

// masterSlots reads pe_hostfile, which only the master host has, for serial jobs too.
func (s Spool) masterSlots() (slots map[string]int, master string, err error) {
	data, err := files.Read(filepath.Join(s.Dir, "pe_hostfile"), client.SpoolLimit)
	if err != nil {
		return nil, "", err
	}
	return parseHostfile(string(data))
}

func parseHostfile(content string) (slots map[string]int, master string, err error) {
	slots = map[string]int{}
	for line := range strings.Lines(content) {
		var host, instance string
		var n int
		if _, err := fmt.Sscan(line, &host, &n, &instance); err != nil {
			return nil, "", fmt.Errorf("pe_hostfile has the line %q: %w", line, err)
		}
		if master == "" {
			master = host
		}
		if queue, _, _ := strings.Cut(instance, "@"); host == master {
			slots[queue] += n
		}
	}
	if master == "" {
		return nil, "", errors.New("pe_hostfile is empty")
	}
	return slots, master, nil
}

// askSlots counts a parallel job's slots on a host other than its master: qstat prints a row for each.
func askSlots(ctx context.Context, c client.Client, s Spool, host string) (map[string]int, error) {
	rows, err := c.Jobs(ctx, "-g", "t", "-s", "rs", "-q", "*@"+host)
	if err != nil {
		return nil, err
	}
	slots := map[string]int{}
	for _, row := range rows {
		queue, at, _ := strings.Cut(row.Queue, "@")
		sameTask := row.Tasks == "" || row.Tasks == strconv.FormatInt(s.Task, 10)
		if row.ID == strconv.FormatInt(s.Job, 10) && sameTask && install.ShortHost(at) == install.ShortHost(host) {
			slots[queue] += row.Slots
		}
	}
	if len(slots) == 0 {
		return nil, fmt.Errorf("qstat shows no slot of job %s on %s", s.ID(), host)
	}
	return slots, nil
}

type xmlRequest struct {
	Name       string  `xml:"CE_name"`
	Text       string  `xml:"CE_stringval"`
	Amount     float64 `xml:"CE_doubleval"`
	Type       int     `xml:"CE_valtype"`
	Consumable int     `xml:"CE_consumable"`
}

type xmlGrant struct {
	Name   string  `xml:"GRU_name"`
	Host   string  `xml:"GRU_host"`
	Amount float64 `xml:"GRU_amount"`
	IDs    client.Items[struct {
		ID string `xml:"RESL_value"`
	}] `xml:"GRU_resource_map_list"`
}

type xmlJob struct {
	Number    int64                    `xml:"JB_job_number"`
	Name      string                   `xml:"JB_job_name"`
	Owner     string                   `xml:"JB_owner"`
	UID       int                      `xml:"JB_uid"`
	Submitted string                   `xml:"JB_submission_time"`
	Requests  client.Items[xmlRequest] `xml:"JB_hard_resource_list"`
	// Open Cluster Scheduler keeps requests in sets, and lists what it granted on each host.
	Sets client.Items[struct {
		Requests client.Items[xmlRequest] `xml:"JRS_hard_resource_list"`
	}] `xml:"JB_request_set_list"`
	Tasks client.Items[struct {
		Number int64                  `xml:"JAT_task_number"`
		Grants client.Items[xmlGrant] `xml:"JAT_granted_resources_list"`
	}] `xml:"JB_ja_tasks"`
}

// parseDetail reads `qstat -xml -j`. A device grant is taken from here alone:
// SGE_HGR_* in the job's environment may be the submitter's, or another host's.
func parseDetail(data []byte, s Spool, resource, host string) (client.Booking, error) {
	var doc struct {
		Jobs client.Items[xmlJob] `xml:"djob_info"`
	}
	if err := client.DecodeXML(data, &doc); err != nil {
		return client.Booking{}, err
	}
	if len(doc.Jobs.Items) != 1 || doc.Jobs.Items[0].Number != s.Job { // qstat ends with 0 for an unknown job, and for a host that may not ask
		return client.Booking{}, fmt.Errorf("qstat does not show job %d; is this host a submit or an admin host? (qconf -as %s)", s.Job, host)
	}
	job := doc.Jobs.Items[0]
	b := client.Booking{Name: job.Name, Owner: job.Owner, UID: job.UID, Submitted: epoch(job.Submitted)}
	for _, set := range job.Sets.Items {
		job.Requests.Items = append(job.Requests.Items, set.Requests.Items...)
	}
	for _, r := range job.Requests.Items {
		b.Requests = append(b.Requests, jobfile.Request(r))
	}
	for _, task := range job.Tasks.Items {
		for _, g := range task.Grants.Items {
			if task.Number != s.Task || g.Name != resource || g.Amount == 0 && len(g.IDs.Items) == 0 {
				continue
			}
			if b.Granted == nil {
				b.Granted = &client.Grant{}
			}
			if install.ShortHost(g.Host) == install.ShortHost(host) {
				b.Granted.Amount += g.Amount
				for _, unit := range g.IDs.Items {
					b.Granted.Ids = append(b.Granted.Ids, unit.ID)
				}
			}
		}
	}
	return b, nil
}

// epoch reads a time stamp in seconds, or in the finer units of later products.
func epoch(stamp string) time.Time {
	n, err := strconv.ParseInt(stamp, 10, 64)
	if err != nil || n <= 0 {
		return time.Time{}
	}
	for n > 1e11 {
		n /= 1000
	}
	return time.Unix(n, 0)
}
