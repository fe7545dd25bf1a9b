// Package verify checks a job's request against the cluster's GPUs, and writes it so that the scheduler can match it.
// It answers the submission hook.
package verify

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// cluster is what a decision needs of the server.
type cluster struct {
	names    place.Resources
	counters []place.Counter
	hosts    []place.Stocks
}

// Answer returns lines of words between tabs. The question has these fields, with NUL between them:
// the resource, the counters, the hosts' kinds, and then each NAME=VALUE of the request.
func Answer(question string) string {
	fields := append(strings.Split(question, "\x00"), "", "", "")
	c := cluster{names: place.Resources(fields[0])}
	for _, counter := range strings.Fields(fields[1]) {
		c.counters = append(c.counters, place.Counter(counter))
	}
	for _, host := range strings.Fields(fields[2]) {
		c.hosts = append(c.hosts, place.ParseStocks(host))
	}
	asked := slices.DeleteFunc(fields[3:], func(field string) bool { return field == "" })
	decide := c.decideJobWide
	if slices.ContainsFunc(asked, func(field string) bool { return strings.HasPrefix(field, "select=") }) {
		decide = c.decideChunks
	}
	lines, err := decide(asked)
	switch {
	case len(c.hosts) == 0:
		return ""
	case err != nil:
		return "reject\t" + text.Plain(text.Cut(err.Error(), 900)) + "\n"
	}
	return strings.Join(lines, "")
}

func (c cluster) decideChunks(asked []string) ([]string, error) {
	selection := strings.TrimPrefix(asked[0], "select=")
	chunks := client.Split(selection, '+')
	for i, chunk := range chunks {
		fields, err := c.rewrite(client.Split(chunk, ':'))
		if err != nil {
			return nil, err
		}
		chunks[i] = strings.Join(fields, ":")
	}
	if rewritten := strings.Join(chunks, "+"); rewritten != selection && rewritten == text.Plain(rewritten) {
		return []string{"set\tselect\tselect\t" + rewritten + "\n"}, nil
	}
	return nil, nil
}

func (c cluster) decideJobWide(asked []string) (lines []string, err error) {
	fields, err := c.rewrite(asked)
	for _, field := range asked {
		if name, _, _ := strings.Cut(field, "="); client.ValueOf(fields, name) == "" {
			lines = append(lines, "unset\t"+name+"\n")
		}
	}
	for _, field := range fields {
		name, value, _ := strings.Cut(field, "=")
		kind := "string"
		if c.names.Counter(name) != "" {
			kind = "long"
		}
		if !slices.Contains(asked, field) {
			lines = append(lines, "set\t"+name+"\t"+kind+"\t"+value+"\n")
		}
	}
	return lines, err
}

// rewrite returns a chunk's fields with its counters. A queue may add a count later, so a chunk without one stays as it is.
func (c cluster) rewrite(fields []string) ([]string, error) {
	n := c.names
	count, _ := client.ParseCount(client.ValueOf(fields, n.Count()))
	r := place.Request{Count: count}
	r.ShareMiB, _ = client.ParseSize(client.ValueOf(fields, n.Share()))
	switch err := client.Narrow(&r, n, fields); {
	case r.Count > 0 && r.ShareMiB > 0:
		return nil, fmt.Errorf("%s asks for whole GPUs, and %s for a part of one; leave one of them out", n.Count(), n.Share())
	case err != nil || r.Count == 0 && r.ShareMiB == 0:
		return fields, err
	}
	r.Count = max(r.Count, 1)
	if why := place.WhyNever(c.hosts, r); why != "" {
		return nil, errors.New(why)
	}
	fitting := place.ServingOnAny(c.hosts, r)
	model, err := c.publishedName(r.Model, fitting)
	if model != r.Model {
		fields = with(fields, n.Model(), model)
	}
	if r.ShareMiB > 0 {
		return with(fields, place.Whole.Name(n.Count()), ""), err
	}
	counters := place.CountersToBook(c.counters, c.hosts, r)
	// Within a cycle, the scheduler uses up a number as if it were consumable. A counter says the same, and is one.
	smallest := slices.MinFunc(fitting, func(a, b place.Stock) int {
		return cmp.Compare(a.Kind.Device().NominalMiB(), b.Kind.Device().NominalMiB())
	})
	oldest := slices.MinFunc(fitting, func(a, b place.Stock) int {
		return cmp.Compare(a.Kind.Device().Capability, b.Kind.Device().Capability)
	})
	for name, counter := range map[string]place.Counter{
		n.Memory(): place.SizeCounter(smallest.Kind.Device()), n.Capability(): place.CapabilityCounter(oldest.Kind.Device()),
	} {
		if client.ValueOf(fields, name) != "" && slices.Contains(c.counters, counter) {
			fields, counters = with(fields, name, ""), append(counters, counter)
		}
	}
	for _, counter := range slices.Sorted(slices.Values(counters)) {
		fields = with(fields, counter.Name(n.Count()), strconv.Itoa(r.Count))
	}
	return fields, err
}

// publishedName turns an expression into a name that hosts publish, since the scheduler only compares it letter for letter.
func (c cluster) publishedName(expression string, fitting place.Stocks) (string, error) {
	var models []string
	for _, s := range fitting {
		if expression == "" || slices.Contains(client.NamesOf(s.Kind.Device()), expression) {
			return expression, nil
		}
		models = client.SortedSet(models, s.Kind.Device().Model())
	}
	if len(models) > 1 {
		return "", fmt.Errorf("PBS cannot choose among models; set %s to one of %s, or ask by %s or %s",
			c.names.Model(), strings.Join(models, ", "), c.names.Memory(), c.names.Capability())
	}
	return models[0], nil
}

// with sets a field, or removes it if value is empty.
func with(fields []string, name, value string) []string {
	fields = slices.DeleteFunc(slices.Clone(fields), func(field string) bool {
		key, _, _ := strings.Cut(field, "=")
		return strings.EqualFold(key, name)
	})
	if value != "" {
		fields = append(fields, name+"="+value)
	}
	return fields
}
