package claim

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

// Mode is a way to hold a unit.
type Mode int

// The modes.
const (
	Alone   Mode = iota
	Private      // alone, and refusing guests
	Sharing      // alone if the unit is free, and else as a guest
	Guest        // beside whoever holds it
	Grant        // as a hook, until its lease is in the ledger
)

// Hold is a gate that holds a unit.
type Hold struct {
	Gate, Unit string
	Grant      bool
	Private    bool
	Share      gpu.Share
	card       string // in short; empty for a whole card, and in earlier releases
}

func shortCard(card string) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(card))) }

// Holds picks out the gates of units, with a unit's first holder before its guests.
func (l List) Holds() (holds []Hold) {
	cards := map[string]string{}
	for name := range l {
		kind, rest, _ := strings.Cut(name, "/")
		switch kind {
		case "claim", "line", "turn", "private", "keeper", "usage", "job", "name", "hooks", admission:
		case "card":
			card, gate, _ := strings.Cut(rest, "/")
			cards[gate] = card
		case "grant":
			hold := parseHold(rest)
			hold.Gate, hold.Grant = name, true
			holds = append(holds, hold)
		default:
			holds = append(holds, parseHold(name))
		}
	}
	for i, h := range holds {
		holds[i].card, holds[i].Private = cards[strings.TrimPrefix(h.Gate, "grant/")], l.Has("private/"+h.Gate)
	}
	slices.SortFunc(holds, func(a, b Hold) int { return cmp.Compare(a.Gate, b.Gate) })
	return holds
}

// IsPartOf reports whether other is the mark of a hook's grant on this hold.
func (h Hold) IsPartOf(other Hold) bool { return other.Gate == "grant/"+h.Gate }

func parseHold(gate string) Hold {
	unit, rest, _ := strings.Cut(gate, "+")
	_, share, _ := strings.Cut(rest, "+")
	return Hold{Gate: gate, Unit: unit, Share: gpu.ParseShare(share)}
}

// Covers reports whether d, one of a host's units, is held. A slice whose card is not named may have been on any.
func (h Hold) Covers(d gpu.Device, units []gpu.Device) bool {
	if h.card == shortCard(d.Card) || h.card == "" && strings.HasPrefix(h.Unit, "MIG-") {
		return gpu.Covers(h.Unit, d.Card, d, units)
	}
	return gpu.Covers(h.Unit, "", d, units)
}

// Bound is gates that this process holds, by name.
type Bound map[string]*os.File

// Close lets go of the gates.
func (b Bound) Close() {
	for _, gate := range b {
		_ = gate.Close()
	}
}

// Add binds one more gate.
func (b Bound) Add(gates Gates, name string) error {
	gate, err := gates.Bind(name)
	if err == nil {
		b[name] = gate
	}
	return err
}

// Hold binds the gates of all the units, or of none. Beside ErrTaken it names the unit that has a holder.
// A share has room beside any other, so its caller must judge the unit afterwards.
func (g Gates) Hold(units []gpu.Device, mode Mode, share gpu.Share) (bound Bound, taken string, err error) {
	bound = Bound{}
	for _, d := range units {
		if err := g.hold(bound, d, mode, share); err != nil {
			bound.Close()
			return nil, d.ID(), err
		}
	}
	return bound, "", nil
}

func (g Gates) hold(bound Bound, d gpu.Device, mode Mode, share gpu.Share) error {
	name, err := d.ID(), ErrTaken
	if mode == Private && share.MiB == 0 { // first, so that no guest sees the unit's gate without it
		if err := bound.Add(g, "private/"+name); err != nil {
			return err
		}
	}
	if mode != Guest && share.MiB == 0 {
		err = bound.Add(g, name)
	}
	for n := 1; errors.Is(err, ErrTaken) && (mode == Sharing || mode == Guest || share.MiB > 0); n++ {
		name = strings.TrimSuffix(d.ID()+"+"+strconv.Itoa(n)+"+"+share.String(), "+")
		err = bound.Add(g, name)
	}
	if err == nil && d.Slice != nil { // without this gate, the hold only covers more
		_ = bound.Add(g, "card/"+shortCard(d.Card)+"/"+name)
	}
	if err == nil && mode == Grant {
		err = bound.Add(g, "grant/"+name)
	}
	return err
}

const admission = "admission"

// AwaitAdmission lets those who ask for shares at the same moment take turns. Without that, two might see each
// other's gates and both give up. Nothing is given twice either way, so it goes on alone after a deadline.
func (g Gates) AwaitAdmission() Bound {
	turn := Bound{}
	for deadline := time.Now().Add(5 * time.Second); errors.Is(turn.Add(g, admission), ErrTaken) && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
	return turn
}
