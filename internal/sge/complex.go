package sge

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
)

// names are the complexes that gpulease uses, all named after the resource.
type names struct {
	gpu, free, total          string
	memory, model, capability string
	state, time               string
	// launcher is a load value without a complex. Only a release with the static launcher reports it.
	launcher string
}

func complexNames(resource config.Name) names {
	r := string(resource)
	return names{r, r + "_free", r + "_total", r + "_mem", r + "_type", r + "_cc", r + "_state", r + "_time", r + "_launcher"}
}

// definitions gives each complex as set-up defines it.
func (n names) definitions(per consumption) complexes {
	define := func(name, kind, relation, requestable, byDefault string) complexEntry {
		return complexEntry{name, name, kind, relation, requestable, "NO", byDefault, "0"}
	}
	all := complexes{
		define(n.gpu, "INT", "<=", "YES", "0"),
		define(n.free, "INT", "<=", "YES", "0"),
		define(n.total, "INT", "<=", "YES", "0"),
		define(n.memory, "MEMORY", "<=", "YES", "0"),
		define(n.model, "RESTRING", "==", "YES", none),
		define(n.capability, "DOUBLE", "<=", "YES", "0"),
		define(n.state, "STRING", "==", "NO", none),
		define(n.time, "DOUBLE", "<=", "NO", "0"),
	}
	all[0][columnConsumable] = per.String()
	return all
}

// complexEntry is a line of qconf -sc, by columns. Later products add columns, which are kept.
type complexEntry []string

const (
	columnName, columnType, columnRelation, columnConsumable, columnDefault = 0, 2, 3, 5, 6
	columnCount                                                             = 8
)

func (e complexEntry) String() string { return strings.Join(e, " ") }

func (e complexEntry) consumption() consumption {
	if e == nil {
		return notConsumed
	}
	return parseConsumption(e[columnConsumable])
}

func (e complexEntry) byDefault() charge {
	if e.consumption() == notConsumed {
		return charge{}
	}
	if amount, _ := strconv.ParseFloat(e[columnDefault], 64); amount > 0 {
		return charge{amount, e.consumption()}
	}
	return charge{}
}

type complexes []complexEntry

func (c Client) complexes(ctx context.Context) (complexes, error) {
	out, err := c.Run(ctx, "qconf", "-sc")
	return parseComplexes(out), err
}

func parseComplexes(data []byte) complexes {
	var all complexes
	for line := range strings.Lines(string(data)) {
		if columns := strings.Fields(line); len(columns) >= columnCount && line[0] != '#' {
			all = append(all, columns)
		}
	}
	return all
}

// find returns nil if there is no such complex.
func (c complexes) find(name string) complexEntry {
	if i := slices.IndexFunc(c, func(e complexEntry) bool { return e[columnName] == name }); i >= 0 {
		return c[i]
	}
	return nil
}

// with returns a copy in which a complex is defined anew, or removed if entry is nil.
func (c complexes) with(name string, entry complexEntry) complexes {
	c = slices.DeleteFunc(slices.Clone(c), func(e complexEntry) bool { return e[columnName] == name })
	if entry != nil {
		c = append(c, entry)
	}
	return c
}

func (c complexes) String() string {
	var lines strings.Builder
	for _, e := range c {
		lines.WriteString(e.String() + "\n")
	}
	return lines.String()
}
