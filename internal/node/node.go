// Package node puts together what is known of this host's GPUs: the probe, the ledger,
// the gates and the drains. Hooks, qwrap and status all judge a GPU through it.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/confine"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/install"
	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Node is this host, as its configuration describes it.
type Node struct {
	Tree   install.Tree
	Config config.Config
	Store  ledger.Store
	Gates  claim.Gates
	// Prober is that of the maker whose cards the host gives out. It is chosen at the first call.
	Prober func() probe.Prober
	// listed is set once the gates have been read.
	listed *atomic.Bool
}

// Open reads the configuration of the running binary's tree.
func Open() (*Node, error) {
	tree, err := install.Find()
	if err != nil {
		return nil, err
	}
	cfg, err := config.Load(tree.Config(), install.Host())
	if err != nil {
		return nil, err
	}
	return New(tree, cfg), nil
}

// New describes this host with a configuration that is already read.
func New(tree install.Tree, cfg config.Config) *Node {
	n := &Node{
		Tree:   tree,
		Config: cfg,
		Store:  ledger.Store{StateDir: string(cfg.StateDir), DataDir: string(cfg.DataDir), Host: install.Host()},
		Gates:  claim.ForHost(string(cfg.StateDir)),
		listed: new(atomic.Bool),
	}
	n.Prober = sync.OnceValue(n.chooseProber)
	return n
}

// Probe is the cards that one probe has found.
type Probe struct {
	gpu.Inventory
	ledger.Period
}

// Probe probes the host. One without a card or a driver has no cards.
func (n *Node) Probe(ctx context.Context, depth probe.Depth) (Probe, error) {
	began := proc.Uptime()
	inventory, err := n.Prober().Probe(ctx, depth)
	if errors.Is(err, probe.ErrNoDriver) {
		err = nil
	}
	return Probe{inventory, ledger.Period{Began: began, Ended: proc.Uptime()}}, err
}

// Look probes the host and judges each unit, without taking the lock.
func (n *Node) Look(ctx context.Context, depth probe.Depth) (View, error) {
	p, err := n.Probe(ctx, depth)
	if err != nil {
		return nil, err
	}
	facts, err := n.Gather(p.GPUs)
	return Judge(facts, n.Config), err
}

// Holdings reads the gates and then the ledger. A hook commits its lease before it closes its gates,
// so in this order no holder is missed. The first call waits for the keepers of commands that have ended before it.
func (n *Node) Holdings() (claim.List, *ledger.Ledger, error) {
	list := n.Gates.ListAfterKeepers
	if n.listed.Swap(true) {
		list = n.Gates.List
	}
	gates, listErr := list()
	stored, err := n.Store.Read()
	if err == nil && stored.Missing && gates.HooksRun() {
		err = fmt.Errorf("hooks run on this host, but their ledger in %s is missing or out of sight; "+
			"the next sweep rebuilds it, and a container must mount that directory", n.Store.StateDir)
	}
	return gates, &stored, cmp.Or(listErr, err)
}

// Gather collects the facts that a probe does not hold. It may be slow, so it is never called under the lock.
func (n *Node) Gather(cards []gpu.Device) (f Facts, err error) {
	f = Facts{Now: time.Now(), Boot: proc.BootID(), Cards: cards, Over: map[string][]proc.Process{}, Locks: map[int]string{}}
	f.Gates, f.Ledger, err = n.Holdings()
	if err == nil && f.Ledger.Saved == nil {
		f.Drains, err = n.Store.ReadDrains(f.Units())
	}
	if err == nil && f.Ledger.Missing && n.Config.Reserve.AllowUsers { // no job of a scheduler waits for data_dir
		f.OwnReservations, err = n.Store.OwnReservations()
	}
	f.Confined = len(cards) < len(f.Ledger.Seen) && confine.HidesGPUs(n.Vendor().Nodes.Prefix)
	for _, l := range f.Ledger.Leases {
		if len(l.GPUs) > 0 && l.State != ledger.Released && l.Over(f.Now) {
			f.Over[l.Key()] = l.Survivors()
		}
	}
	f.Owners = n.findOwners(f)
	for index := 0; n.Config.GPUs.LegacyLocks != "" && index < len(cards)+len(f.Ledger.Seen); index++ {
		path := strings.ReplaceAll(string(n.Config.GPUs.LegacyLocks), "{index}", strconv.Itoa(index))
		if _, err := os.Lstat(path); err == nil {
			f.Locks[index] = path
		}
	}
	return f, err
}
