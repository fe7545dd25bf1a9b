package gpu

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// probed is a card as nvmlprobe prints it.
type probed struct {
	UUID, Name  string
	BusID       string  `json:"bus_id"`
	Capability  float64 `json:"compute_capability"`
	ComputeMode string  `json:"compute_mode"`
	Persistence *bool
	TotalMiB    *int `json:"memory_total_mib"`
	UsedMiB     *int `json:"memory_used_mib"`
	Utilization *int `json:"utilization_percent"`
	EnergyMJ    *int `json:"energy_mj"`
	Processes   []struct{ PID int }
}

func (m machine) probe() (driver string, cards []probed) {
	m.t.Helper()
	var inventory struct {
		Driver string
		GPUs   []probed
	}
	out := m.run(m.Libexec("nvmlprobe"), "--full", "--library", driverLibrary("libnvidia-ml.so.1"))
	m.Check(json.Unmarshal([]byte(out), &inventory))
	return inventory.Driver, inventory.GPUs
}

func (m machine) probeCard(uuid string) probed {
	m.t.Helper()
	_, cards := m.probe()
	i := slices.IndexFunc(cards, func(p probed) bool { return p.UUID == uuid })
	if i < 0 {
		m.t.Fatalf("nvmlprobe does not list %s", uuid)
	}
	return cards[i]
}

// querySMI returns a row for each card or process. A value that nvidia-smi does not know is empty.
func querySMI(query string, fields ...string) (rows []map[string]string, err error) {
	out, err := cluster.Exec(nvidiaSMI(), "--query-"+query+"="+strings.Join(fields, ","), "--format=csv,noheader,nounits")
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(out) {
		values := strings.Split(strings.TrimSpace(line), ", ")
		if len(values) != len(fields) {
			continue // a warning, or "No running processes found"
		}
		row := map[string]string{}
		for i, value := range values {
			if !strings.HasPrefix(value, "[") && value != "N/A" {
				row[fields[i]] = value
			}
		}
		rows = append(rows, row)
	}
	return rows, nil
}

// compareMiB lets the two figures differ by some MiB, since they are rounded and read apart.
func compareMiB(t *testing.T, what string, probe *int, smi string, tolerance int) {
	t.Helper()
	want, err := strconv.Atoi(smi)
	switch {
	case err != nil: // nvidia-smi does not know it
	case probe == nil:
		t.Errorf("%s: nvmlprobe does not know it, and nvidia-smi says %d MiB", what, want)
	case *probe < want-tolerance || *probe > want+tolerance:
		t.Errorf("%s: nvmlprobe says %d MiB, and nvidia-smi %d MiB", what, *probe, want)
	}
}

func (h host) testProbe(t *testing.T) {
	m := h.install(t)
	driver, cards := m.probe()
	t.Log("driver", driver)
	fields := []string{"uuid", "name", "pci.bus_id", "driver_version", "compute_mode", "persistence_mode", "memory.total"}
	rows, err := querySMI("gpu", append(fields, "compute_cap")...)
	if err != nil { // compute_cap came with driver 510
		rows, err = querySMI("gpu", fields...)
	}
	m.Check(err)
	if len(rows) != len(cards) {
		t.Fatalf("nvmlprobe lists %d cards, and nvidia-smi %d", len(cards), len(rows))
	}
	for i, c := range cards {
		values := map[string]string{
			"uuid": c.UUID, "name": c.Name, "pci.bus_id": fmt.Sprintf("%016s", c.BusID), "driver_version": driver,
			"compute_mode": c.ComputeMode, "compute_cap": fmt.Sprintf("%.1f", c.Capability), "persistence_mode": "",
		}
		if c.Persistence != nil {
			values["persistence_mode"] = map[bool]string{true: "Enabled", false: "Disabled"}[*c.Persistence]
		}
		for field, value := range values {
			want, known := rows[i][field]
			if known && !strings.EqualFold(value, want) {
				t.Errorf("%s of card %d: nvmlprobe says %q, and nvidia-smi %q", field, i, value, want)
			}
		}
		compareMiB(t, fmt.Sprint("the memory of card ", i), c.TotalMiB, rows[i]["memory.total"], 1)
	}

	// gpulease falls back on nvidia-smi, so it must be able to read this version's XML.
	m.Configure(h.settings(`source = "nvidia-smi"`))
	fallback := uuids(m.status())
	if !slices.Equal(fallback, uuids(h.cards)) {
		t.Fatalf("gpulease finds %q through nvidia-smi, and %q through NVML", fallback, uuids(h.cards))
	}
	for _, c := range h.idle {
		m.awaitState(c.UUID, "free")
	}
}
