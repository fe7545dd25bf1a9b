package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/hook"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/node"
	"github.com/gpulease/gpulease/internal/probe"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/syslog"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// releaseGrace is how long a command has to end after it is asked to.
const releaseGrace = 10 * time.Second

type releaseCmd struct {
	Job   string `arg:"" name:"pid-or-job" help:"The process or the job, as status shows it. A job number stands for all of its tasks."`
	Force bool   `help:"Kill a command at once. Drop a job's lease even if it still runs; another job may then get its GPUs."`
}

func (c *releaseCmd) Run(a *app) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	gates, stored, _ := n.Holdings()
	if slices.ContainsFunc(stored.Leases, func(l ledger.Lease) bool { return l.Is(c.Job) }) {
		return c.dropLeases(a, n)
	}
	pid, _ := strconv.Atoi(strings.TrimLeft(strings.TrimPrefix(c.Job, "pid"), " -"))
	if found, err := c.endClaims(a, n, gates, pid); found || err != nil {
		return err
	}
	if found, err := c.endWaiter(a, n, gates, pid); found || err != nil {
		return err
	}
	if l := stored.Above(pid, time.Now()); l != nil {
		return fmt.Errorf("process %d belongs to job %s; delete that with qdel", pid, l.Job)
	}
	view, _ := n.Look(a.ctx, probe.Occupancy)
	for _, u := range view {
		if slices.ContainsFunc(u.Processes, func(p gpu.Process) bool { return p.PID == pid }) {
			return fmt.Errorf("process %d uses GPU %s without qwrap, so there is no claim to end; end it with: kill %[1]d", pid, u.Label())
		}
		if r := u.Reservation; r != nil && strings.EqualFold(r.ID, c.Job) {
			return fmt.Errorf("%s is a reservation; end it with: gpulease reserve --cancel %[1]s", r.ID)
		}
	}
	fmt.Fprintf(a.stdout, "job or process %s holds nothing on %s\n", text.Plain(c.Job), n.Store.Host)
	return nil
}

func (c *releaseCmd) dropLeases(a *app, n *node.Node) error {
	revoked, err := hook.Hook{Node: n}.Revoke(a.ctx, c.Job, c.Force)
	for _, l := range revoked {
		fmt.Fprintf(a.stdout, "job %s is released; it had GPU %s\n", l.Job, cmp.Or(l.Assignment.Labels.String(), "none"))
	}
	return needsRoot(err)
}

func mayEnd(uid int) error {
	if os.Geteuid() != 0 && os.Geteuid() != uid {
		return fmt.Errorf("that command belongs to %s; ask them or root to end it", proc.UserName(uid))
	}
	return nil
}

// endClaims ends the claims of the job, or else the innermost one that the process runs under.
func (c *releaseCmd) endClaims(a *app, n *node.Node, gates claim.List, pid int) (found bool, err error) {
	who, grace := status.NewClaimants(n.Gates, gates), releaseGrace
	if c.Force {
		grace = 0
	}
	claims := gates.Claims()
	slices.SortFunc(claims, func(a, b claim.Claim) int { return cmp.Compare(b.Ticket, a.Ticket) })
	for _, own := range claims {
		holder, inode := who.Of(own.Gate()), gates[own.Gate()]
		ofJob := own.Job != "" && ledger.Owner{Job: own.Job}.Is(c.Job)
		ofProcess := pid > 0 && (holder.PID == pid ||
			slices.ContainsFunc(claim.Processes(own.Ticket, inode, holder.UID), func(p proc.Process) bool { return p.PID == pid }))
		if holder.User == "" || !ofJob && !ofProcess {
			continue
		}
		if err := mayEnd(holder.UID); err != nil {
			return true, err
		}
		if !claim.End(own.Ticket, inode, holder.UID, grace) {
			return true, fmt.Errorf("process %d or one below it does not end, although it was killed; it may hang in the GPU's driver", holder.PID)
		}
		syslog.Info(fmt.Sprintf("uid %d has ended the claim of process %d of %s", os.Getuid(), holder.PID, holder.User))
		fmt.Fprintf(a.stdout, "process %d of %s (%s) is ended, and its claim is released\n", holder.PID, holder.User, text.Plain(holder.JobName))
		found = true
		if ofProcess {
			break
		}
	}
	return found, nil
}

func (c *releaseCmd) endWaiter(a *app, n *node.Node, gates claim.List, pid int) (found bool, err error) {
	for _, w := range gates.Waiters() {
		peer, err := n.Gates.Peer(w.Gate())
		if err != nil || peer.PID != pid || pid == 0 {
			continue
		}
		p, err := proc.Stat(pid)
		if err := cmp.Or(mayEnd(peer.UID), err); err != nil {
			return true, err
		}
		fmt.Fprintf(a.stdout, "process %d is ended, and no longer waits for a GPU\n", pid)
		return true, p.Signal(syscall.SIGKILL)
	}
	return false, nil
}
