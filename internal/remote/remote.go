// Package remote drains and resumes the GPUs of another host, through orders that the scheduler keeps for it.
package remote

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/status"
)

// Host is an execution host, as a manager reaches it through the scheduler.
type Host struct {
	// Read returns the host's latest report, and the orders that are kept for it.
	Read func(context.Context) (status.Host, node.Orders, error)
	// Write replaces those orders. Only a manager can.
	Write func(context.Context, node.Orders) error
	// Patience is how long a working host may take to fetch an order and report.
	Patience time.Duration
}

const pause = 500 * time.Millisecond

// Send leaves an order, and waits until the host has carried it out. If the host is down or too slow, the order stays,
// and done is false. The report is the latest.
func (h Host) Send(ctx context.Context, o node.Order) (report status.Host, done bool, err error) {
	report, orders, err := h.Read(ctx)
	if err == nil {
		err = check(report, o)
	}
	if err != nil {
		return report, false, err
	}
	// Two managers may write at the same moment, and one order be lost. So it is looked for, and written again.
	for deadline := time.Now().Add(h.Patience); ; time.Sleep(pause) {
		if !slices.Contains(orders, o) && (o.ID == 0 || report.LastOrder.ID != o.ID) {
			orders = orders.With(o, report.LastOrder.ID, time.Now())
			o = orders[len(orders)-1]
			if err := h.write(ctx, orders); err != nil {
				return report, false, err
			}
		}
		report, orders, err = h.Read(ctx)
		isKept := slices.Contains(orders, o)
		switch last := report.LastOrder; {
		case err != nil:
			return report, false, err
		case last.ID == o.ID && last.Problem != "":
			_ = h.Write(ctx, orders.After(last.ID))
			return report, false, fmt.Errorf("%s answers: %s; gpulease status --cluster lists its GPUs", report.Name, last.Problem)
		case last.ID == o.ID || last.ID > o.ID && isKept:
			_ = h.Write(ctx, orders.After(last.ID)) // the host would do nothing twice
			return report, true, nil
		case isKept && (report.Problem != "" || time.Now().After(deadline)):
			return report, false, nil
		case time.Now().After(deadline):
			return report, false, fmt.Errorf("someone else changes the orders for %s; try again", report.Name)
		}
	}
}

func (h Host) write(ctx context.Context, orders node.Orders) error {
	if len(orders.String()) > node.OrdersLimit {
		return fmt.Errorf("the orders that wait for this host would take more than %d bytes; shorten the reason", node.OrdersLimit)
	}
	return h.Write(ctx, orders)
}

// check refuses what the host's report shows to be in vain. A report has labels only, so the host judges other names.
func check(report status.Host, o node.Order) error {
	if len(report.GPUs) > 0 && report.Reported.IsZero() {
		return fmt.Errorf("the sensor of %s is of an earlier release, and takes no orders; restart it, or run this command there",
			report.Name)
	}
	for name := range strings.SplitSeq(o.GPUs, ",") {
		_, err := strconv.ParseUint(strings.Replace(name, ":", "", 1), 10, 16)
		if isLabel := err == nil; isLabel && len(report.GPUs) > 0 && report.Omitted == 0 && len(Named(report, name)) == 0 {
			return fmt.Errorf("%s has no GPU %s; gpulease status --cluster lists them", report.Name, name)
		}
	}
	return nil
}

// Named returns the devices that a label names: one, or all slices of a card.
func Named(report status.Host, label string) []status.Brief {
	return slices.DeleteFunc(slices.Clone(report.GPUs), func(g status.Brief) bool {
		return g.Label != label && !strings.HasPrefix(g.Label, label+":")
	})
}
