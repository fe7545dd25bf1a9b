package amd

import (
	"encoding/binary"
	"errors"
	"math"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/gpu"
)

// The values of gpu.Health.Problem.
const (
	noAnswer = "the driver gives no answer about it, as during a reset; if that lasts, read the kernel log"
	pending  = "a bad page of its memory is not retired yet; reset it with amd-smi reset -G, or reboot"
	failed   = "a bad page of its memory could not be retired; replace the card"
)

// sensors is what a card's firmware reports.
type sensors struct {
	load     *int
	energyMJ *uint64
	// builtIn is set if the metrics are laid out as those of a desktop or laptop processor.
	builtIn bool
	health  gpu.Health
}

// readSensors leaves a sleeping card alone. It is idle, and a question would wake it or fail.
func readSensors(dir string) (s sensors) {
	asleep := func() bool { return strings.HasPrefix(word(dir+"/power/runtime_status"), "suspend") }
	if asleep() {
		return sensors{load: new(0)}
	}
	refused := false
	ask := func(name string) string {
		text, err := read(dir + "/" + name)
		refused = refused || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EBUSY) || strings.HasPrefix(text, "Query currently inaccessible")
		return text
	}
	if load := parseNumber(ask("gpu_busy_percent")); load != nil && *load <= 100 {
		s.load = new(int(*load))
	}
	s.energyMJ, s.builtIn = parseMetrics([]byte(ask("gpu_metrics")))
	for _, name := range names(dir + "/ras") {
		switch {
		case strings.HasSuffix(name, "_err_count"):
			s.health.ECCErrors += parseUncorrected(ask("ras/" + name))
		case name == "gpu_vram_bad_pages":
			s.health.RetiredPages, s.health.Problem = parseBadPages(ask("ras/" + name))
		}
	}
	if refused && !asleep() {
		s.health.Problem = noAnswer
	}
	return s
}

// parseMetrics reads the file gpu_metrics: a size of 16 bits, a format and a revision, then a struct that those name.
// The energy is nil in a layout that is not known, and where the counter is 0 or all ones, which mean that there is none.
func parseMetrics(data []byte) (energyMJ *uint64, builtIn bool) {
	if len(data) < 4 {
		return nil, false
	}
	format, revision, offset := data[2], data[3], 24
	if revision == 5 {
		offset = 88
	}
	if format != 1 || revision < 1 || revision > 5 || len(data) < offset+8 {
		return nil, format == 2 || format == 3
	}
	count := binary.LittleEndian.Uint64(data[offset:])
	if count == 0 || count == math.MaxUint64 {
		return nil, false
	}
	const millijoules = 15.259e-3 // in one count
	return new(uint64(float64(count) * millijoules)), false
}

// parseUncorrected reads the lines "ue: N" and "ce: N" of one block of the chip.
func parseUncorrected(text string) uint64 {
	for line := range strings.Lines(text) {
		if count, found := strings.CutPrefix(line, "ue:"); found {
			if n := parseNumber(count); n != nil {
				return uint64(min(*n, math.MaxUint32))
			}
		}
	}
	return 0
}

// parseBadPages reads lines such as "0x00000001 : 0x00001000 : R".
func parseBadPages(text string) (retired int, problem string) {
	for line := range strings.Lines(text) {
		switch strings.TrimSpace(line[strings.LastIndex(line, ":")+1:]) {
		case "R":
			retired++
		case "F":
			problem = failed
		case "P":
			if problem == "" {
				problem = pending
			}
		}
	}
	return retired, problem
}
