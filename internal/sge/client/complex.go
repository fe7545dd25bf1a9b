package client

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/place"
)

// Names are the complexes that gpulease uses, all named after the resource.
type Names struct {
	GPU, Free, Total          string
	Memory, Model, Capability string
	State, Time               string
	// Pages hold a host's digest: State, and those that only a host with many slices or shares fills.
	Pages []string
	// Orders is set on a host while a drain or a resume waits for it.
	Orders string
	// Whole counts whole cards, and Share the memory of the cards for shares.
	Whole, Share string
	// Each of these holds place.Stocks. Kinds is set on the host, Found is what the sensor finds, and Offer what of that is free.
	// One name would not do: a string in complex_values hides the load value, and verification ignores load values.
	Kinds, Found, Offer string
	// Launcher is a load value without a complex. Only a release with the static launcher reports it.
	Launcher string
}

// ComplexNames derives every name from the resource's.
func ComplexNames(resource config.Name) Names {
	r, both := string(resource), place.Resources(resource)
	return Names{
		GPU: both.Count(), Memory: both.Memory(), Model: both.Model(), Capability: both.Capability(),
		Pages: []string{both.State(), both.State() + "2", both.State() + "3", both.State() + "4", both.State() + "5"}, Orders: both.Orders(),
		State: both.State(), Kinds: both.Kinds(), Share: both.Share(), Whole: place.Whole.Name(r),
		Free: r + "_free", Total: r + "_total", Time: r + "_time", Found: r + "_found", Offer: r + "_offer", Launcher: r + "_launcher",
	}
}

// Reported lists the complexes, other than the resource itself, whose values come from the sensor alone.
func (n Names) Reported() []string {
	return append([]string{n.Free, n.Total, n.Memory, n.Model, n.Capability, n.Time, n.Found, n.Offer}, n.Pages...)
}

// Definitions gives each complex as set-up defines it.
func (n Names) Definitions(per Consumption) Complexes {
	all := Complexes{
		define(n.GPU, "INT", "<=", "YES", "0"),
		define(n.Free, "INT", "<=", "YES", "0"),
		define(n.Total, "INT", "<=", "YES", "0"),
		define(n.Memory, "MEMORY", "<=", "YES", "0"),
		define(n.Model, "RESTRING", "==", "YES", None),
		define(n.Capability, "DOUBLE", "<=", "YES", "0"),
		define(n.State, "STRING", "==", "NO", None),
		LoadValue(n.Time),
		define(n.Kinds, "RESTRING", "==", "YES", None),
		define(n.Found, "STRING", "==", "NO", None),
		define(n.Offer, "RESTRING", "==", "YES", None),
		Consumable(n.Whole, "DOUBLE", per),
	}
	for _, name := range append([]string{n.Orders}, n.Pages[1:]...) {
		all = append(all, define(name, "STRING", "==", "NO", None))
	}
	all[0][columnConsumable] = per.String()
	return all
}

func define(name, kind, relation, requestable, byDefault string) ComplexEntry {
	return ComplexEntry{name, name, kind, relation, requestable, "NO", byDefault, "0"}
}

// LoadValue defines a complex for a number that only the sensor sets.
func LoadValue(name string) ComplexEntry { return define(name, "DOUBLE", "<=", "NO", "0") }

// Consumable defines a complex that is booked.
func Consumable(name, kind string, per Consumption) ComplexEntry {
	return define(name, kind, "<=", "YES", "0").AsConsumable(per)
}

// ComplexEntry is a line of qconf -sc, by columns. Later products add columns, which are kept.
type ComplexEntry []string

const (
	columnName = iota
	columnShortcut
	columnType
	columnRelation
	columnRequestable
	columnConsumable
	columnDefault
	columnCount = 8
)

// String is the entry as a line for qconf -Mc.
func (e ComplexEntry) String() string { return strings.Join(e, " ") }

func (e ComplexEntry) column(i int) string {
	if e == nil {
		return ""
	}
	return e[i]
}

// Name is the complex's full name. Like the other columns, it is empty for a nil entry.
func (e ComplexEntry) Name() string { return e.column(columnName) }

// Shortcut is the other name by which a job can ask for the complex.
func (e ComplexEntry) Shortcut() string { return e.column(columnShortcut) }

// Type is INT, RSMAP, STRING and so on.
func (e ComplexEntry) Type() string { return e.column(columnType) }

// Relation is how a request is compared with what a host has: <=, == and so on.
func (e ComplexEntry) Relation() string { return e.column(columnRelation) }

// Requestable is YES, NO or FORCED.
func (e ComplexEntry) Requestable() string { return e.column(columnRequestable) }

// AsConsumable returns a copy that is booked in the given way.
func (e ComplexEntry) AsConsumable(how Consumption) ComplexEntry {
	e = slices.Clone(e)
	e[columnConsumable], e[columnRelation] = how.String(), "<="
	return e
}

// Consumption says how the complex is booked.
func (e ComplexEntry) Consumption() Consumption { return parseConsumption(e.column(columnConsumable)) }

// ByDefault is what is booked for a job that does not name the complex.
func (e ComplexEntry) ByDefault() Charge {
	if e.Consumption() == NotConsumed {
		return Charge{}
	}
	if amount, _ := strconv.ParseFloat(e[columnDefault], 64); amount > 0 {
		return Charge{amount, e.Consumption()}
	}
	return Charge{}
}

// Complexes is the output of qconf -sc.
type Complexes []ComplexEntry

// Complexes asks the qmaster for all complexes.
func (c Client) Complexes(ctx context.Context) (Complexes, error) {
	out, err := c.Run(ctx, "qconf", "-sc")
	return ParseComplexes(out), err
}

// ParseComplexes reads the output of qconf -sc.
func ParseComplexes(data []byte) Complexes {
	var all Complexes
	for line := range strings.Lines(string(data)) {
		if columns := strings.Fields(line); len(columns) >= columnCount && line[0] != '#' {
			all = append(all, columns)
		}
	}
	return all
}

// Find returns nil if there is no such complex.
func (c Complexes) Find(name string) ComplexEntry {
	if i := slices.IndexFunc(c, func(e ComplexEntry) bool { return e.Name() == name }); i >= 0 {
		return c[i]
	}
	return nil
}

// With returns a copy in which a complex is defined anew, or removed if entry is nil.
func (c Complexes) With(name string, entry ComplexEntry) Complexes {
	c = slices.DeleteFunc(slices.Clone(c), func(e ComplexEntry) bool { return e.Name() == name })
	if entry != nil {
		c = append(c, entry)
	}
	return c
}

// String is the input of qconf -Mc.
func (c Complexes) String() string {
	var lines strings.Builder
	for _, e := range c {
		lines.WriteString(e.String() + "\n")
	}
	return lines.String()
}
