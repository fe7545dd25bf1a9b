package client

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// None is how qconf writes an empty value.
const None = "NONE"

// IsNone reports whether a value is empty, in any spelling.
func IsNone(value string) bool { return value == "" || strings.EqualFold(value, None) }

// Setting is one "name value" line of qconf's output.
type Setting struct{ Name, Value string }

// Settings is a queue, a host or a configuration, in qconf's order.
type Settings []Setting

// ParseSettings reads the output of qconf, and joins continued lines.
func ParseSettings(data []byte) Settings {
	var all Settings
	continued := false
	for line := range strings.Lines(string(data)) {
		line, continues := strings.CutSuffix(strings.TrimSpace(line), `\`)
		line = strings.TrimSpace(line)
		switch {
		case continued && strings.HasSuffix(all[len(all)-1].Value, ","):
			all[len(all)-1].Value += line
		case continued:
			all[len(all)-1].Value += " " + line
		case line == "" || line[0] == '#':
			continue
		default:
			name := strings.Fields(line)[0]
			all = append(all, Setting{name, strings.TrimSpace(line[len(name):])})
		}
		continued = continues
	}
	return all
}

// Get returns a value, or "" if there is no such line.
func (s Settings) Get(name string) string {
	if i := slices.IndexFunc(s, func(s Setting) bool { return s.Name == name }); i >= 0 {
		return s[i].Value
	}
	return ""
}

// Values joins the values of all lines that have one of the names, a line each.
func (s Settings) Values(names ...string) string {
	var values strings.Builder
	for _, line := range s {
		if slices.Contains(names, line.Name) {
			values.WriteString(line.Value + "\n")
		}
	}
	return values.String()
}

// With returns a copy with one value changed. An empty value removes the line.
func (s Settings) With(name, value string) Settings {
	s = slices.DeleteFunc(slices.Clone(s), func(s Setting) bool { return s.Name == name })
	if value != "" {
		s = append(s, Setting{name, value})
	}
	return s
}

// String is the settings as a file for qconf.
func (s Settings) String() string {
	var lines strings.Builder
	for _, line := range s {
		fmt.Fprintf(&lines, "%s %s\n", line.Name, line.Value)
	}
	return lines.String()
}

// Show runs qconf with an option that prints settings, such as -sq.
func (c Client) Show(ctx context.Context, args ...string) (Settings, error) {
	out, err := c.Run(ctx, "qconf", args...)
	return ParseSettings(out), err
}

// ParsePairs reads a list such as complex_values: a=1,b=2.
func ParsePairs(list string) Settings {
	var pairs Settings
	for pair := range strings.SplitSeq(list, ",") {
		if name, value, found := strings.Cut(strings.TrimSpace(pair), "="); found {
			pairs = append(pairs, Setting{Name: name, Value: value})
		}
	}
	return pairs
}

// SortedPairs is the list that ParsePairs reads, in the order of the names.
func (s Settings) SortedPairs() string {
	var pairs []string
	for _, pair := range s {
		pairs = append(pairs, pair.Name+"="+pair.Value)
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ",")
}
