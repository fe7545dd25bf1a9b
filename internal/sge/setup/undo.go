package setup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// undoRecord is what set-up found and cannot tell afterwards. It lies in the cell's common
// directory, where every manager finds it. An empty value stands for "there was none".
type undoRecord struct {
	Version    int               `json:"version"`
	Complexes  map[string]string `json:"complexes"`
	Capacities map[string]string `json:"capacities"` // by host
}

func (s Setup) undoFile() string {
	root, _ := proc.Lookup(s.Client.Environ, "SGE_ROOT")
	cell, _ := proc.Lookup(s.Client.Environ, "SGE_CELL")
	const debianRoot = "/var/lib/gridengine" // its commands are wrappers that need no variables
	return filepath.Join(cmp.Or(root, debianRoot), cmp.Or(cell, "default"), "common", "gpulease-"+string(s.Config.Resource)+".json")
}

func readUndoRecord(path string) (undoRecord, error) {
	o := undoRecord{Version: 1, Complexes: map[string]string{}, Capacities: map[string]string{}}
	data, err := files.Read(path, client.SpoolLimit)
	if errors.Is(err, fs.ErrNotExist) {
		return o, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &o)
	}
	if err == nil && (o.Version != 1 || o.Complexes == nil || o.Capacities == nil) {
		err = errors.New("its format is unknown")
	}
	if err != nil {
		return o, fmt.Errorf("%s: %w", path, err)
	}
	return o, nil
}

// saveUndoRecord saves what is about to change, unless an earlier run has.
func (s Setup) saveUndoRecord(at site, n client.Names) error {
	path := s.undoFile()
	o, err := readUndoRecord(path)
	if err != nil {
		return err
	}
	for _, entry := range n.Definitions(client.PerJob) {
		if _, known := o.Complexes[entry[client.ColumnName]]; !known {
			o.Complexes[entry[client.ColumnName]] = at.complexes.Find(entry[client.ColumnName]).String()
		}
	}
	for _, host := range at.hosts {
		if _, known := o.Capacities[host.name]; !known {
			o.Capacities[host.name] = host.capacities.Get(n.GPU)
		}
	}
	data, err := json.MarshalIndent(o, "", "  ")
	if err != nil {
		return err
	}
	return files.AsOwner(filepath.Dir(path), func() error { return files.ReplaceDurably(path, data) })
}

// Undo takes the queues back to how Install found them. Hosts that another of our queues
// uses keep their sensor and capacity, and the complexes stay until the last queue is undone.
func (s Setup) Undo(ctx context.Context) error {
	at, err := s.read(ctx)
	if err != nil {
		return err
	}
	o, err := readUndoRecord(s.undoFile())
	if err != nil {
		return err
	}
	var remaining []string
	for _, queue := range at.others {
		if isManaged(queue) {
			remaining = append(remaining, queue.Get("qname"))
		}
	}
	inUse, err := readQueueHosts(ctx, s.Client, remaining)
	if err != nil {
		return err
	}
	at.hosts = slices.DeleteFunc(at.hosts, func(h execHost) bool { return slices.Contains(inUse, h.name) })

	// With a sensor and no capacity, or a capacity and no hooks, jobs would start unassigned.
	// So the hosts that had no capacity are closed first, and lose it last.
	n := client.ComplexNames(s.Config.Resource)
	restored, added := map[string][]string{}, []string{}
	for _, host := range at.hosts {
		was, known := o.Capacities[host.name]
		if now := host.capacities.Get(n.GPU); !known || now == was {
			continue
		}
		if restored[cmp.Or(was, "0")] = append(restored[cmp.Or(was, "0")], host.name); was == "" {
			added = append(added, host.name)
		}
	}
	steps := s.capacitySteps("restore the capacity of", n, restored)
	for _, queue := range at.queues {
		steps = append(steps, s.unhookSteps(queue)...)
	}
	steps = append(steps, s.unsensorSteps(at)...)
	if slices.ContainsFunc(at.hosts, func(h execHost) bool { return h.load.Get(n.State) != "" }) && at.complexes.Find(n.State) != nil {
		// A complex cannot be removed while a host has a load value for it.
		steps = append(steps, s.waitStep("stop", at, n, func(reports []hostReport) error {
			if i := slices.IndexFunc(reports, func(r hostReport) bool { return r.reporting }); i >= 0 {
				return fmt.Errorf("%s still reports GPUs; is the sensor also named in the global load_sensor?", reports[i].Name)
			}
			return nil
		}))
	}
	if len(added) > 0 {
		steps = append(steps, qconfStep(s.Client, "remove the capacity", append([]string{"-dattr", "exechost", "complex_values", n.GPU + "=0"}, added...)...))
	}
	if len(remaining) == 0 {
		steps = append(steps, s.restoreComplexSteps(at, n, o)...)
	}
	if err := s.Runner.Run(ctx, steps...); err != nil {
		return err
	}
	s.Runner.Finish("gpulease has no part in " + strings.Join(s.Queues, ", ") + ". Keep its files until the jobs that run now have ended.")
	return nil
}

func (s Setup) unsensorSteps(at site) (steps []plan.Step) {
	for _, host := range at.hosts {
		running := sensors(host.local.Get("load_sensor"))
		if !slices.ContainsFunc(running, isOurSensor) {
			continue
		}
		running = slices.DeleteFunc(running, isOurSensor)
		list := cmp.Or(strings.Join(running, ","), "none")
		if slices.Equal(running, sensors(at.global.Get("load_sensor"))) {
			list = ""
		}
		what := "on " + host.name + ", stop the sensor"
		if local := host.local.With("load_sensor", list); len(local) > 0 {
			steps = append(steps, s.configStep(what, host, local))
		} else {
			steps = append(steps, qconfStep(s.Client, what, "-dconf", host.name))
		}
	}
	if len(steps) > 0 {
		steps = append(steps, s.rereadStep())
	}
	return steps
}

func (s Setup) restoreComplexSteps(at site, n client.Names, o undoRecord) (steps []plan.Step) {
	if len(o.Complexes) == 0 {
		if at.complexes.Find(n.State) != nil {
			s.Runner.Note("the complexes and capacities stay, since " + s.undoFile() + " is not there to say what they were")
		}
		return nil
	}
	wanted := at.complexes
	var changed []string
	for _, entry := range n.Definitions(client.PerJob) {
		name := entry[client.ColumnName]
		if was, known := o.Complexes[name]; known && at.complexes.Find(name).String() != was {
			wanted, changed = wanted.With(name, client.ParseComplexes([]byte(was)).Find(name)), append(changed, name)
		}
	}
	if len(changed) > 0 {
		steps = append(steps, s.complexStep("remove or restore the complexes "+strings.Join(changed, ", "), nil, wanted))
	}
	path := s.undoFile()
	return append(steps, plan.Step{What: "remove " + path, Do: func(context.Context) error {
		return files.AsOwner(filepath.Dir(path), func() error { return os.Remove(path) })
	}})
}
