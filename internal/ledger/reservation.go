package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Root's reservations are stored with the drains. A user's is a file of that user's in a shared directory,
// and whoever reads it decides whether it counts.
const (
	reservationLimit = 64 << 10
	// mostReservations is how many files of one user are read.
	mostReservations = 64
)

// Reservation keeps units for a user or a group.
type Reservation struct {
	ID    string    `json:"id"`
	Units []Unit    `json:"gpus"`
	For   string    `json:"for"` // a user, or @ and a group
	UID   *int      `json:"uid,omitempty"`
	GID   *int      `json:"gid,omitempty"`
	From  time.Time `json:"from"`
	Until time.Time `json:"until"`
	Note  string    `json:"note,omitempty"`

	// File and Made are set for one that its user has made.
	File string    `json:"-"`
	Made time.Time `json:"-"`
}

// Unit names a unit and its card.
type Unit struct {
	ID   string `json:"id"`
	Card string `json:"card"`
}

// Covers reports whether d, one of a host's units, is reserved.
func (r Reservation) Covers(d gpu.Device, units []gpu.Device) bool {
	return slices.ContainsFunc(r.Units, func(u Unit) bool { return gpu.Covers(u.ID, u.Card, d, units) })
}

// IsFor reports whether a user may use what is reserved.
func (r Reservation) IsFor(user proc.Identity) bool {
	return r.UID != nil && *r.UID == user.UID || r.GID != nil && slices.Contains(user.Groups, *r.GID)
}

// Describe says for whom and when.
func (r Reservation) Describe(now time.Time) string {
	from := ""
	if r.From.After(now) {
		from = " from " + text.Moment(r.From, now)
	}
	return fmt.Sprintf("reserved for %s%s until %s", r.For, from, text.Moment(r.Until, now))
}

// ReservationsDir is the shared directory for users' reservations.
func (s Store) ReservationsDir() string { return filepath.Join(s.DataDir, "reservations") }

type storedReservation struct {
	Version int `json:"version"`
	Reservation
}

// AddOwnReservation stores a reservation of the caller's.
func (s Store) AddOwnReservation(r Reservation) error {
	if !files.IsShared(s.ReservationsDir()) {
		return errors.New("this host is not prepared for users' reservations; ask root to run: gpulease setup host --apply")
	}
	data, err := json.Marshal(storedReservation{formatVersion, r})
	if err != nil {
		return err
	}
	// The name cannot be guessed, so nobody can take it first.
	return files.ReplaceDurably(filepath.Join(s.ReservationsDir(), s.Host+"."+text.Random(26)+".json"), data)
}

// OwnReservations reads what users have stored for this host, in the order in which they did.
// It passes over what cannot be read, and over a reservation for anybody but its file's owner.
func (s Store) OwnReservations() ([]Reservation, error) {
	return files.Within(dataTimeout, s.DataDir, func() (all []Reservation, _ error) {
		entries, _ := os.ReadDir(s.ReservationsDir())
		count := map[int]int{}
		for _, entry := range entries {
			if !strings.HasPrefix(entry.Name(), s.Host+".") {
				continue
			}
			f, info, err := files.OpenUntrusted(filepath.Join(s.ReservationsDir(), entry.Name()), os.O_RDONLY)
			if err != nil {
				continue
			}
			owner, data := files.Owner(info), []byte(nil)
			count[owner]++
			if count[owner] <= mostReservations {
				data, _ = files.ReadAll(f, reservationLimit)
			}
			_ = f.Close()
			if r, ok := parseOwnReservation(data, owner); ok {
				r.For, r.File, r.Made = proc.UserName(owner), f.Name(), files.Changed(info)
				all = append(all, r)
			}
		}
		slices.SortStableFunc(all, func(a, b Reservation) int { return a.Made.Compare(b.Made) })
		return all, nil
	})
}

func parseOwnReservation(data []byte, owner int) (Reservation, bool) {
	var s storedReservation
	err := json.Unmarshal(data, &s)
	s.ID, s.Note = text.Cut(s.ID, 20), text.Cut(s.Note, 200)
	return s.Reservation, err == nil && s.Version == formatVersion && s.UID != nil && *s.UID == owner && s.GID == nil
}
