package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/sys/files"
)

// Drain keeps a device out of service until someone resumes it.
type Drain struct {
	ID     string    `json:"id"`
	Reason string    `json:"reason"`
	Time   time.Time `json:"time"`
	// Quarantine is set when a health check, not a person, took the device out.
	Quarantine bool `json:"quarantine,omitempty"`
	// Status is that check's exit status, until the check has passed on some device.
	// Until then, the fault may be the check's own.
	Status int `json:"status,omitempty"`
}

// BrokenCheck records a health check that has failed alike on every card, until it passes on one.
type BrokenCheck struct {
	Status int    `json:"status"`
	Detail string `json:"detail"`
}

// Resumption records that someone resumed a device in spite of the errors that it had then.
type Resumption struct {
	ID        string    `json:"id"`
	Time      time.Time `json:"time"`
	Boot      string    `json:"boot"` // the driver counts errors anew after a reboot
	ECCErrors uint64    `json:"ecc_errors,omitempty"`
}

// Drains is what a host remembers across reboots.
type Drains struct {
	Version     int          `json:"version"`
	Drains      []Drain      `json:"drains"`
	Resumptions []Resumption `json:"pardons,omitempty"`
	BrokenCheck BrokenCheck  `json:"broken_check,omitzero"`
}

// drainsFile is named after the host, since hosts may share data_dir.
func (s Store) drainsFile() string { return filepath.Join(s.DataDir, "drains-"+s.Host+".json") }

// ReadDrains returns the drains without taking the lock.
func (s Store) ReadDrains() (Drains, error) {
	data, err := files.Read(s.drainsFile(), sizeLimit)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return Drains{Version: formatVersion}, nil
	}
	if err != nil {
		return Drains{}, err
	}
	drains, err := decodeDrains(data)
	if errors.Is(err, ErrCorrupt) {
		err = fmt.Errorf("%w; remove it, then drain again what should stay out of service", err)
	}
	if err != nil {
		return Drains{}, fmt.Errorf("%s %w", s.drainsFile(), err)
	}
	return drains, nil
}

func decodeDrains(data []byte) (Drains, error) {
	var drains Drains
	err := json.Unmarshal(data, &drains)
	return drains, checkFormat(drains.Version, err)
}

// ChangeDrains applies change and saves the result. The caller holds the lock.
func (s Store) ChangeDrains(change func(*Drains)) error {
	drains, err := s.ReadDrains()
	if err != nil {
		return err
	}
	change(&drains)
	data, err := json.MarshalIndent(drains, "", "  ")
	if err != nil {
		return err
	}
	if err := files.MakeDir(s.DataDir); err != nil {
		return err
	}
	return files.ReplaceDurably(s.drainsFile(), append(data, '\n'))
}
