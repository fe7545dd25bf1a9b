package config

import (
	"fmt"
	"path"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Each value checks itself in UnmarshalText. A new setting of a string type must be added to Config.normalize.

// Name is the name of a scheduler resource.
type Name string

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *Name) UnmarshalText(text []byte) error {
	// No regular expression: every hook runs this, and compiling one takes longer than reading the file.
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	if len(text) == 0 || len(text) > 40 || !strings.Contains(letters, string(text[:1])) ||
		strings.Trim(string(text), letters+"0123456789_-") != "" {
		return fmt.Errorf(`%q is no resource name; write up to 40 letters, digits, "_" or "-", such as "gpu"`, text)
	}
	*n = Name(text)
	return nil
}

// Path is an absolute path, or empty for none.
type Path string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Path) UnmarshalText(text []byte) error {
	path := string(text)
	if path != "" && !filepath.IsAbs(path) {
		return fmt.Errorf(`%q is no absolute path; start it with "/"`, path)
	}
	if path != "" {
		path = filepath.Clean(path)
	}
	*p = Path(path)
	return nil
}

// Source is a way to probe.
type Source string

// The sources. Auto is NVML, with nvidia-smi where that cannot run, or AMD on a host with no other cards.
const (
	Auto      Source = "auto"
	NVML      Source = "nvml"
	NvidiaSMI Source = "nvidia-smi"
	AMD       Source = "amd"
	Simulate  Source = "simulate"
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Source) UnmarshalText(text []byte) error {
	source := Source(strings.ReplaceAll(strings.ToLower(strings.TrimSpace(string(text))), "_", "-"))
	switch source {
	case Auto, NVML, NvidiaSMI, AMD, Simulate:
		*s = source
		return nil
	}
	return fmt.Errorf(`%q is no source; write "auto", "nvml", "nvidia-smi", "amd" or "simulate"`, text)
}

// Duration is a positive time with a unit: 20s, 10m, 1h30m, 7d.
type Duration struct {
	time.Duration `toml:"-"`
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	s := strings.ToLower(strings.ReplaceAll(string(text), " ", ""))
	scale := time.Duration(1)
	if days, ok := strings.CutSuffix(s, "d"); ok && strings.Trim(days, "0123456789.") == "" {
		s, scale = days+"h", 24
	}
	const longest = 100 * 365 * 24 * time.Hour
	v, err := time.ParseDuration(s)
	if err != nil || v <= 0 || v > longest/scale {
		return fmt.Errorf(`%q is no time; write a positive number with a unit, such as "20s", "10m", "2h" or "7d"`, text)
	}
	d.Duration = v * scale
	return nil
}

// Size is an amount of memory or disk. 20G, 20GB and 20GiB all mean 20 × 2³⁰ bytes.
type Size struct {
	Bytes int64 `toml:"-"`
}

// MiB is the size in whole mebibytes, rounded up.
func (s Size) MiB() int64 { return (s.Bytes + 1<<20 - 1) >> 20 }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) error {
	m := regexp.MustCompile(`^\s*(\d+\.?\d*)\s*([kmgt])(?:i?b|i)?\s*$`).FindStringSubmatch(strings.ToLower(string(text)))
	if m != nil {
		n, _ := strconv.ParseFloat(m[1], 64)
		n *= float64(int64(1) << (10 * (1 + strings.Index("kmgt", m[2]))))
		if n < 1<<60 {
			s.Bytes = int64(n)
			return nil
		}
	}
	return fmt.Errorf(`%q is no size; write a number with a unit, such as "512M" or "20GiB"`, text)
}

// Nice is a nice value that lowers a process's priority.
type Nice struct {
	Value int `toml:"-"`
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *Nice) UnmarshalText(text []byte) error {
	v, err := strconv.Atoi(string(text))
	if err != nil || v < 0 || v > 19 {
		return fmt.Errorf("%q is no nice value; write a number from 0 to 19", text)
	}
	n.Value = v
	return nil
}

// Glob is a pattern of names, with *, ? and [...].
type Glob struct {
	Pattern string `toml:"-"`
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (g *Glob) UnmarshalText(text []byte) error {
	if _, err := path.Match(string(text), ""); err != nil || strings.Contains(string(text), "/") {
		return fmt.Errorf(`%q is no pattern of names; write one without a directory, such as "chrome" or "gnome-*"`, text)
	}
	g.Pattern = string(text)
	return nil
}

// Matches ignores letter case.
func (g Glob) Matches(name string) bool {
	matches, _ := path.Match(strings.ToLower(g.Pattern), strings.ToLower(name))
	return matches
}

// Selector names GPUs: an index, a UUID, a bus id, or Display.
type Selector struct {
	Name string `toml:"-"`
}

// Display selects the cards that drive a display.
const Display = "display"

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Selector) UnmarshalText(text []byte) error {
	name := strings.ToLower(strings.TrimSpace(string(text)))
	if !regexp.MustCompile(`^(\d+(:\d+)?|display|(gpu|mig)-\S+|[\da-f]{4}:[\da-f]{2}:[\da-f]{2}\.\d)$`).MatchString(name) {
		return fmt.Errorf(`%q names no GPU; write an index, a UUID, a bus id such as "0000:03:00.0", or "display"`, text)
	}
	s.Name = name
	return nil
}
