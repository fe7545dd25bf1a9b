package sensor

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/place"
)

// Run is the periodic round of a host without the hook. cron starts it.
func Run(ctx context.Context) error {
	conf, err := client.ReadConf()
	if err != nil {
		return err
	}
	m, err := mom.Open(conf)
	if err != nil || m.Hooks().Find(client.HookName).Values != nil {
		return err
	}
	o := Round(ctx, m)
	if conf.Dialect == client.TORQUE {
		return nil // it has no resource that a host could publish
	}
	return Publish(ctx, m, o)
}

// Publish takes the rights of an operator, which set-up gives to root on each host.
func Publish(ctx context.Context, m *mom.Host, o Offer) error {
	send := func() error {
		err := set(ctx, m, o.settings(m.Names, m.Vnode, GPUVnodes(m)))
		if err == nil { // an earlier release's set-up has not defined these
			_ = set(ctx, m, o.kindSettings(m, []string{m.Names.Kinds(), m.Names.Share(), place.Whole.Name(m.Names.Count())}))
		}
		return err
	}
	err := send()
	long, _ := os.Hostname()
	if client.Says(err, "Unknown node") && long != m.Vnode {
		m.Vnode = long
		err = send()
	}
	return err
}

func set(ctx context.Context, m *mom.Host, settings []Setting) error {
	var script strings.Builder
	for _, s := range settings {
		fmt.Fprintf(&script, "set node %s resources_available.%s = \"%s\"\n", s.Vnode, s.Resource, s.Value)
	}
	qmgr := m.Conf.Command("qmgr", "-a")
	qmgr.Stdin = []byte(script.String())
	_, err := qmgr.Output(ctx)
	return err
}

// Option is the option by which cron asks for a round.
const Option = "--pbs-sensor"
