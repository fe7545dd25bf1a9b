package setup

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
)

// reportTime reads load_report_time: seconds, or hours:minutes:seconds.
func reportTime(value string) time.Duration {
	seconds := 0
	for part := range strings.SplitSeq(value, ":") {
		n, _ := strconv.Atoi(part)
		seconds = seconds*60 + n
	}
	return time.Duration(seconds) * time.Second
}

// hostReport is what a host's sensor last said.
type hostReport struct {
	status.Host
	up, reporting bool
	total         int
	stocks        place.Stocks
	knowsKinds    bool // unlike an earlier release
}

// hasWholeReport tells a sensor's report, however old, from what the qmaster has kept of one.
func hasWholeReport(load client.Settings, n client.Names) bool {
	return load.Get(n.State) != "" && load.Get(n.Total) != ""
}

// readReport judges a host's load values. every is the time between its reports.
// The qmaster keeps a silent sensor's last values, so only their time stamp shows it.
func readReport(name string, load client.Settings, n client.Names, every time.Duration, now time.Time) hostReport {
	r := hostReport{Host: status.Host{Name: name, GPUs: []status.Brief{}}, up: !client.IsNone(strings.Trim(load.Get("load_avg"), "-"))}
	total, _ := strconv.ParseFloat(load.Get(n.Total), 64)
	stamp, _ := strconv.ParseFloat(load.Get(n.Time), 64)
	const clockSlack = time.Minute
	switch silence := now.Sub(time.Unix(int64(stamp), 0)); {
	case !r.up:
		r.Problem = "its execd does not report"
	case !hasWholeReport(load, n):
		r.Problem = "its load sensor does not report"
	case silence > 3*every+clockSlack:
		r.Problem = fmt.Sprintf("its load sensor has been silent for %v, or its clock is wrong", silence.Round(time.Second))
	default:
		var pages []string
		for _, page := range n.Pages {
			pages = append(pages, load.Get(page))
		}
		r.Host, r.reporting, r.total = status.ParseDigest(name, pages...), true, int(total)
		r.stocks, r.knowsKinds = place.ParseStocks(load.Get(n.Found)), load.Get(n.Found) != ""
	}
	return r
}

// readLoads returns every host's load values in one call. Of the digest's further pages, it asks for those that are defined.
func readLoads(ctx context.Context, c client.Client, n client.Names, defined client.Complexes) (map[string]client.Settings, error) {
	pages := slices.DeleteFunc(slices.Clone(n.Pages[1:]), func(name string) bool { return defined.Find(name) == nil })
	return c.Loads(ctx, append(pages, n.GPU, n.Total, n.State, n.Time, n.Found)...)
}
