package gpu

import (
	"fmt"
	"strconv"
	"strings"
)

// ScreenMiB is less than any desktop needs for a screen, and more than a display server keeps on its other cards.
const ScreenMiB = 64

// NominalMiB is the memory size under which the device is sold, or 0 if its memory is unknown.
// The driver's total is up to 8% smaller: ECC and firmware take their part first.
func (d Device) NominalMiB() int64 {
	if d.MemoryTotalMiB == nil {
		return 0
	}
	const gib = 1024
	total := *d.MemoryTotalMiB
	// A MIG profile's name rounds further: 1g.18gb has 16 GiB.
	if named := sizeInName(d.Name) * gib; named >= total && total*100 >= named*85 {
		return named
	}
	for _, size := range []int64{1, 2, 3, 4, 5, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 84, 94, 96, 128, 141, 144, 180, 186, 192, 288} {
		if size*gib >= total && total*100 >= size*gib*92 {
			return size * gib
		}
	}
	return max(total, (total+gib/2)/gib*gib)
}

// sizeInName reads the last size in a name such as "A100-SXM4-80GB MIG 3g.40gb", or returns 0.
func sizeInName(name string) int64 {
	name = strings.ToLower(name)
	before := name[:max(strings.LastIndex(name, "gb"), 0)]
	size, _ := strconv.ParseInt(before[len(strings.TrimRight(before, "0123456789")):], 10, 16)
	return size
}

// UsableMiB is the memory that programs can have, and so the most that shares may add up to. It is 0 if unknown.
func (d Device) UsableMiB() int64 {
	if d.MemoryTotalMiB == nil {
		return 0
	}
	return max(*d.MemoryTotalMiB-d.MemoryReservedMiB, 0)
}

// FreeMiB is the memory that a program could allocate now, or nil if that is unknown.
func (d Device) FreeMiB() *int64 {
	if d.MemoryTotalMiB == nil || d.MemoryUsedMiB == nil {
		return nil
	}
	return new(max(*d.MemoryTotalMiB-d.MemoryReservedMiB-*d.MemoryUsedMiB, 0))
}

// MemoryOf is the memory that some of the device's processes use. Where the driver
// does not tell it for one of them, they may have all that is in use.
func (d Device) MemoryOf(processes []Process) (mib int64) {
	for _, p := range processes {
		if p.MemoryMiB == nil && d.MemoryUsedMiB != nil && !d.SystemMemory {
			return *d.MemoryUsedMiB
		}
		if p.MemoryMiB != nil {
			mib += *p.MemoryMiB
		}
	}
	return mib
}

// Fraction is how much of its card a unit is, by memory. Where that is unknown, a MIG slice goes by the sevenths in its name.
func (d Device) Fraction() float64 {
	var sevenths float64
	_, profile, _ := strings.Cut(d.Name, " MIG ")
	if d.CardMiB > 0 && d.NominalMiB() > 0 {
		return min(float64(d.NominalMiB())/float64(d.CardMiB), 1)
	}
	if _, err := fmt.Sscanf(profile, "%1f", &sevenths); err == nil && sevenths > 0 {
		return min(sevenths/7, 1)
	}
	return 1
}
