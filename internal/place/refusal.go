package place

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Refusal is the error for a request that cannot be met.
type Refusal struct {
	// Never is set when too few devices on this host fit, even if all were free and healthy.
	Never bool

	request Request
	usable  int // devices that could be taken now
	fitting int // devices that could be taken if all were free and healthy
	reasons []reason
}

// reason says why a run of neighbouring devices was refused.
type reason struct{ first, last, why string }

func (r Request) refuse(candidates []gpu.Candidate, usable int) *Refusal {
	refusal := &Refusal{request: r, usable: usable}
	previous := ""
	for _, c := range candidates {
		if r.couldFit(c) {
			refusal.fitting++
		}
		why := r.whyRefused(c)
		if why != "" && why == previous {
			refusal.reasons[len(refusal.reasons)-1].last = c.Label()
		} else if why != "" {
			refusal.reasons = append(refusal.reasons, reason{first: c.Label(), why: why})
		}
		previous = why
	}
	for _, name := range r.Only {
		if !slices.ContainsFunc(candidates, func(c gpu.Candidate) bool { return c.Is(name) }) {
			refusal.reasons = append(refusal.reasons, reason{first: name, why: "not on this host"})
		}
	}
	refusal.Never = refusal.fitting < r.Count
	return refusal
}

// Error is one line: what was needed, how many were free, and why each other device was refused.
func (e *Refusal) Error() string {
	line := fmt.Sprintf("need %s, %d free", e.request.describe(), e.usable)
	switch {
	case e.fitting == 0:
		line += ", and this host has none that fits"
	case e.Never:
		line += fmt.Sprintf(", and this host has only %d that could serve", e.fitting)
	}
	for _, r := range e.reasons {
		if r.last == "" {
			line += fmt.Sprintf("; GPU %s: %s", r.first, r.why)
		} else {
			line += fmt.Sprintf("; GPUs %s-%s: %s", r.first, r.last, r.why)
		}
	}
	return text.Plain(line)
}

func (r Request) describe() string {
	var wants []string
	if len(r.Only) > 0 {
		wants = append(wants, "among "+strings.Join(r.Only, ","))
	}
	if r.Model != "" {
		wants = append(wants, "model "+r.Model)
	}
	if r.MinCapability > 0 {
		wants = append(wants, fmt.Sprintf("compute capability %.1f", r.MinCapability))
	}
	if r.MinMemoryMiB > 0 {
		wants = append(wants, fmt.Sprintf("%d MiB", r.MinMemoryMiB))
	}
	if r.MinFreeMemoryMiB > 0 {
		wants = append(wants, fmt.Sprintf("%d MiB unused", r.MinFreeMemoryMiB))
	}
	if len(wants) == 0 {
		return text.Count(r.Count, "GPU")
	}
	return text.Count(r.Count, "GPU") + " (" + strings.Join(wants, ", ") + ")"
}
