package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const sizeLimit = 1 << 20

// document is the file: settings for all hosts, then overrides by glob.
type document struct {
	Config
	Hosts map[string]*Config `toml:"hosts"`
}

// Load reads the file for one host. A missing file gives the defaults.
func Load(file, host string) (Config, error) {
	data, err := Read(file)
	if err != nil {
		return Config{}, err
	}
	return Parse(data, file, host)
}

// Read returns the file's content, which is empty if there is no file.
func Read(file string) ([]byte, error) {
	data, err := files.Read(file, sizeLimit)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

// Parse decodes a file's content for one host. All of it is checked, whichever host reads it.
func Parse(data []byte, file, host string) (Config, error) {
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if bytes.IndexByte(data, 0) >= 0 {
		return Config{}, fmt.Errorf("%s:1: this is not UTF-8 text; save the file as UTF-8", file)
	}
	cfg, err := decode(data, host)
	if err != nil {
		line, message := explain(err, data, host)
		return Config{}, fmt.Errorf("%s:%d: %s", file, line, text.Plain(text.Cut(message, 400)))
	}
	for _, p := range cfg.paths() {
		*p = Path(strings.ReplaceAll(string(*p), "{host}", host))
	}
	return cfg, nil
}

func decode(data []byte, host string) (Config, error) {
	doc := document{Config: Default()}
	if err := toml.NewDecoder(bytes.NewReader(data)).DisallowUnknownFields().Decode(&doc); err != nil {
		return Config{}, err
	}
	cfg := doc.Config
	if err := cfg.normalize(); err != nil {
		return Config{}, err
	}
	matching := map[string]*Config{}
	for _, glob := range slices.Sorted(maps.Keys(doc.Hosts)) {
		matches, err := path.Match(strings.ToLower(glob), host)
		if err != nil || strings.Contains(glob, ".") {
			return Config{}, fmt.Errorf(`%q is no glob of short host names; write one such as "node0[1-4]" or "gpu*"`, glob)
		}
		if err := doc.Hosts[glob].normalize(); err != nil {
			return Config{}, err
		}
		if matches {
			matching[glob] = &cfg
		}
	}
	// A second pass decodes every matching table onto the same value, so they apply in file order.
	if len(matching) > 0 {
		if err := errors.Join(toml.Unmarshal(data, &document{Hosts: matching}), cfg.normalize()); err != nil {
			return Config{}, err
		}
	}
	return cfg, cfg.checkRequired()
}

func (c *Config) paths() []*Path {
	return []*Path{
		&c.StateDir, &c.DataDir, &c.Probe.NVML, &c.Probe.NvidiaSMI, &c.Probe.Simulate, &c.Probe.Sysfs,
		&c.GPUs.LegacyLocks, &c.Health.Check, &c.Metrics.Textfile, &c.Idle.Notify,
	}
}

// normalize checks the values of string types, for which go-toml does not call UnmarshalText.
func (c *Config) normalize() (err error) {
	if c.Resource != "" {
		err = c.Resource.UnmarshalText([]byte(c.Resource))
	}
	if c.Probe.Source != "" {
		err = cmp.Or(err, c.Probe.Source.UnmarshalText([]byte(c.Probe.Source)))
	}
	if c.Qwrap.Order != "" {
		err = cmp.Or(err, c.Qwrap.Order.UnmarshalText([]byte(c.Qwrap.Order)))
	}
	for _, p := range c.paths() {
		err = cmp.Or(err, p.UnmarshalText([]byte(*p)))
	}
	return err
}

func (c *Config) checkRequired() error {
	const empty = "%s is empty; give it a value, or remove the line"
	switch {
	case c.Resource == "":
		return fmt.Errorf(empty, "resource")
	case c.StateDir == "":
		return fmt.Errorf(empty, "state_dir")
	case c.DataDir == "":
		return fmt.Errorf(empty, "data_dir")
	case c.Probe.Source == "":
		return fmt.Errorf(empty, "source")
	case c.Qwrap.Order == "":
		return fmt.Errorf(empty, "order")
	case c.Idle.EndAfter.Duration > 0 && !c.Idle.WarnAfter.IsBelow(c.Idle.EndAfter.Duration):
		return errors.New("end_after needs a warning before it; set warn_after under [idle] to a shorter time")
	case c.Probe.Source == Simulate && c.Probe.Simulate == "":
		return errors.New(`source is "simulate", but no file is named; add simulate = "/path/{host}.json" under [probe]`)
	}
	return nil
}

// explain returns the line of an error from decode, and its cause and fix.
func explain(err error, data []byte, host string) (line int, message string) {
	const valueSyntax = `write "text" in straight double quotes, true, false and numbers without quotes, and a list as ["a", "b"]`
	if strict, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ = strict.Errors[0].Position()
		key := strings.Join(strict.Errors[0].Key(), ".")
		return line, fmt.Sprintf("unknown key %q; check its spelling and its [table] in docs/configuration.md, or remove it", key)
	}
	syntaxErr := toml.Unmarshal(data, &struct{}{}) // with no field to fill, only the syntax can be wrong
	located, ok := errors.AsType[*toml.DecodeError](cmp.Or(syntaxErr, err))
	if !ok {
		return findLine(err, data, host), err.Error()
	}
	line, _ = located.Position()
	message = strings.TrimPrefix(located.Error(), "toml: ")
	source := text.Cut(string(bytes.TrimSpace(bytes.SplitN(data, []byte("\n"), line+1)[line-1])), 80)
	source = strings.ReplaceAll(source, "\u00a0", "<no-break space>") // text from a web page has these, and they look like spaces
	switch {
	case syntaxErr != nil:
		message = fmt.Sprintf("%s in `%s`; set each key once, below its [table], and %s", message, source, valueSyntax)
	case strings.Contains(message, "cannot "): // go-toml has no type for this error, and its words name Go types
		message = fmt.Sprintf("wrong kind of value in `%s`; %s", source, valueSyntax)
	}
	return line, message
}

// findLine locates an error that has no position. It decodes each setting alone,
// below its table's header, until one gives the same error.
func findLine(err error, data []byte, host string) int {
	var header []byte
	var parser unstable.Parser
	parser.Reset(data)
	for parser.NextExpression() {
		node := parser.Expression()
		key := node.Key()
		key.Next()
		start := bytes.LastIndexByte(data[:key.Node().Raw.Offset], '\n') + 1
		var setting []byte
		if node.Kind == unstable.KeyValue {
			setting = parser.Raw(node.Raw)
		} else {
			header, _, _ = bytes.Cut(data[start:], []byte("\n"))
		}
		if _, alone := decode(fmt.Appendf(nil, "%s\n%s", header, setting), host); alone != nil && alone.Error() == err.Error() {
			return bytes.Count(data[:start], []byte("\n")) + 1
		}
	}
	return 1
}
