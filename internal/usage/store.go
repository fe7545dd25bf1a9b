package usage

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	version = 1

	filePrefix = "usage-"
	fileSuffix = ".jsonl"
	// olderSuffix ends the name of the file that holds a host's earlier records.
	olderSuffix = fileSuffix + ".1"

	// runningPrefix begins the name of the file with a host's running jobs.
	runningPrefix = "running-"

	nameLimit = 1024 // characters of a job's name
	lineLimit = 1 << 20
	// repeatWindow is how far back Append looks for the same record.
	repeatWindow = 16 << 10
)

// stored is one line of a usage file.
type stored struct {
	Version int `json:"version"`
	Record
}

// Line is the record as it is stored, without the line end.
func (r Record) Line() ([]byte, error) {
	r.Name = text.Cut(r.Name, nameLimit)
	return json.Marshal(stored{version, r})
}

// Running lists what the jobs in a ledger have used so far.
func Running(host string, stored *ledger.Ledger, now time.Time) (records []Record) {
	for _, l := range stored.Leases {
		if len(l.GPUs) > 0 && (l.HasStarted() || !l.Live() && !l.NeverRan) {
			records = append(records, NewRecord(host, l, now))
		}
	}
	return records
}

// ReplaceRunning writes a host's file of running jobs, or removes it if there are none.
func ReplaceRunning(dataDir, host string, records []Record) error {
	path := filepath.Join(dataDir, runningPrefix+url.PathEscape(host)+fileSuffix)
	if len(records) == 0 {
		_ = os.Remove(path)
		return nil
	}
	var data []byte
	for _, r := range records {
		line, err := r.Line()
		if err != nil {
			return err
		}
		data = append(append(data, line...), '\n')
	}
	return cmp.Or(files.MakeDir(dataDir), files.Replace(path, data))
}

// Append adds a record to its host's file in dataDir. That file and the one before it take
// at most maxBytes together, and with a limit of 0 nothing is kept.
// A caller that is unsure whether it has appended a record may do so again.
// Callers see to it that a host has one writer at a time.
func Append(dataDir string, maxBytes int64, r Record) error {
	if maxBytes == 0 {
		return nil
	}
	if err := store(dataDir, maxBytes/2, r); err != nil {
		return fmt.Errorf("record the usage of job %s: %w", r.Job, err)
	}
	return nil
}

func store(dataDir string, fileLimit int64, r Record) error {
	line, err := r.Line()
	if err != nil {
		return err
	}
	room := int64(len(line)) + 2 // with a line end before and after
	if room > min(fileLimit, lineLimit) {
		return fmt.Errorf("it is %w: its %d bytes are over 1 MiB or half of [usage] max_size", files.ErrTooLarge, room)
	}
	if err := files.MakeDir(dataDir); err != nil {
		return err
	}
	stem := filepath.Join(dataDir, filePrefix+url.PathEscape(r.Host))
	if info, err := os.Lstat(stem + fileSuffix); err == nil && info.Size()+room > fileLimit {
		if err := os.Rename(stem+fileSuffix, stem+olderSuffix); err != nil {
			return err
		}
	}
	f, info, err := files.OpenUntrusted(stem+fileSuffix, os.O_RDWR|os.O_APPEND|os.O_CREATE)
	if err != nil {
		return err
	}
	return errors.Join(appendLine(f, info, line), f.Close())
}

func appendLine(f *os.File, info fs.FileInfo, line []byte) (err error) {
	tail := make([]byte, min(info.Size(), int64(len(line))+repeatWindow))
	if info.Size() == 0 {
		err = f.Chmod(0o644) // the umask is the job's
	} else {
		_, err = f.ReadAt(tail, info.Size()-int64(len(tail)))
	}
	if err != nil || bytes.Contains(tail, line) {
		return err
	}
	if len(tail) > 0 && tail[len(tail)-1] != '\n' { // an earlier writer died in mid-line
		line = append([]byte{'\n'}, line...)
	}
	if _, err := f.Write(append(line, '\n')); err != nil {
		return errors.Join(err, f.Truncate(info.Size()))
	}
	return nil
}
