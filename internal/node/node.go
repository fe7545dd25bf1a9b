// Package node puts together what is known of this host's GPUs: the probe, the ledger,
// the gates and the drains. Hooks, qwrap and status all judge a GPU through it.
package node

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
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
	Prober probe.Prober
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

// Lenient is a node that can stand a broken configuration file.
type Lenient struct {
	*Node
	// Broken is the file's error. The node then has the last good configuration, or else the
	// default, so that a typo stops neither jobs without GPUs nor releases.
	Broken error
	// Good is the content in force, for the caller to keep. It is nil if none is known.
	Good *string
}

// OpenLenient is Open for hooks. lastGood returns what the caller kept, or nil.
func OpenLenient(lastGood func() *string) (Lenient, error) {
	tree, err := install.Find()
	if err != nil {
		return Lenient{}, err
	}
	parse := func(source string) (config.Config, error) {
		return config.Parse([]byte(source), tree.Config(), install.Host())
	}
	source, broken := config.Read(tree.Config())
	if broken == nil {
		var cfg config.Config
		if cfg, broken = parse(string(source)); broken == nil {
			return Lenient{Node: New(tree, cfg), Good: new(string(source))}, nil
		}
	}
	if good := lastGood(); good != nil {
		if cfg, err := parse(*good); err == nil {
			return Lenient{Node: New(tree, cfg), Broken: broken, Good: good}, nil
		}
	}
	return Lenient{Node: New(tree, config.Default()), Broken: broken}, nil
}

// New describes this host with a configuration that is already read.
func New(tree install.Tree, cfg config.Config) *Node {
	return &Node{
		Tree:   tree,
		Config: cfg,
		Store:  ledger.Store{StateDir: string(cfg.StateDir), DataDir: string(cfg.DataDir), Host: install.Host()},
		Gates:  claim.ForHost(string(cfg.StateDir)),
		Prober: probe.Prober{Config: cfg.Probe, Helper: tree.Libexec("nvmlprobe"), StateDir: string(cfg.StateDir)},
	}
}

// Cards probes the host. One without an NVIDIA card or driver has none.
func (n *Node) Cards(ctx context.Context, depth probe.Depth) ([]gpu.Device, error) {
	inventory, err := n.Prober.Probe(ctx, depth)
	if errors.Is(err, probe.ErrNoDriver) {
		return nil, nil
	}
	return inventory.GPUs, err
}

// Look probes the host and judges each device, without taking the lock.
func (n *Node) Look(ctx context.Context, depth probe.Depth) (View, error) {
	cards, err := n.Cards(ctx, depth)
	if err != nil {
		return nil, err
	}
	if _, err := n.Gates.Settle(); err != nil {
		return nil, err
	}
	ledger, err := n.Store.Read()
	if err != nil {
		return nil, err
	}
	return n.Survey(cards, &ledger)
}

// Survey gathers the facts that a probe and a ledger do not hold, and judges each device.
func (n *Node) Survey(cards []gpu.Device, ledger *ledger.Ledger) (View, error) {
	f := Facts{Now: time.Now(), Boot: proc.BootID(), Cards: cards, Ledger: ledger}
	f.Confined = len(cards) < len(ledger.Seen) && confine.HidesGPUs()
	var err error
	if f.Drains, err = n.Store.ReadDrains(); err != nil {
		return nil, err
	}
	if f.Gates, err = n.Gates.List(); err != nil {
		return nil, err
	}
	f.Over = map[string][]proc.Process{}
	for _, l := range ledger.Leases {
		if len(l.GPUs) > 0 && l.Over(f.Now) {
			f.Over[l.Key()] = l.Survivors()
		}
	}
	if pattern := string(n.Config.GPUs.LegacyLocks); pattern != "" {
		f.Locks = map[int]string{}
		for index := range len(cards) + len(ledger.Seen) {
			path := strings.ReplaceAll(pattern, "{index}", strconv.Itoa(index))
			if _, err := os.Lstat(path); err == nil {
				f.Locks[index] = path
			}
		}
	}
	return Judge(f, n.Config), nil
}
