package usage

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// The records of qwrap commands are in files of their users. Several keepers write at once, with no lock that another
// user could hold: each line is one write at the end of a file, and files are never renamed.

// UsersDir is the shared directory for those files.
func UsersDir(dataDir string) string { return filepath.Join(dataDir, "users") }

// ownFiles is the number of files over which a user's records are spread, so that the oldest can be dropped.
const ownFiles = 8

// AppendOwn adds a record to the caller's files in a directory, which take about maxBytes together.
func AppendOwn(dir string, maxBytes int64, r Record) error {
	line, err := r.Line()
	if err != nil || maxBytes == 0 {
		return err
	}
	prefix := fmt.Sprintf("%s%s.%d.", filePrefix, url.PathEscape(r.Host), os.Geteuid())
	// Nobody can guess the name of a new file, and take it first.
	name, flag := prefix+time.Now().UTC().Format("20060102150405.000000.")+text.Random(10)+fileSuffix, os.O_CREATE|os.O_EXCL
	entries, _ := os.ReadDir(dir)
	var total int64
	for _, entry := range slices.Backward(entries) {
		if !strings.HasPrefix(entry.Name(), prefix) {
			continue
		}
		info, err := entry.Info()
		if err != nil || !info.Mode().IsRegular() || files.Owner(info) != os.Geteuid() {
			continue
		}
		if total == 0 && info.Size() < maxBytes/ownFiles {
			name, flag = entry.Name(), 0
		}
		total += info.Size()
		if total > maxBytes {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	f, _, err := files.OpenUntrusted(filepath.Join(dir, name), os.O_WRONLY|os.O_APPEND|flag)
	if err != nil {
		return err
	}
	_, err = f.Write(slices.Concat([]byte{'\n'}, line, []byte{'\n'})) // an earlier line may be cut off
	return errors.Join(err, f.Chmod(0o644), f.Close())
}
