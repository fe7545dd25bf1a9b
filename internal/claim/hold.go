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

	"github.com/gpulease/gpulease/internal/gpu"
)

// Mode is a way to hold a unit.
type Mode int

// The modes.
const (
	Alone   Mode = iota
	Sharing      // alone if the unit is free, and else as a guest
	Guest        // beside whoever holds it
	Grant        // as a hook, until its lease is in the ledger
)

// Hold is a gate that holds a unit.
type Hold struct {
	Gate, Unit string
	Grant      bool
	card       string // in short; empty for a whole card, and in earlier releases
}

func shortCard(card string) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(card))) }

// Holds picks out the gates of units, with a unit's first holder before its guests.
func (l List) Holds() (holds []Hold) {
	cards := map[string]string{}
	for name := range l {
		kind, rest, _ := strings.Cut(name, "/")
		switch kind {
		case "claim", "line", "slices", "keeper", "job", "name", "hooks":
		case "card":
			card, gate, _ := strings.Cut(rest, "/")
			cards[gate] = card
		case "grant":
			holds = append(holds, Hold{Gate: name, Unit: rest, Grant: true})
		default:
			unit, _, _ := strings.Cut(name, "+")
			holds = append(holds, Hold{Gate: name, Unit: unit})
		}
	}
	for i, h := range holds {
		holds[i].card = cards[strings.TrimPrefix(h.Gate, "grant/")]
	}
	slices.SortFunc(holds, func(a, b Hold) int { return cmp.Compare(a.Gate, b.Gate) })
	return holds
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
func (g Gates) Hold(units []gpu.Device, mode Mode) (bound Bound, taken string, err error) {
	bound = Bound{}
	for _, d := range units {
		if err := g.hold(bound, d, mode); err != nil {
			bound.Close()
			return nil, d.ID(), err
		}
	}
	return bound, "", nil
}

func (g Gates) hold(bound Bound, d gpu.Device, mode Mode) error {
	name, err := d.ID(), ErrTaken
	if mode != Guest {
		err = bound.Add(g, name)
	}
	for n := 1; errors.Is(err, ErrTaken) && (mode == Sharing || mode == Guest); n++ {
		name = d.ID() + "+" + strconv.Itoa(n)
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
