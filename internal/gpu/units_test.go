package gpu

import (
	"fmt"
	"slices"
	"testing"
)

func TestComputeInstancesDivideTheirMemory(t *testing.T) {
	for name, c := range map[string]struct {
		usedMiB, listedMiB int64 // in the GPU instance, and by the second slice's process
		want               []string
	}{
		"idle":                   {22, 0, []string{"22/23808, 23786 free", "22/47616, 47594 free"}},
		"one is in use":          {16925, 16890, []string{"35/23808, 23773 free", "16925/47616, 30691 free"}},
		"one is over its share":  {70035, 70000, []string{"35/23808, 1389 free", "70035/47616, 0 free"}},
		"use that is not listed": {9000, 0, []string{"9000/23808, 14808 free", "9000/47616, 38616 free"}},
	} {
		for _, instance := range []*int{new(2), nil} { // an older driver does not name it
			whole := new(int64(71424))
			card := Device{UUID: "GPU-a", MIG: true, Slices: []Device{
				{UUID: "MIG-a", Name: "H200 MIG 1c.3g.71gb", Instance: instance, MemoryTotalMiB: whole, MemoryUsedMiB: &c.usedMiB},
				{UUID: "MIG-b", Name: "H200 MIG 2c.3g.71gb", Instance: instance, MemoryTotalMiB: whole, MemoryUsedMiB: &c.usedMiB,
					Processes: []Process{{PID: 1, MemoryMiB: &c.listedMiB}}},
				{UUID: "MIG-c", Name: "H200 MIG 2g.35gb", Instance: new(3), MemoryTotalMiB: new(int64(33280)), MemoryUsedMiB: new(int64(517)),
					Processes: []Process{{PID: 2, MemoryMiB: new(int64(500))}}},
			}}
			var got []string
			for _, unit := range Units([]Device{card}) {
				got = append(got, fmt.Sprintf("%d/%d, %d free", *unit.MemoryUsedMiB, *unit.MemoryTotalMiB, *unit.FreeMiB()))
			}
			if want := append(c.want, "517/33280, 32763 free"); !slices.Equal(got, want) {
				t.Errorf("%s: got %q, want %q", name, got, want)
			}
		}
	}
}

func TestAnXidOfOneInstanceSparesTheOthers(t *testing.T) {
	card := Device{
		UUID: "GPU-a", MIG: true,
		Health: Health{Xids: []Xid{{Code: 48, Instance: new(2)}, {Code: 79}}},
		Slices: []Device{{UUID: "MIG-a", Instance: new(2)}, {UUID: "MIG-b", Instance: new(3)}, {UUID: "MIG-unknown"}},
	}
	want := map[string][]int{"MIG-a": {48, 79}, "MIG-b": {79}, "MIG-unknown": {48, 79}}
	for _, unit := range Units([]Device{card}) {
		var got []int
		for _, xid := range unit.Xids {
			got = append(got, xid.Code)
		}
		if !slices.Equal(got, want[unit.UUID]) {
			t.Errorf("%s: got %v, want %v", unit.UUID, got, want[unit.UUID])
		}
	}
}
