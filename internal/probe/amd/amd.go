// Package amd lists a host's AMD GPUs from sysfs. It needs no ROCm and no root.
//
// Some of the files call the card's firmware and can block, so a child reads them.
package amd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// Prober probes one host. It may be used from several goroutines at once.
type Prober struct {
	Config config.Config
	Helper string // the path of a program that calls Print when it is given Option
}

// Option makes the helper print the cards. The directory of sysfs may follow it.
const Option = "--probe-amd"

// helperFailed is the exit status of a helper that has run, and cannot read the cards.
const helperFailed = 3

// Print is the helper's side of a probe. It returns the exit status.
func Print(args []string, stdout, stderr io.Writer) int {
	inventory, err := NewHost(append(args, "/sys")[0]).Read()
	if err == nil {
		err = json.NewEncoder(stdout).Encode(inventory)
	}
	if err != nil {
		fmt.Fprintln(stderr, err)
		return helperFailed
	}
	return 0
}

const (
	outputLimit = 16 << 20
	source      = "sysfs"
	slowFix     = "look for a reset of a GPU in the kernel log, or raise timeout under [probe]"
)

func (p Prober) host() Host { return NewHost(string(p.Config.Probe.Sysfs)) }

// Probe implements probe.Prober. All depths are the same.
func (p Prober) Probe(ctx context.Context, _ probe.Depth) (gpu.Inventory, error) {
	ctx, cancel := context.WithTimeout(ctx, p.Config.Probe.Timeout.Duration)
	defer cancel()
	inventory, err := p.ask(ctx)
	if probe.TimedOut(err) {
		err = fmt.Errorf("%w; %s", err, slowFix)
	}
	inventory.Source = source
	return inventory, err
}

func (p Prober) ask(ctx context.Context) (gpu.Inventory, error) {
	stuck := probe.Stuck{StateDir: string(p.Config.StateDir), Programs: []string{p.Helper}}
	if pid := stuck.Find(); pid != 0 {
		return gpu.Inventory{}, fmt.Errorf("an earlier probe (pid %d) is stuck in the amdgpu driver; "+
			"if it does not end, read the kernel log, then reset the GPU or reboot", pid)
	}
	out, err := run.Command{
		Path: p.Helper, Args: []string{Option, string(p.Config.Probe.Sysfs)}, Env: []string{"LC_ALL=C"}, Dir: "/",
		Timeout: p.Config.Probe.Timeout.Duration, Limit: outputLimit,
	}.Output(ctx)
	stuck.Record(err)
	exit, exited := errors.AsType[*run.ExitError](err)
	switch {
	case probe.TimedOut(err), exited && exit.Status == helperFailed:
		return gpu.Inventory{}, err
	case err != nil && smallHook:
		return p.readHere(ctx)
	case err != nil:
		return gpu.Inventory{}, fmt.Errorf("the helper that reads AMD GPUs cannot run: %w; install all of gpulease, as make install does", err)
	}
	inventory, err := probe.Decode(out)
	if err != nil {
		return gpu.Inventory{}, fmt.Errorf("output of %s %s: %w", p.Helper, Option, err)
	}
	return inventory, nil
}

// smallHook is set in the 32-bit hooks. They run under a job's memory limit that leaves no room for the helper, so they
// can read the cards themselves. The linker leaves that code out of the other programs.
const smallHook = strconv.IntSize == 32

// readHere reads in this process. At the deadline it returns, and leaves the reader behind.
func (p Prober) readHere(ctx context.Context) (gpu.Inventory, error) {
	var inventory gpu.Inventory
	done, started := make(chan error, 1), time.Now()
	go func() {
		var err error
		inventory, err = p.host().Read()
		done <- err
	}()
	select {
	case err := <-done:
		return inventory, err
	case <-ctx.Done():
		return gpu.Inventory{}, &run.TimeoutError{Name: "the amdgpu driver", After: time.Since(started).Round(100 * time.Millisecond)}
	}
}

// SetComputeMode implements probe.Prober.
func (Prober) SetComputeMode(context.Context, string, gpu.ComputeMode) error {
	return errors.New("AMD GPUs have no compute mode; turn exclusive_mode off under [job] for this host")
}

// LimitMemory implements probe.Prober.
func (Prober) LimitMemory(context.Context, string, string, int64) error {
	return errors.New("amdgpu cannot limit the memory of a job")
}
