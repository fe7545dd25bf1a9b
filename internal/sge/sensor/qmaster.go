package sensor

import (
	"context"
	"encoding/json"
	"os"
	"slices"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/sys/syslog"
)

const (
	// complexGap is the least time between two looks at the complex.
	complexGap = 30 * time.Second
	// firstPatience is how long the first round waits for the qmaster.
	firstPatience = 5 * time.Second
)

// qmasterNews is what the sensor has read from the qmaster. A host that may not ask has none.
type qmasterNews struct {
	entry            client.ComplexEntry
	entryTime, asked time.Time
	values           client.Settings // the host's complex_values
}

// obey carries out the orders from a manager host. The first round asks for them itself,
// so that a host that was drained while it was down never offers those GPUs.
func (s *sensor) obey(ctx context.Context, h hook.Hook) {
	if s.news.Load() == nil {
		ctx, cancel := context.WithTimeout(ctx, firstPatience)
		defer cancel()
		s.news.Store(&qmasterNews{values: hostValues(ctx)})
	}
	h.Obey(ctx, node.ParseOrders(s.news.Load().values.Get(client.ComplexNames(h.Config.Resource).Orders)))
}

func hostValues(ctx context.Context) client.Settings {
	c, err := client.Find(os.Environ())
	if err != nil {
		return nil
	}
	values, _ := c.HostValues(ctx, hostName())
	return values
}

// askAgain asks the qmaster in the background, about once an interval, on a host with GPUs.
func (s *sensor) askAgain(ctx context.Context, r *reading, interval time.Duration) {
	old := s.news.Load()
	if old == nil || len(r.view) == 0 || time.Since(old.asked) < interval/2 || !s.asking.CompareAndSwap(false, true) {
		return
	}
	go syslog.Survive("asking the qmaster", func() {
		defer s.asking.Store(false)
		news := *old
		news.asked, news.values = time.Now(), hostValues(ctx)
		if time.Since(news.entryTime) > complexGap {
			news.entry, news.entryTime = readComplex(ctx, r.resource), time.Now()
		}
		s.resource.Store(new(news.notes()))
		s.news.Store(&news)
		if !slices.Equal(news.values, old.values) {
			s.wake()
		}
	})
}

func readComplex(ctx context.Context, resource config.Name) client.ComplexEntry {
	c, err := client.Find(os.Environ())
	if err != nil {
		return nil
	}
	all, _ := c.Complexes(ctx)
	return all.Find(string(resource))
}

// notes has the complex's default and the host's map.
func (news qmasterNews) notes() (notes hook.Notes) {
	if news.entry != nil {
		notes.Default, _ = json.Marshal(news.entry.ByDefault())
	}
	if news.entry.Type() == client.MapType {
		notes.Map = client.MapIDs(news.values.Get(news.entry.Name()))
	}
	return notes
}

func deleteJob(ctx context.Context, l ledger.Lease) error {
	c, err := client.Find(os.Environ())
	if err == nil {
		_, err = c.Run(ctx, "qdel", l.Job)
	}
	return err
}
