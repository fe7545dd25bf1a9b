package nvidia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/probe/pci"
	"github.com/gpulease/gpulease/internal/sys/run"
)

const smiNoDevices = 6 // nvidia-smi's exit status

// smi runs nvidia-smi with the given arguments.
type smi func(args ...string) ([]byte, error)

func (p Prober) askSMI(ctx context.Context) (gpu.Inventory, error) {
	path, err := p.findSMI()
	if err != nil {
		return gpu.Inventory{}, err
	}
	call := smi(func(args ...string) ([]byte, error) {
		out, err := p.output(ctx, path, args...)
		if exit, ok := errors.AsType[*run.ExitError](err); ok && exit.Stderr == "" {
			exit.Stderr = string(out[:min(len(out), 300)]) // it complains on standard output
		}
		return out, err
	})
	// The XML lacks the compute capability. Asked at the same time, a slow driver starts only once.
	answered := make(chan map[string]float64, 1)
	go func() {
		out, _ := call("--query-gpu=pci.bus_id,compute_cap", "--format=csv,noheader") // from driver 510
		answered <- parseCapabilities(string(out))
	}()
	inventory, err := call.inventory()
	capabilities := <-answered
	if err == nil {
		err = probe.Normalize(inventory.GPUs)
	}
	if err != nil {
		return gpu.Inventory{}, err
	}
	for i, card := range inventory.GPUs {
		inventory.GPUs[i].Capability = capabilities[card.BusID]
	}
	inventory.Source = string(config.NvidiaSMI)
	return inventory, nil
}

// inventory takes one query on a healthy host. It needs the list too for MIG UUIDs, which
// the XML lacks, and when one unreachable card makes the whole query fail.
func (call smi) inventory() (gpu.Inventory, error) {
	report, queryErr := call.query()
	if probe.TimedOut(queryErr) {
		return gpu.Inventory{}, queryErr
	}
	var list []listed
	if queryErr != nil || slices.ContainsFunc(report.Cards, smiCard.split) {
		out, err := call("-L")
		list = parseList(string(out))
		switch {
		case probe.TimedOut(err):
			return gpu.Inventory{}, err
		case len(list) == 0 && exitStatus(queryErr) != smiNoDevices && cmp.Or(queryErr, err) != nil:
			return gpu.Inventory{}, cmp.Or(queryErr, err)
		case queryErr != nil:
			return call.singly(list, queryErr)
		}
	}
	inventory := gpu.Inventory{Driver: report.Driver}
	for _, card := range report.Cards {
		inventory.GPUs = append(inventory.GPUs, card.device(list))
	}
	return inventory, nil
}

// singly asks about each listed card by itself. Those that do not answer are lost.
func (call smi) singly(list []listed, queryErr error) (gpu.Inventory, error) {
	var inventory gpu.Inventory
	previous, explained := "", len(list) == 0
	for _, entry := range list {
		card := gpu.Device{UUID: entry.uuid, BusID: entry.busID, Name: entry.name, Health: gpu.Health{Lost: entry.lost}}
		if entry.lost == "" {
			report, err := call.query("-i", cmp.Or(entry.uuid, entry.index))
			switch {
			case probe.TimedOut(err):
				return gpu.Inventory{}, err
			case err != nil:
				card.Lost = err.Error()
			case len(report.Cards) != 1:
				card.Lost = "nvidia-smi lists it, but does not describe it"
			default:
				inventory.Driver, card = report.Driver, report.Cards[0].device(list)
			}
		}
		if card.BusID == "" && card.Lost != "" {
			card.BusID = pci.After(previous)
		}
		previous, explained = card.BusID, explained || entry.lost != "" || card.Lost == ""
		inventory.GPUs = append(inventory.GPUs, card)
	}
	if !explained { // every query failed, so the fault is nvidia-smi's and no card's
		return gpu.Inventory{}, queryErr
	}
	return inventory, nil
}

func (call smi) query(args ...string) (smiReport, error) {
	out, err := call(append([]string{"-q", "-x"}, args...)...)
	if err != nil {
		return smiReport{}, err
	}
	report, err := parseReport(out)
	if err != nil {
		return smiReport{}, fmt.Errorf("output of nvidia-smi -q -x: %w", err)
	}
	return report, nil
}

// listed is a card in the output of nvidia-smi -L.
type listed struct {
	index, name, uuid string
	slices            []listedSlice
	busID, lost       string // of a card that cannot be reached
}

type listedSlice struct{ index, profile, uuid string }

// parseList reads lines of these kinds, and skips any other:
//
//	GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-…)
//	  MIG 3g.40gb     Device  0: (UUID: MIG-…)
//	Unable to determine the device handle for gpu 0000:43:00.0: Unknown Error
func parseList(out string) []listed {
	var list []listed
	for line := range strings.Lines(out) {
		line = strings.TrimSpace(line)
		head, uuid, _ := strings.Cut(strings.TrimSuffix(line, ")"), "(UUID: ")
		head, name, _ := strings.Cut(head, ":")
		words := strings.Fields(head)
		switch rest, lost := strings.CutPrefix(line, "Unable to determine the device handle for "); {
		case len(list) > probe.DeviceLimit:
			return list
		case lost:
			list = append(list, parseLost(rest))
		case len(words) == 2 && words[0] == "GPU" && number(words[1]) != nil:
			list = append(list, listed{index: words[1], name: strings.TrimSpace(name), uuid: identity(uuid)})
		case len(words) == 4 && words[0] == "MIG" && len(list) > 0 && identity(uuid) != "":
			card := &list[len(list)-1]
			card.slices = append(card.slices, listedSlice{index: words[3], profile: words[1], uuid: identity(uuid)})
		}
	}
	return list
}

// parseLost reads "gpu ADDRESS: why", "GPUADDRESS: why" or "GPU2: ADDRESS: why".
func parseLost(rest string) listed {
	card := listed{lost: "nvidia-smi cannot reach it"}
	for part := range strings.SplitSeq(rest, ": ") {
		if id := pci.BusID(strings.TrimPrefix(strings.ToLower(part), "gpu")); id != "" {
			card.busID = id
		} else if card.busID != "" {
			card.lost = cmp.Or(strings.TrimSpace(part), card.lost)
			break
		}
	}
	return card
}

// parseCapabilities reads lines such as "00000000:03:00.0, 8.6".
func parseCapabilities(out string) map[string]float64 {
	found := map[string]float64{}
	for line := range strings.Lines(out) {
		address, value, _ := strings.Cut(line, ",")
		capability, err := strconv.ParseFloat(strings.TrimSpace(value), 64)
		if id := pci.BusID(address); id != "" && err == nil && capability > 0 && capability < 1000 {
			found[id] = capability
		}
	}
	return found
}
