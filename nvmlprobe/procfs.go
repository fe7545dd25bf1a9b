package main

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/pci"
)

// identify completes the identity of cards from the kernel module's own list in dir, which
// keeps a card that NVML cannot reach. Every card ends up with a bus id.
func identify(cards []gpu.Device, dir string) {
	if !slices.ContainsFunc(cards, func(c gpu.Device) bool { return c.BusID == "" || c.Lost != "" || c.NeedsReset }) {
		return
	}
	unmatched := readInformation(dir)
	var nameless []*gpu.Device
	for i := range cards {
		card := &cards[i]
		n := slices.IndexFunc(unmatched, func(k gpu.Device) bool { return k.BusID == card.BusID || k.UUID != "" && k.UUID == card.UUID })
		if n >= 0 {
			complete(card, unmatched[n])
			unmatched = slices.Delete(unmatched, n, n+1)
		} else if card.ID() == "" {
			nameless = append(nameless, card)
		}
	}
	// Both lists are in bus order. In a container the module's is longer, and says nothing sure.
	if len(nameless) == len(unmatched) {
		for n, card := range nameless {
			complete(card, unmatched[n])
		}
	}
	previous := ""
	for i := range cards {
		card := &cards[i]
		if card.ID() == "" {
			card.Lost = cmp.Or(card.Lost, "the driver does not name it")
		}
		if card.BusID == "" && card.Lost != "" {
			card.BusID = pci.After(previous)
		}
		previous = cmp.Or(card.BusID, previous)
	}
}

func complete(card *gpu.Device, known gpu.Device) {
	card.UUID, card.BusID = cmp.Or(card.UUID, known.UUID), cmp.Or(card.BusID, known.BusID)
	card.Name, card.Minor = cmp.Or(card.Name, known.Name), cmp.Or(card.Minor, known.Minor)
}

func readInformation(dir string) []gpu.Device {
	entries, _ := os.ReadDir(dir)
	var cards []gpu.Device
	for _, entry := range entries {
		data, _ := os.ReadFile(filepath.Join(dir, entry.Name(), "information"))
		card := parseInformation(string(data))
		card.BusID = pci.BusID(entry.Name())
		if card.BusID != "" {
			cards = append(cards, card)
		}
	}
	return cards
}

// parseInformation reads "Key: value" lines. The module writes "?" for what it no longer knows.
func parseInformation(text string) gpu.Device {
	var card gpu.Device
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); {
		case strings.Contains(value, "?"):
		case key == "Model" && value != "Unknown":
			card.Name = value
		case key == "GPU UUID" && strings.HasPrefix(value, "GPU-"):
			card.UUID = value
		case key == "Device Minor":
			if minor, err := strconv.Atoi(value); err == nil && minor >= 0 {
				card.Minor = &minor
			}
		}
	}
	return card
}
