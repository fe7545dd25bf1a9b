package pbs

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// jobFacts is what a prologue must find out for itself.
type jobFacts struct {
	name        string
	request     place.Request
	attempts    attempts
	interactive bool
}

// readJob asks the MoM's own job file, and the server only where that fails.
func (m *mom) readJob(ctx context.Context, args []string) (jobFacts, error) {
	if len(args) >= 7 { // TORQUE adds the name, the limits, the queue and the account
		request, err := torqueRequest(args[4], readText(m.path("aux", args[0]+"gpu")), m.names, m.Store.Host)
		return jobFacts{name: args[3], request: request}, err
	}
	values, err := m.printJob(ctx, args[0])
	if err != nil {
		return jobFacts{}, err
	}
	if values["exec_vnode"] == "" {
		out, err := m.conf.call(ctx, "qstat", "-f", args[0])
		if err != nil {
			return jobFacts{}, fmt.Errorf("its request cannot be read: %w", err)
		}
		if values, err = parseAttributes(strings.ReplaceAll(out, "\n\t", ""), "    "); err != nil {
			return jobFacts{}, err
		}
	}
	b := booking{values["exec_vnode"], cmp.Or(values["exec_host2"], values["exec_host"]), cmp.Or(values["schedselect"], values["Resource_List.select"])}
	request, elsewhere, err := b.share(m.names, nil)
	if err != nil {
		return jobFacts{}, fmt.Errorf("%w: %w", errRequest, err)
	}
	if elsewhere > 0 {
		return jobFacts{}, fmt.Errorf("%w: it has %s on other hosts, where no prologue runs; add -l place=pack",
			errRequest, text.Count(elsewhere, "GPU"))
	}
	return jobFacts{
		name: values["Job_Name"], request: request, attempts: attempts{number(values["run_count"]), number(values["run_version"])},
		interactive: !slices.Contains([]string{"", "0", "False"}, values["interactive"]),
	}, nil
}

// printJob returns no values where PBS cannot print the job's file.
func (m *mom) printJob(ctx context.Context, id string) (map[string]string, error) {
	program := "printjob.bin" // printjob is a shell script around it, and slower
	if !exists(m.conf.command(program).Path) {
		program = "printjob"
	}
	out, _ := m.conf.call(ctx, program, m.jobFile(id, ".JB"))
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
					errRequest, name+" = ")
			}
			values[name] = value
		}
	}
	return values, nil
}

// torqueRequest follows the grant in $PBS_GPUFILE where TORQUE has made one.
// Else it reads the limits: "gpu=2" or "nodes=1:ppn=2:gpus=2".
func torqueRequest(limits, gpuFile string, r resources, host string) (place.Request, error) {
	if granted := parseGPUFile(gpuFile, host); len(granted) > 0 || strings.TrimSpace(gpuFile) != "" {
		return place.Request{Count: len(granted), Only: granted}, nil
	}
	fields := split(limits, ',')
	firstNode := split(split(cmp.Or(valueOf(fields, "neednodes"), valueOf(fields, "nodes")), '+')[0], ':')
	count, err := parseCount(cmp.Or(valueOf(firstNode, "gpus"), valueOf(fields, r.count())))
	if err != nil {
		err = fmt.Errorf("%w: %w", errRequest, err)
	}
	return place.Request{Count: count}, err
}

// parseGPUFile returns the indices in this host's lines, which read "node1-gpu0".
func parseGPUFile(content, host string) []string {
	var indices []string
	for _, line := range strings.Fields(content) {
		if i := strings.LastIndex(line, "-gpu"); i > 0 && install.ShortHost(line[:i]) == host {
			indices = append(indices, line[i+len("-gpu"):])
		}
	}
	slices.Sort(indices)
	return slices.Compact(indices)
}
