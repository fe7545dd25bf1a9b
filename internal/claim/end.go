package claim

import (
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/sys/proc"
)

// Variable holds TICKET/JOB of the qwrap that a process runs under.
const Variable = "GPULEASE_QWRAP"

// First arguments by which qwrap starts itself.
const (
	KeeperFlag = "--keeper"
	// DetachedFlag is followed by the directory of a detached command, and the user's own arguments.
	DetachedFlag = "--detached"
)

// Processes lists those that run under a claim of a user, keepers included: those that have inherited
// its gate or its variable, and all below them. inode is that of the claim's gate.
func Processes(ticket Ticket, inode string, uid int) []proc.Process {
	all := proc.All()
	roots := slices.DeleteFunc(slices.Clone(all), func(p proc.Process) bool {
		if proc.HasSocket(p.PID, inode) {
			return false
		}
		owner, _, err := proc.Credentials(p.PID)
		return err != nil || owner != uid || !strings.HasPrefix(proc.Getenv(proc.Environ(p.PID), Variable), string(ticket)+"/")
	})
	return slices.DeleteFunc(proc.WithDescendants(roots, all), func(p proc.Process) bool { return p.PID == os.Getpid() })
}

// End asks the processes of a claim to end, kills those that are left after a grace, and reports whether all have gone.
// Keepers are left to end by themselves, so that they record the usage.
func End(ticket Ticket, inode string, uid int, grace time.Duration) bool {
	const killTime = 5 * time.Second
	asked := map[proc.ID]bool{}
	for began, pause := time.Now(), 10*time.Millisecond; time.Since(began) < grace+killTime; pause = min(2*pause, 250*time.Millisecond) {
		left := false
		for _, p := range Processes(ticket, inode, uid) {
			switch args := proc.Arguments(p.PID); {
			case len(args) > 1 && args[1] == KeeperFlag:
				_ = p.Signal(syscall.SIGCONT)
				continue
			case time.Since(began) >= grace:
				_ = p.Signal(syscall.SIGKILL)
			case !asked[p.ID]:
				_, _ = p.Signal(syscall.SIGTERM), p.Signal(syscall.SIGCONT)
			}
			asked[p.ID], left = true, true
		}
		if !left {
			return true
		}
		time.Sleep(pause)
	}
	return false
}
