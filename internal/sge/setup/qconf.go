package setup

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpulease/gpulease/internal/plan"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// parseOverrides reads a queue's setting: a value for all hosts, which gets the name "",
// then [host=value] or [@group=value] for some.
func parseOverrides(value string) client.Settings {
	parts := strings.Split(value, ",[")
	all := client.Settings{{Value: strings.TrimSpace(parts[0])}}
	for _, part := range parts[1:] {
		name, value, _ := strings.Cut(strings.TrimSuffix(strings.TrimSpace(part), "]"), "=")
		all = append(all, client.Setting{Name: name, Value: value})
	}
	return all
}

// qconfStep is a step that runs qconf.
func qconfStep(c client.Client, what string, args ...string) plan.Step {
	return plan.Step{What: what, Command: text.Command(append([]string{"qconf"}, args...)...), Do: func(ctx context.Context) error {
		_, err := c.Run(ctx, "qconf", args...)
		return err
	}}
}

// loadFile runs qconf on a file, whose name matters when it holds a host's configuration.
func loadFile(ctx context.Context, c client.Client, option, name, content string) error {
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

// parseList reads a list of names or paths, with commas or spaces between them.
func parseList(setting string) []string {
	if client.IsNone(setting) {
		return nil
	}
	return strings.FieldsFunc(setting, func(r rune) bool { return r == ',' || r == ' ' })
}
