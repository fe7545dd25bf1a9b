package waiting

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/install"
)

const (
	timeLimit = "h_rt"
	slotCount = "slots"
	// mostResources is how many complexes are compared with what the queues offer.
	mostResources = 32
)

// queues is every queue instance, with its values for some complexes.
type queues struct {
	resources []string
	instances []instance
}

type instance struct {
	name, queue, host string
	shortHost         string
	state             string
	slots             int
	limit             time.Duration
	offers            []offer // in the order of the resources
}

// offer is what a queue instance has of a complex now. Its text is empty if it has none.
type offer struct {
	text   string
	amount float64
	// source is f for a fixed value, c for what is left of a consumable, and l or L for a load value.
	source byte
}

// resourceNames lists our own complexes that tell of a host, and the others that waiting jobs ask for.
func (f *facts) resourceNames() []string {
	names := []string{f.names.GPU, f.names.Share, f.names.Kinds, f.names.Found, slotCount, timeLimit}
	for _, job := range f.askedFirst() {
		for _, r := range job.Requests {
			if len(names) < mostResources && !slices.Contains(names, r.Name) && !f.isOurs(r.Name) {
				names = append(names, r.Name)
			}
		}
	}
	return names
}

// isOurs reports whether a complex is part of a request for GPUs.
func (f *facts) isOurs(name string) bool {
	n := f.names
	return slices.Contains([]string{n.GPU, n.Share, n.Memory, n.Model, n.Capability, n.Kinds, n.Offer}, name) || n.Counter(name) != ""
}

func readQueues(ctx context.Context, c client.Client, resources []string) (queues, error) {
	out, err := c.Run(ctx, "qstat", "-xml", "-s", "s", "-F", strings.Join(resources, ",")) // few jobs are suspended
	if err != nil {
		return queues{}, err
	}
	return parseQueues(out, resources)
}

func parseQueues(data []byte, resources []string) (queues, error) {
	var doc struct {
		Queues []struct {
			Name   string `xml:"name"`
			State  string `xml:"state"`
			Slots  int    `xml:"slots_total"`
			Values []struct {
				Name   string `xml:"name,attr"`
				Source string `xml:"type,attr"`
				Text   string `xml:",chardata"`
			} `xml:"resource"`
		} `xml:"queue_info>Queue-List"`
	}
	err := client.DecodeXML(data, &doc)
	all := queues{resources: resources}
	for _, listed := range doc.Queues {
		q := instance{name: listed.Name, state: listed.State, slots: listed.Slots, offers: make([]offer, len(resources))}
		q.queue, q.host, _ = strings.Cut(q.name, "@")
		q.shortHost = install.ShortHost(q.host)
		for _, v := range listed.Values {
			if i := slices.Index(resources, v.Name); i >= 0 && v.Source != "" {
				q.offers[i] = offer{v.Text, parseNumber(v.Text), v.Source[len(v.Source)-1]}
			}
		}
		q.limit = asLimit(all.offer(q, timeLimit).amount)
		all.instances = append(all.instances, q)
	}
	return all, err
}

func (all queues) offer(q instance, resource string) offer {
	if i := slices.Index(all.resources, resource); i >= 0 {
		return q.offers[i]
	}
	return offer{}
}

// parseNumber reads an amount, a time or a truth value.
func parseNumber(value string) float64 {
	if truth, err := strconv.ParseBool(value); err == nil && !truth {
		return 0
	}
	if strings.Contains(value, ":") {
		return parseSeconds(value)
	}
	return client.ParseAmount(value)
}

// closure says why the instance takes no jobs, or nothing.
func (q instance) closure() string {
	for _, state := range []struct{ letters, meaning string }{
		{"u", "does not answer"}, {"E", "is in error"}, {"d", "is disabled"}, {"DC", "is closed by its calendar"},
		{"sSA", "is suspended"}, {"co", "is wrongly configured"},
	} {
		if strings.ContainsAny(q.state, state.letters) {
			return "queue " + q.queue + " " + state.meaning
		}
	}
	return ""
}
