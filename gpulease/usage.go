package main

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/usage"
)

type usageCmd struct {
	By    usage.By `enum:"job,user,host,project,account,group,queue,model,month" default:"job" help:"Give a row to each job, user, host, project, account, group, queue, model or month."`
	Since string   `placeholder:"WHEN" help:"Only jobs that ended at or after this: an age such as 30d, or a date such as 2026-03-01."`
	Until string   `placeholder:"WHEN" help:"Only jobs that ended before this."`
	User  []string `placeholder:"NAME" help:"Only these users' jobs."`
	CSV   bool     `name:"csv" xor:"form" help:"Print CSV."`
	JSON  bool     `name:"json" xor:"form" help:"Print JSON."`
	Paths []string `arg:"" optional:"" name:"path" help:"Usage files, or directories that hold them. The default is data_dir."`
}

func (c *usageCmd) Run(a *app) error {
	filter, err := c.filter(time.Now())
	if err != nil {
		return err
	}
	history, err := readUsage(a, c.Paths, filter)
	if err != nil {
		return err
	}
	for _, problem := range history.Problems {
		fmt.Fprintln(a.stderr, "gpulease:", problem)
	}
	report := history.Report(c.By, time.Local)
	if !c.CSV && !c.JSON || isTerminal(a.stderr) { // a script gets only the data
		if report.Total.Jobs == 0 {
			fmt.Fprintln(a.stderr, "gpulease: no records found")
		}
		if len(c.Paths) == 0 {
			hintAtRecords(a, history.Hosts())
		}
	}
	switch {
	case c.CSV:
		return report.WriteCSV(a.stdout)
	case c.JSON:
		return report.WriteJSON(a.stdout)
	}
	return report.WriteTable(a.stdout)
}

func (c *usageCmd) filter(now time.Time) (f usage.Filter, err error) {
	f.Users = c.User
	if c.Since != "" {
		f.Since, err = config.ParsePast(c.Since, now)
		if err != nil {
			return f, fmt.Errorf("--since: %w", err)
		}
	}
	if c.Until != "" {
		f.Until, err = config.ParsePast(c.Until, now)
		if err != nil {
			return f, fmt.Errorf("--until: %w", err)
		}
		if !f.Since.Before(f.Until) {
			return f, fmt.Errorf("--since %s is not before --until %s; swap them", c.Since, c.Until)
		}
	}
	return f, nil
}

// readUsage reads the paths or, if there are none, all that this host knows.
func readUsage(a *app, paths []string, filter usage.Filter) (*usage.History, error) {
	debug.SetGCPercent(usage.GCPercent)
	history := &usage.History{Filter: filter}
	for _, path := range paths {
		if err := history.Read(path); err != nil {
			return nil, err
		}
	}
	if len(paths) > 0 {
		return history, nil
	}
	n, err := node.Open()
	if err != nil {
		return nil, err
	}
	// What runs comes first. A job that ends meanwhile is then in the files.
	gates, stored, _ := n.Holdings()
	for _, r := range usage.Running(n.Store.Host, stored, time.Now()) {
		history.Add(r)
	}
	for _, d := range n.Gates.Details(gates.UsageGates()...) {
		history.AddLine(d.Usage, d.Peer.UID)
	}
	for _, dir := range append(n.AllDataDirs(), n.UserDirs(a.environ)...) {
		if err := history.Read(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return history, nil
}

// hintAtRecords says how to get the records that this host lacks. It has seen those of some hosts.
func hintAtRecords(a *app, hosts []string) {
	n, err := node.Open()
	if err != nil {
		return
	}
	stored, _ := n.Store.Read()
	inCluster := !stored.Missing || findScheduler(a, n.Config) != nil
	onlyOwn := slices.Equal(hosts, []string{n.Store.Host}) && stored.Missing // no job runs here, so those are qwrap's
	switch {
	case inCluster && (len(hosts) == 0 || onlyOwn):
		fmt.Fprintf(a.stderr, "gpulease: each GPU host writes its records to its own %s. To see them here, set data_dir in %s to "+
			"a directory that all hosts share. Or copy each host's directory here, and name the copies: gpulease usage DIRECTORY\n",
			n.Store.DataDir, n.Tree.Config())
	case !inCluster && !files.IsShared(usage.UsersDir(n.Store.DataDir)):
		fmt.Fprintln(a.stderr, "gpulease: other users' qwrap commands are recorded here only after root has run: gpulease setup host --apply")
	}
}
