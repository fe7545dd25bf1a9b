package job

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/usage"
)

// noAccount is the account that Grid Engine gives a job that names none.
const noAccount = "sge"

// accountingOf takes the first of a job's queues on this host.
func accountingOf(b client.Booking) ledger.Accounting {
	a := ledger.Accounting{Project: b.Project, Account: b.Account, Group: b.Group}
	if a.Account == noAccount {
		a.Account = ""
	}
	if len(b.Queues) > 0 {
		a.Queue, _, _ = strings.Cut(b.Queues[0].Name, "@")
	}
	return a
}

// addUsage adds to what the shepherd has measured. The execd of Open Cluster Scheduler sends every line of that
// file to the qmaster, and that of Son of Grid Engine only those that it knows. A job that did not start has no file.
func (s Spool) addUsage(totals []usage.Total) error {
	var lines strings.Builder
	for _, total := range totals {
		fmt.Fprintf(&lines, "%s=%d\n", total.Name, total.Value)
	}
	if err := s.append("usage", lines.String()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
