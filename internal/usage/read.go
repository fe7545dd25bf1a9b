package usage

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// recordLimit bounds the memory of a report.
	recordLimit = 5_000_000
	// damageLimit is the number of bad lines after which the rest of a file is skipped.
	damageLimit = 10_000
	// userLimit bounds what is read of one user's own files, in bytes. Each file counts fileCost more.
	userLimit, fileCost = 128 << 20, 64 << 10
)

var errTooMany = fmt.Errorf("there are more than %d records; choose fewer with --since, --until or --user", recordLimit)

// Filter selects records. The zero value selects all.
type Filter struct {
	// A record belongs to the period in which it ended, so that adjoining periods add up.
	Since, Until time.Time
	Users        []string
	Host         string
}

// keeps also passes a record that ended too late, since it may replace one that was made while its job ran.
func (f Filter) keeps(r *Record) bool {
	return !r.Ended.Before(f.Since) && (f.Until.IsZero() || r.Ended.Before(f.Until) || r.Started.Before(f.Until)) &&
		(len(f.Users) == 0 || slices.Contains(f.Users, r.User)) && (f.Host == "" || f.Host == r.Host)
}

// History is the selected records of some hosts.
type History struct {
	// Problems has a line for each file that was read only in part, or not at all.
	Problems []string
	Filter   Filter

	table
	users  map[int]*user // those whose own files have been read
	buffer []byte
}

// user is the owner of some files. Their records count as that user's, whatever they say.
type user struct {
	name string
	left int64 // how much more may be read
}

// Read reads a usage file, or those in a directory and two levels below, which is where a data_dir with {host} has
// the users' files. A path that cannot be opened is an error. Damage within a file or a directory is only a Problem.
func (h *History) Read(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err == nil && info.IsDir() {
		return h.readDir(path, 2)
	}
	var owner *user
	if dir, dirErr := os.Stat(filepath.Dir(path)); err == nil && dirErr == nil && info.Mode().IsRegular() {
		owner = h.ownerOf(info, dir)
	}
	return h.readLines(path, f, owner)
}

// ownerOf returns nil for a file that may hold the records of all users: any but another user's in a shared directory.
func (h *History) ownerOf(file, dir fs.FileInfo) *user {
	if uid := files.Owner(file); isShared(dir) && uid != 0 && uid != files.Owner(dir) {
		return h.user(uid)
	}
	return nil
}

// isShared is also true of a directory that has been closed to users since.
func isShared(dir fs.FileInfo) bool { return dir.Mode()&(fs.ModeSticky|0o002) != 0 }

func (h *History) user(uid int) *user {
	if h.users == nil {
		h.users = map[int]*user{}
	}
	if h.users[uid] == nil {
		h.users[uid] = &user{proc.UserName(uid), userLimit}
	}
	return h.users[uid]
}

func (h *History) readDir(path string, depth int) error {
	dir, err := os.Stat(path)
	entries, readErr := os.ReadDir(path)
	if err != nil || readErr != nil {
		return cmp.Or(err, readErr)
	}
	shared := isShared(dir)
	for _, entry := range entries {
		name, child, stat := entry.Name(), filepath.Join(path, entry.Name()), os.Stat
		if shared {
			stat = os.Lstat
		}
		ours := (strings.HasPrefix(name, filePrefix) || strings.HasPrefix(name, runningPrefix)) &&
			(strings.HasSuffix(name, fileSuffix) || strings.HasSuffix(name, olderSuffix))
		info, err := stat(child)
		switch {
		case errors.Is(err, fs.ErrNotExist) && entry.Type()&fs.ModeSymlink == 0: // it has just been removed
			err = nil
		case err != nil:
		case info.IsDir() && depth > 0 && h.ownerOf(info, dir) == nil:
			err = h.readDir(child, depth-1)
		case info.Mode().IsRegular() && ours && shared:
			err = h.readShared(child, dir)
		case info.Mode().IsRegular() && ours:
			err = h.Read(child)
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

// readShared reads no more of a user's files than that user's limit.
func (h *History) readShared(path string, dir fs.FileInfo) error {
	f, info, err := files.OpenUntrusted(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	owner := h.ownerOf(info, dir)
	switch {
	case owner == nil:
		return h.readLines(path, f, nil)
	case owner.left < 0:
		return nil
	}
	size := min(info.Size(), owner.left)
	owner.left -= info.Size() + fileCost
	if owner.left < 0 {
		h.problem("%s has more than %d MiB of records; the rest is left out", owner.name, userLimit>>20)
	}
	return h.readLines(path, io.LimitReader(f, size), owner)
}

// AddLine adds a record that a user has told.
func (h *History) AddLine(line []byte, uid int) {
	if r, err := parse(string(line)); err == nil {
		r.User = h.user(uid).name
		h.Add(r)
	}
}

// Add adds a record, if it is selected.
func (h *History) Add(r Record) {
	host := h.hosts.number(r.Host, strings.Clone)
	if h.Filter.keeps(&r) {
		h.add(&r, host)
	}
}

// Hosts names each host of which a record was seen, selected or not.
func (h *History) Hosts() []string { return h.hosts.values }

func (h *History) readLines(path string, r io.Reader, owner *user) error {
	if h.buffer == nil {
		h.buffer = make([]byte, 64<<10)
	}
	lines := bufio.NewScanner(r)
	lines.Buffer(h.buffer, lineLimit)
	damaged, first := 0, ""
	for line := range parseLines(lines) {
		if line.err != nil {
			damaged, first = damaged+1, cmp.Or(first, fmt.Sprintf("line %d: %v", line.number, line.err))
			if damaged >= damageLimit {
				break
			}
			continue
		}
		if owner != nil { // a command that still runs is asked
			line.record.User, line.record.Running = owner.name, false
		}
		h.Add(line.record)
		if h.count > recordLimit {
			return errTooMany
		}
	}
	switch {
	case damaged >= damageLimit:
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
	const most = 100
	if len(h.Problems) < most {
		h.Problems = append(h.Problems, text.Plain(fmt.Sprintf(format, args...)))
	}
}
