package health

import (
	"context"
	"errors"
	"sync"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/sys/run"
)

// Verdict is the outcome of a site's health check.
type Verdict int

// The verdicts. Untested says nothing about the GPU.
const (
	Passed Verdict = iota
	Failed
	Untested
)

// Result is the outcome on one device.
type Result struct {
	Verdict Verdict
	Status  int // the exit status of a check that failed
	Detail  string
}

// Check runs the site's health check once in each environment, all at the same time, and returns
// the results in order. Each run sees one device, as number 0, which is also its argument:
// cuda_memtest's sanity_check.sh reads a UUID as 0 without a word.
func Check(ctx context.Context, cfg config.Health, environments [][]string) []Result {
	results := make([]Result, len(environments))
	var all sync.WaitGroup
	for i, environ := range environments {
		all.Go(func() {
			_, err := run.Command{
				Path: string(cfg.Check), Args: []string{"0"}, Dir: "/", Timeout: cfg.Timeout.Duration,
				Env: append([]string{"PATH=" + run.SystemPath}, environ...),
			}.Output(ctx)
			results[i] = resultOf(err)
		})
	}
	all.Wait()
	return results
}

// resultOf tells a check that found errors from one that could not run or finish.
func resultOf(err error) Result {
	if err == nil {
		return Result{Verdict: Passed}
	}
	exit, ok := errors.AsType[*run.ExitError](err)
	if !ok || exit.Signal != 0 || saysNothingOfTheCard(exit.Status) {
		return Result{Verdict: Untested, Detail: err.Error()}
	}
	return Result{Verdict: Failed, Status: exit.Status, Detail: err.Error()}
}

// saysNothingOfTheCard knows cuda_memtest's statuses, which are CUDA's error numbers cut to 8 bits.
func saysNothingOfTheCard(status int) bool {
	switch status {
	case 25: // cuda_memtest: a bad option, no GPU, or no memory to test
	case 2, 3, 46, 100, 101: // no memory, no initialisation, busy, no device, wrong device
	case 8, 98, 200, 209, 218, 221, 222, 223: // built for other cards, or by a toolkit that the driver does not know
	case 35, 800 % 256, 801 % 256, 802 % 256, 804 % 256: // old or mixed driver, not permitted or supported, no fabric manager
	case 805 % 256, 304 % 256, 999 % 256, 30, 38: // MPS, a failed system call, no nvidia-uvm; the numbers before CUDA 10.1
	case 124, 126, 127, 137, 143, 152, 153: // timeout(1) and the shell: not run, killed, or over a limit
	default:
		return false
	}
	return true
}
