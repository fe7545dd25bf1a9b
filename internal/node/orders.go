package node

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// OrdersLimit is the most bytes that the waiting orders for one host may take.
const OrdersLimit = 4000

// Order is a drain or a resume that a manager has left with the scheduler, for a host to fetch.
// A host carries out each order whose ID is above that of its last.
type Order struct {
	ID     int64
	Resume bool
	GPUs   string // names, with commas between them
	Reason string
}

// Orders are those for one host, the oldest first.
type Orders []Order

const (
	ordersVersion         = "v1"
	drainVerb, resumeVerb = "drain", "resume"
)

// String is one word that a scheduler can carry, or empty for no orders.
func (all Orders) String() string {
	if len(all) == 0 {
		return ""
	}
	word := ordersVersion
	for _, o := range all {
		verb := drainVerb
		if o.Resume {
			verb = resumeVerb
		}
		word += text.Entry(strconv.FormatInt(o.ID, 10), verb, o.GPUs, o.Reason)
	}
	return word
}

// ParseOrders reads what String writes, and leaves out what it does not understand.
func ParseOrders(word string) (all Orders) {
	entries := strings.Split(word, "/")
	if entries[0] != ordersVersion || len(word) > OrdersLimit {
		return nil
	}
	for _, entry := range entries[1:] {
		var f [4]string
		text.ReadEntry(entry, f[:])
		id, err := strconv.ParseInt(f[0], 10, 48)
		if err == nil && (f[1] == drainVerb || f[1] == resumeVerb) {
			all = append(all, Order{ID: id, Resume: f[1] == resumeVerb, GPUs: f[2], Reason: f[3]})
		}
	}
	return all
}

// After leaves out the orders up to an ID.
func (all Orders) After(id int64) Orders {
	return slices.DeleteFunc(slices.Clone(all), func(o Order) bool { return o.ID <= id })
}

// With numbers an order and adds it. It drops those that are done, up to the ID last, and those that the new one replaces.
func (all Orders) With(o Order, last int64, now time.Time) Orders {
	o.ID = max(now.UnixMilli(), last+1)
	for _, earlier := range all {
		o.ID = max(o.ID, earlier.ID+1)
	}
	return append(slices.DeleteFunc(all.After(last), func(earlier Order) bool { return earlier.GPUs == o.GPUs }), o)
}

// Obey carries out the orders that are new to this host. After a failure of the probe or of data_dir, an order stays for the next call.
func (n *Node) Obey(ctx context.Context, all Orders) error {
	view, err := n.Look(ctx, probe.Occupancy)
	if err != nil {
		return err
	}
	saved, err := n.Store.ReadDrains(view.Devices()) // after a reboot, the ledger has no copy
	if err != nil {
		return err
	}
	for _, o := range all.After(saved.LastOrder.ID) {
		result := ledger.OrderResult{ID: o.ID}
		named, unknown := view.NamedBy([]string{o.GPUs})
		switch {
		case unknown != nil:
			result.Problem, _, _ = strings.Cut(unknown.Error(), ";")
			syslog.Warn("an order to drain or resume is dropped: " + result.Problem)
		case o.Resume:
			err = n.Resume(ctx, view, named)
		default:
			err = n.Drain(ctx, view, named, o.Reason)
		}
		if err == nil {
			err = n.Store.ChangeDrains(ctx, view.Devices(), func(d *ledger.Drains) { d.LastOrder = result })
		}
		if err != nil {
			return err
		}
	}
	return nil
}
