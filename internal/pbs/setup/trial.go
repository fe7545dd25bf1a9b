package setup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

const (
	// trialHook has only the periodic event, so no job meets it.
	trialHook = client.HookName + "_trial"
	// trialTime is what the hosts get to receive that hook and answer, beside the time of a probe.
	trialTime = 30 * time.Second
)

// planTrial comes before the first job can meet the hook. If a host fails, the step before it is taken back.
func (p *planner) planTrial() {
	p.step("try the hook's program on each host, where no job meets it yet", "", func(ctx context.Context) error {
		reports, err := p.tryHosts(ctx)
		if err == nil {
			err = p.accept(reviewTrial(p.site, reports, p.Tree.Prefix))
		}
		ctx = context.WithoutCancel(ctx)
		cleanUp := errors.Join(p.conf.Qmgr(ctx, "delete hook "+trialHook), p.clearReports(ctx))
		if err != nil && p.site.defined.Find(p.names.State()).Values == nil {
			cleanUp = errors.Join(cleanUp, p.conf.Qmgr(ctx, "delete resource "+p.names.State()), p.restoreUndoRecord())
		}
		if cleanUp != nil {
			syslog.Report(os.Stderr, fmt.Errorf("the trial is not cleared away: %w", cleanUp))
		}
		return err
	})
}

func (p *planner) clearReports(ctx context.Context) error {
	return p.conf.Qmgr(ctx, "unset node @default resources_available."+p.names.State())
}

func (p *planner) restoreUndoRecord() error {
	if len(p.site.undo.Resources) == 0 {
		return os.Remove(undoFile(p.conf))
	}
	return p.saveUndoRecord(func(m *undoRecord) { *m = p.site.undo })
}

// tryHosts returns each host's answer. A MoM runs a periodic hook as soon as it gets it, and this one no second time.
func (p *planner) tryHosts(ctx context.Context) (map[string]hostFacts, error) {
	err := errors.Join(p.conf.Qmgr(ctx, "create hook "+trialHook+" enabled=false"), p.clearReports(ctx))
	if err == nil {
		err = importHook(ctx, p.conf, trialHook, hookFile(p.Tree, p.names, forTrial))
	}
	if err == nil {
		settings := fmt.Sprintf("event=exechost_periodic,freq=3600,alarm=%s,enabled=true", seconds(alarmFor(p.Config)))
		err = p.conf.Qmgr(ctx, "set hook "+trialHook+" "+settings)
	}
	for deadline := time.Now().Add(trialTime + p.Config.Probe.Timeout.Duration); err == nil; time.Sleep(500 * time.Millisecond) {
		var vnodes client.Records
		vnodes, err = p.conf.Vnodes(ctx)
		reports := factsByHost(vnodes, p.names)
		isAwaited := func(v client.Record) bool { return !isDown(v) && reports[hostName(v)].digest == "" }
		if err == nil && (!slices.ContainsFunc(vnodes, isAwaited) || time.Now().After(deadline)) {
			return reports, nil
		}
	}
	return nil, err
}

func isDown(v client.Record) bool {
	return slices.ContainsFunc(client.Items(v.Values["state"]), func(state string) bool {
		return state == "down" || state == "state-unknown" || state == "Stale" || state == "sleep"
	})
}

// reviewTrial compares the hosts' answers with what the site has given them.
func reviewTrial(at site, reports map[string]hostFacts, prefix string) (merged doctor.Findings) {
	before, isUp := factsByHost(at.vnodes, at.names), map[string]bool{}
	for _, v := range at.vnodes {
		isUp[hostName(v)] = isUp[hostName(v)] || !isDown(v)
	}
	hosts := map[doctor.Finding][]string{}
	for _, name := range slices.Sorted(maps.Keys(before)) {
		offered := before[name].offered
		if at.isSetUp() || slices.Contains(at.undo.Resources, at.names.Count()) {
			offered = 0 // it is not the site's own count
		}
		for _, f := range judgeTrial(reports[name].digest, offered, isUp[name], prefix) {
			if hosts[f] == nil {
				merged = append(merged, f)
			}
			hosts[f] = append(hosts[f], name)
		}
	}
	for i, f := range merged {
		merged[i].Topic = text.SomeOf(hosts[f])
	}
	return merged
}

// judgeTrial leaves the topic empty. offered is the count that the site has set for the host.
func judgeTrial(answer string, offered int, isUp bool, prefix string) (f doctor.Findings) {
	const doctorFix = "run gpulease doctor there"
	report, losesGPUs := status.ParseDigest("", answer), f.Warn
	if offered > 0 {
		losesGPUs = f.Fault
	}
	has := report.Omitted + len(slices.DeleteFunc(report.GPUs, func(g status.Brief) bool { return g.Excluded }))
	switch path, isRival := strings.CutPrefix(answer, sensor.TrialRival); {
	case answer == "" && !isUp:
		f.Warn("", "it is down, so it was not tried", "when it is back, "+doctorFix)
	case answer == "":
		f.Fault("", "it did not run the hook, so it might start no job",
			"look for "+trialHook+" in its mom_logs; the hook needs Python 3.6")
	case answer == sensor.TrialAbsent:
		losesGPUs("", "gpulease is not installed there, so it takes no GPU job", "if it has GPUs, install gpulease under "+prefix)
	case answer == sensor.TrialBroken:
		f.Fault("", "gpulease fails there, so no job could start", "install this release under "+prefix+", and "+doctorFix)
	case isRival:
		path, _ = url.QueryUnescape(path)
		reportRival(&f, "", path)
	case report.Problem != "":
		losesGPUs("", "it can offer no GPU: "+report.Problem, doctorFix)
	case offered > has:
		f.Fault("", fmt.Sprintf("it offers %d GPUs now, but has %d, and each job will get whole ones", offered, has),
			"lower its count with qmgr")
	}
	return f
}
