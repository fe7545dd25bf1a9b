package usage

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	// figureLimit is larger than any real value, and keeps sums finite.
	figureLimit = 1e15
	// gpuLimit is more GPUs than any job has on a host.
	gpuLimit = 1024
)

// parse reads one line of a usage file. The record's strings may be parts of the line.
func parse(line string) (Record, error) {
	var err error
	s, ok := decodeQuickly(line)
	if !ok {
		s, err = decodeSlowly(line)
	}
	switch {
	case s.Version > version:
		return Record{}, fmt.Errorf("format version %d needs a newer gpulease", s.Version)
	case err != nil:
		return Record{}, err
	case s.Version != version || s.Job == "" || s.Started.IsZero() || s.Ended.IsZero() || len(s.GPUs) > gpuLimit:
		return Record{}, errors.New("not a usage record")
	}
	for _, g := range s.GPUs {
		if !inRange(g.Utilization, 100) || !inRange(g.PeakMiB, figureLimit) || !inRange(g.Joules, figureLimit) ||
			!inRange(g.IdleSeconds, figureLimit) || !inRange(&g.Fraction, 1) || !inRange(&g.MemoryMiB, figureLimit) {
			return Record{}, errors.New("a figure is out of range")
		}
	}
	return s.Record, nil
}

func inRange[T int64 | float64](v *T, limit T) bool { return v == nil || *v >= 0 && *v <= limit }

func decodeSlowly(line string) (s stored, err error) {
	err = json.Unmarshal([]byte(line), &s)
	return s, err
}

// decodeQuickly gives what encoding/json would. With that alone, a report on a million records takes four times as long.
// It gives up at anything unusual, such as an unknown key, a null or an exponent.
func decodeQuickly(line string) (s stored, ok bool) {
	d := decoder{rest: line}
	for d.expect('{'); !d.failed; d.expect(',') {
		switch d.key() {
		case "version":
			s.Version = int(d.integer())
		case "host":
			s.Host = d.text()
		case "job":
			s.Job = d.text()
		case "name":
			s.Name = d.text()
		case "user":
			s.User = d.text()
		case "submitted":
			s.Submitted = d.time()
		case "started":
			s.Started = d.time()
		case "ended":
			s.Ended = d.time()
		case "gpus":
			d.check(s.GPUs == nil)
			s.GPUs = d.gpus()
		case "project":
			s.Project = d.text()
		case "account":
			s.Account = d.text()
		case "group":
			s.Group = d.text()
		case "queue":
			s.Queue = d.text()
		default:
			d.failed = true
		}
		if d.take('}') {
			return s, !d.failed && d.rest == ""
		}
	}
	return s, false
}

func (d *decoder) gpus() (gpus []GPU) {
	for d.expect('['); !d.failed; d.expect(',') {
		gpus = append(gpus, d.gpu())
		if d.take(']') {
			break
		}
	}
	return gpus
}

func (d *decoder) gpu() (g GPU) {
	for d.expect('{'); !d.failed; d.expect(',') {
		switch d.key() {
		case "label":
			g.Label = d.text()
		case "id":
			g.ID = d.text()
		case "name":
			g.Name = d.text()
		case "share_mib":
			g.ShareMiB = d.integer()
		case "mean_utilization_percent":
			g.Utilization = new(d.number())
		case "peak_memory_mib":
			g.PeakMiB = new(d.integer())
		case "energy_joules":
			g.Joules = new(d.number())
		case "idle_seconds":
			g.IdleSeconds = new(d.number())
		case "memory_mib":
			g.MemoryMiB = d.integer()
		case "fraction":
			g.Fraction = d.number()
		default:
			d.failed = true
		}
		if d.take('}') {
			break
		}
	}
	return g
}

// decoder takes values from the start of some JSON. Once it has failed, they mean nothing.
type decoder struct {
	rest   string
	failed bool
}

func (d *decoder) check(ok bool) { d.failed = d.failed || !ok }

func (d *decoder) take(c byte) bool {
	if d.rest == "" || d.rest[0] != c {
		return false
	}
	d.rest = d.rest[1:]
	return true
}

// expect also takes a space after c, which other programs write.
func (d *decoder) expect(c byte) {
	d.check(d.take(c))
	d.take(' ')
}

// quoted returns all up to the next quotation mark, for a caller that will refuse a backslash.
func (d *decoder) quoted() string {
	opened := d.take('"')
	end := strings.IndexByte(d.rest, '"')
	if !opened || end < 0 {
		d.failed = true
		return ""
	}
	s := d.rest[:end]
	d.rest = d.rest[end+1:]
	return s
}

func (d *decoder) key() string {
	key := d.quoted()
	d.expect(':')
	return key
}

func (d *decoder) time() time.Time {
	t, err := time.Parse(time.RFC3339, d.quoted())
	d.check(err == nil)
	return t
}

func (d *decoder) text() string {
	rest, plain := d.rest, true
	d.check(d.take('"'))
	for i := 1; i < len(rest); i++ {
		switch c := rest[i]; {
		case c == '"' && plain:
			d.rest = rest[i+1:]
			return rest[1:i]
		case c == '"':
			var s string
			d.rest = rest[i+1:]
			d.check(json.Unmarshal([]byte(rest[:i+1]), &s) == nil)
			return s
		case c == '\\':
			i, plain = i+1, false
		case c < ' ' || c >= utf8.RuneSelf:
			plain = false
		}
	}
	d.failed = true
	return ""
}

// digits takes at least one.
func (d *decoder) digits() string {
	rest, n := d.rest, 0
	for n < len(rest) && rest[n]-'0' <= 9 {
		n++
	}
	d.check(n > 0)
	d.rest = rest[n:]
	return rest[:n]
}

func (d *decoder) integer() (n int64) {
	digits := d.digits()
	d.check(len(digits) <= 1 || digits[0] != '0' && len(digits) <= 15) // a float64 holds 15 digits exactly
	for _, c := range []byte(digits) {
		n = 10*n + int64(c-'0')
	}
	return n
}

func (d *decoder) number() float64 {
	start := d.rest
	whole := d.integer()
	if !d.take('.') {
		return float64(whole)
	}
	d.digits()
	v, err := strconv.ParseFloat(start[:len(start)-len(d.rest)], 64)
	d.check(err == nil)
	return v
}
