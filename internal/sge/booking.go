package sge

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

// consumption says how often an amount is booked, as Grid Engine numbers it.
type consumption int

const (
	notConsumed consumption = iota
	perSlot
	perJob
	perHost // Open Cluster Scheduler and Altair Grid Engine
)

func consumptionNames() []string { return []string{"NO", "YES", "JOB", "HOST"} }

func (c consumption) String() string { return consumptionNames()[c] }

func parseConsumption(name string) consumption {
	return consumption(max(0, slices.Index(consumptionNames(), strings.ToUpper(name))))
}

// resourceMap is the type of a complex whose units have names (RSMAP).
const resourceMap = 10

// charge is an amount and how it is booked. The zero value books nothing.
type charge struct {
	Amount float64     `json:"amount"`
	Per    consumption `json:"per"`
}

// booking is what the scheduler gave one task of a job on this host.
type booking struct {
	name, owner string
	uid         int
	submitted   time.Time
	requests    []jobfile.Request
	// slots counts the job's slots on this host by cluster queue.
	slots  map[string]int
	master bool
	// granted is the scheduler's own statement of this host's share, where it makes one.
	granted *grant
}

// grant is an amount of the GPU resource, with the ids of the devices if it is a resource map.
type grant struct {
	amount float64
	ids    []string
}

func (b booking) find(name string) (jobfile.Request, bool) {
	for _, r := range slices.Backward(b.requests) {
		if r.Name == name {
			return r, true
		}
	}
	return jobfile.Request{}, false
}

// request turns a booking into GPUs. byDefault gives the complex's default,
// which is booked for a job that does not name the resource but is shown nowhere.
func (b booking) request(cfg config.Config, byDefault func() (charge, error)) (place.Request, error) {
	names := complexNames(cfg.Resource)
	var request place.Request
	if r, ok := b.find(names.memory); ok {
		request.MinMemoryMiB = int64(min(r.Amount/(1<<20), math.MaxInt32))
	}
	if r, ok := b.find(names.model); ok {
		request.Model = r.Text
	}
	if r, ok := b.find(names.capability); ok {
		request.MinCapability = r.Amount
	}

	asked, named := b.find(names.gpu)
	c := charge{asked.Amount, consumption(asked.Consumable)}
	switch {
	case b.granted != nil && len(b.granted.ids) > 0:
		return grantedRequest(b.granted.ids)
	case b.granted != nil:
		c = charge{b.granted.amount, perHost}
	case named && asked.Type == resourceMap:
		return request, fmt.Errorf("%s is a resource map, but qstat does not say which devices were granted", names.gpu)
	case !named:
		var err error
		if c, err = byDefault(); err != nil {
			return request, fmt.Errorf("the default of the complex %s cannot be read: %w", names.gpu, err)
		}
	}
	request.Count = b.count(c, cfg.SGE.SlotQueues)
	return request, nil
}

// count rounds a part of a GPU up to a whole one, since GPUs are not shared.
func (b booking) count(c charge, slotQueues []string) int {
	slots, gpuSlots := 0, 0
	for queue, n := range b.slots {
		slots += n
		if slices.ContainsFunc(slotQueues, func(glob string) bool { ok, _ := path.Match(glob, queue); return ok }) {
			gpuSlots += n
		}
	}
	amount := c.Amount
	if c.Per == perSlot {
		amount *= float64(slots)
	} else if c.Per != perHost && !b.master {
		amount = 0
	}
	// 0.2 times 10 is just over 2 in binary, and qstat prints six decimals.
	const slack, most = 1e-4, 1 << 20
	if !(amount > slack) { // NaN too
		return gpuSlots
	}
	return max(gpuSlots, int(math.Ceil(min(amount, most)-slack)))
}

// grantedRequest asks for exactly the devices that a resource map names: by UUID,
// or by the index that ends an id such as "gpu0".
func grantedRequest(ids []string) (place.Request, error) {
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
