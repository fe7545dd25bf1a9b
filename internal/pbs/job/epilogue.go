package job

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/sensor"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/run"
	"github.com/gpulease/gpulease/internal/usage"
)

// epilogue releases the job. execjob_end would add a second to every job, in which the MoM
// does not notice that the hook is done, and comes too late for the job's log.
func epilogue(ctx context.Context, m *mom.Host, e event, a *answer) {
	var log bytes.Buffer
	if e.primary() {
		m.Log = &log
		runSiteEpilogue(ctx, m, e)
	}
	used, err := m.ReleaseAndReport(ctx, e["id"], e.run())
	if err != nil {
		e.logf("not released yet: %v", err)
	}
	defined := m.Defined() // one unknown name makes the server drop all of the job's resources_used, also cput and walltime
	for _, total := range totalsOf(e, used) {
		if slices.Contains(defined, total.Name) {
			a.add("used", total.Name, strconv.FormatInt(total.Value, 10))
		}
	}
	if e.hasGPUs() && m.IsMixed() { // before the job's end starts a scheduling cycle
		a.publish(sensor.Settings(m, sensor.Current(ctx, m)))
	}
	if !e.primary() {
		return
	}
	afterSistersRefusal(ctx, e, a)
	account, err := proc.FindAccount(e["euser"])
	if err != nil {
		return
	}
	path := e["stderr"]
	if e["Join_Path"] == "oe" {
		path = e["stdout"]
	}
	account.Append(path, log.Bytes())
	until, asked := takeRequeue(m.Home, e["id"], account.UID)
	if asked && e["Exit_status"] == "99" {
		if wait := time.Until(until); wait >= time.Second && !client.IsSubjob(e["id"]) {
			a.add("delay", strconv.Itoa(int(wait.Seconds())))
		}
		a.add("run_count", strconv.Itoa(e.attempts().RunCountWithoutThis()))
		a.add("rerun")
	}
}

// totalsOf is this host's part of the job's resources_used. The first host adds up the parts, but only of
// the resources that it has set itself. So it sets them all where other hosts have GPUs.
func totalsOf(e event, used usage.Record) []usage.Total {
	totals := used.Totals(e["resource"])
	_, elsewhere, _ := e.booking().OnHost(place.Resources(e["resource"]), nil)
	for _, name := range usage.TotalNames(e["resource"]) {
		if e.primary() && elsewhere > 0 && !slices.ContainsFunc(totals, func(t usage.Total) bool { return t.Name == name }) {
			totals = append(totals, usage.Total{Name: name})
		}
	}
	return totals
}

func takeRequeue(h client.Home, id string, uid int) (until time.Time, asked bool) {
	info, err := os.Lstat(h.RequeueFile(id))
	if err != nil {
		return until, false
	}
	_ = os.Remove(h.RequeueFile(id))
	return info.ModTime(), files.Owner(info) == uid
}

// runSiteEpilogue runs the site's epilogue, which the MoM skips once any hook has the
// epilogue event. Where another hook has it too, the script did not run before we came.
func runSiteEpilogue(ctx context.Context, m *mom.Host, e event) {
	path := m.Priv("epilogue")
	if mom.IsOurs(path) {
		path += mom.KeptSuffix
	}
	if !client.Exists(path) || m.Hooks().HookOn("execjob_epilogue") != "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, mom.ScriptAlarm(m.Conf))
	defer cancel()
	args := []string{
		e["id"], e["euser"], e["egroup"], e["Job_Name"], cmp.Or(e["session_id"], "0"), e["Resource_List"],
		e["resources_used"], e["queue"], cmp.Or(e["Account_Name"], "null"), e["Exit_status"],
	}
	output := run.Head{Limit: client.FileLimit}
	if err := mom.RunSite(ctx, path, args, &output, &output); err != nil {
		e.logf("%v", err)
	}
	_, _ = m.Log.Write(output.Bytes())
}
