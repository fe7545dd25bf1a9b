package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// rebuild reads the leases back from their receipts. The damaged ledger stays in place
// until the new one replaces it, so that no reader takes the host for empty.
func (s Store) rebuild(damage error) ([]Lease, error) {
	paths, err := filepath.Glob(s.Receipts)
	if err != nil {
		return nil, err
	}
	leases := []Lease{}
	for _, path := range paths {
		receipt, written, err := readReceipt(path)
		switch {
		case err == nil:
			for _, l := range receipt.Leases {
				if receipt.Boot != proc.BootID() {
					l.releaseAfterReboot(written)
				}
				leases = append(leases, l)
			}
		case errors.Is(err, ErrCorrupt) && written.Before(proc.BootTime()): // torn by the power cut
			_ = files.AsOwner(filepath.Dir(path), func() error { return os.Remove(path) })
		default:
			return nil, fmt.Errorf("the ledger cannot be rebuilt, since %s %w; remove that file once its job has ended", path, err)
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

func readReceipt(path string) (receipt Ledger, written time.Time, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return receipt, written, err
	}
	data, err := files.Read(path, sizeLimit)
	if err == nil {
		receipt, err = decodeLedger(data)
	}
	return receipt, info.ModTime(), err
}

// releaseAfterReboot leaves of a lease what its usage record needs. The job was last seen alive when its receipt was written.
func (l *Lease) releaseAfterReboot(written time.Time) {
	l.End(written)
	l.State, l.Worker, l.Cgroups = Released, Worker{}, nil
	for i := range l.GPUs {
		l.GPUs[i].Restore = ""
	}
}

// WriteReceipt saves the copy from which a ledger is rebuilt. The caller holds the lock.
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

// ReceiptAge is the time since the receipt was written. A missing one is very old.
func (l Lease) ReceiptAge() time.Duration {
	_, written, _ := readReceipt(l.Receipt)
	return time.Since(written)
}

// RemoveReceipt deletes the copy, unless a later lease of the job has put its own there.
func (l Lease) RemoveReceipt() {
	if receipt, _, _ := readReceipt(l.Receipt); receipt.Get(l) != nil {
		_ = files.AsOwner(filepath.Dir(l.Receipt), func() error { return os.Remove(l.Receipt) })
	}
}
