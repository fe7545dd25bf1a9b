package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// refused runs a set-up that must fail, and returns what it said.
func refused(c *cluster.Cell, args ...string) string {
	c.T.Helper()
	before := c.Root().MustSh(configuration)
	out, err := c.Root().Run("gpulease", append([]string{"setup", "sge", "--queue", "all.q", "--apply"}, args...)...)
	equal(c.T, "set-up refuses", err != nil, true)
	equal(c.T, "the configuration after a refusal", c.Root().MustSh(configuration), before)
	return out
}

func TestSetupRefusesAndLeavesNothing(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Bare: true, Settings: "[hosts.\"node*\".sge]\nslot_queues = [\"all.q\"]"})
	rival := c.Write("rival", "#!/bin/sh\necho CUDA_VISIBLE_DEVICES=$n >>$SGE_JOB_SPOOL_DIR/environment\n")
	c.Root().MustSh(`(qconf -sc; echo 'gpus gpus INT <= YES JOB 0 0') >c; qconf -Mc c; qconf -mattr exechost complex_values gpus=2 node1
		qconf -mattr pe start_proc_args ` + rival + ` smp`)
	c.Check(os.Chmod(c.Prefix, 0o700))
	contains(t, refused(c), "nothing is changed", `resource = "gpus"`, rival, "chmod o+rx "+c.Prefix+",")
	c.Check(os.Chmod(c.Prefix, 0o755))

	// This shows only when the sensor has counted the GPUs.
	c.Root().MustSh("qconf -dattr exechost complex_values gpus=2 node1; qconf -mattr pe start_proc_args /bin/true smp")
	contains(t, refused(c), "taken back", "16 slots and 2 GPUs")
	contains(t, c.Setup("--force"), "16 slots and 2 GPUs")
	out, err := c.Root().Run("gpulease", "doctor")
	equal(t, "doctor fails", err != nil, true)
	_, fix, _ := strings.Cut(out, "fix: qconf -mattr queue slots")
	fix, _, _ = strings.Cut(fix, "\n")
	c.Root().MustSh("qconf -mattr queue slots" + fix)
	c.Root().Must("gpulease", "doctor")
}

func TestAHostThatIsDownGetsNoHooks(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 1, Bare: true})
	c.Root().MustSh("echo '10.77.0.2 node2' >>/etc/hosts; qconf -aattr queue hostlist node2 all.q")
	before := c.Root().MustSh(configuration)
	contains(t, c.Setup(), "node2 is down")
	equal(t, "hooks on node2", strings.Contains(c.Root().Must("qconf", "-sq", "all.q@node2"), c.Prefix), false)
	contains(t, c.Setup(), "Nothing to change")
	expectCounts(t, c, map[string]int{"-l gpu=1": 1})
	c.Setup("--undo")
	equal(t, "the configuration after an undo", c.Root().MustSh(configuration), before)
}

func TestUndoMindsJobsAndLaterChanges(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 2})
	alice := c.Alice()
	running, parallel := alice.Qsub("-l", "gpu=1", c.Work(), "until", "end"), alice.Qsub("-pe", "mpi", "2", c.Work(), "until", "end")
	cpu, waiting := alice.Qsub(c.Work(), "until", "last"), alice.Qsub("-h", "-l", "gpu=1", c.Work())
	for _, job := range []string{running, parallel, cpu} {
		c.Started(job)
	}
	out := refused(c, "--undo")
	contains(t, out, "job "+running+": it holds GPUs", "job "+parallel+": it is parallel", "job "+waiting+": it waits for gpu")
	equal(t, "the CPU job is named", strings.Contains(out, "job "+cpu), false)
	alice.Must("qrls", waiting)
	c.Signal("end")
	c.AwaitEnd(running, parallel, waiting)

	c.Root().MustSh(`qconf -mattr exechost complex_values gpu=1 node2; qconf -mattr queue epilog /bin/true all.q
		qconf -sc | awk '$1 == "gpu_cc" { $8 = 5 } 1' >c; qconf -Mc c; qconf -mattr queue load_thresholds gpu_free=0 all.q`)
	contains(t, c.Setup("--undo"), "capacity of node2 stays", "gpu stays, since node2", "gpu_cc stays", "gpu_free stays, since all.q")
	after := c.Root().MustSh(configuration)
	contains(t, after, "gpu=1\n", "/bin/true\nshell_start_mode", "gpu_cc")
	for _, gone := range []string{"gpu=2", "gpu_total", "libexec"} {
		equal(t, gone+" is left", strings.Contains(after, gone), false)
	}
	c.Signal("last")
	c.AwaitEnd()
}

func TestAJobThatCannotStartIsHeld(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4})
	c.Root().MustSh("qconf -sconf global | sed 's/^qmaster_params.*/qmaster_params FORBID_APPERROR=true/' >global; qconf -Mconf global")
	alice, unexecutable := c.Alice(), c.Write("unexecutable", "true\n")
	c.Check(os.Chmod(unexecutable, 0o644))
	held := []string{
		alice.Qsub("-l", "gpu=1", c.Write("dos", "#!/bin/sh\r\necho hello\r\n")), alice.Qsub("-b", "y", "-shell", "n", "/missing"),
		alice.Qsub("-b", "y", "-shell", "n", unexecutable), alice.Qsub("-b", "y", "-S", unexecutable, "true"),
	}
	dependent := alice.Qsub("-hold_jid", held[0], c.Work())
	c.AwaitEnd(alice.Qsub("-b", "y", "/missing")) // here the shell starts, so the job has run
	c.Await("four jobs in error", func() bool { return strings.Count(alice.Must("qstat"), "Eqw") == len(held) })
	for _, job := range held {
		c.Reason(job, "cannot be executed")
	}
	contains(t, alice.Must("qstat", "-s", "h"), "hqw")
	alice.Must("qdel", dependent)
	alice.Must("qdel", held...)
	c.AssertClean()
	equal(t, "runs of the dependent job", len(c.Starts(dependent)), 0)
}

// copyExample puts an example's file where the cell's users can read it.
func copyExample(c *cluster.Cell, dir, name string) string {
	data, err := os.ReadFile(example(dir, name))
	c.Check(err)
	return c.Write(name, string(data))
}

func TestThePreemptionExample(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Bare: true})
	// A real job needs time to let go of its GPUs.
	c.Root().MustSh("qconf -dq all.q; qconf -sconf global | sed 's|^epilog.*|epilog /bin/sleep 2|' >global; qconf -Mconf global")
	copyExample(c, "preemption", "wait-for-low.sh")
	equal(t, "set-up has remarks", strings.Contains(c.Root().Must(copyExample(c, "preemption", "setup.sh"), "2", "node1"), "note:"), false)
	equal(t, "doctor warns of node1", strings.Contains(c.Root().Must("gpulease", "doctor"), "node1:"), false)

	alice, lowScript, urgentScript := c.Alice(), copyExample(c, "preemption", "low.sh"), copyExample(c, "preemption", "urgent.sh")
	low := alice.Qsub("-t", "1-2", lowScript, c.Work(), "until", "end")
	for round := 1; round <= 2; round++ {
		c.Await(fmt.Sprint("run ", round, " of both low-priority tasks"), func() bool { return len(c.Starts(low)) >= 2*round })
		urgent := alice.Qsub(urgentScript, c.Work(), "1")
		equal(t, "GPUs of the urgent job", count(c.Started(urgent).Visible), 1)
		c.AwaitEnd(urgent)
		equal(t, "the urgent job was sent back", strings.Contains(alice.Log(urgent), "not started"), false)
	}
	c.Signal("end")
	c.AssertClean()
	contains(t, strings.Join(c.Finished(), " "), low+".1", low+".2")
}

func TestTheLabsCommands(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Bare: true})
	// The lab has counted its GPUs before, per slot.
	c.Root().MustSh("(qconf -sc; echo 'gpu gpu INT <= YES YES 0 0') >c; qconf -Mc c; qconf -mattr exechost complex_values gpu=2 node1")
	page := c.Read(strings.TrimPrefix(copyExample(c, "grid-engine-lab", "README.md"), c.Dir))
	command := func(start string) string {
		_, rest, found := strings.Cut(page, start)
		if !found {
			t.Fatalf("the example has no command %q", start)
		}
		return start + rest[:strings.IndexAny(rest, "`\n")]
	}
	c.Root().MustSh(command("gpulease setup"))
	c.Write(c.Alice().Home()+"/job.sh", "#!/bin/sh\necho \"sees $CUDA_VISIBLE_DEVICES\"\n")
	for job, start := range []string{"qsub -l gpu=1", "qsub -l gpu=2"} {
		c.Alice().MustSh(command(start))
		c.AwaitEnd()
		contains(t, c.Alice().Log(fmt.Sprint(job+1)), []string{"sees 0\n", "sees 0,1\n"}[job])
	}
	contains(t, c.Alice().MustSh(command("qrsh")+" printenv CUDA_VISIBLE_DEVICES"), "0,1\n")
	c.AssertClean()
	contains(t, c.Alice().MustSh(command("gpulease status")), "node1")
	contains(t, c.Alice().MustSh(command("gpulease usage")), "alice")
}

func TestTheNameConventionsCommands(t *testing.T) {
	l := startLab(t, 2)
	l.Root().MustSh("(qconf -sc; echo 'gpu gpu INT <= YES YES 0 0') >c; qconf -Mc c; qconf -mattr exechost complex_values gpu=2 node1")
	const program = "#!/bin/sh\necho \"ran on [$CUDA_VISIBLE_DEVICES] as $(qstat -j $JOB_ID | sed -n 's/^job_name: *//p')\"\n"
	for _, name := range []string{"python", "md", "decode"} {
		l.Write(l.alice.Home()+"/"+name, program)
	}
	for _, name := range []string{"train.sh", "unchanged.sh", "checked.sh", "preprocess.sh", "by-hand.sh"} {
		l.alice.Must("cp", l.example(name), ".")
	}
	l.Write(l.alice.Home()+"/.sge_request", "-v SANITY_CHECK=/bin/true,PATH="+l.Path(l.alice.Home())+":/usr/local/bin:/usr/bin:/bin\n")
	want := []string{"[0] as G0-train", "[1] as G1-train", "[0,1] as G0+1-simulate", "[0] as G0-checked", "[] as preprocess"}
	job := 0
	for line := range strings.Lines(l.Read(strings.TrimPrefix(l.example("README.md"), l.Dir))) {
		if !strings.HasPrefix(line, "| `") {
			continue
		}
		l.alice.MustSh(strings.Split(line, "`")[1])
		job++
		if job <= len(want) {
			l.AwaitEnd()
			contains(t, l.alice.Log(fmt.Sprint(job)), "ran on "+want[job-1]+"\n")
		}
	}
	equal(t, "commands in the table", job, len(want)+1)
	l.Await("the last job to run", func() bool { return strings.Contains(l.alice.Must("qstat", "-s", "r"), "g0_jobname") })
}
