package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
)

// configuration prints all that set-up may touch.
const configuration = `export SGE_SINGLE_LINE=1; qconf -sc; qconf -sq all.q; qconf -sconf global | sort
	for host in $(qconf -sel); do qconf -se $host | grep ^complex_values; qconf -sconf $host 2>&1 | sort; done; ls $SGE_ROOT/default/common/gpulease* 2>&1 || true`

func TestSetupChainsRepeatsAndUndoes(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{Hosts: 3, GPUs: 2, Bare: true})
	c.SetGPUs("node2", cluster.GPUs("node2", 3))
	c.SetGPUs("node3", cluster.GPUs("node3", 0))
	hook := c.Write("site-hook", "#!/bin/sh\necho \"site $1 as $(id -un) for $2 $JOB_ID [$MINE] [$LD_LIBRARY_PATH]\"\n[ \"$1\" = epilog ] || exit ${VERDICT:-0}\n")
	starter := c.Write("site-starter", "#!/bin/sh\necho \"site starter sees [$CUDA_VISIBLE_DEVICES] $SGE_STARTER_SHELL_START_MODE\"\nexec \"$@\"\n")
	sensor := c.Write("site-sensor", "#!/bin/sh\nwhile read -r line && [ \"$line\" != quit ]; do printf 'begin\\n%s:site:5\\nend\\n' $HOST; done\n")
	root, alice := c.Root(), c.Alice()
	root.MustSh(fmt.Sprintf(`qconf -sconf global | sed 's|^load_sensor.*|load_sensor %[3]s|; s|^epilog.*|epilog %[1]s epilog $job_id|' >global; qconf -Mconf global
		(qconf -sconf node2; echo 'mailer /bin/false') >node2; qconf -Mconf node2
		qconf -mattr queue prolog '%[1]s prolog $job_id' all.q; qconf -mattr queue prolog 'sgeadmin@%[1]s special $job_id' all.q@node2
		qconf -mattr queue starter_method %[2]s all.q@node1; qconf -mattr exechost complex_values h_vmem=8G node1`, hook, starter, sensor))
	before := root.MustSh(configuration)

	contains(t, root.Must("gpulease", "setup", "sge", "--queue", "all.q"), "qconf -mattr queue prolog", "Nothing was changed")
	equal(t, "the configuration after a plan", root.MustSh(configuration), before)
	out, _ := root.Run("gpulease", "setup", "sge", "--queue", "al.q")
	contains(t, out, "no cluster queue", "all.q")
	out, _ = alice.Run("gpulease", "setup", "sge", "--queue", "all.q", "--apply")
	contains(t, out, "must be manager")

	contains(t, c.Setup(), "5 GPUs can be had")
	after := root.MustSh(configuration)
	contains(t, after, "h_vmem=8G", "gpu=2", "gpu=3", "gpu=0", "/bin/false")
	contains(t, c.Setup(), "Nothing to change")
	equal(t, "the configuration after a repeat", root.MustSh(configuration), after)
	c.AwaitLoad("node1", "site=5")

	one := alice.Qsub("-q", "all.q@node1", "-l", "gpu=1", "-v", "MINE=a b,LD_LIBRARY_PATH=/x", c.Work())
	two := alice.Qsub("-q", "all.q@node2", "-l", "gpu=1", "-v", "MINE=c,LD_LIBRARY_PATH=/x", c.Work())
	c.AssertClean()
	contains(t, alice.Log(one), fmt.Sprintf("site prolog as alice for %s %[1]s [a b] [/x]", one), "site starter sees [0] unix_behavior", "site epilog as alice")
	contains(t, alice.Log(two), fmt.Sprintf("site special as sgeadmin for %s %[1]s [c] []", two), "site epilog as alice", "has GPU 0")
	equal(t, "the other host's starter ran", strings.Contains(alice.Log(two), "site starter"), false)
	refused := alice.Qsub("-v", "VERDICT=100", c.Work())
	c.Await("the site's verdict", func() bool { return strings.Contains(alice.Must("qstat"), "Eqw") })
	alice.Must("qdel", refused)

	c.Setup("--undo")
	equal(t, "the configuration after an undo", root.MustSh(configuration), before)
	contains(t, c.Setup("--undo"), "Nothing to change")
	c.Await("the sensors to stop", func() bool { _, err := root.Run("pgrep", "-x", "loadsensor"); return err != nil })
}

func TestSwitchingFromLockDirectoriesUnderRunningJobs(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 2, Bare: true})
	lock := c.Path("out/lock-gpu0")
	prolog := c.Write("old-prolog", "#!/bin/sh\nmkdir "+lock+" && echo GPULEASE_UUIDS=GPU-node1-0 >>$SGE_JOB_SPOOL_DIR/environment\n")
	epilog := c.Write("old-epilog", "#!/bin/sh\nrmdir "+lock+"\n")
	c.Root().MustSh(fmt.Sprintf(`qconf -sc >c; echo 'gpu gpu INT <= YES YES 0 0' >>c; qconf -Mc c; qconf -mattr exechost complex_values gpu=2 node1
		qconf -mattr queue prolog root@%s all.q; qconf -mattr queue epilog root@%s all.q`, prolog, epilog))
	before := c.Root().MustSh(configuration)
	c.Started(c.Alice().Qsub("-l", "gpu=1", c.Work(), "until", "end"))

	out, _ := c.Root().Run("gpulease", "setup", "sge", "--queue", "all.q", "--apply")
	contains(t, out, "assigns GPUs too", "--replace")
	c.Configure(fmt.Sprintf("[gpus]\nlegacy_locks = %q", c.Path("out/lock-gpu{index}")))
	c.Setup("--replace")
	job := c.Alice().Qsub("-t", "1-3", "-l", "gpu=1", c.Work())
	c.AwaitEnd(job)
	for _, start := range c.Starts(job) {
		equal(t, "the GPU beside an old job", start.Visible, "1")
	}
	contains(t, c.AwaitState("node1", 0, gpu.Busy).Reason, lock)
	c.Signal("end")
	c.AwaitState("node1", 0, gpu.Free)
	c.AssertClean()
	c.Setup("--undo")
	equal(t, "the configuration after an undo", c.Root().MustSh(configuration), before)
}

func TestDoctorAndTheClusterView(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 2})
	root := c.Root()
	c.Check(os.Remove(c.Path("gpus/master.json")))
	contains(t, root.Must("gpulease", "doctor"), "this host has no GPU", "on 2 hosts the sensor reports", "booked per job")
	contains(t, c.On("node1").Must("gpulease", "doctor"), "2 GPUs")

	running := c.Alice().Qsub("-q", "all.q@node1", "-l", "gpu=1", c.Work(), "until", "end")
	waiting := c.Alice().Qsub("-N", "large", "-l", "gpu=2", "-h", c.Work())
	cpu := c.Alice().Qsub("-h", c.Work())
	c.On("node2").Must("gpulease", "drain", "1", "--reason", "fan, <noisy> & 100% hot/loud")
	var view status.Cluster
	c.Await("the view", func() bool {
		c.Check(json.Unmarshal([]byte(c.Alice().Must("gpulease", "status", "--cluster", "--json")), &view))
		return view.Hosts[0].GPUs[0].Job == running+".1" && view.Hosts[1].GPUs[1].State == gpu.Unavailable
	})
	equal(t, "waiting jobs", fmt.Sprint(len(view.Waiting), " ", view.Waiting[0].Job, " ", view.Waiting[0].Count), "1 "+waiting+" 2")
	contains(t, c.Alice().Must("gpulease", "status", "--cluster"), "2 hosts: 2 GPUs free, 1 leased, 0 busy, 1 unavailable", "fan, <noisy> & 100% hot/loud", "large")
	c.Alice().Must("qdel", running, waiting, cpu)
	c.AssertClean()

	c.Check(os.Chmod(c.Libexec("prolog"), 0o777))
	c.Check(os.Chmod(c.Share("profile.sh"), 0o666))
	root.MustSh(`SGE_SINGLE_LINE=1 qconf -sq all.q | sed 's/^qname.*/qname other.q/; s/^prolog.*/prolog NONE/' >q; qconf -Aq q
		qconf -mattr exechost complex_values gpu=8 node1; qconf -ds node2; qconf -mattr queue epilog NONE all.q@node1
		qconf -mattr queue prolog 'sgeadmin@` + c.Libexec("launch") + ` prolog' all.q@node2
		echo 'load_sensor none' >node2; qconf -Mconf node2`)
	out, err := root.Run("gpulease", "doctor")
	equal(t, "doctor fails", err != nil, true)
	contains(t, out, "chmod go-w "+c.Libexec("prolog"), "other.q has no hooks", "capacity is 8, but it has 2 GPUs", "qconf -as node2",
		"epilog of all.q@node1 is not gpulease's", "prolog of all.q@node2 does not start with", "node2: it does not run the load sensor")
	contains(t, out, "chmod go-w "+c.Share("profile.sh"))
}

// The manual's steps are run as they stand there, so that they stay true.
func TestTheStepsByHand(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 4, Bare: true})
	page, err := os.ReadFile(cluster.Checkout() + "/docs/grid-engine.md")
	c.Check(err)
	_, steps, _ := strings.Cut(strings.ReplaceAll(string(page), "/usr/local", c.Prefix), "## The same by hand")
	steps, _, _ = strings.Cut(steps, "\n## ")
	var complexes, commands string
	for line := range strings.Lines(steps) {
		if strings.HasPrefix(line, "       gpu") {
			complexes += strings.TrimLeft(line, " ")
		} else if strings.HasPrefix(line, "       ") {
			commands += line
		}
	}
	c.Root().MustSh(fmt.Sprintf(`(qconf -sc; cat %s) >c; qconf -Mc c
		%s qconf -mattr exechost complex_values gpu=4 node1
		echo load_sensor %s >node1; qconf -Aconf node1; qconf -sconf global >global; qconf -Mconf global`,
		c.Write("complexes", complexes), commands, c.Libexec("loadsensor")))
	c.AwaitLoad("node1", "gpu=4")
	expectCounts(t, c, map[string]int{"-l gpu=2": 2})
	// Set-up only adds what tells kinds apart.
	plan := c.Setup()
	contains(t, plan, "name the kinds of GPU")
	for _, part := range []string{"prolog", "epilog", "starter_method", "load_sensor", "gpu=4", "gpu_free"} {
		equal(t, "set-up changes "+part, strings.Contains(plan, part), false)
	}
}
