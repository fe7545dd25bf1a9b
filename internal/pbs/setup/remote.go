package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/remote"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/install"
)

// Remote reaches an execution host through a resource of its natural vnode, which only a manager or an operator can change.
func Remote(ctx context.Context, c client.Conf, cfg config.Config, name string) (remote.Host, error) {
	if c.Dialect == client.TORQUE {
		return remote.Host{}, errors.New("TORQUE cannot keep an order for a host; run this command on that host, without --host")
	}
	r := place.Resources(cfg.Resource)
	vnodes, err := c.Vnodes(ctx)
	if err != nil {
		return remote.Host{}, err
	}
	i := slices.IndexFunc(vnodes, func(v client.Record) bool {
		return strings.EqualFold(hostName(v), install.ShortHost(name)) && v.Available(r.State()) != ""
	})
	if i < 0 {
		return remote.Host{}, fmt.Errorf("no host %s has reported GPUs; gpulease status --cluster lists those that have", name)
	}
	natural := vnodes[i].Name
	read := func(ctx context.Context) (status.Host, node.Orders, error) {
		found, err := c.List(ctx, "node "+natural)
		hosts := hostsOf(found, r)
		if err != nil || len(hosts) == 0 {
			return status.Host{}, nil, cmp.Or(err, fmt.Errorf("%s reports no GPU; gpulease status --cluster lists the hosts that do", name))
		}
		return hosts[0], node.ParseOrders(found[0].Available(r.Orders())), nil
	}
	write := func(ctx context.Context, orders node.Orders) error {
		directive := fmt.Sprintf("set node %s resources_available.%s=%q", natural, r.Orders(), orders)
		if len(orders) == 0 {
			directive = fmt.Sprintf("unset node %s resources_available.%s", natural, r.Orders())
		}
		switch err := c.Qmgr(ctx, directive); {
		case client.Says(err, "Unauthorized"):
			return fmt.Errorf("only a manager or an operator of PBS can do this: %w", err)
		case client.Says(err, "Unknown resource"):
			return fmt.Errorf("there is no resource %s; run gpulease setup pbs --apply again", r.Orders())
		default:
			return err
		}
	}
	// Without the hook, cron starts a round each minute.
	return remote.Host{Read: read, Write: write, Patience: max(2*cfg.Probe.Interval.Duration, time.Minute) + 20*time.Second}, nil
}
