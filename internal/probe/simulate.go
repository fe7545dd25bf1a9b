package probe

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sys/files"
	"github.com/gpulease/gpulease/internal/sys/run"
)

const simulationLimit = 4 << 20

// Simulate reads the inventory from a file. A named pipe stands for a hung driver.
func Simulate(ctx context.Context, cfg config.Probe) (gpu.Inventory, error) {
	ctx, cancel := context.WithTimeout(ctx, cfg.Timeout.Duration)
	defer cancel()
	path := string(cfg.Simulate)
	if path == "" {
		return gpu.Inventory{}, errors.New(`source is "simulate", but no file is named; set simulate under [probe]`)
	}
	if info, err := os.Stat(path); err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
		started := time.Now()
		<-ctx.Done()
		return gpu.Inventory{}, &run.TimeoutError{Name: "the simulated driver", After: time.Since(started).Round(100 * time.Millisecond)}
	}
	data, err := files.Read(path, simulationLimit)
	if err != nil {
		return gpu.Inventory{}, fmt.Errorf("simulation file: %w", err)
	}
	inventory, err := Decode(data)
	if err != nil {
		return gpu.Inventory{}, fmt.Errorf("simulation file %s: %w", path, err)
	}
	inventory.Source = string(config.Simulate)
	return inventory, nil
}
