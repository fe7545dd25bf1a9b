package ledger

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

const (
	formatVersion = 1
	sizeLimit     = 16 << 20
	lockTimeout   = 60 * time.Second
	dataTimeout   = 3 * time.Second
)

// ErrCorrupt is wrapped by the error for a stored file that cannot be understood.
var ErrCorrupt = errors.New("is corrupt")

// Store is a host's ledger and drains on disk.
type Store struct {
	StateDir, DataDir, Host string
	// Receipts is a glob for the receipts of this host's jobs. With it, Update rebuilds
	// a corrupt or missing ledger. Only a scheduler's hooks know it.
	Receipts string
}

func (s Store) ledgerFile() string { return filepath.Join(s.StateDir, "ledger.json") }

// Read returns the ledger without taking the lock. A corrupt one is an error, never an empty host.
func (s Store) Read() (Ledger, error) {
	ledger, _, err := readLedger(s.ledgerFile())
	if errors.Is(err, ErrCorrupt) {
		err = fmt.Errorf("%w; the next hook or sweep rebuilds it", err)
	}
	return ledger, err
}

// readLedger also returns the bytes read, which are nil if there is no file from this boot.
func readLedger(path string) (Ledger, []byte, error) {
	empty := Ledger{Version: formatVersion, Boot: proc.BootID(), Leases: []Lease{}, Missing: true}
	data, err := files.Read(path, sizeLimit)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return empty, nil, nil
	case errors.Is(err, files.ErrTooLarge):
		return empty, nil, fmt.Errorf("%s %w: %w", path, ErrCorrupt, files.ErrTooLarge)
	case err != nil:
		return empty, nil, err
	}
	ledger, err := decodeLedger(data)
	if err != nil {
		return empty, data, fmt.Errorf("%s %w", path, err)
	}
	if ledger.Boot != empty.Boot {
		return empty, nil, nil // no job outlives a reboot
	}
	return ledger, data, nil
}

func decodeLedger(data []byte) (Ledger, error) {
	var ledger Ledger
	err := json.Unmarshal(data, &ledger)
	if err := checkFormat(ledger.Version, err); err != nil {
		return Ledger{}, err
	}
	if ledger.Boot == "" || ledger.Leases == nil {
		return Ledger{}, fmt.Errorf("%w: a part is missing", ErrCorrupt)
	}
	for i, l := range ledger.Leases {
		if l.State == "" && l.Ended.IsZero() { // written by an earlier release
			ledger.Leases[i].State = Running
		} else if l.State == "" {
			ledger.Leases[i].State = Ended
		}
	}
	return ledger, nil
}

// checkFormat tells a damaged file from one that a later release wrote, which must be left alone.
func checkFormat(version int, decodeErr error) error {
	switch {
	case version > formatVersion:
		return fmt.Errorf("has format %d, and this release knows %d; install the newer gpulease again", version, formatVersion)
	case decodeErr != nil:
		return fmt.Errorf("%w: %w", ErrCorrupt, decodeErr)
	case version < 1:
		return fmt.Errorf("%w: it has no format version", ErrCorrupt)
	}
	return nil
}

// Update runs change under the lock and saves the result, unless change fails.
// change uses only the ledger, its receipts and the gates, since every other job waits for it.
func (s Store) Update(ctx context.Context, change func(*Ledger) error) error {
	lock, err := s.lock(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	ledger, before, err := readLedger(s.ledgerFile())
	if s.Receipts != "" && ledger.Missing && (err == nil || errors.Is(err, ErrCorrupt)) {
		ledger.Leases, err = s.rebuild(err)
		ledger.Missing = false
	}
	if err != nil {
		return err
	}
	if err := change(&ledger); err != nil {
		return err
	}
	if ledger.Missing && len(ledger.Leases) == 0 {
		return nil // an empty ledger would keep a hook from rebuilding it
	}
	after, err := json.Marshal(ledger)
	if err != nil || bytes.Equal(before, after) {
		return err
	}
	held, _ := lock.Stat()
	if now, err := os.Stat(lock.Path()); err != nil || !os.SameFile(held, now) {
		return fmt.Errorf("%s was removed while it was in use", s.StateDir)
	}
	// No fsync: after a power cut the boot id differs, and the content no longer matters.
	return files.Replace(s.ledgerFile(), after)
}

// newLock makes a lock that only root can open, since whoever can read the file could keep root out.
func (s Store) newLock(name string) (*flock.Flock, error) {
	options := []flock.Option{flock.SetFlag(os.O_CREATE | os.O_RDWR | syscall.O_NOFOLLOW), flock.SetPermissions(0o600)}
	return flock.New(filepath.Join(s.StateDir, name), options...), files.MakeDir(s.StateDir)
}

func (s Store) lock(ctx context.Context) (*flock.Flock, error) {
	lock, err := s.newLock("lock")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	// Waiters sleep in the kernel. If they polled, a crowd of them would slow the holder down.
	taken := make(chan error)
	go func() {
		select {
		case taken <- lock.Lock():
		case <-ctx.Done(): // nobody waits for it any more
			_ = lock.Close()
		}
	}()
	select {
	case err := <-taken:
		if err != nil {
			return nil, fmt.Errorf("lock the ledger: %w", err)
		}
		return lock, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("another process keeps %s locked; find it with fuser: %w", lock.Path(), ctx.Err())
	}
}

// WithDataDir runs do as this host's one writer in data_dir, which may be on a server that hangs.
// It has its own lock and a short deadline, after which do may still finish. do may call Update.
func (s Store) WithDataDir(ctx context.Context, do func() error) error {
	lock, err := s.newLock("data-lock")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, dataTimeout)
	defer cancel()
	if _, err := lock.TryLockContext(ctx, 5*time.Millisecond); errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("%s %w", s.DataDir, files.ErrNoAnswer)
	} else if err != nil {
		return err
	}
	_, err = files.Within(dataTimeout, s.DataDir, func() (struct{}, error) {
		defer lock.Close()
		return struct{}{}, do()
	})
	return err
}

// TryWriting reports whether a lease could be recorded now.
func (s Store) TryWriting() error {
	const leaseSize = 4 << 10
	size := leaseSize
	if info, err := os.Stat(s.ledgerFile()); err == nil {
		size += int(info.Size())
	}
	if err := cmp.Or(files.MakeDir(s.StateDir), files.Try(s.StateDir, size)); err != nil {
		return fmt.Errorf("state_dir cannot take a lease; make room, or make it writable: %w", err)
	}
	if s.Receipts == "" {
		return nil
	}
	spool := filepath.Dir(s.Receipts)
	if err := files.AsOwner(spool, func() error { return files.Try(spool, leaseSize) }); err != nil {
		return fmt.Errorf("the scheduler's spool cannot take a receipt; make room, or make it writable: %w", err)
	}
	return nil
}
