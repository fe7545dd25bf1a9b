package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
)

const information = "Model: \t\t Tesla T4\nIRQ:   \t\t 90\nGPU UUID: \t GPU-%s\nBus Type: \t PCIe\nDevice Minor: \t %d\n"

func TestLostCardsAreNamedByTheKernelModule(t *testing.T) {
	dir := t.TempDir()
	for i, uuid := range []string{"a", "b", "????????-????", "d"} {
		card := filepath.Join(dir, fmt.Sprintf("0000:0%d:00.0", i))
		if err := errors.Join(os.Mkdir(card, 0o755), os.WriteFile(card+"/information", fmt.Appendf(nil, information, uuid, i), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	lost := gpu.Health{Lost: "GPU is lost"}
	cards := []gpu.Device{{UUID: "GPU-a", BusID: "0000:00:00.0"}, {Health: lost}, {Health: lost}, {BusID: "0000:03:00.0", Health: lost}}
	identify(cards, dir)
	want := []gpu.Device{
		{UUID: "GPU-a", BusID: "0000:00:00.0", Name: "Tesla T4", Minor: new(0)},
		{UUID: "GPU-b", BusID: "0000:01:00.0", Name: "Tesla T4", Minor: new(1), Health: lost},
		{BusID: "0000:02:00.0", Name: "Tesla T4", Minor: new(2), Health: lost},
		{UUID: "GPU-d", BusID: "0000:03:00.0", Name: "Tesla T4", Minor: new(3), Health: lost},
	}
	if !reflect.DeepEqual(cards, want) {
		t.Errorf("got  %+v\nwant %+v", cards, want)
	}

	// A container sees two of the four, and the lost one could be any of three.
	cards = []gpu.Device{{UUID: "GPU-a", BusID: "0000:00:00.0"}, {Health: lost}}
	if identify(cards, dir); cards[1].ID() != "0000:00:00.0+" {
		t.Errorf("guessed %q", cards[1].ID())
	}
}

func FuzzParseInformation(f *testing.F) {
	f.Add(fmt.Sprintf(information, "a", 1))
	f.Add(fmt.Sprintf(information, "????", -1))
	f.Fuzz(func(t *testing.T, text string) {
		if card := parseInformation(text); strings.ContainsAny(card.UUID, "?\n") || card.Minor != nil && *card.Minor < 0 {
			t.Errorf("got %+v", card)
		}
	})
}
