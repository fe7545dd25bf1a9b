package classic

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// jobFacts is what a prologue must find out for itself.
type jobFacts struct {
	name        string
	request     place.Request
	attempts    mom.Attempts
	interactive bool
}

// readJob asks the MoM's own job file, and the server only where that fails.
func readJob(ctx context.Context, m *mom.Host, args []string) (jobFacts, error) {
	if len(args) >= 7 { // TORQUE adds the name, the limits, the queue and the account
		request, err := torqueRequest(args[4], client.ReadText(m.Path("aux", args[0]+"gpu")), m.Names, m.Store.Host)
		return jobFacts{name: args[3], request: request}, err
	}
	values, err := printJob(ctx, m, args[0])
	if err != nil {
		return jobFacts{}, err
	}
	if values["exec_vnode"] == "" {
		out, err := m.Conf.Call(ctx, "qstat", "-f", args[0])
		if err != nil {
			return jobFacts{}, fmt.Errorf("its request cannot be read: %w", err)
		}
		if values, err = parseAttributes(strings.ReplaceAll(out, "\n\t", ""), "    "); err != nil {
			return jobFacts{}, err
		}
	}
	b := client.Booking{
		Vnodes: values["exec_vnode"], Hosts: cmp.Or(values["exec_host2"], values["exec_host"]),
		Chunks: cmp.Or(values["schedselect"], values["Resource_List.select"]),
	}
	request, elsewhere, err := b.OnHost(m.Names, nil)
	if err != nil {
		return jobFacts{}, fmt.Errorf("%w: %w", mom.ErrRequest, err)
	}
	if elsewhere > 0 {
		return jobFacts{}, fmt.Errorf("%w: it has %s on other hosts, where no prologue runs; add -l place=pack",
			mom.ErrRequest, text.Count(elsewhere, "GPU"))
	}
	return jobFacts{
		name: values["Job_Name"], request: request, attempts: mom.Attempts{RunCount: client.Number(values["run_count"]), RunVersion: client.Number(values["run_version"])},
		interactive: !slices.Contains([]string{"", "0", "False"}, values["interactive"]),
	}, nil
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
// So a name that comes twice is refused.
func parseAttributes(out, indent string) (map[string]string, error) {
	wanted := []string{
		"exec_vnode", "exec_host", "exec_host2", "schedselect", "Resource_List.select",
		"Job_Name", "run_count", "run_version", "interactive",
	}
	values := map[string]string{}
	for line := range strings.Lines(out) {
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " = ")
		if name, ok := strings.CutPrefix(name, indent); ok && slices.Contains(wanted, name) {
			if old, twice := values[name]; twice && old != value {
				return nil, fmt.Errorf("%w: one of its variables has a line that starts with %q, like PBS's own record; submit it without that variable",
					mom.ErrRequest, name+" = ")
			}
			values[name] = value
		}
	}
	return values, nil
}

// torqueRequest follows the grant in $PBS_GPUFILE where TORQUE has made one.
// Else it reads the limits: "gpu=2" or "nodes=1:ppn=2:gpus=2".
func torqueRequest(limits, gpuFile string, r client.Resources, host string) (place.Request, error) {
	if granted := client.ParseGPUFile(gpuFile, host); len(granted) > 0 || strings.TrimSpace(gpuFile) != "" {
		return place.Request{Count: len(granted), Only: granted}, nil
	}
	fields := client.Split(limits, ',')
	firstNode := client.Split(client.Split(cmp.Or(client.ValueOf(fields, "neednodes"), client.ValueOf(fields, "nodes")), '+')[0], ':')
	count, err := client.ParseCount(cmp.Or(client.ValueOf(firstNode, "gpus"), client.ValueOf(fields, r.Count())))
	if err != nil {
		err = fmt.Errorf("%w: %w", mom.ErrRequest, err)
	}
	return place.Request{Count: count}, err
}
