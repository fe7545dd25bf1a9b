package wrap

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/sys/proc"
	"github.com/gpulease/gpulease/internal/sys/text"
)

// cancelGrace is how long a command has to end after it is asked to.
const cancelGrace = 10 * time.Second

// detachedDirs lists the directories of the user's detached commands, by id.
func (w Wrapper) detachedDirs() map[int]string {
	dirs := map[int]string{}
	for _, parent := range w.UserDirs(w.Environ) {
		entries, _ := os.ReadDir(parent)
		for _, entry := range entries {
			if id, err := strconv.Atoi(entry.Name()); err == nil {
				dirs[id] = cmp.Or(dirs[id], filepath.Join(parent, entry.Name()))
			}
		}
	}
	return dirs
}

func (w Wrapper) findDetached(id int) (*detached, error) {
	dir, found := w.detachedDirs()[id]
	d, err := readDetached(dir)
	if !found || err != nil {
		return nil, exit(StatusUsage, "you have no detached command %d on this host; qwrap --list shows them", id)
	}
	return d, nil
}

// isAlive takes a second qwrap that has not said who it is yet for one that is starting.
func (d *detached) isAlive() bool {
	if d.Process.PID == 0 {
		return d.Ended.IsZero() && time.Since(d.Queued).Abs() < time.Minute
	}
	return d.Ended.IsZero() && d.Boot == proc.BootID() && d.Process.Alive()
}

// refresh reads the state again after seeing whether the process lives, since that stores its status and then ends.
func (d *detached) refresh() (alive bool) {
	alive = d.isAlive()
	if now, err := readDetached(d.dir); err == nil {
		*d = *now
	}
	return alive && d.Ended.IsZero()
}

func (d *detached) state() string {
	switch alive := d.refresh(); {
	case alive && d.Started.IsZero():
		return "waiting"
	case alive:
		return "running"
	case d.Cancelled:
		return "cancelled"
	case d.Ended.IsZero():
		return "killed"
	}
	return "ended"
}

// List prints the user's detached commands: those with the ids, or else all.
func (w Wrapper) List(ids ...int) error {
	dirs := w.detachedDirs()
	for _, id := range ids {
		if _, err := w.findDetached(id); err != nil {
			return err
		}
	}
	if len(ids) == 0 {
		ids = slices.Sorted(maps.Keys(dirs))
	}
	table := tabwriter.NewWriter(w.Out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ID\tSTATE\tSTATUS\tGPU\tTIME\tLOG\tCOMMAND")
	for _, id := range ids {
		d, err := readDetached(dirs[id])
		if err != nil {
			continue
		}
		state, status, took := d.state(), "-", "-"
		if !d.Ended.IsZero() {
			status = strconv.Itoa(d.Status)
		}
		if state != "killed" {
			took = text.Age(cmp.Or(d.Ended, time.Now()).Sub(cmp.Or(d.Started, d.Queued)))
		}
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\t%s\t%s\n", id, state, status, cmp.Or(d.GPUs.String(), "-"), took, text.Plain(d.log()),
			text.Plain(strings.TrimSuffix(text.Cut(d.Command, 200)+"  # "+d.Note, "  # ")))
	}
	return table.Flush()
}

// Wait ends as a detached command has. With follow, it copies the log meanwhile.
func (w Wrapper) Wait(id int, follow bool) error {
	d, err := w.findDetached(id)
	if err != nil {
		return err
	}
	log, err := os.Open(d.log())
	if err != nil && follow {
		return &Exit{StatusUsage, err}
	}
	for alive := true; alive; {
		alive = d.refresh()
		if follow {
			if _, err := io.Copy(w.Out, log); err != nil {
				return err
			}
		}
		if alive {
			time.Sleep(100 * time.Millisecond)
		}
	}
	if d.Ended.IsZero() {
		return exit(128+int(syscall.SIGKILL), "command %d was killed, or the host has restarted, before its status was stored", id)
	}
	return &Exit{Status: d.Status}
}

// Cancel ends detached commands, whether they wait or run. The last goes first, so that none starts in place of another.
func (w Wrapper) Cancel(ids []int) error {
	for _, id := range slices.Backward(slices.Sorted(slices.Values(ids))) {
		d, err := w.findDetached(id)
		if err != nil {
			return err
		}
		if !d.refresh() {
			w.note("command %d has ended already", id)
			continue
		}
		if !w.endDetached(d) {
			return exit(1, "command %d does not end, although it was killed; it may hang in the GPU's driver", id)
		}
		if d.Ended.IsZero() {
			d.Ended, d.Status = time.Now(), 128+int(syscall.SIGTERM)
		}
		d.Cancelled = true
		if err := d.save(); err != nil {
			return err
		}
		w.note("command %d is cancelled", id)
	}
	return nil
}

func (w Wrapper) endDetached(d *detached) bool {
	for deadline := time.Now().Add(2 * cancelGrace); d.refresh() && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if d.Claim == "" && d.Process.PID > 0 {
			_, _ = d.Process.Signal(syscall.SIGTERM), d.Process.Signal(syscall.SIGCONT)
		} else if d.Claim != "" {
			gates, _ := w.Gates.List()
			claim.End(d.Claim, gates[claim.Claim{Ticket: d.Claim}.Gate()], os.Geteuid(), cancelGrace)
		}
	}
	return !d.refresh()
}
