package classic

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// jobFacts is what a prologue must find out for itself.
type jobFacts struct {
	name        string
	accounting  ledger.Accounting
	spansHosts  bool
	request     place.Request
	attempts    mom.Attempts
	interactive bool
}

// readJob asks the MoM's own job file, and the server only where that fails.
func (s script) readJob(ctx context.Context) (jobFacts, error) {
	if s.Conf.Dialect == client.TORQUE {
		return s.readTorqueJob(ctx)
	}
	values, err := printJob(ctx, s.Host, s.args[0])
	if err == nil && values["exec_vnode"] == "" {
		values, err = s.qstat(ctx)
	}
	if err != nil {
		return jobFacts{}, err
	}
	b := client.Booking{
		Vnodes: values["exec_vnode"], Hosts: cmp.Or(values["exec_host2"], values["exec_host"]),
		Chunks: cmp.Or(values["schedselect"], values["Resource_List.select"]),
	}
	request, elsewhere, err := b.OnHost(s.Names, nil)
	if err != nil {
		return jobFacts{}, fmt.Errorf("%w: %w", mom.ErrRequest, err)
	}
	if elsewhere > 0 {
		return jobFacts{}, fmt.Errorf("%w: it has %s on other hosts, where no prologue runs; add -l place=pack",
			mom.ErrRequest, text.Count(elsewhere, "GPU"))
	}
	if request.Count == 0 {
		err = s.CheckUnbooked(ctx, s.args[0], values["Resource_List.place"])
	}
	return jobFacts{
		name: values["Job_Name"], request: request, accounting: mom.AccountingOf(values), spansHosts: mom.SpansHosts(b.Hosts),
		attempts:    mom.Attempts{RunCount: client.Number(values["run_count"]), RunVersion: client.Number(values["run_version"])},
		interactive: !slices.Contains([]string{"", "0", "False"}, values["interactive"]),
	}, err
}

func (s script) qstat(ctx context.Context) (map[string]string, error) {
	out, err := s.Conf.Call(ctx, "qstat", "-f", s.args[0])
	if err != nil {
		return nil, fmt.Errorf("its request cannot be read: %w", err)
	}
	return parseAttributes(strings.ReplaceAll(out, "\n\t", ""), "    ")
}

// printJob returns no values where PBS cannot print the job's file.
func printJob(ctx context.Context, m *mom.Host, id string) (map[string]string, error) {
	program := "printjob.bin" // printjob is a shell script around it, and slower
	if !client.Exists(m.Conf.Command(program).Path) {
		program = "printjob"
	}
	out, _ := m.Conf.Call(ctx, program, m.JobFile(id, ".JB"))
	return parseAttributes(out, "")
}

// parseAttributes reads the "name = value" lines that decide on a job's GPUs. A submitter can
// add such a line, through a line end in a variable, but cannot take PBS's own away.
// So a name that comes twice is refused. If it only says what the job is counted under, it is left empty instead.
func parseAttributes(out, indent string) (map[string]string, error) {
	wanted := []string{
		"exec_vnode", "exec_host", "exec_host2", "exec_gpus", "schedselect", "Resource_List.select",
		"Resource_List.place", "queue", "Job_Name", "run_count", "run_version", "interactive",
	}
	labels, values := []string{"project", "Account_Name"}, map[string]string{}
	for line := range strings.Lines(out) {
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " = ")
		name, ok := strings.CutPrefix(name, indent)
		switch old, twice := values[name]; {
		case !ok || !slices.Contains(wanted, name) && !slices.Contains(labels, name):
		case !twice || old == value:
			values[name] = value
		case slices.Contains(labels, name):
			values[name] = ""
		default:
			return nil, fmt.Errorf("%w: a variable has a line that starts with %q, like PBS's own; submit it without that variable",
				mom.ErrRequest, name+" = ")
		}
	}
	return values, nil
}
