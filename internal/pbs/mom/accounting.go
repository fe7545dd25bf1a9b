package mom

import (
	"context"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
)

// noProject is the project that PBS gives a job that names none.
const noProject = "_pbs_project_default"

// AccountingOf reads a job's attributes.
func AccountingOf(values map[string]string) ledger.Accounting {
	a := ledger.Accounting{Project: values["project"], Account: values["Account_Name"], Group: values["egroup"], Queue: values["queue"]}
	if a.Project == noProject {
		a.Project = ""
	}
	return a
}

// AskProject returns a job's project, or nothing if the server does not tell.
func (m *Host) AskProject(ctx context.Context, id string) string {
	return AccountingOf(m.askServer(ctx, id).Values).Project
}

// SpansHosts reports whether a list of a job's places names several hosts. It takes an exec_host, or the lines of a node file.
func SpansHosts(places string) bool { return client.NodeAt(places, 1) != "" }
