package config

import (
	"bytes"
	"cmp"
	"encoding"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"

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
	doc := document{Config: Default()}
	if err := toml.NewDecoder(bytes.NewReader(data)).DisallowUnknownFields().Decode(&doc); err != nil {
		return Config{}, explain(err, data, file)
	}
	for _, table := range append(slices.Collect(maps.Values(doc.Hosts)), &doc.Config) {
		if err := checkWords(reflect.ValueOf(table).Elem()); err != nil {
			return Config{}, explain(err, data, file)
		}
	}
	cfg := doc.Config

	// A second pass decodes every matching table onto the same value, so they apply in file order.
	matching := map[string]*Config{}
	for glob := range doc.Hosts {
		ok, err := path.Match(strings.ToLower(glob), host)
		if err != nil || strings.Contains(glob, ".") {
			return Config{}, fmt.Errorf(`%s:%d: %q is no glob of short host names; write one such as "node0[1-4]" or "gpu*"`,
				file, lineWith(data, `hosts.*`+regexp.QuoteMeta(glob)), glob)
		}
		if ok {
			matching[glob] = &cfg
		}
	}
	if len(matching) > 0 {
		if err := toml.Unmarshal(data, &document{Hosts: matching}); err != nil {
			return Config{}, explain(err, data, file)
		}
		_ = checkWords(reflect.ValueOf(&cfg).Elem()) // they are valid; this gives them their plain form
	}

	for key, value := range map[string]string{
		"resource": string(cfg.Resource), "source": string(cfg.Probe.Source), "state_dir": string(cfg.StateDir), "data_dir": string(cfg.DataDir),
	} {
		if value == "" {
			return Config{}, fmt.Errorf("%s:%d: %s is empty; give it a value, or remove the line", file, lineWith(data, key+`\s*=\s*["']["']`), key)
		}
	}
	if cfg.Probe.Source == Simulate && cfg.Probe.Simulate == "" {
		return Config{}, fmt.Errorf(`%s:%d: source is "simulate", but no file is named; add simulate = "/path/{host}.json" under [probe]`,
			file, lineWith(data, "simulate"))
	}
	for _, p := range []*Path{
		&cfg.StateDir, &cfg.DataDir, &cfg.Probe.NVML, &cfg.Probe.NvidiaSMI, &cfg.Probe.Simulate, &cfg.Probe.Sysfs,
		&cfg.GPUs.LegacyLocks, &cfg.Health.Check, &cfg.Metrics.Textfile,
	} {
		*p = Path(strings.ReplaceAll(string(*p), "{host}", host))
	}
	return cfg, nil
}

// checkWords passes the values of string types through their UnmarshalText,
// which the decoder calls for other types only.
func checkWords(v reflect.Value) error {
	if word, ok := reflect.TypeAssert[encoding.TextUnmarshaler](v.Addr()); ok && v.Kind() == reflect.String && v.String() != "" {
		return word.UnmarshalText([]byte(v.String()))
	}
	if v.Kind() == reflect.Struct {
		for _, field := range v.Fields() {
			if err := checkWords(field); err != nil {
				return err
			}
		}
	}
	return nil
}

// lineWith finds the first line, other than a comment, that matches a pattern in any letter case.
func lineWith(data []byte, pattern string) int {
	match, err := regexp.Compile("(?i)" + pattern)
	for i, line := range strings.Split(string(data), "\n") {
		if err == nil && !strings.HasPrefix(strings.TrimSpace(line), "#") && match.MatchString(line) {
			return i + 1
		}
	}
	return 1
}

// explain turns the decoder's error into "file:line: cause; fix".
func explain(err error, data []byte, file string) error {
	if strict, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		unknown := strict.Errors[0]
		line, _ := unknown.Position()
		return fmt.Errorf("%s:%d: unknown key %q; %s", file, line, strings.Join(unknown.Key(), "."), suggest(unknown.Key()))
	}
	bad, ok := errors.AsType[*toml.DecodeError](err)
	if quoted, notQuoted := strconv.QuotedPrefix(err.Error()); !ok && notQuoted == nil { // ours begin with the value
		value, _ := strconv.Unquote(quoted)
		return fmt.Errorf("%s:%d: %s", file, lineWith(data, `=\s*["']?`+regexp.QuoteMeta(value)+`["']?\s*([,}#]|$)`), text.Cut(err.Error(), 400))
	}
	if !ok {
		return fmt.Errorf("%s: %w", file, err)
	}
	line, _ := bad.Position()
	cause := strings.TrimPrefix(bad.Error(), "toml: ")
	if !strings.Contains(cause, "; ") { // ours already name their fix
		lines := strings.Split(string(data), "\n")
		source := strings.TrimSpace(lines[min(max(line, 1), len(lines))-1])
		name, _, _ := strings.Cut(source, "=")
		fix := cmp.Or(expectation(strings.TrimSpace(name)), `write each setting once, as key = "value" with straight quotes, below its [table]`)
		if strings.HasPrefix(cause, "cannot ") {
			cause = "wrong kind of value"
		}
		cause = fmt.Sprintf("%s in `%s`; %s", cause, text.Cut(source, 80), fix)
	}
	return fmt.Errorf("%s:%d: %s", file, line, text.Plain(text.Cut(cause, 400)))
}
