package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// Host checks this host. In a cluster it may well have no GPU.
func Host(ctx context.Context, n *node.Node, environ []string, inCluster bool) (f Findings) {
	f.OK("configuration", describeConfig(n.Tree.Config()))
	stored := checkStore(&f, n, inCluster)
	if check := string(n.Config.Health.Check); check != "" {
		if _, err := exec.LookPath(check); err != nil {
			f.Warn("health check", err.Error()+"; jobs here run untested", "install it, or remove check from [health]")
		}
	}

	// A longer deadline tells a slow driver from one that hangs.
	patient, started := n.Config, time.Now()
	patient.Probe.Timeout.Duration *= 3
	inventory, err := node.New(n.Tree, patient).Prober().Probe(ctx, probe.Full)
	took := time.Since(started)
	vendor := n.Vendor()
	checkUnused(&f, n, inventory.Unused)
	absent := errors.Is(err, probe.ErrNoDriver) || err == nil && len(inventory.GPUs) == 0 ||
		n.Config.Probe.Source == config.Simulate && errors.Is(err, os.ErrNotExist)
	switch {
	case absent && inCluster && len(stored.Seen) == 0:
		f.OK("driver", "this host has no GPU; run gpulease doctor on a GPU host too")
		return f
	case absent && err == nil:
		f.Fault("driver", "no GPU is found", vendor.Advice.NoGPU)
		return f
	case probe.TimedOut(err):
		f.Fault("driver", err.Error(), vendor.Advice.Hung)
		return f
	case err != nil:
		f.Fault("driver", err.Error(), vendor.Advice.Failed)
		return f
	}
	f.OK("driver", fmt.Sprintf("%s, version %s, read through %s", text.Count(len(inventory.GPUs), "GPU"),
		cmp.Or(inventory.Driver, "unknown"), inventory.Source))
	checkSpeed(&f, took, n.Config.Probe.Timeout.Duration, vendor.Advice.Slow)
	if inventory.Fallback != "" {
		f.Warn("NVML", "nvidia-smi is the fallback, which is slower, because: "+inventory.Fallback,
			"build nvmlprobe on this system (make install), or name libnvidia-ml.so.1 as nvml under [probe]")
	}
	facts, _ := n.Gather(inventory.GPUs) // checkStore has reported its errors
	checkDevices(&f, node.Judge(facts, n.Config))
	if os.Geteuid() == 0 && (!stored.Missing || facts.Gates.HooksRun()) {
		if err := n.TryGrant(inventory); err != nil {
			f.Fault("hooks", "they cannot give out a GPU, so this host offers none: "+err.Error(), "as that says")
		}
	}
	if old, _ := filepath.Glob("/tmp/lock-gpu[0-9]*"); len(old) > 0 && n.Config.GPUs.LegacyLocks == "" {
		f.Warn("rival hooks", old[0]+" is a lock of the sge-gpuprolog scripts, and is not respected",
			`while their jobs run, set legacy_locks = "/tmp/lock-gpu{index}" under [gpus]; afterwards remove it`)
	}
	if n.Config.Probe.Source != config.Simulate {
		checkNodes(&f, "/dev", vendor, gpu.Units(inventory.GPUs))
		if vendor.Toolkit {
			checkToolkit(&f, findToolkit(ctx, environ))
		}
	}
	return f
}

// checkUnused names the cards on the bus that the host does not give out.
func checkUnused(f *Findings, n *node.Node, cards []gpu.UnusedCard) {
	own := n.Vendor().Title
	for _, card := range cards {
		f.Warn("driver",
			fmt.Sprintf("the %s card at %s is on the PCI bus, but cannot compute: its driver is %s", own, card.BusID, cmp.Or(card.Driver, "missing")),
			"unless that is meant, look for its address in the kernel log: dmesg | grep "+card.BusID)
	}
	if other, source := n.OtherVendor(); other != "" {
		f.Warn("driver", fmt.Sprintf("this host has %s cards, which are not given out: it looks for %s cards only", other, own),
			fmt.Sprintf("to give out the %s cards instead, set source = %q under [probe]", other, source))
	}
}

func describeConfig(path string) string {
	if _, err := os.Stat(path); err != nil {
		return "the defaults hold, since there is no " + path
	}
	return path + " is valid"
}

// slowProbe is far above what a probe takes with persistence mode on.
const slowProbe = 5 * time.Second

func checkSpeed(f *Findings, took, timeout time.Duration, fix string) {
	took = took.Round(100 * time.Millisecond)
	if took > timeout {
		f.Fault("driver", fmt.Sprintf("a probe takes %v, but is given %v, so no GPU is offered", took, timeout), fix)
	} else if took > slowProbe {
		f.Warn("driver", fmt.Sprintf("a probe takes %v, and each job waits that long at its start and end", took), fix)
	}
}

func checkDevices(f *Findings, view node.View) {
	for _, g := range view {
		topic := "GPU " + g.Label()
		switch {
		case g.Excluded:
			f.OK(topic, g.Fault)
			continue
		case g.Drained:
			f.Warn(topic, g.Fault, "gpulease resume "+g.Label()+", once it is fit again")
		case g.Fault != "":
			f.Fault(topic, g.Fault, "as that says; the other GPUs stay in service")
		}
		if g.Slice != nil && *g.Slice > 0 {
			continue // the rest is the card's
		}
		if g.RetiredPages > 0 {
			f.OK(topic, "the driver has retired "+text.Count(g.RetiredPages, "page")+" of its memory")
		}
		if g.Persistence != nil && !*g.Persistence {
			f.Warn(topic, "persistence mode is off, so each probe and each job may wait seconds for the driver",
				"systemctl enable --now nvidia-persistenced, or nvidia-smi -pm 1")
		}
		if g.ComputeMode == gpu.ModeExclusive && !g.Has(node.Job) {
			f.Warn(topic, "its compute mode is exclusive, so only one process of a job can use it",
				fmt.Sprintf("unless that is meant: nvidia-smi -i %d -c DEFAULT", g.Index))
		}
	}
}

// checkNodes looks for the device nodes, which nothing creates on a host without a desktop.
func checkNodes(f *Findings, dev string, vendor gpu.Vendor, units []gpu.Device) {
	nodes := slices.Clone(vendor.Nodes.Shared)
	for _, unit := range units {
		if unit.Minor != nil {
			nodes = append(nodes, gpu.SharedNode{Name: fmt.Sprint(vendor.Nodes.Prefix, *unit.Minor)})
		}
	}
	before := len(*f)
	for _, node := range slices.Compact(nodes) { // MIG slices have their card's
		path := filepath.Join(dev, node.Name)
		switch info, err := os.Stat(path); {
		case err != nil && node.OnDemand != "":
			f.Warn("device nodes", path+" is missing; "+node.OnDemand, node.Fix)
		case err != nil:
			f.Fault("device nodes", path+" is missing", vendor.Advice.MissingNode)
		case errors.Is(unix.Access(path, unix.R_OK|unix.W_OK), unix.EACCES):
			f.Fault("device nodes", path+" is closed to you, and to all outside its group", closedFix(vendor, path))
		case info.Mode().Perm()&0o006 != 0o006:
			f.Warn("device nodes", path+" is closed to users outside its group", closedFix(vendor, path))
		}
	}
	if len(*f) == before {
		f.OK("device nodes", "all are there, and open to users")
	}
}

func closedFix(vendor gpu.Vendor, path string) string {
	return strings.ReplaceAll(vendor.Advice.ClosedNode, "PATH", path)
}
