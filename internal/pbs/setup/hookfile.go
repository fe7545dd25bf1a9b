package setup

import (
	_ "embed"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/install"
)

const (
	// The events are in the order in which qmgr lists them.
	hookEvents = "execjob_begin,execjob_epilogue,execjob_launch,execjob_attach,execjob_abort,exechost_periodic"
	// hookOrder is late: pbs_cgroups must have chosen, and a begin hook that rejects after ours calls no release.
	hookOrder = 900
)

//go:embed hook.py
var hookSource string

// The names under which hook.py passes on the periodic event.
const (
	forJobs  = "periodic"
	forTrial = "trial"
)

func hookFile(tree install.Tree, r place.Resources, periodic string) string {
	return strings.NewReplacer(
		`"@PROGRAM@"`, strconv.QuoteToASCII(tree.Libexec("prolog")), `"@RESOURCE@"`, strconv.Quote(r.Count()), "@PERIODIC@", periodic,
	).Replace(hookSource)
}

// alarmFor covers two probes and a wait for the lock and, with a health check, a second GPU's test.
func alarmFor(cfg config.Config) time.Duration {
	alarm := time.Minute + 2*cfg.Probe.Timeout.Duration
	if cfg.Health.Check != "" {
		alarm += 2 * cfg.Health.Timeout.Duration
	}
	return alarm.Truncate(time.Second)
}

func seconds(d time.Duration) string { return strconv.FormatInt(max(int64(d/time.Second), 1), 10) }

func hookAttributes(cfg config.Config) []attribute {
	return []attribute{
		{"event", hookEvents}, {"order", strconv.Itoa(hookOrder)}, {"alarm", seconds(alarmFor(cfg))},
		{"freq", seconds(cfg.Probe.Interval.Duration)}, {"user", "pbsadmin"}, {"fail_action", "none"},
	}
}

// attribute is a name and a value, for qmgr.
type attribute struct{ name, value string }
