package amd

import (
	"cmp"
	"strconv"
	"strings"
)

const (
	pciVendor = "0x1002"
	driver    = "amdgpu"
)

// busCard is one of AMD's cards on the PCI bus.
type busCard struct {
	busID, driver string
	device        uint64 // the PCI device id
}

// busCards lists the display controllers and the accelerators. An MI300 is one of the latter.
func (h Host) busCards() (cards []busCard) {
	for _, busID := range names(h.path(pciDir)) {
		dir := h.path(pciDir, busID)
		if word(dir+"/vendor") != pciVendor {
			continue
		}
		if class := word(dir + "/class"); !strings.HasPrefix(class, "0x03") && !strings.HasPrefix(class, "0x12") {
			continue
		}
		card := parseUevent(word(dir + "/uevent"))
		card.busID, card.driver = busID, cmp.Or(card.driver, linkName(dir+"/driver"))
		if card.driver == driver || linkName(dir+"/physfn") == "" { // a virtual function may be meant for a guest
			cards = append(cards, card)
		}
	}
	return cards
}

func parseUevent(text string) (card busCard) {
	for line := range strings.Lines(text) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), "="); name {
		case "DRIVER":
			card.driver = value
		case "PCI_ID":
			_, device, _ := strings.Cut(value, ":")
			card.device, _ = strconv.ParseUint(device, 16, 16)
		}
	}
	return card
}

// drmNode is a file in /dev/dri, of any maker.
type drmNode struct {
	name, device, vendor string
	minor                int
}

func (h Host) drmNodes() (nodes []drmNode) {
	for _, name := range names(h.path(drmDir)) {
		if minor, ok := drmMinor(name); ok {
			device := h.path(drmDir, name, "device")
			nodes = append(nodes, drmNode{name: name, device: linkName(device), vendor: word(device + "/vendor"), minor: minor})
		}
	}
	return nodes
}

func drmMinor(name string) (minor int, ok bool) {
	for _, prefix := range []string{"card", "renderD"} {
		if digits, found := strings.CutPrefix(name, prefix); found {
			n, err := strconv.ParseUint(digits, 10, 12)
			return int(n), err == nil
		}
	}
	return 0, false
}

// screen is a card's side for graphics.
type screen struct {
	minors []int // of its cardN node
	active *bool // nil for a card without connectors
}

// screens describes the cards by bus id.
func (h Host) screens() map[string]screen {
	screens, entries := map[string]screen{}, names(h.path(drmDir))
	for _, name := range entries {
		minor, ok := drmMinor(name)
		if !ok || !strings.HasPrefix(name, "card") {
			continue
		}
		s := screen{minors: []int{minor}}
		for _, connector := range entries {
			if strings.HasPrefix(connector, name+"-") && (s.active == nil || !*s.active) {
				s.active = new(word(h.path(drmDir, connector, "enabled")) == "enabled")
			}
		}
		screens[linkName(h.path(drmDir, name, "device"))] = s
	}
	return screens
}
