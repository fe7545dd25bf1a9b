package client

import (
	"fmt"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

// Consumption says how often an amount is booked, as Grid Engine numbers it.
type Consumption int

const (
	NotConsumed Consumption = iota
	PerSlot
	PerJob
	perHost // Open Cluster Scheduler and Altair Grid Engine
)

func consumptionNames() []string { return []string{"NO", "YES", "JOB", "HOST"} }

func (c Consumption) String() string { return consumptionNames()[c] }

func parseConsumption(name string) Consumption {
	return Consumption(max(0, slices.Index(consumptionNames(), strings.ToUpper(name))))
}

// resourceMap is the type of a complex whose units have names (RSMAP).
const resourceMap = 10

// Charge is an amount and how it is booked. The zero value books nothing.
type Charge struct {
	Amount float64     `json:"amount"`
	Per    Consumption `json:"per"`
}

// Booking is what the scheduler gave one task of a job on this host.
type Booking struct {
	Name, Owner string
	UID         int
	Submitted   time.Time
	Requests    []jobfile.Request
	// Slots counts the job's slots on this host by cluster queue.
	Slots  map[string]int
	Master bool
	// Granted is the scheduler's own statement of this host's share, where it makes one.
	Granted *Grant
}

// Grant is an amount of the GPU resource, with the ids of the devices if it is a resource map.
type Grant struct {
	Amount float64
	Ids    []string
}

func (b Booking) Find(name string) (jobfile.Request, bool) {
	for _, r := range slices.Backward(b.Requests) {
		if r.Name == name {
			return r, true
		}
	}
	return jobfile.Request{}, false
}

// Request turns a booking into GPUs. byDefault gives the complex's default,
// which is booked for a job that does not name the resource but is shown nowhere.
func (b Booking) Request(cfg config.Config, byDefault func() (Charge, error)) (place.Request, error) {
	names := ComplexNames(cfg.Resource)
	var request place.Request
	if r, ok := b.Find(names.Memory); ok {
		request.MinMemoryMiB = int64(min(r.Amount/(1<<20), math.MaxInt32))
	}
	if r, ok := b.Find(names.Model); ok {
		request.Model = r.Text
	}
	if r, ok := b.Find(names.Capability); ok {
		request.MinCapability = r.Amount
	}

	asked, named := b.Find(names.GPU)
	c := Charge{asked.Amount, Consumption(asked.Consumable)}
	switch {
	case b.Granted != nil && len(b.Granted.Ids) > 0:
		return GrantedRequest(b.Granted.Ids)
	case b.Granted != nil:
		c = Charge{b.Granted.Amount, perHost}
	case named && asked.Type == resourceMap:
		return request, fmt.Errorf("%s is a resource map, but qstat does not say which devices were granted", names.GPU)
	case !named:
		var err error
		if c, err = byDefault(); err != nil {
			return request, fmt.Errorf("the default of the complex %s cannot be read: %w", names.GPU, err)
		}
	}
	request.Count = b.count(c, cfg.SGE.SlotQueues)
	return request, nil
}

// count rounds a part of a GPU up to a whole one, since GPUs are not shared.
func (b Booking) count(c Charge, slotQueues []string) int {
	slots, gpuSlots := 0, 0
	for queue, n := range b.Slots {
		slots += n
		if slices.ContainsFunc(slotQueues, func(glob string) bool { ok, _ := path.Match(glob, queue); return ok }) {
			gpuSlots += n
		}
	}
	amount := c.Amount
	if c.Per == PerSlot {
		amount *= float64(slots)
	} else if c.Per != perHost && !b.Master {
		amount = 0
	}
	// 0.2 times 10 is just over 2 in binary, and qstat prints six decimals.
	const slack, most = 1e-4, 1 << 20
	if !(amount > slack) { // NaN too
		return gpuSlots
	}
	return max(gpuSlots, int(math.Ceil(min(amount, most)-slack)))
}

// GrantedRequest asks for exactly the devices that a resource map names: by UUID,
// or by the index that ends an id such as "gpu0".
func GrantedRequest(ids []string) (place.Request, error) {
	var request place.Request
	for _, id := range ids {
		name := id
		if isUUID := strings.Count(id, "-") >= 5; !isUUID {
			index, err := strconv.Atoi(id[len(strings.TrimRight(id, "0123456789")):])
			if err != nil {
				return request, fmt.Errorf("the granted id %q names no GPU; let ids be UUIDs, or end with the GPU's index", id)
			}
			name = strconv.Itoa(index)
		}
		if !slices.Contains(request.Only, name) {
			request.Only = append(request.Only, name)
		}
	}
	request.Count = len(request.Only)
	return request, nil
}
