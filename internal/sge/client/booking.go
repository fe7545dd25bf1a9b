package client

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

// Consumption says how often an amount is booked, as Grid Engine numbers it.
type Consumption int

// The ways of booking.
const (
	NotConsumed Consumption = iota
	PerSlot
	PerJob
	PerHost // Open Cluster Scheduler and Altair Grid Engine
)

func consumptionNames() []string { return []string{"NO", "YES", "JOB", "HOST"} }

// String is the word in qconf -sc.
func (c Consumption) String() string { return consumptionNames()[c] }

func parseConsumption(name string) Consumption {
	return Consumption(max(0, slices.Index(consumptionNames(), strings.ToUpper(name))))
}

// Charge is an amount and how it is booked. The zero value books nothing.
type Charge struct {
	Amount float64     `json:"amount"`
	Per    Consumption `json:"per"`
}

// Booking is what the scheduler gave one task of a job on this host.
type Booking jobfile.Job

// Find returns the request for a complex in one scope.
func (b Booking) Find(name string, scope jobfile.Scope) (jobfile.Request, bool) {
	for _, r := range slices.Backward(b.Requests) {
		if r.Name == name && r.Scope == scope {
			return r, true
		}
	}
	return jobfile.Request{}, false
}

// Request turns a booking into GPUs. byDefault gives the complex's default,
// which is booked for a job that does not name the resource but is shown nowhere.
//
// The count comes from the requests, and not from a resource map's grant. That can be missing,
// name one id twice, or name a GPU that is out of service, so it only says which GPUs to try first.
func (b Booking) Request(cfg config.Config, byDefault func() (Charge, error)) (place.Request, error) {
	names := ComplexNames(cfg.Resource)
	request := b.Filters(names)
	asked, named := b.Find(names.GPU, jobfile.AllTasks)
	c := chargeOf(asked)
	var err error
	if !named {
		c, err = byDefault()
	}
	if err != nil {
		return request, fmt.Errorf("the default of the complex %s cannot be read: %w", names.GPU, err)
	}
	amount := b.booked(c)
	if c == (Charge{}) { // Open Cluster Scheduler books a default in place of the requests with a scope
		amount = b.bookedByScope(names.GPU)
	}
	request.Count = max(WholeGPUs(amount), b.slotsIn(cfg.SGE.IsSlotQueue))
	if share, _ := b.Find(names.Share, jobfile.AllTasks); share.Amount > 0 && b.Master && request.Count == 0 {
		request.Count, request.ShareMiB = 1, ShareMiB(share.Amount)
	}
	if request.Count == 0 && (named && asked.Amount == 0 || !b.Master) {
		return place.Request{}, nil // the job means to have no GPU here, whatever kind it names
	}
	request.Granted = DeviceNames(b.Granted[names.GPU])
	if b.Dialect == "" { // another product may have ways to ask that are not read here
		request.Count = max(request.Count, len(request.Granted))
	}
	return request, nil
}

func chargeOf(r jobfile.Request) Charge { return Charge{r.Amount, Consumption(r.Consumable)} }

// ParseAmount reads an amount as a user typed it: 2, 0.5, 0x2, 20G for 20 × 2³⁰, or 20g for 20 × 10⁹.
// TRUE is 1, as is whatever else stands for a name without a value. No request at all is 0.
func ParseAmount(typed string) float64 {
	const units = "kKmMgGtT"
	scale, digits := 1.0, strings.TrimRight(typed, units)
	if unit := typed[len(digits):]; len(unit) == 1 {
		i := strings.Index(units, unit)
		scale = math.Pow([]float64{1000, 1024}[i%2], float64(i/2+1))
	}
	if n, err := strconv.ParseInt(digits, 0, 64); err == nil || typed == "" {
		return float64(n) * scale
	}
	if n, err := strconv.ParseFloat(digits, 64); err == nil && !math.IsNaN(n) {
		return n * scale
	}
	return 1
}

// ShareMiB rounds a share's bytes down, so that the host admits whatever the scheduler has added up.
func ShareMiB(bytes float64) int64 { return int64(min(max(bytes/(1<<20), 1), math.MaxInt32)) }

// Filters reads the requests for a kind of GPU that hold for the job's tasks on this host.
func (b Booking) Filters(names Names) (request place.Request) {
	hasSlaves := len(b.Queues) > 1 || len(b.Queues) == 1 && b.slaves(0) > 0
	for _, r := range b.Requests {
		switch {
		case r.Scope == jobfile.MasterTask && !b.Master, r.Scope == jobfile.SlaveTasks && !hasSlaves:
		case r.Name == names.Memory:
			request.MinMemoryMiB = max(request.MinMemoryMiB, int64(min(r.Amount/(1<<20), math.MaxInt32)))
		case r.Name == names.Model:
			request.Model = r.Text
		case r.Name == names.Capability:
			request.MinCapability = max(request.MinCapability, r.Amount)
		case r.Name == names.Kinds || r.Name == names.Offer:
			request.Kinds = place.ParseStocks(r.Text).Kinds()
		case names.Counter(r.Name) != "" && r.Amount > 0:
			request.Counters, request.Whole = append(request.Counters, names.Counter(r.Name)), request.Whole || r.Name == names.Whole
		}
	}
	return request
}

// slaves counts the tasks in one of the job's queues for which the requests of the slave scope hold.
func (b Booking) slaves(queue int) int {
	slots := b.Queues[queue].Slots
	switch {
	case !b.Master || queue > 0:
		return slots
	case b.Environment.IgnoresSlaves:
		return 0
	case b.Environment.JobIsFirstTask:
		return slots - 1
	}
	return slots
}

// inQueue is the amount that is booked for some tasks in one of the job's queues on this host.
func (b Booking) inQueue(c Charge, queue, tasks int) float64 {
	switch {
	case c.Per == PerSlot:
		return c.Amount * float64(tasks)
	case queue == 0 && tasks > 0 && (b.Master || c.Per == PerHost):
		return c.Amount
	}
	return 0
}

func (b Booking) booked(c Charge) (amount float64) {
	for i, q := range b.Queues {
		amount += b.inQueue(c, i, q.Slots)
	}
	return amount
}

func (b Booking) bookedByScope(name string) (amount float64) {
	if master, found := b.Find(name, jobfile.MasterTask); found && b.Master {
		amount = master.Amount
	}
	slave, _ := b.Find(name, jobfile.SlaveTasks)
	for i := range b.Queues {
		amount += b.inQueue(chargeOf(slave), i, b.slaves(i))
	}
	return amount
}

// slotsIn counts the job's slots in the cluster queues that pass a test.
func (b Booking) slotsIn(counts func(queue string) bool) (slots int) {
	for _, q := range b.Queues {
		name, _, _ := strings.Cut(q.Name, "@")
		if counts(name) {
			slots += q.Slots
		}
	}
	return slots
}

// WholeGPUs rounds a part of a GPU up, since a share is asked for by its memory.
func WholeGPUs(amount float64) int {
	// 0.2 times 10 is just over 2 in binary, and qstat prints six decimals.
	const slack, most = 1e-4, 1 << 20
	if !(amount > slack) { // NaN too
		return 0
	}
	return int(math.Ceil(min(amount, most) - slack))
}
