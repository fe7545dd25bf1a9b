package integration

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

// release is the commit whose programs may still run after an upgrade.
const release = "740a154"

var buildRelease = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(cluster.Checkout(), "build", "release-"+release)
	_, err := cluster.Exec("sh", "-ec", `[ ! -e "$1/done" ] || exit 0; mkdir -p "$1"; git -C "$0" archive "$2" | tar -x -C "$1"
		make -s -C "$1" build CC=none SCRIPTS=; cd "$1"; find . -name '*.go' -delete; touch done`, cluster.Checkout(), dir, release)
	return dir, err
})

func hasHistory() bool {
	_, err := cluster.Exec("git", "-C", cluster.Checkout(), "cat-file", "-e", release)
	return err == nil
}

// installRelease puts that release's programs in place of today's.
func installRelease(in *cluster.Installation) {
	in.T.Helper()
	if !hasHistory() {
		in.T.Skip("this checkout has no history")
	}
	dir, err := buildRelease()
	in.Check(err)
	_, err = cluster.Exec("make", "-s", "-C", dir, "-o", "build", "install", "PREFIX="+in.Prefix)
	in.Check(err)
}

func TestAnUpgradeUnderJobsAndTheOldSensor(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 5, Bare: true})
	installRelease(c.Installation)
	c.Setup()
	c.On("node1").Must("gpulease", "drain", "4", "--reason", "fan")
	c.AwaitEnd(c.Alice().Qsub("-l", "gpu=1", c.Work()))
	held := c.Alice().Qsub("-l", "gpu=2", c.Work(), "until", "end")
	c.Started(held)

	// The execd restarts a sensor whose file has a new time. With the old time, the old sensor stays.
	sensor, kept := c.SensorPID("node1"), c.Path("kept")
	c.Root().MustSh(fmt.Sprintf("touch -r %s %s; kill -STOP $(cat %s)", c.Libexec("loadsensor"), kept, c.Spool("node1", "execd.pid")))
	c.Reinstall()
	c.Root().MustSh(fmt.Sprintf("touch -r %s %s; kill -CONT $(cat %s)", kept, c.Libexec("loadsensor"), c.Spool("node1", "execd.pid")))

	others := func() {
		t.Helper()
		c.AwaitEnd(c.Alice().Qsub("-t", "1-6", "-l", "gpu=1", c.Work(), "0.3"))
		status := c.Status("node1")
		equal(t, "the old job's GPU", status.GPUs[1].Job, held+".1")
		contains(t, status.GPUs[4].Reason, "drained: fan")
	}
	others()
	equal(t, "the sensor", c.SensorPID("node1"), sensor)
	c.Root().Must("touch", c.Libexec("loadsensor"))
	c.Await("the new sensor", func() bool { now := c.SensorPID("node1"); return now != "" && now != sensor })
	others()
	c.Signal("end")
	c.AssertClean()
	equal(t, "jobs that ran", len(c.Finished()), 14)
	for _, job := range c.Finished() {
		if !strings.Contains(c.Read("data/usage-node1.jsonl"), `"job":"`+job+`"`) {
			t.Errorf("job %s has no usage record", job)
		}
	}
	equal(t, "a job had the drained GPU", slices.ContainsFunc(c.Starts(""), func(s cluster.Start) bool { return s.GPUs == "4" }), false)
}

func TestAnUpgradeUnderQwrapHoldersAndWaiters(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 2, "")
	installRelease(w.Installation)
	holder := w.hold("-n 2")
	guest := w.hold("--share --gpu 1")
	line := []*started{w.queue("-n 2", 1), w.queue("--gpu 0", 2)}
	w.Reinstall()
	line = append(line, w.queue("--gpu 0", 3))
	installRelease(w.Installation) // as on a host that is upgraded a moment later
	line = append(line, w.queue("--gpu 0", 4))
	w.Reinstall()

	w.release(holder)
	report := w.status()
	equal(t, "the guest's GPU", report.GPUs[1].State, gpu.Leased)
	equal(t, "waiters", len(report.Waiters), 4)
	w.release(guest)
	for i, s := range line {
		w.says(s, "holds 0")
		for _, later := range line[i+1:] {
			equal(t, "a later waiter has run", strings.Contains(later.output(), "holds 0"), false)
		}
		w.release(s)
	}
	w.expect("qwrap -n 2 --busy fail true", 0)
}
