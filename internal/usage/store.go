package usage

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	version = 1

	filePrefix = "usage-"
	fileSuffix = ".jsonl"
	// olderSuffix ends the name of the file that holds a host's earlier records.
	olderSuffix = fileSuffix + ".1"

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
	r.Name = text.Cut(r.Name, nameLimit)
	line, err := json.Marshal(stored{version, r})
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
	f, err := os.OpenFile(stem+fileSuffix, os.O_RDWR|os.O_APPEND|os.O_CREATE|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(appendLine(f, line), f.Close())
}

func appendLine(f *os.File, line []byte) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", f.Name())
	}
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
