package classic

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// explain says in qstat why a job is not started.
func (s script) explain(cause error) {
	options := commentOption("not started", cause)
	if s.Conf.Dialect == client.TORQUE { // meanwhile another job may be given that GPU, so that this one gets others
		options = append(options, "-a", time.Now().Add(mom.RetryDelay).Format(client.TimeLayout))
	}
	s.alter(options...)
}

// commentOption leaves out what qalter would take for the end of the value.
func commentOption(what string, cause error) []string {
	line := text.Plain(text.Cut(fmt.Sprintf("gpulease: %s on %s: %v", what, install.Host(), cause), 900))
	return []string{"-W", "comment=" + strings.NewReplacer(", ", "; ", ",", "+", "=", " ", `"`, "", "'", "", `\`, "/").Replace(line)}
}

// alter has a deadline of its own, since it may come when the script's is almost over.
func (s script) alter(options ...string) {
	ctx, cancel := context.WithTimeout(context.Background(), mom.ServerPatience)
	defer cancel()
	if _, err := s.Conf.Call(ctx, "qalter", append(options, s.Conf.RecordOf(s.args[0]))...); err != nil {
		ledger.Owner{Job: s.args[0], User: s.args[1]}.Logf(syslog.Warn, "qstat does not show why it is not started: %v", err)
	}
}
