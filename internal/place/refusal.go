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
		if r.CouldFit(c) && !c.Excluded {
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
	missing := "not on this host"
	if r.Allocation != "" {
		missing = "not in it"
	}
	for _, name := range r.Only {
		if !slices.ContainsFunc(candidates, func(c gpu.Candidate) bool { return c.Is(name) }) {
			refusal.reasons = append(refusal.reasons, reason{first: name, why: missing})
		}
	}
	refusal.Never = refusal.fitting < r.Count
	return refusal
}

// Lasting reports that the request would be refused here however long it waited. A GPU that
// fails its check does not count for that, since its quarantine keeps further jobs away.
func (e *Refusal) Lasting() bool { return e.Never && len(e.request.Failed) == 0 }

// Error is one line: what was needed, how many were free, and why each other device was refused.
func (e *Refusal) Error() string { return e.Short(len(e.reasons)) }

// Short is Error with no more than a number of reasons.
func (e *Refusal) Short(mostReasons int) string {
	line := fmt.Sprintf("need %s, %d free", e.request.describe(), e.usable)
	pool := "this host"
	if e.request.Allocation != "" {
		pool = "the allocation of " + e.request.Allocation
	}
	switch {
	case e.fitting == 0:
		line += ", and " + pool + " has none that fits"
	case e.Never:
		line += fmt.Sprintf(", and %s has only %d that could serve", pool, e.fitting)
	}
	for i, r := range e.reasons {
		if i == mostReasons {
			line += "; see gpulease status for the others"
			break
		}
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
	if r.Whole {
		wants = append(wants, "whole")
	}
	for _, c := range r.Counters {
		if c != Whole {
			wants = append(wants, strings.Replace(string(c), "_", " ", 1))
		}
	}
	if wants == nil && len(r.Kinds) > 0 {
		wants = append(wants, "of "+text.Count(len(r.Kinds), "kind"))
	}
	amount := text.Count(r.Count, "GPU")
	if r.ShareMiB > 0 {
		amount = "a share of " + gpu.Size(r.ShareMiB)
	}
	if len(wants) == 0 {
		return amount
	}
	return amount + " (" + strings.Join(wants, ", ") + ")"
}
