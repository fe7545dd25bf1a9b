package client

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
)

// Names are the complexes that gpulease uses, all named after the resource.
type Names struct {
	GPU, Free, Total          string
	Memory, Model, Capability string
	State, Time               string
	// Launcher is a load value without a complex. Only a release with the static launcher reports it.
	Launcher string
}

func ComplexNames(resource config.Name) Names {
	r := string(resource)
	return Names{r, r + "_free", r + "_total", r + "_mem", r + "_type", r + "_cc", r + "_state", r + "_time", r + "_launcher"}
}

// Definitions gives each complex as set-up defines it.
func (n Names) Definitions(per Consumption) Complexes {
	define := func(name, kind, relation, requestable, byDefault string) ComplexEntry {
		return ComplexEntry{name, name, kind, relation, requestable, "NO", byDefault, "0"}
	}
	all := Complexes{
		define(n.GPU, "INT", "<=", "YES", "0"),
		define(n.Free, "INT", "<=", "YES", "0"),
		define(n.Total, "INT", "<=", "YES", "0"),
		define(n.Memory, "MEMORY", "<=", "YES", "0"),
		define(n.Model, "RESTRING", "==", "YES", None),
		define(n.Capability, "DOUBLE", "<=", "YES", "0"),
		define(n.State, "STRING", "==", "NO", None),
		define(n.Time, "DOUBLE", "<=", "NO", "0"),
	}
	all[0][ColumnConsumable] = per.String()
	return all
}

// ComplexEntry is a line of qconf -sc, by columns. Later products add columns, which are kept.
type ComplexEntry []string

const (
	ColumnName, ColumnType, ColumnRelation, ColumnConsumable, columnDefault = 0, 2, 3, 5, 6
	ColumnCount                                                             = 8
)

func (e ComplexEntry) String() string { return strings.Join(e, " ") }

func (e ComplexEntry) Consumption() Consumption {
	if e == nil {
		return NotConsumed
	}
	return parseConsumption(e[ColumnConsumable])
}

func (e ComplexEntry) ByDefault() Charge {
	if e.Consumption() == NotConsumed {
		return Charge{}
	}
	if amount, _ := strconv.ParseFloat(e[columnDefault], 64); amount > 0 {
		return Charge{amount, e.Consumption()}
	}
	return Charge{}
}

type Complexes []ComplexEntry

func (c Client) Complexes(ctx context.Context) (Complexes, error) {
	out, err := c.Run(ctx, "qconf", "-sc")
	return ParseComplexes(out), err
}

func ParseComplexes(data []byte) Complexes {
	var all Complexes
	for line := range strings.Lines(string(data)) {
		if columns := strings.Fields(line); len(columns) >= ColumnCount && line[0] != '#' {
			all = append(all, columns)
		}
	}
	return all
}

// Find returns nil if there is no such complex.
func (c Complexes) Find(name string) ComplexEntry {
	if i := slices.IndexFunc(c, func(e ComplexEntry) bool { return e[ColumnName] == name }); i >= 0 {
		return c[i]
	}
	return nil
}

// With returns a copy in which a complex is defined anew, or removed if entry is nil.
func (c Complexes) With(name string, entry ComplexEntry) Complexes {
	c = slices.DeleteFunc(slices.Clone(c), func(e ComplexEntry) bool { return e[ColumnName] == name })
	if entry != nil {
		c = append(c, entry)
	}
	return c
}

func (c Complexes) String() string {
	var lines strings.Builder
	for _, e := range c {
		lines.WriteString(e.String() + "\n")
	}
	return lines.String()
}
