package hook

import (
	"golang.org/x/sys/unix"

	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
)

// newCheck prepares the site's health check for a job.
func (h Hook) newCheck(owner ledger.Owner) *node.Check {
	return &node.Check{
		Node: h.Node, Health: h.Config.Health, Noun: "job", Subject: "job " + owner.Job,
		MemoryLimit: memoryLimit(), MayQuarantine: true, SkipBroken: true, Tell: h.tell,
	}
}

// memoryLimit is the job's limit that could not be lifted, as happens to root in a container, or 0.
func memoryLimit() uint64 {
	least := uint64(unix.RLIM_INFINITY)
	for _, kind := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		var limit unix.Rlimit
		if unix.Getrlimit(kind, &limit) == nil {
			least = min(least, limit.Cur)
		}
	}
	if least == unix.RLIM_INFINITY {
		return 0
	}
	return least
}

// byIdentity names a lease's devices for a check, which runs outside the job's confinement.
func byIdentity(l ledger.Lease) ledger.Assignment {
	a := l.Assignment
	a.Visible, a.Alias = a.Runtime, ""
	return a
}
