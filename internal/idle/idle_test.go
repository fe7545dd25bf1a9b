package idle

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
)

// events samples a job once a minute, and lists what is decided at which minute. Each GPU has a letter a minute:
// "." is idle, "w" works, "?" has an unknown load, "m" changes its memory, "s" is suspended, and " " is a missed sample.
func events(cfg config.Idle, owner ledger.Owner, gpus ...string) string {
	l := ledger.Lease{Owner: owner, GPUs: make([]ledger.Held, len(gpus))}
	var all []string
	memory := int64(100)
	for minute := range gpus[0] {
		now := time.Unix(int64(1e9+60*minute), 0)
		if gpus[0][minute] == ' ' {
			continue
		}
		for k, letters := range gpus {
			d := gpu.Device{Utilization: new(0)}
			switch letters[minute] {
			case 'w':
				d.Utilization = new(1)
			case '?':
				d.Utilization = nil
			case 'm':
				memory++
			}
			d.MemoryUsedMiB, l.GPUs[k].Label = new(memory), fmt.Sprint(k)
			l.GPUs[k].Meter.Idle.Observe(d, letters[minute] == 's', now, time.Minute)
		}
		mayEnd := func() bool { return !IsExempt(owner, cfg, func(group string) bool { return group == "staff" }) }
		if n := Decide(&l, cfg, "job", mayEnd, now); n.Event != None {
			all = append(all, fmt.Sprint(n.Event, "@", minute))
		}
	}
	return strings.Join(all, " ")
}

func TestWhenAJobIsWarnedAndEnded(t *testing.T) {
	warns := config.Idle{WarnAfter: config.TimeLimit{Duration: 2 * time.Minute}}
	ends := warns
	ends.EndAfter.Duration = 5 * time.Minute
	dry, staff, queue := ends, ends, ends
	dry.DryRun, staff.ExemptGroups, queue.ExemptQueues = true, []string{"staff"}, []config.Glob{{Pattern: "debug*"}}
	const long = "............"
	for name, c := range map[string]struct{ got, want string }{
		"no setting":             {events(config.Idle{}, ledger.Owner{}, long), ""},
		"only a warning":         {events(warns, ledger.Owner{}, long), "warn@2"},
		"an end is tried again":  {events(ends, ledger.Owner{}, long), "warn@2 end@5 end@10"},
		"a dry run":              {events(dry, ledger.Owner{}, long), "warn@2 dry-run@5"},
		"work starts anew":       {events(ends, ledger.Owner{}, "....w......"), "warn@2 warn@7 end@10"},
		"memory that changes":    {events(ends, ledger.Owner{}, ".m.m.m.m."), ""},
		"unknown load":           {events(ends, ledger.Owner{}, "..?..??????"), ""},
		"suspended":              {events(ends, ledger.Owner{}, "..sssssss.."), ""},
		"a gap in the samples":   {events(ends, ledger.Owner{}, "...      .."), "warn@2"},
		"one of two GPUs works":  {events(ends, ledger.Owner{}, long, "wwwwwwwwwwww"), "warn@2"},
		"the second stops later": {events(ends, ledger.Owner{}, long, "wwww........"), "warn@2 warn@6 end@9"},
		"on several hosts":       {events(ends, ledger.Owner{SpansHosts: true}, long), "warn@2"},
		"an exempt group":        {events(staff, ledger.Owner{}, long), "warn@2"},
		"an exempt queue":        {events(queue, ledger.Owner{Accounting: ledger.Accounting{Queue: "debug.q"}}, long), "warn@2"},
	} {
		if c.got != c.want {
			t.Errorf("%s: got %q, want %q", name, c.got, c.want)
		}
	}
}
