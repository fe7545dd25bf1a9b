package hook

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/usage"
)

const (
	modelCards = 4
	// Each card's counter begins here, and grows by 1 Wh for a job's work and by 1,000 Wh for a health check.
	counterWh = 500_000
	mjPerWh   = 3600_000
	// Every unit has this much memory. The last card is set aside for shares.
	unitMiB, sharedCard = 4096, modelCards - 1
)

// record is a unit as it was when somebody got it, or drained it.
type record struct {
	unit string
	card int
}

type modelJob struct {
	number   int
	units    []record
	wh       uint64
	shareMiB int64
}

type modelCommand struct {
	record
	gates    claim.Bound
	shareMiB int64
}

// model is who should have what. It knows nothing of how the product keeps track.
type model struct {
	host
	layout   [modelCards]int // 0 for a whole card; else the number of its two slices' generation
	counter  [modelCards]uint64
	busy     map[string]bool // by unit
	live     []*modelJob
	dead     []*modelJob // leases that the ledger may still list
	commands []modelCommand
	drains   []record
	// want is the energy that each finished job's one usage record must show, or -1 if that is unknown.
	want       map[string]float64
	ledgerLost bool
	next       int
}

func (m *model) units(card int) []record {
	if m.layout[card] == 0 {
		return []record{{id(card), card}}
	}
	return []record{{fmt.Sprintf("MIG-%d-%da", card, m.layout[card]), card}, {fmt.Sprintf("MIG-%d-%db", card, m.layout[card]), card}}
}

func (m *model) all() (units []record) {
	for card := range modelCards {
		units = append(units, m.units(card)...)
	}
	return units
}

// covered is the units that records stand for now.
func (m *model) covered(records ...record) (units []string) {
	for _, r := range records {
		for _, u := range m.units(r.card) {
			if u == r || !slices.Contains(m.units(r.card), r) {
				units = append(units, u.unit)
			}
		}
	}
	return units
}

func (m *model) heldByJobs() (units []string) {
	for _, job := range slices.Concat(m.live, m.dead) {
		units = append(units, m.covered(job.units...)...)
	}
	return units
}

func (m *model) free() (units []string) {
	taken := append(m.heldByJobs(), m.covered(m.drains...)...)
	for _, c := range m.commands {
		taken = append(taken, m.covered(c.record)...)
	}
	for _, u := range m.all() {
		if !slices.Contains(taken, u.unit) && !m.busy[u.unit] {
			units = append(units, u.unit)
		}
	}
	return units
}

// room is the largest share that a unit can take. A record of a unit that is gone leaves none on its card.
func (m *model) room(unit record) int64 {
	if slices.Contains(m.free(), unit.unit) {
		return unitMiB
	}
	room, held := int64(unitMiB), false
	take := func(shareMiB int64, records ...record) {
		if slices.Contains(m.covered(records...), unit.unit) {
			held, room = true, room-shareMiB
			if shareMiB == 0 || !slices.Contains(records, unit) {
				room = 0
			}
		}
	}
	take(0, m.drains...)
	for _, job := range slices.Concat(m.live, m.dead) {
		take(job.shareMiB, job.units...)
	}
	for _, c := range m.commands {
		take(c.shareMiB, c.record)
	}
	if !held {
		return 0
	}
	return max(room, 0)
}

func drawShare(t *rapid.T) int64 {
	return rapid.SampledFrom([]int64{0, 0, 0, 1024, 1500, 3072}).Draw(t, "share MiB")
}

func (m *model) writeCards(t rapid.TB) {
	device := func(r record) gpu.Device {
		d := gpu.Device{UUID: r.unit, MemoryTotalMiB: new(int64(unitMiB)), Processes: []gpu.Process{}}
		if m.busy[r.unit] {
			d.Processes = []gpu.Process{{PID: 1 << 30, Type: gpu.Compute}}
		}
		return d
	}
	var inventory gpu.Inventory
	for i := range modelCards {
		card := device(record{id(i), i})
		card.BusID, card.EnergyMJ, card.MIG = fmt.Sprintf("0000:0%d:00.0", i), new((counterWh+m.counter[i])*mjPerWh), m.layout[i] != 0
		for _, u := range m.units(i) {
			if card.MIG {
				card.Slices = append(card.Slices, device(u))
			}
		}
		inventory.GPUs = append(inventory.GPUs, card)
	}
	data, _ := json.Marshal(inventory)
	must(t, os.WriteFile(string(m.Config.Probe.Simulate), data, 0o644))
}

func (m *model) recordOf(t *rapid.T, unit string) record {
	i := slices.IndexFunc(m.all(), func(r record) bool { return r.unit == unit })
	if i < 0 {
		t.Fatalf("%s is given out, and the host has %v", unit, m.all())
	}
	return m.all()[i]
}

// reclaim follows any flow that frees the leases of dead jobs.
func (m *model) reclaim() {
	m.ledgerLost = false
	m.dead = slices.DeleteFunc(m.dead, func(job *modelJob) bool {
		return job.shareMiB > 0 || !slices.ContainsFunc(m.covered(job.units...), func(unit string) bool { return m.busy[unit] })
	})
}

func (m *model) sweep(t *rapid.T) {
	_, err := m.Sweep(context.Background())
	must(t, err)
	m.reclaim()
}

// withCheck runs a flow with a health check that burns energy, as a sweep in its midst sees.
func (m *model) withCheck(t *rapid.T, flow func(Hook)) {
	if m.ledgerLost || !rapid.Bool().Draw(t, "checked") {
		flow(m.Hook)
		return
	}
	checked, started, proceed := *m.Node, filepath.Join(m.dir, "started"), filepath.Join(m.dir, "proceed")
	checked.Config.Health.Check = config.Path(filepath.Join(m.dir, "check"))
	script := fmt.Sprintf("#!/bin/sh\n: >%s; until [ -e %s ]; do sleep 0.002; done\n", started, proceed)
	must(t,
		errors.Join(os.WriteFile(string(checked.Config.Health.Check), []byte(script), 0o755), os.RemoveAll(started), os.RemoveAll(proceed)))
	done := make(chan struct{})
	go func() { defer close(done); flow(Hook{Node: &checked}) }()
	for _, err := os.Stat(started); err != nil; _, err = os.Stat(started) {
		select {
		case <-done:
			return
		case <-time.After(time.Millisecond):
		}
	}
	stored, err := m.Store.Read()
	must(t, err)
	for _, l := range stored.Leases {
		if l.State == ledger.Testing || l.Worker.Active(time.Now()) {
			if l.Assignment.Share.MiB > 0 {
				t.Fatalf("a health check runs beside the neighbours of %s", l.Job)
			}
			for _, card := range l.Cards() {
				m.counter[card] += 1000
			}
		}
	}
	m.writeCards(t)
	_, err = m.Sweep(context.Background())
	must(t, errors.Join(err, os.WriteFile(proceed, nil, 0o644)))
	<-done
}

func (m *model) acquire(t *rapid.T) {
	count, shareMiB := rapid.IntRange(1, 2).Draw(t, "count"), drawShare(t)
	if shareMiB > 0 {
		count = 1
	}
	m.next++
	m.reclaim()
	var usable []string
	for _, u := range m.all() {
		whole := shareMiB == 0 && u.card != sharedCard && slices.Contains(m.free(), u.unit) && (count == 1 || m.layout[u.card] == 0)
		if whole || shareMiB > 0 && u.card == sharedCard && m.room(u) >= shareMiB {
			usable = append(usable, u.unit)
		}
	}
	request := m.job(m.next, count)
	request.Request.ShareMiB = shareMiB
	var l ledger.Lease
	var err error
	m.withCheck(t, func(h Hook) { l, err = h.Acquire(context.Background(), request) })
	if enough := len(usable) >= count; enough != (err == nil) {
		t.Fatalf("%v are usable, and %+v gave %v", usable, request.Request, err)
	}
	job := &modelJob{number: m.next, shareMiB: shareMiB}
	for _, unit := range l.Assignment.IDs {
		if !slices.Contains(usable, unit) {
			t.Fatalf("granted %s while only %v are usable", unit, usable)
		}
		job.units = append(job.units, m.recordOf(t, unit))
	}
	if err == nil {
		m.live = append(m.live, job)
	}
}

func (m *model) someJob(t *rapid.T) *modelJob {
	if len(m.live) == 0 {
		t.Skip()
	}
	return m.live[rapid.IntRange(0, len(m.live)-1).Draw(t, "job")]
}

// repeat asks again for a running job, as a restarted sensor does. Whatever fails then, the job keeps its GPUs.
func (m *model) repeat(t *rapid.T) {
	running := m.someJob(t)
	job, again := m.job(running.number, len(running.units)), *m.Node
	again.Config.Job.ExclusiveMode = true // which a simulation refuses
	blocker := filepath.Join(m.dir, "."+filepath.Base(job.Receipt)+".new")
	must(t, os.MkdirAll(filepath.Join(blocker, "in the way"), 0o755))
	l, err := Hook{Node: &again}.Acquire(context.Background(), job)
	must(t, os.RemoveAll(blocker))
	if err == nil && l.Assignment.IDs[0] != running.units[0].unit {
		t.Fatalf("a repeat gave %v", l.Assignment.IDs)
	}
	m.sweep(t)
}

func (m *model) work(t *rapid.T) {
	job := m.someJob(t)
	if job.shareMiB > 0 || m.layout[job.units[0].card] != 0 || job.units[0].unit != id(job.units[0].card) {
		t.Skip()
	}
	job.wh++
	m.counter[job.units[0].card]++
	m.writeCards(t)
}

func (m *model) end(t *rapid.T, epilog bool) {
	running := m.someJob(t)
	if epilog && running.shareMiB == 0 && slices.ContainsFunc(m.covered(running.units...), func(unit string) bool { return m.busy[unit] }) {
		t.Skip() // the epilog would wait for the process to die
	}
	job := m.job(running.number, 0)
	m.live = slices.DeleteFunc(m.live, func(other *modelJob) bool { return other == running })
	if _, unknown := m.want[job.Job]; !unknown {
		m.want[job.Job] = float64(running.wh)
	}
	if !epilog {
		m.want[job.Job], m.dead = -1, append(m.dead, running)
		must(t, os.RemoveAll(job.Witness.File))
		return
	}
	limited := *m.Node
	if rapid.Bool().Draw(t, "under the job's limits") {
		limited.Store.DataDir = "/dev/null/full"
	}
	own := m.Node
	m.Node = &limited
	var err error
	m.withCheck(t, func(h Hook) { err = h.Release(context.Background(), job.Job, job.Run) })
	m.Node = own
	must(t, errors.Join(err, m.Release(context.Background(), job.Job, job.Run), os.RemoveAll(job.Witness.File)))
	m.sweep(t)
}

// claim does as qwrap does. A guest is a command that shares, or that runs under another.
func (m *model) claim(t *rapid.T) {
	unit, share := rapid.SampledFrom(m.all()).Draw(t, "unit"), rapid.Bool().Draw(t, "share")
	taking := node.Taking{Gates: m.Gates, Request: place.Request{Count: 1, Only: []string{unit.unit}, Share: share}}
	m.next++
	if share {
		taking.Mode = claim.Sharing
	} else {
		taking.Request.ShareMiB = drawShare(t)
		taking.Share = gpu.NewShare(taking.Request.ShareMiB, fmt.Sprint("command", m.next))
	}
	taking.Judge = func(correct func(claim.List)) (node.View, error) {
		p, probeErr := m.Probe(context.Background(), 0)
		facts, err := m.Gather(p.GPUs)
		correct(facts.Gates)
		return node.Judge(facts, m.Config).Where(func(u node.Unit) bool { return u.ID() == unit.unit }), errors.Join(probeErr, err)
	}
	view, err := taking.Judge(func(claim.List) {})
	var gates claim.Bound
	if err == nil {
		_, gates, _, err = taking.Take(view)
	}
	allowed := slices.Contains(m.free(), unit.unit) || share &&
		!slices.Contains(append(m.heldByJobs(), m.covered(m.drains...)...), unit.unit)
	hasShares := slices.ContainsFunc(m.commands, func(c modelCommand) bool { return c.record == unit && c.shareMiB > 0 })
	allowed = allowed && unit.card != sharedCard && !hasShares
	if taking.Share.MiB > 0 {
		allowed = m.room(unit) >= taking.Share.MiB
	}
	if err == nil {
		m.commands = append(m.commands, modelCommand{unit, gates, taking.Share.MiB})
	}
	if (err == nil) != (allowed && !m.ledgerLost) {
		t.Fatalf("a claim on %s gave %v, and %v are free", unit.unit, err, m.free())
	}
}

func (m *model) endCommand(t *rapid.T) {
	if len(m.commands) == 0 {
		t.Skip()
	}
	i := rapid.IntRange(0, len(m.commands)-1).Draw(t, "command")
	m.commands[i].gates.Close()
	m.commands = slices.Delete(m.commands, i, i+1)
}

// service drains or resumes a whole card.
func (m *model) service(t *rapid.T) {
	card, drain := rapid.IntRange(0, modelCards-1).Draw(t, "card"), rapid.Bool().Draw(t, "drain")
	m.sweep(t)
	view, err := m.Look(context.Background(), 0)
	must(t, err)
	named, err := view.Named(fmt.Sprint(card))
	must(t, err)
	m.drains = slices.DeleteFunc(m.drains, func(r record) bool { return r.card == card })
	if drain {
		m.drains = append(m.drains, record{id(card), card})
		must(t, m.Drain(context.Background(), view, named, "test"))
	} else {
		must(t, m.Resume(context.Background(), view, named))
	}
}

func (m *model) reslice(t *rapid.T) {
	card := rapid.IntRange(0, modelCards-1).Draw(t, "card")
	for _, u := range m.units(card) {
		delete(m.busy, u.unit)
	}
	m.next++
	m.layout[card] = m.next * rapid.IntRange(0, 1).Draw(t, "split")
	m.writeCards(t)
	for _, job := range m.live {
		m.want[m.job(job.number, 0).Job] = -1
	}
}

// loseLedger damages or removes the state, which no hook has noticed yet.
func (m *model) loseLedger(t *rapid.T) {
	m.ledgerLost = true
	if rapid.Bool().Draw(t, "removed") {
		must(t, os.RemoveAll(m.Store.StateDir))
	} else {
		must(t, errors.Join(os.MkdirAll(m.Store.StateDir, 0o755),
			os.WriteFile(filepath.Join(m.Store.StateDir, "ledger.json"), []byte(`{"vers`), 0o644)))
	}
}

// reboot leaves only what is on disk, and may give the host a new name.
func (m *model) reboot(t *rapid.T) {
	receipts, _ := filepath.Glob(m.Store.Receipts)
	for _, path := range receipts {
		data, err := os.ReadFile(path)
		must(t, errors.Join(err, os.WriteFile(path, bytes.ReplaceAll(data, []byte(proc.BootID()), []byte("earlier")), 0o644)))
	}
	for _, job := range m.live {
		m.want[m.job(job.number, 0).Job] = -1
	}
	for _, c := range m.commands {
		c.gates.Close()
	}
	m.live, m.dead, m.commands = nil, nil, nil
	must(t, os.RemoveAll(m.Store.StateDir))
	m.rename(t)
	m.sweep(t)
}

func (m *model) rename(t *rapid.T) {
	m.Store.Host = rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "name")
}

// check compares the host's own view with the model.
func (m *model) check(t *rapid.T) {
	view, err := m.Look(context.Background(), 0)
	if (err != nil) != m.ledgerLost {
		t.Fatalf("looking gave %v", err)
	}
	free := gpu.IDs(view.Where(func(u node.Unit) bool { return u.State == gpu.Free }).Devices())
	if err == nil && !slices.Equal(free, m.free()) {
		t.Fatalf("%v are free, and the model has %v", free, m.free())
	}
	for _, u := range view.Where(func(node.Unit) bool { return err == nil }) {
		if want := m.room(m.recordOf(t, u.ID())); u.RoomMiB != want {
			t.Fatalf("%s has room for %d MiB, and in the model for %d: %s", u.ID(), u.RoomMiB, want, u.Reason)
		}
	}
}

// checkUsage ends every job. Each must then have one record, without the energy of any check.
func (m *model) checkUsage(t *rapid.T) {
	m.reboot(t)
	paths, _ := filepath.Glob(filepath.Join(m.Store.DataDir, "usage-*"))
	for _, path := range paths {
		data, err := os.ReadFile(path)
		must(t, err)
		for line := range bytes.Lines(data) {
			var r usage.Record
			must(t, json.Unmarshal(line, &r))
			want, expected := m.want[r.Job]
			if joules := r.GPUs[0].Joules; !expected || want >= 0 && joules != nil && *joules != want*3600 || want > 0 && joules == nil {
				t.Fatalf("want one record of %v Wh, and got %s", want, line)
			}
			delete(m.want, r.Job)
		}
	}
	if len(m.want) > 0 {
		t.Fatalf("these jobs have no record: %v", m.want)
	}
}

func TestTheHostFollowsTheModel(t *testing.T) {
	must(t, errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", cmp.Or(os.Getenv("MODEL_CHECKS"), "40"))))
	rapid.Check(t, func(r *rapid.T) {
		m := &model{host: openHost(t.TempDir()), busy: map[string]bool{}, want: map[string]float64{}}
		m.Config.GPUs.Shared = []config.Selector{{Name: fmt.Sprint(sharedCard)}}
		// With the gate taken, sweeps leave no process behind to hold it.
		mark, err := m.Gates.Bind(claim.HooksGate())
		must(r, err)
		defer mark.Close()
		m.writeCards(r)
		m.sweep(r)
		defer func() {
			for _, c := range m.commands {
				c.gates.Close()
			}
		}()
		r.Repeat(map[string]func(*rapid.T){
			"": m.check, "acquire": m.acquire, "acquire too": m.acquire, "repeat": m.repeat, "work": m.work, "sweep": m.sweep,
			"claim": m.claim, "claim too": m.claim, "end a command": m.endCommand,
			"drain or resume": m.service, "reslice": m.reslice, "lose the ledger": m.loseLedger, "reboot": m.reboot, "rename": m.rename,
			"release": func(r *rapid.T) { m.end(r, true) },
			"crash":   func(r *rapid.T) { m.end(r, false) },
			"outside use": func(r *rapid.T) {
				unit := rapid.SampledFrom(m.all()).Draw(r, "unit").unit
				m.busy[unit] = !m.busy[unit]
				m.writeCards(r)
			},
		})
		m.checkUsage(r)
	})
}
