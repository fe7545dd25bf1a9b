package client

import (
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/sge/jobfile"
)

// A resource map is a complex whose units have ids. qconf names its type, and a request numbers it.
const (
	MapType       = "RSMAP"
	mapTypeNumber = 10
)

// GrantVariable is where the execd tells a job the ids that it has of a map.
func GrantVariable(resource string) string { return "SGE_HGR_" + resource }

// AsksForMap reports whether the job asks for a resource, in any scope and amount, that is a map.
func (b Booking) AsksForMap(resource string) bool {
	return slices.ContainsFunc(b.Requests, func(r jobfile.Request) bool { return r.Name == resource && r.Type == mapTypeNumber })
}

// DeviceNames gives the devices that a map's ids name, each once: by UUID, or by the index that ends an id such as "gpu0".
// Any other id names none. Doctor objects to it, and a job that is granted it gets another GPU.
func DeviceNames(ids []string) (names []string) {
	for _, id := range ids {
		name := id
		if isUUID := strings.Count(id, "-") >= 5; !isUUID {
			index, err := strconv.Atoi(id[len(strings.TrimRight(id, "0123456789")):])
			if err != nil {
				continue
			}
			name = strconv.Itoa(index)
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// MapIDs lists the ids of a capacity such as 4(gpu0 gpu1 gpu2 gpu3) or 4(0-3).
func MapIDs(capacity string) (ids []string) {
	_, list, _ := strings.Cut(strings.TrimSuffix(capacity, ")"), "(")
	for id := range strings.FieldsSeq(list) {
		bounds := regexp.MustCompile(`^(\d{1,4})-(\d{1,4})$`).FindStringSubmatch(id)
		if bounds == nil {
			ids = append(ids, id)
			continue
		}
		first, _ := strconv.Atoi(bounds[1])
		last, _ := strconv.Atoi(bounds[2])
		for i := first; i <= last; i++ {
			ids = append(ids, strconv.Itoa(i))
		}
	}
	return ids
}

// HostValues asks the qmaster for a host's complex_values.
func (c Client) HostValues(ctx context.Context, host string) (Settings, error) {
	entry, err := c.Show(ctx, "-se", host)
	return ParsePairs(entry.Get("complex_values")), err
}
