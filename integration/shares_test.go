package integration

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

func computing(pid string, mib int64) gpu.Process {
	number, _ := strconv.Atoi(pid)
	return gpu.Process{PID: number, Type: gpu.Compute, Name: "train", MemoryMiB: &mib}
}

func TestSharesThatStartAtOnceFillACardAndNoMore(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	w := newWorkstation(t, 2, "[gpus]\nshared = [1]")
	var all []*started
	for i := range uint32(14) {
		all = append(all, w.startAs(61200+i, "exec qwrap --busy fail --memory 1G $work until end"))
	}
	w.Await("each to start or give up", func() bool {
		return len(slices.DeleteFunc(slices.Clone(all), (*started).over)) == len(w.Starts(""))
	})
	equal(t, "shares that run", len(w.Starts("")), 8)
	for _, g := range w.status().GPUs {
		equal(t, "holders of GPU "+g.Label, fmt.Sprintf("%s %d %d", g.State, len(g.Holders), *g.Holders[3].MemoryMiB), "leased 4 1024")
	}
	w.expect("qwrap --busy fail --share true", 75, "GPU 0: 4G in 4 shares", "GPU 1: set aside for shares")
	w.expect("qwrap --memory 5G true", 75, "need a share of 5G", "none that fits")
	w.expect("qwrap --memory 1G -n 2 true", 2, "leave out -n")
	w.Signal("end")
	w.Await("the shares to end", func() bool { return len(w.Finished()) == 8 })
	equal(t, "overbooking", w.Doubles(), "")
	w.prints("qwrap -q --memory 2G sh -c 'echo $GPULEASE_GPUS $GPULEASE_SHARE_FRACTION $TF_FORCE_GPU_ALLOW_GROWTH'", "1 0.500 true")
	// Inside a share, qwraps divide that share.
	w.prints("qwrap -q --memory 2G qwrap --memory 1G printenv GPULEASE_SHARE_MIB", "1024")
	w.expect("qwrap --memory 2G qwrap --busy fail --memory 3G true", 75)
	w.expect("qwrap --memory 2G qwrap gpulease status", 0, "2G in 1 share, with room for 2G")
}

func TestSharesDoNotStarveAWholeGPU(t *testing.T) {
	t.Parallel()
	w := newWorkstation(t, 1, "")
	first := w.hold("--memory 1G")
	whole := w.start("exec qwrap $work until end")
	w.says(whole, "waiting")
	later := w.start("exec qwrap --memory 1G $work")
	w.says(later, "kept for number 1")
	w.release(first)
	w.Started(fmt.Sprint("pid", whole.Process.Pid))
	w.expect("qwrap --busy fail --memory 1G true", 75, "held by")
	w.Signal("end")
	w.Await("both", func() bool { return len(w.Finished()) == 2 })
	equal(t, "double use", w.Doubles(), "")
}

func TestACommandOverItsShareIsNamed(t *testing.T) {
	t.Parallel()
	const settings = "interval = \"200ms\"\n"
	w := newWorkstation(t, 1, settings)
	greedy, modest := w.hold("--memory 1G"), w.hold("--memory 1G")
	pid := strconv.Itoa(greedy.Process.Pid)
	w.cards(1, func(c []gpu.Device) {
		c[0].Processes, c[0].MemoryUsedMiB = []gpu.Process{computing(pid, 2500),
			computing(strconv.Itoa(modest.Process.Pid), 10)}, new(int64(2510))
	})
	named := "process " + pid + " (train), under qwrap, uses 2500 MiB, over its share of 1G"
	w.says(greedy, named+"; that can make its neighbours fail")
	w.says(modest, named+"; if your program runs out")
	w.expect("gpulease status", 0, named, "[2.4/1G]", "[0.0/1G]", "room for 572M")
	w.expect("qwrap --busy fail --memory 1G true", 75, named)
	equal(t, "ended without the setting", greedy.over(), false)
	w.Configure(settings + "[job]\nkill_over_share = true")
	w.finish(greedy)
	equal(t, "the neighbour ended", modest.over(), false)
	equal(t, "times that it was told", strings.Count(modest.output(), named), 1)
}
