package health

import (
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/lease"
	"github.com/gpulease/gpulease/internal/run"
)

// Verdict is the outcome of a site's test.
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
	Detail  string
}

// Check runs the site's test on several devices at once, and returns their results in order.
// Each run sees one device, as number 0, which is also its argument: cuda_memtest's
// sanity_check.sh reads a UUID as 0 without a word. environ is what else the test may see.
func Check(ctx context.Context, cfg config.Health, devices []lease.Assignment, environ []string) []Result {
	results := make([]Result, len(devices))
	var all sync.WaitGroup
	for i, device := range devices {
		all.Go(func() {
			_, err := run.Command{
				Path: string(cfg.Check), Args: []string{"0"}, Dir: "/", Timeout: cfg.Timeout.Duration,
				Env: append(append([]string{"PATH=" + run.SystemPath}, environ...), device.Variables()...),
			}.Output(ctx)
			if err != nil && underLimits() {
				results[i] = Result{Verdict: Untested, Detail: err.Error() + ", within the job's resource limits"}
			} else if err != nil {
				results[i] = Result{Verdict: judge(err), Detail: err.Error()}
			}
		})
	}
	all.Wait()
	return results
}

// underLimits reports a job's limits that could not be lifted, as happens to root in a container.
// A test may die of those in any way, and a job must not be able to condemn sound GPUs.
func underLimits() bool {
	return slices.ContainsFunc([]int{unix.RLIMIT_AS, unix.RLIMIT_DATA, unix.RLIMIT_CPU, unix.RLIMIT_FSIZE}, func(kind int) bool {
		var limit unix.Rlimit
		return unix.Getrlimit(kind, &limit) == nil && limit.Cur != unix.RLIM_INFINITY
	})
}

// judge tells a test that found errors from one that could not run or finish.
func judge(err error) Verdict {
	exit, ok := errors.AsType[*run.ExitError](err)
	if !ok || exit.Signal != 0 {
		return Untested
	}
	switch exit.Status {
	case 25, // cuda_memtest: a bad option, no GPU, or no memory to test
		2, 3, 35, 46, 100, 101, // CUDA: no memory, no initialisation, old driver, busy, no device, wrong device
		124, 126, 127, 137, 143: // timeout(1) and the shell: not run, or killed
		return Untested
	}
	return Failed
}
