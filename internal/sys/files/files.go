// Package files reads files of bounded size and replaces files atomically.
package files

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// ErrTooLarge is wrapped by the error for input past its limit.
var ErrTooLarge = errors.New("too large")

// ErrNoAnswer is wrapped by the error for a file system that hangs.
var ErrNoAnswer = errors.New("does not answer; check its file system")

// Read returns the content of a regular file of at most limit bytes.
// It does not block on a pipe that stands in the file's place.
func Read(path string, limit int64) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	data, err := readSized(f, info.Size(), limit)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return data, nil
}

// ReadAll reads r to its end, unless it holds more than limit bytes.
func ReadAll(r io.Reader, limit int64) ([]byte, error) { return readSized(r, 0, limit) }

func readSized(r io.Reader, expected, limit int64) ([]byte, error) {
	buffer := bytes.NewBuffer(make([]byte, 0, min(expected, limit)+bytes.MinRead))
	_, err := buffer.ReadFrom(io.LimitReader(r, limit+1))
	data := buffer.Bytes()
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("%w: the limit is %d KiB", ErrTooLarge, limit>>10)
	}
	return data, err
}

// Replace puts data at path, readable by all, so that a reader sees the old content or
// the new and never a part. The temporary name is fixed, so that a killed writer leaves
// nothing to pile up: callers see to it that a path has one writer at a time.
func Replace(path string, data []byte) error { return replace(path, data, false) }

// ReplaceDurably is Replace for a file that must also survive a power cut.
func ReplaceDurably(path string, data []byte) error { return replace(path, data, true) }

func replace(path string, data []byte, durable bool) error {
	temp := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".new")
	_ = os.Remove(temp)
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	err = errors.Join(err, f.Chmod(0o644)) // PBS runs prologues with umask 077
	if durable {
		err = errors.Join(err, f.Sync())
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
		return err
	}
	if !durable {
		return nil
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// MakeDir creates a directory and its missing parents, readable by all whatever the umask.
// It refuses a directory that another user could change, since root writes there.
func MakeDir(dir string) error {
	if err := create(dir); err != nil {
		return err
	}
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if uid := Owner(info); uid != 0 && uid != os.Geteuid() || info.Mode()&0o002 != 0 {
		return fmt.Errorf("%s can be changed by other users; run: chown root %[1]s && chmod 755 %[1]s", dir)
	}
	return nil
}

func create(dir string) error {
	err := os.Mkdir(dir, 0o755)
	if errors.Is(err, fs.ErrNotExist) && filepath.Dir(dir) != dir {
		if err = create(filepath.Dir(dir)); err == nil {
			err = os.Mkdir(dir, 0o755)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return os.Chmod(dir, 0o755)
}

// Owner is the uid that owns a file.
func Owner(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }

// Group is the gid that owns a file.
func Group(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Gid) }

// Within returns at a deadline even if do, which uses the directory dir, hangs in its file system.
// do may then still finish later.
func Within[T any](limit time.Duration, dir string, do func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = do()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-time.After(limit):
		return none, fmt.Errorf("%s %w", dir, ErrNoAnswer)
	}
}

// Try reports whether a directory can take a file of a size.
func Try(dir string, size int) error {
	f, err := os.CreateTemp(dir, ".gpulease-trial")
	if err != nil {
		return err
	}
	removed := os.Remove(f.Name()) // first, so that a crash leaves nothing
	_, err = f.Write(make([]byte, size))
	return cmp.Or(err, removed, f.Close())
}
