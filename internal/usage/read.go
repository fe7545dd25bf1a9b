package usage

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// recordLimit bounds the memory of a report.
	recordLimit = 5_000_000
	// damageLimit is the number of bad lines after which the rest of a file is skipped.
	damageLimit = 10_000
	// figureLimit is larger than any real value, and keeps sums finite.
	figureLimit = 1e15
)

var errTooMany = fmt.Errorf("there are more than %d records; choose fewer with --since, --until or --user", recordLimit)

// Filter selects records. The zero value selects all.
type Filter struct {
	// A record belongs to the period in which it ended, so that adjoining periods add up.
	Since, Until time.Time
	Users        []string
}

func (f Filter) selects(r Record) bool {
	return !r.Ended.Before(f.Since) && (f.Until.IsZero() || r.Ended.Before(f.Until)) &&
		(len(f.Users) == 0 || slices.Contains(f.Users, r.User))
}

// History is the selected records of some hosts.
type History struct {
	// Problems has a line for each file that was read only in part, or not at all.
	Problems []string

	filter Filter
	runs   []run
}

// Read reads usage files, and those in directories and in their immediate subdirectories,
// which is where a data_dir with {host} puts them. A path that cannot be opened is an error.
// Damage within a file or a directory is only a Problem.
func Read(paths []string, filter Filter) (*History, error) {
	h := &History{filter: filter}
	for _, path := range paths {
		if err := h.readPath(path, 2); err != nil {
			return nil, err
		}
	}
	return h, nil
}

func (h *History) readPath(path string, depth int) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.IsDir() {
		return h.readLines(path, f)
	}
	names, err := f.Readdirnames(-1)
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		child := filepath.Join(path, name)
		ours := strings.HasPrefix(name, filePrefix) && (strings.HasSuffix(name, fileSuffix) || strings.HasSuffix(name, olderSuffix))
		info, err := os.Stat(child)
		if err == nil && (info.IsDir() && depth > 1 || info.Mode().IsRegular() && ours) {
			err = h.readPath(child, depth-1)
		}
		if errors.Is(err, errTooMany) {
			return err
		}
		if err != nil {
			h.problem("skipped: %v", err)
		}
	}
	return nil
}

func (h *History) readLines(path string, r io.Reader) error {
	lines := bufio.NewScanner(r)
	lines.Buffer(make([]byte, 64<<10), lineLimit)
	damaged, first := 0, ""
	for number := 1; damaged < damageLimit && lines.Scan(); number++ {
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\uFEFF")))
		if len(line) == 0 {
			continue
		}
		record, err := parse(line)
		if err != nil {
			damaged++
			if damaged == 1 {
				first = fmt.Sprintf("line %d: %v", number, err)
			}
		} else if h.filter.selects(record) {
			if len(h.runs) == recordLimit {
				return errTooMany
			}
			h.runs = append(h.runs, newRun(record))
		}
	}
	switch {
	case damaged == damageLimit:
		h.problem("%s: gave up after %d damaged lines; is it a usage file?", path, damaged)
	case damaged > 0:
		h.problem("%s: skipped %s, first %s", path, text.Count(damaged, "damaged line"), first)
	}
	if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		h.problem("%s: gave up at a line of more than 1 MiB; is it a usage file?", path)
	} else if err != nil {
		h.problem("%s: gave up: %v", path, err)
	}
	return nil
}

func (h *History) problem(format string, args ...any) {
	h.Problems = append(h.Problems, text.Plain(fmt.Sprintf(format, args...)))
}

func parse(line []byte) (Record, error) {
	var s stored
	err := json.Unmarshal(line, &s)
	switch {
	case s.Version > version:
		return Record{}, fmt.Errorf("format version %d needs a newer gpulease", s.Version)
	case err != nil:
		return Record{}, err
	case s.Version != version || s.Job == "" || s.Started.IsZero() || s.Ended.IsZero():
		return Record{}, errors.New("not a usage record")
	}
	for _, g := range s.GPUs {
		if !inRange(g.Utilization, 100) || !inRange(g.PeakMiB, figureLimit) || !inRange(g.Joules, figureLimit) {
			return Record{}, errors.New("a figure is out of range")
		}
	}
	return s.Record, nil
}

func inRange[T int64 | float64](v *T, limit T) bool { return v == nil || *v >= 0 && *v <= limit }
