package probe

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe/pci"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// DeviceLimit bounds the cards of a host, and the slices of a card.
const DeviceLimit = 1024

// Decode reads what a helper prints and what a simulation file holds.
func Decode(data []byte) (gpu.Inventory, error) {
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	// An empty object of two bytes becomes a Device of several hundred.
	if objects := bytes.Count(data, []byte("{")); objects > 64*DeviceLimit {
		return gpu.Inventory{}, fmt.Errorf("it holds more than %d objects", 64*DeviceLimit)
	}
	var inventory gpu.Inventory
	if err := json.Unmarshal(data, &inventory); err != nil {
		return gpu.Inventory{}, explain(data, err)
	}
	if inventory.GPUs == nil {
		return gpu.Inventory{}, errors.New(`it has no "gpus" list; write {"gpus": []} for a host without GPUs`)
	}
	return inventory, Normalize(inventory.GPUs)
}

func explain(data []byte, err error) error {
	line := func(offset int64) int { return 1 + bytes.Count(data[:min(offset, int64(len(data)))], []byte("\n")) }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d: %w", line(syntax.Offset), err)
	}
	if kind, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		field := strings.NewReplacer("Health.", "", "Links.", "").Replace(cmp.Or(kind.Field, "the file"))
		return fmt.Errorf("%s takes no %s; it needs a value of kind %s", field, text.Cut(kind.Value, 40), kind.Type.Kind())
	}
	return err
}

// Normalize gives every source's cards one spelling, and sees to it that each has an identity
// of its own: two devices under one id would be one lease.
func Normalize(cards []gpu.Device) error {
	if len(cards) > DeviceLimit {
		return fmt.Errorf("it lists more than %d GPUs", DeviceLimit)
	}
	seen := map[string]bool{}
	for i := range cards {
		card := &cards[i]
		if card.ID() == "" {
			return fmt.Errorf(`GPU %d of the list has no identity; give it a "uuid" or a "bus_id"`, i+1)
		}
		if err := normalizeDevice(card, seen); err != nil {
			return fmt.Errorf("GPU %d of the list: %w", i+1, err)
		}
		card.MIG = card.MIG || len(card.Slices) > 0
		for n := range card.Slices {
			slice := &card.Slices[n]
			slice.BusID = ""
			if slice.ID() == "" {
				return fmt.Errorf(`slice %d of GPU %d of the list has no identity; give it a "uuid"`, n+1, i+1)
			}
			if err := normalizeDevice(slice, seen); err != nil {
				return fmt.Errorf("slice %d of GPU %d of the list: %w", n+1, i+1, err)
			}
		}
	}
	return nil
}

func normalizeDevice(d *gpu.Device, seen map[string]bool) error {
	// Identities go into variables, socket names and comma-separated lists.
	for _, id := range []string{d.UUID, d.Identity} {
		if len(id) > 80 || strings.ContainsFunc(id, func(r rune) bool { return r <= ' ' || r > '~' || r == ',' }) {
			return fmt.Errorf("%q is no UUID; write up to 80 ASCII characters without spaces or commas", text.Cut(id, 90))
		}
	}
	if id := pci.BusID(d.BusID); id != "" {
		d.BusID = id
	} else if d.BusID != "" && (d.Lost == "" || strings.Trim(d.BusID, "0123456789abcdef:.+") != "") { // see pci.After
		return fmt.Errorf(`%q is no bus id; write one such as "0000:03:00.0"`, text.Cut(d.BusID, 40))
	}
	ids := []string{strings.ToLower(d.UUID), d.BusID}
	if d.Identity != d.BusID {
		ids = append(ids, d.Identity)
	}
	for _, id := range ids {
		if id != "" && seen[id] {
			return fmt.Errorf("%s is listed twice; each device needs its own", id)
		}
		seen[id] = true
	}
	mode, known := ComputeMode(string(d.ComputeMode))
	if !known && d.ComputeMode != "" {
		return fmt.Errorf(`%q is no compute mode; write "default", "exclusive_process" or "prohibited"`,
			text.Cut(string(d.ComputeMode), 40))
	}
	d.ComputeMode, d.Name, d.Lost, d.Fabric = mode, text.Plain(d.Name), text.Plain(d.Lost), text.Plain(d.Fabric)
	d.Problem, d.Vendor = text.Plain(d.Problem), text.Plain(d.Vendor)
	for i := range d.Processes {
		p := &d.Processes[i]
		p.Name, p.Type = programName(p.Name), ProcessType(string(p.Type))
	}
	if d.NVLinks != nil {
		links := map[string]int{}
		for peer, count := range d.NVLinks {
			links[cmp.Or(pci.BusID(peer), peer)] += count
		}
		d.NVLinks = links
	}
	return nil
}

func ComputeMode(name string) (mode gpu.ComputeMode, known bool) {
	switch mode := gpu.ComputeMode(strings.ReplaceAll(strings.ToLower(name), " ", "_")); mode {
	case gpu.ModeDefault, gpu.ModeExclusive, gpu.ModeProhibited:
		return mode, true
	case "exclusive_thread": // of drivers before 2016
		return gpu.ModeExclusive, true
	}
	return "", false
}

// ProcessType takes nvidia-smi's letters too. C+G, M+C and whatever is new all compute.
func ProcessType(name string) gpu.ProcessType {
	if strings.EqualFold(name, "G") || strings.EqualFold(name, string(gpu.Graphics)) {
		return gpu.Graphics
	}
	return gpu.Compute
}

// programName drops the directory and the options, which the driver reports as part of a name.
func programName(command string) string {
	program, _, _ := strings.Cut(strings.TrimSpace(command), " -")
	if program == "" {
		return ""
	}
	return text.Plain(text.Cut(path.Base(program), 64))
}
