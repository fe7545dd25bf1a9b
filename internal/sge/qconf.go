package sge

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const none = "NONE"

func isNone(value string) bool { return value == "" || strings.EqualFold(value, none) }

// setting is one "name value" line of qconf's output.
type setting struct{ name, value string }

// settings is a queue, a host or a configuration, in qconf's order.
type settings []setting

func parseSettings(data []byte) settings {
	var all settings
	continued := false
	for line := range strings.Lines(string(data)) {
		line, continues := strings.CutSuffix(strings.TrimSpace(line), `\`)
		line = strings.TrimSpace(line)
		switch {
		case continued && strings.HasSuffix(all[len(all)-1].value, ","):
			all[len(all)-1].value += line
		case continued:
			all[len(all)-1].value += " " + line
		case line == "" || line[0] == '#':
			continue
		default:
			name := strings.Fields(line)[0]
			all = append(all, setting{name, strings.TrimSpace(line[len(name):])})
		}
		continued = continues
	}
	return all
}

func (s settings) get(name string) string {
	if i := slices.IndexFunc(s, func(s setting) bool { return s.name == name }); i >= 0 {
		return s[i].value
	}
	return ""
}

// with returns a copy with one value changed. An empty value removes the line.
func (s settings) with(name, value string) settings {
	s = slices.DeleteFunc(slices.Clone(s), func(s setting) bool { return s.name == name })
	if value != "" {
		s = append(s, setting{name, value})
	}
	return s
}

func (s settings) String() string {
	var lines strings.Builder
	for _, line := range s {
		fmt.Fprintf(&lines, "%s %s\n", line.name, line.value)
	}
	return lines.String()
}

// parsePairs reads a list such as complex_values: a=1,b=2.
func parsePairs(list string) settings {
	var pairs settings
	for pair := range strings.SplitSeq(list, ",") {
		if name, value, found := strings.Cut(strings.TrimSpace(pair), "="); found {
			pairs = append(pairs, setting{name, value})
		}
	}
	return pairs
}

// parseOverrides reads a queue's setting: a value for all hosts, which gets the name "",
// then [host=value] or [@group=value] for some.
func parseOverrides(value string) settings {
	parts := strings.Split(value, ",[")
	all := settings{{"", strings.TrimSpace(parts[0])}}
	for _, part := range parts[1:] {
		name, value, _ := strings.Cut(strings.TrimSuffix(strings.TrimSpace(part), "]"), "=")
		all = append(all, setting{name, value})
	}
	return all
}

func (c Client) show(ctx context.Context, args ...string) (settings, error) {
	out, err := c.Run(ctx, "qconf", args...)
	return parseSettings(out), err
}

// change is a step that runs qconf.
func (c Client) change(what string, args ...string) plan.Step {
	return plan.Step{What: what, Command: text.Command(append([]string{"qconf"}, args...)...), Do: func(ctx context.Context) error {
		_, err := c.Run(ctx, "qconf", args...)
		return err
	}}
}

// load runs qconf on a file, whose name matters when it holds a host's configuration.
func (c Client) load(ctx context.Context, option, name, content string) error {
	dir, err := os.MkdirTemp("", "gpulease")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		return err
	}
	_, err = c.Run(ctx, "qconf", option, path)
	return err
}
