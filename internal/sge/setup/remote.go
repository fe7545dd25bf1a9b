package setup

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/remote"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
)

// Remote reaches an execution host through its complex_values, which only a manager can change.
func Remote(ctx context.Context, c client.Client, cfg config.Config, name string) (remote.Host, error) {
	n := client.ComplexNames(cfg.Resource)
	all, err := c.Complexes(ctx)
	if err != nil {
		return remote.Host{}, err
	}
	if all.Find(n.Orders) == nil {
		return remote.Host{}, fmt.Errorf("there is no complex %s; run gpulease setup sge again", n.Orders)
	}
	entry, err := c.Show(ctx, "-se", name)
	if err != nil {
		return remote.Host{}, fmt.Errorf("%w; qconf -sel lists the execution hosts", err)
	}
	name = entry.Get("hostname")
	r := &reader{ctx: ctx, client: c}
	mayAsk := slices.Contains(append(r.list("-ss"), r.list("-sh")...), name)
	every := reportTime(r.settings("-sconf", "global").Get("load_report_time"))
	if local, err := c.Show(ctx, "-sconf", name); err == nil {
		every = max(every, reportTime(local.Get("load_report_time")))
	}
	if r.err != nil {
		return remote.Host{}, r.err
	}
	if !mayAsk {
		return remote.Host{}, fmt.Errorf("%s cannot fetch orders, since it is no submit host; run: qconf -as %[1]s", name)
	}
	read := func(ctx context.Context) (status.Host, node.Orders, error) {
		entry, err := c.Show(ctx, "-se", name)
		load, values := client.ParsePairs(entry.Get("load_values")), client.ParsePairs(entry.Get("complex_values"))
		report := readReport(name, load, n, every, time.Now())
		if err == nil && len(report.GPUs) == 0 && (report.Problem == "" || report.up && !report.reporting && values.Get(n.GPU) == "") {
			err = fmt.Errorf("%s reports no GPU; gpulease status --cluster lists the hosts that do", name)
		}
		return report.Host, node.ParseOrders(values.Get(n.Orders)), err
	}
	write := func(ctx context.Context, orders node.Orders) error {
		option, value := "-mattr", orders.String()
		if len(orders) == 0 {
			option, value = "-dattr", "none"
		}
		_, err := c.Run(ctx, "qconf", option, "exechost", "complex_values", n.Orders+"="+value, name)
		if err != nil && strings.Contains(err.Error(), "denied") {
			return fmt.Errorf("only a manager on an admin host can do this (qconf -sm and qconf -sh list them): %w", err)
		}
		return err
	}
	return remote.Host{Read: read, Write: write, Patience: 2*cfg.Probe.Interval.Duration + 2*every + 20*time.Second}, nil
}
