package mom

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// ServerPatience is how long a starting job waits for a call to the server.
const ServerPatience = 3 * time.Second

// askServer returns a record without values if the server does not tell.
func (m *Host) askServer(ctx context.Context, id string) client.Record {
	ctx, cancel := context.WithTimeout(ctx, ServerPatience)
	defer cancel()
	jobs, _ := m.Conf.Jobs(ctx, m.Conf.RecordOf(id))
	if len(jobs) == 0 {
		return client.Record{}
	}
	return jobs[0]
}

// AddSubmitted finds when a job with GPUs was submitted, which no MoM is told.
func (m *Host) AddSubmitted(ctx context.Context, job *hook.Job) {
	if job.Request.Count > 0 {
		job.Submitted = m.askServer(ctx, job.Job).Time("ctime")
	}
}

// CheckUnbooked is for a job that has no GPU on any host. It fails if the job has asked for some beside -l nodes=,
// which PBS accepts and then ignores. The MoM sees neither request, but PBS gives each such job place=scatter.
func (m *Host) CheckUnbooked(ctx context.Context, id, placement string) error {
	if !strings.HasPrefix(placement, "scatter") {
		return nil
	}
	values := m.askServer(ctx, id).Values
	count := client.Number(values["Resource_List."+m.Names.Count()])
	if count <= 0 || values["Resource_List.nodes"] == "" {
		return nil
	}
	return fmt.Errorf("%w: PBS books no GPU for -l %s=%d beside -l nodes=; put it into a chunk, as in -l select=1:ncpus=2:%[2]s=%[3]d",
		ErrRequest, m.Names, count)
}

// Rename gives a job that starts a name that tells of no other GPUs than its own. Subjobs have
// their array's name, so that can only lose its GPUs.
func (m *Host) Rename(ctx context.Context, l ledger.Lease) {
	id, name := m.Conf.RecordOf(l.Job), m.NewName(l)
	if id != l.Job {
		_, name = place.SplitName(name)
	}
	if name == "" || name == l.Name {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, ServerPatience)
	defer cancel()
	err := m.Conf.Rename(ctx, id, name, nil)
	if account, unknown := proc.FindAccount(l.User); err != nil && unknown == nil && account.UID != os.Geteuid() {
		err = m.Conf.Rename(ctx, id, name, account.Credential()) // root need not be an operator
	}
	if err == nil {
		err = m.RecordName(ctx, l, name)
	}
	if err != nil {
		l.Logf(syslog.Warn, "it is not renamed to %s: %v", name, err)
	}
}
