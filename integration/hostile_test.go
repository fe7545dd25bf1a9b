package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

func TestLimitsAndVariablesDisturbNobody(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	victim := c.Root().As("bob").Qsub("-l", "gpu=1", c.Work(), "until", "end")
	equal(t, "the first job's GPU", c.Started(victim).Visible, "0")

	alice, spool := c.Alice(), c.Spool("node1", "active_jobs", victim+".1")
	// The shepherd reads variables in pieces of 9,999 bytes, so the tail of a longer one becomes its own.
	overlong := func(tail string) string { return "X=" + strings.Repeat("x", 9997) + tail }
	cases := []struct {
		gpus    int
		options []string
	}{
		{0, []string{"-l", "h_vmem=100M"}},
		{1, []string{"-l", "gpu=1,h_vmem=100M"}},
		{1, []string{"-l", "gpu=1,h_vmem=500M"}},
		{1, []string{"-l", "gpu=1,s_vmem=100M"}},
		{1, []string{"-l", "gpu=1,h_data=50M"}},
		{1, []string{"-l", "gpu=1,h_stack=1M,h_cpu=2,h_fsize=1M"}},
		{1, []string{"-l", "gpu=1,h_stack=8G"}},
		{1, []string{"-l", "gpu=1", "-v", "GOMEMLIMIT=4GB,GODEBUG=inittrace=1,GOMAXPROCS=x,SHELLOPTS=noexec,SGE_HGR_gpu=0"}},
		{0, []string{"-v", overlong("JOB_ID=" + victim)}},
		{1, []string{"-l", "gpu=1", "-v", overlong("GPULEASE_UUIDS=GPU-node1-0")}},
		{0, []string{"-v", "SGE_JOB_SPOOL_DIR=" + spool + ",GPULEASE_LEASE=" + c.Ledger("node1").Leases[0].Key()}},
	}
	var jobs []string
	for _, test := range cases {
		script := c.Write("job.sh", "#!/bin/sh\necho \"sees [$CUDA_VISIBLE_DEVICES] [$GPULEASE_UUIDS]\"\n")
		jobs = append(jobs, alice.Qsub(append(test.options, script)...))
	}
	carried := strings.TrimSpace(alice.MustSh("CUDA_VISIBLE_DEVICES=0,1,2,3 qsub -terse -V " + c.Work()))
	forged := alice.Qsub("-l", "gpu=1", "-N", "a;$(touch,x)", c.Work(), "0", "a\njob_id="+victim+"\nhost_slots=4")
	c.AwaitEnd(append(jobs, carried, forged)...)

	for i, test := range cases {
		_, seen, found := strings.Cut(alice.Log(jobs[i]), "sees [")
		visible, _, _ := strings.Cut(seen, "]")
		if !found || count(visible) != test.gpus || visible == "0" || strings.Contains(seen[:strings.Index(seen, "\n")], "node1-0") {
			t.Errorf("qsub %.80s: want %d GPUs of its own, got: %s", strings.Join(test.options, " "), test.gpus, alice.Log(jobs[i]))
		}
	}
	equal(t, "GPUs of a CPU job sent with -V", c.Started(carried).Visible, "")
	equal(t, "the GPUs of a job with forged lines", count(c.Started(forged).Visible), 1)
	g := c.Status("node1").GPUs[0]
	equal(t, "the first job's lease", g.State == gpu.Leased && g.Job == victim+".1" && !g.Ended, true)

	// Below what even a 32-bit hook needs, the job alone may suffer.
	tiny := alice.Qsub("-l", "h_vmem=10M", "-b", "y", "true")
	c.Await("the smallest job to run or be refused", func() bool {
		out, err := c.Root().Run("qstat", "-j", tiny)
		return err != nil || strings.Contains(out, "raise h_vmem")
	})
	_, _ = alice.Run("qdel", tiny)
	c.Signal("end")
	c.AssertClean()
}

// A real job with -pty y and a bad -o would not do: its shepherd may kill the prolog before that starts.
func TestHooksWriteNothingToALogThatTheShepherdCouldNotOpen(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	shepherd, _ := standIn(c, 2)
	hooks := func() string {
		return c.On("node1").Must(shepherd, "-ec",
			fmt.Sprintf("cd %s; %[2]s prolog; %[2]s epilog; true", c.Path("execd/active_jobs/2.1"), c.Libexec("launch")))
	}
	c.Write("execd/active_jobs/2.1/trace", "01/02/2026 03:04:05 [61002:278]: Cannot open /no/x due to No such file or directory\n")
	equal(t, "the hooks' output", hooks(), "")
	contains(t, c.Read("execd/active_jobs/2.1/environment"), "CUDA_VISIBLE_DEVICES=1\n")

	c.Write("execd/active_jobs/2.1/trace", "01/02/2026 03:04:05 [61001:278]: parent: prolog-pid: 279\n")
	contains(t, hooks(), "job 2.1 on node1 has GPU 1", "mean utilisation")
	c.Signal("end")
	c.AssertClean()
}

func TestABrokenConfigurationStopsOnlyGPUJobs(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	running := c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end")
	c.Started(running)
	resume := c.FreezeSensor("node1") // or it would keep the next job from reaching the prolog
	c.Configure("timeuot = \"5s\"")
	waiting := c.Alice().Qsub("-l", "gpu=1", c.Work())
	contains(t, c.Reason(waiting, "gpulease.toml:6"), "probe.timeuot")
	resume()

	c.AwaitLoad("node1", "gpu=0")
	equal(t, "a CPU job's GPUs", c.Started(c.Alice().Qsub(c.Work())).Visible, "")
	c.Signal("end")
	c.Await("the release", func() bool { return len(c.Ledger("node1").Leases) == 0 })
	out, err := c.On("node1").Run("gpulease", "doctor")
	equal(t, "doctor fails", err != nil, true)
	contains(t, out, "gpulease.toml:6")
	equal(t, "starts under a broken configuration", len(c.Starts(waiting)), 0)

	c.Configure("")
	equal(t, "the waiting job's GPUs", count(c.Started(waiting).Visible), 1)
	c.AssertClean()
}
