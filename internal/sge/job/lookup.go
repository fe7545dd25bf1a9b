package job

import (
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// AskBooking gets a booking from the qmaster, for a job file that is not understood.
// host is this host, as Grid Engine names it; it is not needed on the job's master host.
func AskBooking(ctx context.Context, c client.Client, s Spool, host string) (client.Booking, error) {
	queues, hosts, err := s.masterQueues()
	if err == nil {
		host = hosts[0]
	} else {
		queues, err = askQueues(ctx, c, s, host)
	}
	if err != nil {
		return client.Booking{}, err
	}
	details, err := c.Details(ctx, strconv.FormatInt(s.Job, 10))
	if err == nil && (len(details) != 1 || details[0].Number != s.Job) {
		err = fmt.Errorf("qstat does not show job %d", s.Job)
	}
	if err != nil {
		return client.Booking{}, fmt.Errorf("%w; is this host a submit or an admin host? (qconf -as %s)", err, host)
	}
	b := details[0].Booking(s.Task, host)
	b.Queues, b.Master, b.SpansHosts = queues, len(hosts) > 0, len(hosts) != 1
	if b.Master && slices.ContainsFunc(b.Requests, func(r jobfile.Request) bool { return r.Scope == jobfile.SlaveTasks }) {
		b.Environment, err = askEnvironment(ctx, c, s, details[0].Environment)
	}
	return b, err
}

// askEnvironment reads the job's parallel environment. Where the job asked for a pattern, the shepherd's file names the one that it got.
func askEnvironment(ctx context.Context, c client.Client, s Spool, asked string) (jobfile.Environment, error) {
	name := proc.Getenv(s.config(), "pe")
	if matches, _ := path.Match(asked, name); !matches {
		name = asked
	}
	pe, err := c.Show(ctx, "-sp", name)
	isOn := func(setting string) bool { return strings.EqualFold(pe.Get(setting), "true") }
	return jobfile.Environment{JobIsFirstTask: isOn("job_is_first_task"), IgnoresSlaves: isOn("ign_sreq_on_mhost")}, err
}

// masterQueues reads pe_hostfile, which only the master host has, for serial jobs too. That host is the first of hosts.
func (s Spool) masterQueues() (queues []jobfile.Queue, hosts []string, err error) {
	data, err := files.Read(filepath.Join(s.Dir, "pe_hostfile"), client.SpoolLimit)
	if err != nil {
		return nil, nil, err
	}
	return parseHostfile(string(data))
}

func parseHostfile(content string) (queues []jobfile.Queue, hosts []string, err error) {
	for line := range strings.Lines(content) {
		var host, instance string
		var n int
		if _, err := fmt.Sscan(line, &host, &n, &instance); err != nil {
			return nil, nil, fmt.Errorf("pe_hostfile has the line %q: %w", line, err)
		}
		hosts = append(hosts, host)
		if host == hosts[0] {
			queues = append(queues, jobfile.Queue{Name: instance, Slots: n})
		}
	}
	if len(hosts) == 0 {
		return nil, nil, errors.New("pe_hostfile is empty")
	}
	return queues, slices.Compact(hosts), nil
}

// askQueues counts a parallel job's slots on a host other than its master: qstat prints a row for each.
func askQueues(ctx context.Context, c client.Client, s Spool, host string) ([]jobfile.Queue, error) {
	rows, err := c.Jobs(ctx, "-g", "t", "-s", "rs", "-q", "*@"+host)
	if err != nil {
		return nil, err
	}
	var queues []jobfile.Queue
	for _, row := range rows {
		_, at, _ := strings.Cut(row.Queue, "@")
		sameTask := row.Tasks == "" || row.Tasks == strconv.FormatInt(s.Task, 10)
		if row.ID == strconv.FormatInt(s.Job, 10) && sameTask && install.ShortHost(at) == install.ShortHost(host) {
			queues = append(queues, jobfile.Queue{Name: row.Queue, Slots: row.Slots})
		}
	}
	if len(queues) == 0 {
		return nil, fmt.Errorf("qstat shows no slot of job %s on %s", s.ID(), host)
	}
	return queues, nil
}
