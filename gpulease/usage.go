package main

import (
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/gpulease/gpulease/internal/usage"
)

type usageCmd struct {
	By    usage.By `enum:"job,user,host" default:"job" help:"Give a row to each job, user or host."`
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
	history, err := c.read(a, filter)
	if err != nil {
		return err
	}
	for _, problem := range history.Problems {
		fmt.Fprintln(a.stderr, "gpulease:", problem)
	}
	report := history.Report(c.By)
	switch {
	case c.CSV:
		return report.WriteCSV(a.stdout)
	case c.JSON:
		return report.WriteJSON(a.stdout)
	case len(report.Rows) == 0:
		fmt.Fprintln(a.stderr, "gpulease: no records found; each GPU host writes them to its data_dir as jobs end, "+
			"so name those directories or copies of them")
	}
	return report.WriteTable(a.stdout)
}

func (c *usageCmd) filter(now time.Time) (f usage.Filter, err error) {
	f.Users = c.User
	if c.Since != "" {
		f.Since, err = usage.ParseTime(c.Since, now)
		if err != nil {
			return f, fmt.Errorf("--since: %w", err)
		}
	}
	if c.Until != "" {
		f.Until, err = usage.ParseTime(c.Until, now)
		if err != nil {
			return f, fmt.Errorf("--until: %w", err)
		}
		if !f.Since.Before(f.Until) {
			return f, fmt.Errorf("--since %s is not before --until %s; swap them", c.Since, c.Until)
		}
	}
	return f, nil
}

func (c *usageCmd) read(a *app, filter usage.Filter) (*usage.History, error) {
	if len(c.Paths) > 0 {
		return usage.Read(c.Paths, filter)
	}
	cfg, err := a.config()
	if err != nil {
		return nil, err
	}
	history, err := usage.Read([]string{string(cfg.DataDir)}, filter)
	if errors.Is(err, fs.ErrNotExist) { // no job has ended here yet
		return &usage.History{}, nil
	}
	return history, err
}
