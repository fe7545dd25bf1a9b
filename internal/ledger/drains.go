package ledger

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/files"
)

// Drain keeps a unit out of service until someone resumes it.
type Drain struct {
	ID     string    `json:"id"`
	Card   string    `json:"card,omitempty"`
	Reason string    `json:"reason"`
	Time   time.Time `json:"time"`
	// Quarantine is set when a health check, not a person, took the device out.
	Quarantine bool `json:"quarantine,omitempty"`
	// Status is that check's exit status, until the check has passed on some device.
	// Until then, the fault may be the check's own.
	Status int `json:"status,omitempty"`
}

// BrokenCheck records a health check that has failed alike on every card, or could not test, until it passes on one.
type BrokenCheck struct {
	Status int    `json:"status"` // 0 if it could not test
	Detail string `json:"detail"`
}

// Resumption records that someone resumed a device in spite of the errors that it had then.
type Resumption struct {
	ID        string    `json:"id"`
	Time      time.Time `json:"time"`
	Boot      string    `json:"boot"` // the driver counts errors anew after a reboot
	ECCErrors uint64    `json:"ecc_errors,omitempty"`
}

// OrderResult names an order from a manager host that has been dealt with.
type OrderResult struct {
	ID      int64  `json:"id"`
	Problem string `json:"problem,omitempty"` // why it could not be carried out
}

// LastOrder is the latest order that the host has dealt with.
func (l Ledger) LastOrder() OrderResult {
	if l.Saved == nil {
		return OrderResult{}
	}
	return l.Saved.LastOrder
}

// Drains is what a host remembers across reboots.
type Drains struct {
	Version     int          `json:"version"`
	Drains      []Drain      `json:"drains"`
	Resumptions []Resumption `json:"pardons,omitempty"`
	BrokenCheck BrokenCheck  `json:"broken_check,omitzero"`
	// Reservations holds those that root has made.
	Reservations []Reservation `json:"reservations,omitempty"`
	LastOrder    OrderResult   `json:"last_order,omitzero"`
	// Host is set in the ledger's copy, to the name that the host had then.
	Host string `json:"host,omitempty"`
}

// Add puts drains in, each in place of any for the same unit.
func (d *Drains) Add(drains ...Drain) {
	for _, drain := range drains {
		d.Drains = append(slices.DeleteFunc(d.Drains, func(old Drain) bool { return old.ID == drain.ID }), drain)
	}
}

// drainsFile is named after the host, since hosts may share data_dir.
func (s Store) drainsFile(host string) string {
	return filepath.Join(s.DataDir, "drains-"+host+".json")
}

// ReadDrains returns the drains of a host's units from data_dir, without taking a lock.
func (s Store) ReadDrains(units []gpu.Device) (Drains, error) {
	return files.Within(dataTimeout, s.DataDir, func() (Drains, error) {
		drains, err := readDrains(s.drainsFile(s.Host))
		s.adoptDrains(&drains, units)
		return drains, err
	})
}

// adoptDrains adds what was stored for these units under other host names, and has not been resumed since.
func (s Store) adoptDrains(own *Drains, units []gpu.Device) {
	paths, _ := filepath.Glob(s.drainsFile("*"))
	var others Drains
	for _, path := range slices.DeleteFunc(paths, func(path string) bool { return path == s.drainsFile(s.Host) }) {
		other, _ := readDrains(path)
		others.Drains, others.Resumptions = append(others.Drains, other.Drains...), append(others.Resumptions, other.Resumptions...)
	}
	// Only a UUID is a card's own. Other hosts have the same bus ids.
	here := func(drain Drain) bool {
		return slices.ContainsFunc(units, func(d gpu.Device) bool { return d.UUID == d.ID() && gpu.Covers(drain.ID, drain.Card, d, units) })
	}
	for _, drain := range others.Drains {
		known := slices.ContainsFunc(own.Drains, func(d Drain) bool { return d.ID == drain.ID && !d.Time.Before(drain.Time) })
		if here(drain) && !known && !own.resumed(drain) {
			own.Add(drain)
		}
	}
	own.Drains = slices.DeleteFunc(own.Drains, func(drain Drain) bool { return here(drain) && others.resumed(drain) })
}

func (d *Drains) resumed(drain Drain) bool {
	return slices.ContainsFunc(d.Resumptions, func(r Resumption) bool { return r.ID == drain.ID && r.Time.After(drain.Time) })
}

func readDrains(path string) (Drains, error) {
	data, err := files.Read(path, sizeLimit)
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
		return Drains{}, fmt.Errorf("%s %w", path, err)
	}
	return drains, nil
}

func decodeDrains(data []byte) (Drains, error) {
	var drains Drains
	err := json.Unmarshal(data, &drains)
	return drains, checkFormat(drains.Version, err)
}

// ChangeDrains applies change to the drains of a host's units, saves them, and copies them into the ledger.
func (s Store) ChangeDrains(ctx context.Context, units []gpu.Device, change func(*Drains)) error {
	return s.WithDataDir(ctx, func() error {
		drains, err := readDrains(s.drainsFile(s.Host))
		if err != nil {
			return err
		}
		before, _ := json.MarshalIndent(drains, "", "  ")
		ledger, _ := s.Read()
		if ledger.Saved == nil || ledger.Saved.Host != s.Host { // the host has started, or has a new name
			s.adoptDrains(&drains, units)
		}
		drains.Add(ledger.Unsaved...)
		change(&drains)
		for i, drain := range drains.Drains { // an earlier release named no card
			if k := slices.IndexFunc(units, func(d gpu.Device) bool { return d.ID() == drain.ID }); k >= 0 {
				drains.Drains[i].Card = units[k].Card
			}
		}
		after, err := json.MarshalIndent(drains, "", "  ")
		if err == nil && !bytes.Equal(before, after) {
			err = s.writeDrains(append(after, '\n'))
		}
		if err != nil {
			return err
		}
		drains.Host = s.Host
		return s.Update(context.WithoutCancel(ctx), func(now *Ledger) error {
			now.Saved = &drains
			now.Unsaved = slices.DeleteFunc(now.Unsaved, func(d Drain) bool {
				return slices.ContainsFunc(ledger.Unsaved, func(saved Drain) bool { return saved.ID == d.ID && saved.Time.Equal(d.Time) })
			})
			return nil
		})
	})
}

func (s Store) writeDrains(data []byte) error {
	if err := files.MakeDir(s.DataDir); err != nil {
		return err
	}
	return files.ReplaceDurably(s.drainsFile(s.Host), data)
}
