package ledger

import (
	"bytes"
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
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const (
	formatVersion = 1
	sizeLimit     = 16 << 20
	lockTimeout   = 60 * time.Second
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
	empty := Ledger{Version: formatVersion, Boot: proc.BootID(), Leases: []Lease{}}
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
func (s Store) Update(ctx context.Context, change func(*Ledger) error) error {
	return s.Locked(ctx, func() error {
		ledger, before, err := readLedger(s.ledgerFile())
		if s.Receipts != "" && (errors.Is(err, ErrCorrupt) || err == nil && before == nil) {
			ledger.Leases, err = s.rebuild(err)
		}
		if err != nil {
			return err
		}
		if err := change(&ledger); err != nil {
			return err
		}
		after, err := json.Marshal(ledger)
		if err != nil || bytes.Equal(before, after) || before == nil && s.Receipts == "" && len(ledger.Leases) == 0 {
			return err // in the last case, an empty ledger would keep a hook from rebuilding it
		}
		// No fsync: after a power cut the boot id differs, and the content no longer matters.
		return files.Replace(s.ledgerFile(), after)
	})
}

// Locked runs do under the host's lock. Only root can open the lock file,
// since whoever can read it could keep root out.
func (s Store) Locked(ctx context.Context, do func() error) error {
	if err := files.MakeDir(s.StateDir); err != nil {
		return err
	}
	lock := flock.New(filepath.Join(s.StateDir, "lock"),
		flock.SetFlag(os.O_CREATE|os.O_RDWR|syscall.O_NOFOLLOW), flock.SetPermissions(0o600))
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
			return fmt.Errorf("lock the ledger: %w", err)
		}
	case <-ctx.Done():
		return fmt.Errorf("another process keeps %s locked; find it with fuser: %w", lock.Path(), ctx.Err())
	}
	defer lock.Close()
	return do()
}

// rebuild reads the leases back from their receipts. The damaged ledger stays in place
// until the new one replaces it, so that no reader takes the host for empty.
func (s Store) rebuild(damage error) ([]Lease, error) {
	paths, err := filepath.Glob(s.Receipts)
	if err != nil {
		return nil, err
	}
	leases := []Lease{}
	for _, path := range paths {
		receipt, _, err := readLedger(path)
		if info, statErr := os.Stat(path); err != nil && (statErr != nil || info.ModTime().After(proc.BootTime())) {
			return nil, fmt.Errorf("the ledger cannot be rebuilt, since %w; remove that file once its job has ended", err)
		}
		if leases = append(leases, receipt.Leases...); len(receipt.Leases) == 0 {
			removeReceipt(path) // from before a reboot, perhaps torn by the power cut
		}
	}
	if damage != nil {
		aside := s.ledgerFile() + ".corrupt"
		_ = os.Remove(aside)
		_ = os.Link(s.ledgerFile(), aside)
		syslog.Warn(fmt.Sprintf("%v; kept as %s, and rebuilt from %d live jobs", damage, aside, len(leases)))
	}
	return leases, nil
}

// WriteReceipt saves the copy from which a ledger is rebuilt. The job must not start without it.
func (l Lease) WriteReceipt() error {
	if l.Receipt == "" {
		return nil
	}
	data, err := json.Marshal(Ledger{Version: formatVersion, Boot: proc.BootID(), Leases: []Lease{l}})
	if err != nil {
		return err
	}
	return files.AsOwner(filepath.Dir(l.Receipt), func() error { return files.Replace(l.Receipt, data) })
}

// RemoveReceipt deletes the copy, unless a later run of the job has put its own there.
func (l Lease) RemoveReceipt() {
	if receipt, _, _ := readLedger(l.Receipt); len(receipt.Leases) == 1 && receipt.Leases[0].Key() == l.Key() {
		removeReceipt(l.Receipt)
	}
}

func removeReceipt(path string) {
	_ = files.AsOwner(filepath.Dir(path), func() error { return os.Remove(path) })
}
