package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

// closing starts a command without the descriptors of the claim that it runs under, as Python does.
const closing = `closing() { (for fd in {40..60}; do eval "exec $fd>&-"; done; exec "$@") & }; export -f closing; `

func TestAnInnerQwrapKeepsItsGPUAfterTheOuterEnds(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 1, "")
	const await = "until [ -s started ]; do sleep 0.05; done"
	outer := w.start(closing + `qwrap bash -c 'closing qwrap $work until first; ` + await +
		`; closing qwrap $work 0.2 2>second; until [ -s second ]; do sleep 0.05; done'; echo outer ended; exec sleep 600`)
	w.says(outer, "outer ended")
	w.expect("qwrap --busy fail true", 75, "GPU 0: held by", "(/bin/bash")
	other := w.start("qwrap $work 0.2")
	w.says(other, "waiting")
	w.Signal("first")
	w.Await("all three", func() bool { return len(w.Finished()) == 3 })
	equal(t, "double use", w.Doubles(), "")

	// The middle one of three ends. Its sibling must wait for the innermost.
	w.expect(closing+`rm started; qwrap bash -c 'qwrap bash -c "closing qwrap $work until last; `+await+`"; qwrap --busy fail true; status=$?; exit $status'`, 75)
	w.Signal("last")
	w.Await("the innermost to end", func() bool { return len(w.Finished()) == 4 })
}

func TestAClaimAndADrainOutlastAChangeOfSlices(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	w := newWorkstation(t, 0, "")
	layout := func(generation string) {
		w.cards(2, func(c []gpu.Device) {
			if generation != "" {
				split(&c[0], generation, 2000, 2000)
			}
		})
	}
	states := func() (all string) {
		for _, g := range w.status().GPUs {
			all += string(g.State[0])
		}
		return all
	}
	for _, change := range [][2]string{{"", "a"}, {"a", "b"}, {"a", ""}} {
		slices := map[bool]int{true: 1, false: 2}[change[1] == ""]
		layout(change[0])
		holder := w.hold("--gpu 0")
		layout(change[1])
		equal(t, fmt.Sprint("under a claim, after ", change), states(), strings.Repeat("l", slices)+"f")
		w.release(holder)

		layout(change[0])
		w.expect("gpulease drain 0", 0)
		layout(change[1])
		equal(t, fmt.Sprint("under a drain, after ", change), states(), strings.Repeat("u", slices)+"f")
		w.expect("gpulease resume 0", 0)
		equal(t, "once resumed", states(), strings.Repeat("f", slices)+"f")
	}
	layout("a")
	w.expect("gpulease drain 0 && gpulease resume 0:1", 0)
	equal(t, "after one slice is resumed", states(), "uff")
}

func TestALedgerThatIsMissingIsNoEmptyHost(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 1})
	c.Started(c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end"))
	refused := func(line string) {
		t.Helper()
		out, err := c.On("node1").Sh(line)
		equal(t, line+" fails", err != nil, true)
		contains(t, out, "missing or out of sight")
	}
	refused(fmt.Sprintf("unshare --mount sh -c 'mount -t tmpfs run %s && mount -t tmpfs lib %s; exec qwrap true'",
		c.Path("state"), c.Path("data")))
	resume := c.FreezeSensor("node1")
	c.LoseState("node1")
	refused("qwrap true")
	refused("gpulease status")
	resume()
	c.Await("the ledger", func() bool { return len(c.Ledger("node1").Leases) == 1 })
	c.Signal("end")
	c.AssertClean()
}

func TestAHostThatCannotGrantOffersNothing(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 1})
	state := c.Path("state", "node1")
	tmpfs := "mount -t tmpfs -o size=64k,mode=755 state " + state + " && until [ -e " + state + "/ledger.json ]; do sleep 0.1; done && "
	for _, fault := range []struct{ settings, cause, cure, reason string }{
		{cause: tmpfs + "! cat /dev/zero >" + state + "/fill", cure: "umount -l " + state, reason: "state_dir cannot take a lease"},
		{cause: "mount --bind " + state + " " + state + " && until mount -o remount,bind,ro " + state + "; do sleep 0.1; done",
			cure: "umount -l " + state, reason: "read-only"},
		{settings: "[confine]\nenabled = true", cause: "mount -t tmpfs none /sys/fs/cgroup",
			cure: "umount /sys/fs/cgroup", reason: "jobs cannot be confined"},
		{settings: "[job]\nexclusive_mode = true", cause: ":", cure: ":", reason: "exclusive_mode needs NVML"},
	} {
		c.Root().MustSh(fault.cause)
		c.Configure(fault.settings)
		c.AwaitLoad("node1", "gpu=0")
		c.Await("doctor to find, on the host and in its report: "+fault.reason, func() bool {
			out, err := c.On("node1").Run("gpulease", "doctor")
			return err != nil && strings.Contains(out, "FAULT  hooks: they cannot give out a GPU") && strings.Count(out, fault.reason) > 1
		})
		c.Configure("")
		c.Root().MustSh(fault.cure)
		c.AwaitLoad("node1", "gpu=1")
	}
	c.Started(c.Alice().Qsub("-l", "gpu=1", c.Work()))
	c.AssertClean()
}

func TestAJobThatCanNeverFitIsHeld(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Bare: true})
	cards := cluster.GPUs("node1", 1)
	split(&cards[0], "a", 2000, 2000)
	c.SetGPUs("node1", cards)
	c.Setup()
	c.Root().Must("qconf", "-ds", "node1") // so its prolog can neither ask for other hosts nor change the job
	c.Root().Must("qconf", "-dh", "node1")
	job := c.Alice().Qsub("-clear", "-l", "gpu=2", c.Work())
	c.Await("the job to be held", func() bool { return strings.Contains(c.Alice().Must("qstat"), "ERq") })
	c.Reason(job, "none that fits")
	equal(t, "refusals", strings.Count(c.Alice().Log(job), "is not started"), 2)
}
