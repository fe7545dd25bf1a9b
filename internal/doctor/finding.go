// Package doctor checks a host, and prints what it and the scheduler packages find.
package doctor

import (
	"fmt"
	"io"

	"github.com/gpulease/gpulease/internal/sys/text"
)

// Level says how much a finding matters.
type Level string

// The levels. Only a Fault makes doctor end non-zero.
const (
	OK      Level = "ok"
	Warning Level = "warn"
	Fault   Level = "FAULT"
)

// Finding is the result of one check. All but OK name their fix.
type Finding struct {
	Level     Level
	Topic     string
	Text, Fix string
}

// Findings collects results in order.
type Findings []Finding

// OK adds a check that passed.
func (f *Findings) OK(topic, text string) { *f = append(*f, Finding{OK, topic, text, ""}) }

// Warn adds something that works, but not as well as it could.
func (f *Findings) Warn(topic, text, fix string) { *f = append(*f, Finding{Warning, topic, text, fix}) }

// Fault adds something that keeps jobs from their GPUs, or is unsafe.
func (f *Findings) Fault(topic, text, fix string) { *f = append(*f, Finding{Fault, topic, text, fix}) }

// Print writes the findings and returns the number of faults.
func (f Findings) Print(w io.Writer) (faults int) {
	for _, finding := range f {
		fmt.Fprintf(w, "%-5s  %s: %s\n", finding.Level, finding.Topic, text.Plain(finding.Text))
		if finding.Fix != "" {
			fmt.Fprintf(w, "       fix: %s\n", text.Plain(finding.Fix))
		}
		if finding.Level == Fault {
			faults++
		}
	}
	return faults
}
