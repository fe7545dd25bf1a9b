package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/files"
)

// Undo takes the queues back to how Install found them. Hosts that another of our queues
// uses keep their sensor and capacity, and the complexes stay until the last queue is undone.
func (s Setup) Undo(ctx context.Context) error {
	at, err := s.survey(ctx)
	if err != nil {
		return err
	}
	at = at.withLeftOut()
	stays := func(q queue) bool { return !q.chosen && q.isManaged() }
	leaving := at
	leaving.hosts = slices.DeleteFunc(slices.Clone(at.hosts), func(h execHost) bool { return slices.ContainsFunc(h.queues, stays) })
	u, err := s.planUndo(ctx, leaving, !slices.ContainsFunc(at.queues, stays))
	if err != nil {
		return err
	}
	jobs, err := s.Client.Jobs(ctx, "-g", "t")
	if err != nil {
		return err
	}
	found := s.reviewUndo(at, jobs, u)
	if err := s.refusal(found); err != nil {
		return fmt.Errorf("nothing is changed, since %w", err)
	}
	var unhook []plan.Step
	for _, q := range at.chosenQueues() {
		unhook = append(unhook, s.unhookSteps(at, q)...)
	}
	if err := s.Runner.Run(ctx, s.undoSteps(leaving, u, unhook)...); err != nil {
		return err
	}
	s.note(found)
	for _, line := range u.notes {
		s.Runner.Note(line)
	}
	s.Runner.Finish("gpulease has no part in " + strings.Join(s.Queues, ", ") + ". Keep its files until the jobs that run now have ended.")
	return nil
}

// rollBack takes back the steps before the hooks, from the hosts that have no hooks, and returns cause.
func (s Setup) rollBack(ctx context.Context, cause error) error {
	at, err := s.survey(ctx)
	if err != nil {
		return errors.Join(cause, err)
	}
	at.hosts = slices.DeleteFunc(at.hosts, func(h execHost) bool { return !h.isNew() })
	if len(at.hosts) == 0 {
		return cause
	}
	s.Runner.Note("set-up cannot go on, and takes its steps back")
	u, err := s.planUndo(ctx, at, !slices.ContainsFunc(at.queues, queue.isManaged))
	if err == nil {
		err = s.Runner.Run(ctx, s.undoSteps(at, u, nil)...)
	}
	if err != nil {
		return errors.Join(cause, err)
	}
	return fmt.Errorf("the steps were taken back, since %w", cause)
}

// undoPlan is what an undo does to capacities and complexes.
type undoPlan struct {
	capacities  map[string]string          // to restore, by host; "" removes one
	complexes   map[string]string          // to restore, by name; "" removes one
	values      map[string]client.Settings // to remove, by host
	reportTimes map[string]string          // to restore, by host
	jsv         bool                       // is to be removed
	last        bool                       // the record is no longer needed
	notes       []string
}

func (s Setup) planUndo(ctx context.Context, at site, last bool) (undoPlan, error) {
	record, err := readUndoRecord(s.undoFile())
	if err != nil {
		return undoPlan{}, err
	}
	u := undoPlan{last: last && len(record.Complexes) > 0, jsv: last}
	u.restoreKinds(at, record)
	u.restoreCapacities(at, record)
	if last && !u.last && at.complexes.Find(at.names.State) != nil {
		u.notes = append(u.notes, "the complexes and capacities stay, since "+s.undoFile()+" is not there to say what they were")
	}
	if !u.last {
		return u, nil
	}
	r := &reader{ctx: ctx, client: s.Client}
	uses := client.Settings{{Name: "the scheduler's configuration", Value: r.text("-ssconf")}}
	for _, name := range slices.DeleteFunc(r.list("-srqsl"), func(name string) bool { return name == quotaName(at.names) }) {
		uses = append(uses, client.Setting{Name: "the resource quota set " + name, Value: r.settings("-srqs", name).Values("limit")})
	}
	for _, q := range at.queues {
		uses = append(uses,
			client.Setting{Name: q.name, Value: q.settings.Values("complex_values", "load_thresholds", "suspend_thresholds")})
	}
	for _, h := range r.hosts(append(r.list("-sel"), "global")) {
		if was, restored := u.capacities[h.name]; restored {
			h.capacities = h.capacities.With(at.names.GPU, was)
		}
		for _, value := range u.values[h.name] {
			h.capacities = h.capacities.With(value.Name, "")
		}
		uses = append(uses, client.Setting{Name: h.name, Value: strings.ReplaceAll(h.capacities.String(), " ", "=")})
	}
	u.restoreComplexes(at, record, uses)
	return u, r.err
}

func (u *undoPlan) restoreCapacities(at site, record undoRecord) {
	u.capacities = map[string]string{}
	for _, h := range at.hosts {
		now := h.capacities.Get(at.names.GPU)
		was, known := record.Capacities[h.name]
		set, knowsSet := record.SetCapacities[h.name]
		// The second is also what an interrupted undo leaves. No release has written a map.
		isOurs := (now == set || !knowsSet || was == "" && now == "0") && !strings.Contains(now+was, "(")
		switch {
		case !known || now == was:
		case isOurs:
			u.capacities[h.name] = was
		default:
			u.notes = append(u.notes, fmt.Sprintf("the capacity of %s stays as it is, since it was changed after set-up", h.name))
		}
	}
}

// restoreComplexes leaves those that the site has changed or now uses. uses has the text of each place that can name one.
func (u *undoPlan) restoreComplexes(at site, record undoRecord, uses client.Settings) {
	u.complexes = map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(record.Complexes)) {
		was, now := record.Complexes[name], at.complexes.Find(name).String()
		user := slices.IndexFunc(uses, func(s client.Setting) bool { return namesComplex(s.Value, name) })
		switch {
		case now == was:
		case now != cmp.Or(record.SetComplexes[name], now):
			u.notes = append(u.notes, "the complex "+name+" stays as it is, since it was changed after set-up")
		case was == "" && user >= 0:
			u.notes = append(u.notes, "the complex "+name+" stays, since "+uses[user].Name+" uses it")
		default:
			u.complexes[name] = was
		}
	}
}

// loadValues names those that must be gone in the end: the ones that only our sensor reports, and those of removed complexes.
func (u *undoPlan) loadValues(n client.Names) []string {
	names := []string{n.State, n.Time}
	for name, was := range u.complexes {
		if was == "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// namesComplex reports whether settings have name=VALUE in a list.
func namesComplex(settings, name string) bool {
	return strings.Contains(strings.NewReplacer(",", " ", "\n", " ", "=", "= ").Replace(" "+settings), " "+name+"= ")
}

// reviewUndo finds the jobs that an undo would harm. jobs has a row for each host of a parallel job.
func (s Setup) reviewUndo(at site, jobs []client.Listed, u undoPlan) (f findings) {
	if !slices.ContainsFunc(at.chosenQueues(), queue.isManaged) {
		return nil
	}
	stop := "keep new jobs out with qmod -d " + strings.Join(s.Queues, ",") + ", and wait for it to end"
	rows := map[string]int{}
	for _, job := range jobs {
		rows[job.ID+"."+job.Tasks]++
	}
	for _, job := range jobs {
		name, _, _ := strings.Cut(job.Queue, "@")
		h, onOurHost := at.hostOf(job)
		i := slices.IndexFunc(h.queues, func(q queue) bool { return q.chosen && q.name == name })
		switch {
		case job.Queue == "":
			if lost := lostRequest(at, job, u); lost != "" {
				f.add(obstacle, "job "+job.ID, "it waits for "+lost+", which no host here will have after the undo",
					"let it run first, delete it, or change its request with qalter -l")
			}
		case !onOurHost || i < 0 || !isOurHook(h.setting(h.queues[i], "prolog")):
		case countGPUs(job, h.config, at.resource()) > 0:
			f.add(obstacle, "job "+job.ID, "it holds GPUs, which jobs that start after the undo would know nothing of", stop)
		case rows[job.ID+"."+job.Tasks] > 1 && isOurStarter(h.setting(h.queues[i], starterMethod)):
			f.add(obstacle, "job "+job.ID, "it is parallel, and cannot start further tasks without the sensor", stop)
		}
	}
	return f
}

// lostRequest returns a complex that a job asks for and that the undo takes from our hosts, or "".
func lostRequest(at site, job client.Listed, u undoPlan) string {
	elsewhere := func(request string) bool {
		name, _, _ := strings.Cut(request, "@")
		return !slices.ContainsFunc(at.chosenQueues(), func(q queue) bool { return q.name == name })
	}
	if !u.last && (len(job.Queues) == 0 || slices.ContainsFunc(job.Queues, elsewhere)) {
		return ""
	}
	keepsGPUs := slices.ContainsFunc(at.hosts, func(h execHost) bool {
		if was, restored := u.capacities[h.name]; restored {
			h.capacities = h.capacities.With(at.names.GPU, was)
		}
		return h.offers(at.names.GPU)
	})
	for _, name := range append(at.names.Reported(), at.names.Kinds, at.names.Whole, at.names.Share, at.names.GPU) {
		if job.AsksFor(name) && (name != at.names.GPU || !keepsGPUs) {
			return name
		}
	}
	return ""
}

// undoSteps puts the steps in order. With a sensor and no capacity, or a capacity and no hooks, jobs
// would start unassigned. So the hosts that had no capacity are closed first, and lose it last.
func (s Setup) undoSteps(at site, u undoPlan, unhook []plan.Step) []plan.Step {
	first := map[string]string{}
	var added []string
	for _, h := range at.hosts {
		was, restored := u.capacities[h.name]
		if restored && cmp.Or(was, "0") != h.capacities.Get(at.names.GPU) {
			first[h.name] = cmp.Or(was, "0")
		}
		if restored && was == "" {
			added = append(added, h.name)
		}
	}
	sensorSteps := s.removeSensorSteps(at.global, at.hosts, u.reportTimes)
	if len(sensorSteps) > 0 {
		sensorSteps = append(sensorSteps, s.rereadStep())
	}
	var steps []plan.Step
	if u.jsv {
		steps = at.jsv.removalSteps()
	}
	values := map[string][]string{}
	for _, h := range at.hosts {
		values[u.values[h.name].SortedPairs()] = append(values[u.values[h.name].SortedPairs()], h.name)
	}
	steps = append(steps, s.quotaSteps(at, at.quotaWithout(func(execHost) bool { return true }))...)
	steps = slices.Concat(steps, s.capacitySteps("restore the capacity of", at.names, first),
		s.valueSteps("remove the kinds of GPU from", "-dattr", values), unhook, sensorSteps)
	steps = append(steps, s.stopSteps(at, u.loadValues(at.names))...)
	if len(added) > 0 {
		steps = append(steps, qconfStep(s.Client, "remove the capacity",
			append([]string{"-dattr", "exechost", "complex_values", at.names.GPU + "=0"}, added...)...))
	}
	if len(u.complexes) > 0 {
		wanted := at.complexes
		for name, was := range u.complexes {
			wanted = wanted.With(name, client.ParseComplexes([]byte(was)).Find(name))
		}
		steps = append(steps,
			s.complexStep("remove or restore the complexes "+strings.Join(slices.Sorted(maps.Keys(u.complexes)), ", "), nil, wanted))
	}
	if u.last {
		path := s.undoFile()
		steps = append(steps, plan.Step{What: "remove " + path, Do: func(context.Context) error {
			return files.AsOwner(filepath.Dir(path), func() error { return os.Remove(path) })
		}})
	}
	return steps
}
