package node

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/health"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

// When says at which end of a job a check runs.
type When string

// The two ends.
const (
	Before When = "before"
	After  When = "after"
)

// Check runs the site's health check for one job or command. Run is called for each set of
// devices that is tried, and Conclude once at the end.
type Check struct {
	Node    *Node
	Health  config.Health
	Environ []string // what the check sees beside its device
	// Noun is "job" or "command", and Subject names it for others: "job 12.1".
	Noun, Subject string
	// MemoryLimit is a job's limit in bytes that could not be lifted, or 0.
	MemoryLimit uint64
	// MayQuarantine is unset for a user, who cannot write the drains.
	MayQuarantine bool
	// SkipBroken takes a check that is known to fail on every card for one that could not test.
	SkipBroken bool
	Tell       func(line string) // to the job's owner

	findings health.Findings
	labels   ledger.List // of the devices that failed
}

// leastCheckMemory is less than any CUDA program needs in order to start.
const leastCheckMemory = 1 << 30

// Run checks an assignment's devices, and reports whether none failed.
func (c *Check) Run(ctx context.Context, a ledger.Assignment, when When) bool {
	if c.Health.Check == "" {
		return true
	}
	var environments [][]string
	for i := range a.IDs {
		environments = append(environments, a.One(i).Variables(c.Node.Tree).Apply(c.Environ))
	}
	earlier := len(c.findings.Failed)
	for i, result := range health.Check(ctx, c.Health, environments) {
		c.note(result, a.IDs[i], a.Labels[i], when)
	}
	return len(c.findings.Failed) == earlier
}

func (c *Check) note(result health.Result, id, label string, when When) {
	ownFault := ""
	if result.Verdict == health.Untested && c.MemoryLimit == 0 && c.SkipBroken {
		ownFault = result.Detail
	}
	if result.Verdict == health.Failed && c.MemoryLimit > 0 && c.MemoryLimit < leastCheckMemory {
		result.Verdict, result.Detail = health.Untested, result.Detail+", within the job's memory limit"
	}
	if result.Verdict == health.Failed && c.SkipBroken && c.isKnownFault(result.Status) {
		result.Verdict, result.Detail = health.Untested, result.Detail+", as it does on every GPU of this host"
	}
	switch result.Verdict {
	case health.Passed:
		c.findings.Passed = true
	case health.Untested:
		c.findings.Untested = cmp.Or(c.findings.Untested, ownFault)
		c.report(fmt.Sprintf("GPU %s could not be tested %s the %s: %s", label, when, c.Noun, result.Detail))
	case health.Failed:
		reason := fmt.Sprintf("it failed the health check %s %s (%s)", when, c.Subject, result.Detail)
		c.findings.Failed = append(c.findings.Failed,
			ledger.Drain{ID: id, Reason: reason, Time: time.Now(), Quarantine: true, Status: result.Status})
		c.findings.Detail, c.labels = result.Detail, append(c.labels, label)
		if when == After {
			c.report(fmt.Sprintf("WARNING: the %s's results may be wrong. GPU %s: %s", c.Noun, label, reason))
		} else {
			c.report(fmt.Sprintf("GPU %s is not used: %s", label, reason))
		}
	}
}

func (c *Check) isKnownFault(status int) bool {
	return c.drains(nil).BrokenCheck.Status == status
}

// drains prefers the ledger's copy.
func (c *Check) drains(units []gpu.Device) ledger.Drains {
	if stored, _ := c.Node.Store.Read(); stored.Saved != nil {
		return *stored.Saved
	}
	drains, _ := c.Node.Store.ReadDrains(units)
	return drains
}

func (c *Check) report(line string) {
	syslog.Warn(c.Subject + ": " + line)
	c.Tell(line)
}

// Failures says, by identity, why devices have failed so far. They are not to be tried again.
func (c *Check) Failures() map[string]string {
	reasons := map[string]string{}
	for _, drain := range c.findings.Failed {
		reasons[drain.ID] = drain.Reason
	}
	return reasons
}

// Conclude quarantines the devices that failed, unless the fault is the check's, which it then reports.
// cards is the latest probe.
func (c *Check) Conclude(ctx context.Context, cards []gpu.Device) (checkAtFault bool, err error) {
	findings, labels := c.findings, c.labels
	c.findings, c.labels = health.Findings{}, nil
	if !findings.Passed && len(findings.Failed) == 0 && findings.Untested == "" {
		return false, nil
	}
	findings.Limited = c.MemoryLimit > 0
	view := Judge(Facts{Now: time.Now(), Cards: cards, Ledger: &ledger.Ledger{}}, c.Node.Config)
	units, inService := view.Devices(), view.Where(func(u Unit) bool { return u.Fault == "" }).Devices()

	// Most checks pass and change nothing, which needs no write.
	before := c.drains(units)
	after := before
	after.Drains = slices.Clone(before.Drains)
	conclusion := health.Conclude(&after, findings, inService)
	if c.MayQuarantine && !reflect.DeepEqual(before, after) {
		err = c.Node.Store.ChangeDrains(ctx, units, func(saved *ledger.Drains) { health.Conclude(saved, findings, inService) })
	}
	if err != nil { // a full disk must neither fail the job nor leave a bad GPU in service
		syslog.Warn(fmt.Sprintf("%s: the health check's result is not saved yet: %v", c.Subject, err))
		err = c.Node.Store.Update(ctx, func(stored *ledger.Ledger) error {
			stored.Unsaved = append(stored.Unsaved, conclusion.Quarantine...)
			return nil
		})
	}
	switch {
	case conclusion.CheckAtFault:
		c.report("the health check fails alike on every GPU, so the fault is the check's and no GPU is quarantined: " + findings.Detail)
	case len(conclusion.Quarantine) == 0 || err != nil:
	case !c.MayQuarantine:
		c.Tell(fmt.Sprintf("only root can keep others off GPU %s, with: gpulease drain %[1]s --reason 'failed its health check'", labels))
	default:
		c.report(fmt.Sprintf("GPU %s is quarantined; root ends that with: gpulease resume --host %s %[1]s", labels, c.Node.Store.Host))
	}
	return conclusion.CheckAtFault, err
}
