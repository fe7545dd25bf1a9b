package gpu

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Units numbers the cards in bus order and returns what can be leased: each whole card,
// and each slice of a split one. A split card without slices stands for itself.
func Units(cards []Device) []Device {
	cards = slices.Clone(cards)
	slices.SortStableFunc(cards, func(a, b Device) int { return cmp.Compare(a.BusID, b.BusID) })
	var units []Device
	for i, card := range cards {
		card.Index, card.Card = i, card.ID()
		if len(card.Slices) == 0 {
			units = append(units, card)
		}
		for n := range card.Slices {
			units = append(units, sliceUnit(card, n))
		}
	}
	return units
}

// sliceUnit describes a slice with what it has from its card.
func sliceUnit(card Device, n int) Device {
	slice, unit := card.Slices[n], card
	unit.Slice, unit.MIG, unit.Slices, unit.Instance = new(max(n, slice.Place)), false, nil, slice.Instance
	unit.Identity, unit.Rank, unit.Minor = slice.Identity, slice.Rank, cmp.Or(slice.Minor, card.Minor)
	unit.UUID, unit.Name, unit.CardMiB = slice.UUID, cmp.Or(slice.Name, card.Name), card.NominalMiB()
	unit.MemoryTotalMiB, unit.MemoryUsedMiB = ownMemory(slice, card.Slices)
	unit.MemoryReservedMiB, unit.Unreadable = slice.MemoryReservedMiB, slice.Unreadable
	if free := unit.FreeMiB(); free != nil { // a neighbour may have taken more than its share
		unit.MemoryReservedMiB += max(*free-*slice.FreeMiB(), 0)
	}
	unit.Processes, unit.Utilization, unit.EnergyMJ = slice.Processes, nil, nil
	unit.Xids = slices.DeleteFunc(slices.Clone(card.Xids), func(x Xid) bool {
		return x.Instance != nil && slice.Instance != nil && *x.Instance != *slice.Instance
	})
	return unit
}

// ownMemory divides a GPU instance's memory among its compute instances, for each of which the
// driver reports the whole. The slice "1c.3g.71gb" gets a third, less what its neighbours' processes use.
func ownMemory(slice Device, all []Device) (total, used *int64) {
	total, used = slice.MemoryTotalMiB, slice.MemoryUsedMiB
	part, whole := computeShare(slice.Name)
	if part == whole || total == nil {
		return total, used
	}
	total = new(*total * part / whole)
	if used == nil {
		return total, nil
	}
	own := *used
	for _, other := range all {
		if other.UUID != slice.UUID && sameInstance(slice, other) {
			own -= other.MemoryOf(other.Processes)
		}
	}
	return total, new(max(own, 0))
}

// computeShare reads the profile that ends a slice's name. It is 1 of 1 for a whole GPU instance.
func computeShare(name string) (part, whole int64) {
	profile := name[strings.LastIndex(name, " ")+1:]
	if _, err := fmt.Sscanf(profile, "%dc.%dg.", &part, &whole); err != nil || part < 1 || part > whole || whole > 64 {
		return 1, 1
	}
	return part, whole
}

// sameInstance goes by the memory figures where the driver does not name the instances.
func sameInstance(a, b Device) bool {
	if a.Instance != nil && b.Instance != nil {
		return *a.Instance == *b.Instance
	}
	part, whole := computeShare(b.Name)
	return part < whole && b.MemoryUsedMiB != nil && *a.MemoryUsedMiB == *b.MemoryUsedMiB
}

// Covers reports whether a record that names a unit and its card applies to d, one of a host's units.
// If that unit is gone, as after a change of MIG slices, the record covers the whole card.
func Covers(unit, card string, d Device, units []Device) bool {
	gone := func() bool { return !slices.ContainsFunc(units, func(u Device) bool { return u.ID() == unit }) }
	return unit == d.ID() || cmp.Or(card, unit) == d.Card && gone()
}
