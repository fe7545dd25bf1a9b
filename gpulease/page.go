package main

import (
	"fmt"
	"io"
	"time"

	"github.com/gpulease/gpulease/internal/page"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/text"
	"github.com/gpulease/gpulease/internal/usage"
)

// recordsDeadline keeps a shared directory that hangs from holding up the page.
const recordsDeadline = 20 * time.Second

// writePage writes a host's report or the cluster's as HTML. Records that cannot be read only cost it the charts.
func writePage(a *app, w io.Writer, t table) error {
	var p *page.Page
	now := time.Now()
	filter := usage.Filter{Since: page.ChartStart(now)}
	switch t := t.(type) {
	case status.Cluster:
		p = page.ForCluster(t, now)
	case status.Report:
		p, filter.Host = page.ForHost(t, now), t.Host
	default:
		return fmt.Errorf("there is no page for a %T", t)
	}
	history, err := readUsageInTime(a, filter)
	if err != nil {
		fmt.Fprintln(a.stderr, "gpulease: the page has no charts:", text.Plain(err.Error()))
	}
	p.AddUse(history, now)
	return p.Write(w)
}

func readUsageInTime(a *app, filter usage.Filter) (*usage.History, error) {
	type result struct {
		history *usage.History
		err     error
	}
	done := make(chan result, 1)
	go func() {
		history, err := readUsage(a, nil, filter)
		done <- result{history, err}
	}()
	select {
	case r := <-done:
		return r.history, r.err
	case <-time.After(recordsDeadline):
		return nil, fmt.Errorf("reading the usage records took more than %s", recordsDeadline)
	}
}
