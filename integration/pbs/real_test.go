package pbs

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// snapshot is all that set-up may change on the server.
const snapshot = `qmgr -c 'print server' | grep -v '^#'; qmgr -c 'list hook'; grep ^resources /var/spool/pbs/sched_priv/sched_config`

func TestRealHook(t *testing.T) {
	c := startCluster(t)
	before := c.root("master", snapshot)
	contains(t, c.root("master", "gpulease setup pbs"), "create resource gpu type=long", "Nothing was changed")
	equal(t, "the server after a plan", c.root("master", snapshot), before)
	contains(t, c.fails("master", "root", "gpulease doctor"), "gpu is not defined", "it ignores gpu")
	c.root("master", "gpulease setup pbs --apply")
	c.offers("node1", "gpu", "4")
	c.root("master", "gpulease setup pbs --undo --apply")
	equal(t, "the server after an undo", c.root("master", snapshot), before)
	c.root("master", "gpulease setup pbs --apply")
	contains(t, c.root("master", "gpulease setup pbs --apply"), "Nothing to change")
	c.hurry()
	c.offers("node1", "gpu", "4")
	c.offers("node2", "gpu", "4")

	commonTests(c)
	c.test("program", func(t *testing.T, c cluster) {
		contains(t, c.output(c.alice("qsub -f -l gpu=2 -v 'A=\"x,y z\"' -- /usr/bin/env")), "CUDA_VISIBLE_DEVICES=0,1\n", "A=x,y z\n")
	})
	c.test("container variables", func(t *testing.T, c cluster) {
		const stale = "-v NVIDIA_VISIBLE_DEVICES=all,APPTAINERENV_CUDA_VISIBLE_DEVICES=7"
		const show = "echo runtime=[$NVIDIA_VISIBLE_DEVICES] apptainer=[${APPTAINERENV_CUDA_VISIBLE_DEVICES-removed}]"
		contains(t, c.script(stale, show), "runtime=[void] apptainer=[]")
		contains(t, c.script(stale+" -l gpu=1,host=node1", show), "runtime=[GPU-node1-0] apptainer=[0]")
		contains(t, c.script(stale+" -l gpu=2,host=node2", show), "runtime=[GPU-node2-0,GPU-node2-1] apptainer=[removed]")
	})
	c.test("a job's variables and root", func(t *testing.T, c cluster) {
		c.spyOnRoot("epilogue")
		c.submitWithHarmfulVariables("-l select=1:gpu=1:host=node1+1:gpu=1:host=node2",
			"pbsdsh -- /bin/true; pbs_attach -j $PBS_JOBID /bin/true")
		c.rootGotNoneOfThem("node1 prolog begin", "node1 prolog launch", "node1 prolog attach", "node1 prolog epilogue", "node1 check",
			"node1 epilogue",
			"node2 prolog begin", "node2 prolog launch", "node2 prolog epilogue", "node2 check")
	})
	c.test("two hosts", func(t *testing.T, c cluster) {
		c.simulate("node2", 0)
		contains(t, c.script("-l select=2:gpu=1:host=node1+1:gpu=2:host=node2", "pbsdsh -- /bin/sh -c 'echo $(hostname) $GPULEASE_GPUS'"),
			"node1 0,1", "node2 1,2")
	})
	c.test("a sister refuses", func(t *testing.T, c cluster) {
		defer c.drainOneOfTwoLargeCards("node2")()
		id := c.submit("-l select=1:gpu=1:host=node1+1:gpu=2:gpu_mem=20gb:host=node2")
		eventually(t, "the job to be put off", func() bool { return strings.ContainsAny(c.attribute(id, "job_state"), "WH") })
		equal(t, "its state", c.attribute(id, "job_state"), "W")
		contains(t, c.attribute(id, "alt_id"), "not started on node2", "need 2 GPUs")
		for range 22 { // the server would hold it at the 21st
			last := c.refusals("node2", id)
			c.root("master", "qalter -a $(date +%Y%m%d%H%M.%S) "+id+"; qmgr -c 'set server scheduling=true'")
			eventually(t, "another refusal", func() bool {
				equal(t, "its holds", c.attribute(id, "Hold_Types"), "n")
				return c.refusals("node2", id) > last && c.attribute(id, "job_state") == "W"
			})
		}
		equal(t, "it has usage records", strings.Contains(c.usage(), `"`+id+`"`), false)
		c.alice("qdel " + id)
	})
	c.test("a killed sister", func(t *testing.T, c cluster) {
		id := c.submit("-v HOLD=100 -l select=1:gpu=1:host=node1+1:gpu=1:host=node2")
		c.started(id, 1)
		c.killMoM("node2", "KILL")
		c.startMoM("node2")
		c.stop(id)
	})
	c.test("a later hook rejects", func(t *testing.T, c cluster) {
		c.root("master", `qmgr -c 'create hook later event=execjob_begin,order=950'
			echo 'import pbs; pbs.event().job.delete(); pbs.event().reject("no")' |
				qmgr -c 'import hook later application/x-python default -'`)
		defer c.enable("later", false)
		c.enable("later", true)
		id := c.submit("-l gpu=4,host=node1")
		c.output(id)
		equal(t, "what the job saw", read(c.path("marks", id)), "")
	})
	c.test("the site's epilogue", func(t *testing.T, c cluster) {
		path := c.path("pbs/node1/spool/mom_priv/epilogue")
		write(t, path, "#!/bin/sh\necho \"site: $2 $4 $8 ${10}\"\n")
		defer os.Remove(path)
		contains(t, c.script("-N x -j oe -l gpu=1,host=node1", "exit 3"), "site: alice x workq 3\n", "gpulease: GPU 0")
	})
	c.test("tight limits", func(t *testing.T, c cluster) {
		for _, limit := range []string{"pvmem=300mb", "pvmem=20mb", "pmem=10mb", "file=2kb"} {
			contains(t, c.script("-l select=1:gpu=1 -l "+limit, "echo gpu=$CUDA_VISIBLE_DEVICES"), "gpu=0")
		}
	})
	c.test("a broken configuration", func(t *testing.T, c cluster) {
		defer c.configure("")
		c.configure("typo = 1")
		c.offers("node1", "gpu", "0")
		c.offers("node2", "gpu", "0")
		id := c.submit("-l gpu=1")
		contains(t, c.started(c.submit(""), 1), "cuda=[]")
		c.configure("")
		c.started(id, 1)
	})
	hookSchedulingTests(c)
	submitTests(c)
	qwrapTests(c)
}

func TestRealClassic(t *testing.T) {
	c := startCluster(t)
	prologue := c.path("pbs/node1/spool/mom_priv/prologue")
	const site = "#!/bin/sh\necho \"site prologue for $2\"\n"
	write(t, prologue, site)
	momConfig := read(c.path("pbs/node1/spool/mom_priv/config"))
	c.setup("--classic")
	c.cron()
	c.hurry()
	c.offers("node1", "gpu", "4")
	c.offers("node2", "gpu", "4")

	commonTests(c)
	c.test("the site's prologue", func(t *testing.T, c cluster) {
		contains(t, c.script("-l gpu=1,host=node1", "true"), "site prologue for alice")
	})
	c.test("program", func(t *testing.T, c cluster) {
		contains(t, c.output(c.alice("qsub -f -l gpu=2 -- "+c.path("tree/bin/qwrap")+" -n 2 /usr/bin/env")), "CUDA_VISIBLE_DEVICES=0,1\n")
	})
	c.test("a job's variables and root", func(t *testing.T, c cluster) {
		c.spyOnRoot("prologue.site", "epilogue.site")
		c.submitWithHarmfulVariables("-l gpu=1,host=node1", "true")
		c.rootGotNoneOfThem("node1 prolog", "node1 epilog", "node1 check", "node1 prologue.site", "node1 epilogue.site")
	})
	c.test("csh", func(t *testing.T, c cluster) {
		if _, err := c.try("node1", "root", "test -x /bin/tcsh"); err != nil {
			t.Skip("tcsh is not installed")
		}
		contains(t, c.script("-S /bin/tcsh -l gpu=2,host=node1", "echo gpus=$CUDA_VISIBLE_DEVICES"), "gpus=0,1")
	})
	c.test("two hosts are refused", func(t *testing.T, c cluster) {
		contains(t, c.script("-l select=2:gpu=1 -l place=scatter", "true"), "1 GPU on other hosts")
	})
	c.test("a variable like PBS's record", func(t *testing.T, c cluster) {
		id := c.alice(`A=$'\nexec_vnode = (node1:gpu=4)\n' qsub -f -v A -l gpu=1 $JOB`)
		contains(t, c.output(id), "submit it without that variable")
	})
	classicSchedulingTests(c)
	c.root("master", "qselect -x | xargs -r qdel -x")
	c.setup("--undo")
	equal(t, "the prologue", read(prologue), site)
	equal(t, "the MoM's configuration", read(c.path("pbs/node1/spool/mom_priv/config")), momConfig)
	equal(t, "the operators", c.root("master", "qmgr -c 'list server' | grep operators || true"), "")
}

// commonTests hold for both ways in.
func commonTests(c cluster) {
	c.test("requests", func(t *testing.T, c cluster) {
		contains(t, c.output(c.submit("-l gpu=1")), "has GPU 0 (Tesla T4", "gpulease: GPU 0")
		c.drain()
		contains(t, c.started(c.submit("-l select=1:gpu=2"), 1), "cuda=[0,1]")
		contains(t, c.started(c.alice("CUDA_VISIBLE_DEVICES=0 qsub -f -V $JOB"), 1), "cuda=[]")
		contains(t, c.started(c.submit("-l select=1:gpu=-1"), 1), "cuda=[]")
		for _, wish := range []string{"gpu_mem=20G", "gpu_mem=40gb", "gpu_type=A100*", "gpu_cc=8.0"} {
			contains(t, c.started(c.submit("-l gpu=1,"+wish), 1), "cuda=[3]")
		}
	})
	c.test("interactive", func(t *testing.T, c cluster) {
		contains(t, c.alice(`script -qec 'qsub -I -l gpu=2' /dev/null < <(until qselect -s R | grep -q .; do sleep 0.2; done
			while sleep 1 && qselect -s R | grep -q .; do echo 'echo gpus=$CUDA_VISIBLE_DEVICES; exit'; done)`), "gpus=0,1")
	})
	c.test("wishes fill a host", func(t *testing.T, c cluster) {
		id := c.submit("-J 1-3 -v HOLD=100 -l gpu=1,gpu_mem=16gb,gpu_cc=7.5,host=node1")
		for i := 1; i <= 3; i++ {
			c.started(subjob(id, i), 1)
		}
		c.stop(subjob(id, 1), subjob(id, 2), subjob(id, 3))
	})
	c.test("mixed jobs and arrays", func(t *testing.T, c cluster) {
		ids := strings.Fields(c.alice("for n in 1 2 0 3 1 4 2 1 0 1 2 3; do qsub -f -v HOLD=1 -l gpu=$n $JOB; done"))
		array := c.submit("-J 1-24 -v HOLD=1 -l gpu=1")
		for i, count := range []int{1, 2, 0, 3, 1, 4, 2, 1, 0, 1, 2, 3} {
			equal(t, "the GPUs of "+ids[i], strings.Count(c.started(ids[i], 1), "GPU-"), count)
		}
		for i := 1; i <= 24; i++ {
			equal(t, "the GPUs of a subjob", strings.Count(c.started(subjob(array, i), 1), "GPU-"), 1)
		}
	})
	c.test("endings", func(t *testing.T, c cluster) {
		var ids []string
		for range 4 {
			ids = append(ids, c.submit("-v HOLD=100 -l gpu=1"))
			c.started(ids[len(ids)-1], 1)
		}
		late := c.submit("-v HOLD=100 -l gpu=1,walltime=1")
		c.root("master", fmt.Sprintf("qdel %s; qdel -W force %s; qrerun %s; qrerun -W force %s", ids[0], ids[1], ids[2], ids[3]))
		for _, id := range ids[2:] {
			equal(t, "the GPUs of two runs", strings.Count(c.started(id, 2), "GPU-"), 2)
		}
		contains(t, c.output(late), "walltime")
		contains(t, strings.Join(append(c.leases("node1"), c.leases("node2")...), " "), ids[2], ids[3])
		c.stop(ids...)
	})
	c.test("a killed MoM", func(t *testing.T, c cluster) {
		id := c.submit("-v HOLD=100 -l gpu=4,host=node1")
		c.started(id, 1)
		c.killMoM("node1", "KILL")
		equal(t, "the lease of the running job", strings.Join(c.leases("node1"), " "), id)
		c.startMoM("node1")
		equal(t, "the GPUs of two runs", strings.Count(c.started(id, 2), "GPU-"), 8)
		c.stop(id)
	})
	c.test("outside use", func(t *testing.T, c cluster) {
		c.simulate("node1", 0, 1, 2, 3)
		c.simulate("node2", 0, 1, 2)
		c.offers("node1", "gpu", "0")
		c.offers("node2", "gpu", "1")
		contains(t, c.started(c.submit("-l gpu=1"), 1), "host=node2 cuda=[3]")
		id := c.submit("-N patient -l gpu=2")
		contains(t, c.alice("gpulease status --cluster"), "node1", "used from outside", "patient")
		c.simulate("node1")
		contains(t, c.started(id, 1), "host=node1")
	})
	c.test("a GPU is taken between two reports", func(t *testing.T, c cluster) {
		defer c.quiet()()
		c.simulate("node1", 0, 1, 2, 3)
		contains(t, c.started(c.submit("-l gpu=1"), 1), "host=node2")
		c.offers("node1", "gpu", "0")
		c.root("master", "qmgr -c 'set node node1 resources_available.gpu=4'")
		array := c.submit("-J 1-6 -l gpu=1")
		for i := 1; i <= 6; i++ {
			contains(t, c.started(subjob(array, i), 1), "host=node2")
		}
	})
	c.test("refused many times", func(t *testing.T, c cluster) {
		defer c.drainOneOfTwoLargeCards("node1")()
		array := c.submit("-J 1-2 -l gpu=2,gpu_mem=20gb,host=node1")
		tries := fmt.Sprintf("cat /var/spool/pbs/server_logs/* | grep -F '%s;' | grep -c 'Job Run' || true", subjob(array, 1))
		eventually(t, "25 tries", func() bool {
			equal(t, "the list of held jobs", c.root("master", "qselect -s H"), "")
			var n int
			_, _ = fmt.Sscan(c.root("master", tries), &n)
			return n > 25
		})
		path := c.path("gpus/node1.json")
		write(t, path, strings.ReplaceAll(read(path), "15360", "40960"))
		c.started(subjob(array, 1), 1)
		c.started(subjob(array, 2), 1)
	})
	c.test("health check", func(t *testing.T, c cluster) {
		write(t, c.path("check.sh"), fmt.Sprintf("#!/bin/sh\n! test -e %s/marks/bad-$GPULEASE_UUIDS\n", c.dir))
		write(t, c.path("marks/bad-GPU-node1-0"), "")
		defer c.configure("")
		defer c.root("node1", "gpulease resume 0 1")
		c.configure(fmt.Sprintf("[health]\ncheck = %q", c.path("check.sh")))
		contains(t, c.script("-l gpu=1,host=node1", "echo gpu=$CUDA_VISIBLE_DEVICES; touch "+c.path("marks/bad-GPU-node1-1")),
			"GPU 0 is quarantined", "gpu=1", "results may be wrong")
		c.offers("node1", "gpu", "2")
		contains(t, c.fails("node1", "root", "gpulease doctor"), "does not cover this host's deadlines")
	})
	c.test("confinement and nice", func(t *testing.T, c cluster) {
		defer c.configure("")
		c.configure("confine.enabled = true\njob.cpu_nice = 7")
		c.root("node1", "for i in 0 1; do mknod -m 666 /run/nvidia$i c 195 $i; done")
		const look = "for i in 0 1; do cat /run/nvidia$i; done; echo nice=$(nice)"
		contains(t, c.script("-l gpu=1,host=node1", look), "nvidia0: No such device", "nvidia1: Operation not permitted", "nice=0")
		contains(t, c.script("-l host=node1", look), "nvidia0: Operation not permitted", "nice=7")
	})
	c.test("a corrupt ledger", func(t *testing.T, c cluster) {
		c.offers("node1", "gpu", "4")
		id := c.submit("-v HOLD=100 -l gpu=3,host=node1")
		c.started(id, 1)
		write(t, c.path("state/node1/ledger.json"), "{")
		contains(t, c.started(c.submit("-l gpu=1,host=node1"), 1), "cuda=[3]")
		c.stop(id)
	})
	schedulingTests(c)
	c.test("doctor", func(t *testing.T, c cluster) {
		c.offers("node1", "gpu", "4")
		contains(t, c.root("master", "gpulease doctor"), "2 hosts with GPUs report")
		contains(t, c.root("node1", "gpulease doctor"), "this host reported")
	})
}

func subjob(array string, index int) string {
	return strings.Replace(array, "[]", fmt.Sprintf("[%d]", index), 1)
}

// quiet stops the periodic reports, with all GPUs on offer, and returns what starts them again.
func (c cluster) quiet() (resume func()) {
	c.offers("node1", "gpu", "4")
	c.offers("node2", "gpu", "4")
	freq := func(seconds string) {
		_, _ = c.try("master", "root", "qmgr -c 'set hook gpulease freq="+seconds+"'")
	}
	write(c.t, c.path("cron-off"), "")
	freq("3000")
	c.root("master", "sleep 5") // for a round that is under way or already due
	return func() {
		must(c.t, os.Remove(c.path("cron-off")))
		freq("2")
		for _, host := range nodes() { // a MoM takes up a new period only after the old one
			c.drain()
			c.killMoM(host, "TERM")
			c.startMoM(host)
		}
	}
}

func qwrapTests(c cluster) {
	c.configure("qwrap.allow_unbooked = true")
	qwrap := c.path("tree/bin/qwrap")
	c.test("qwrap renames", func(t *testing.T, c cluster) {
		contains(t, c.script("-N train", qwrap+" -n 2 sh -c 'qstat -f $PBS_JOBID'"), "Job_Name = G0+1-train")
	})
	c.test("qwrap resubmits", func(t *testing.T, c cluster) {
		c.simulate("node1", 0, 1, 2, 3)
		write(t, c.path("again.sh"), "#!/bin/sh\n#PBS -l walltime=1:00:00\n"+
			qwrap+" --delay 3s sh -c 'echo \"ran [$A] $PBS_O_WORKDIR\"'\n")
		first := c.alice(`A='x, "y" z' qsub -f -N again -A 'my account' -j oe -V -l host=node1,mem=1gb ` + c.path("again.sh"))
		out := c.output(first)
		c.simulate("node1")
		contains(t, out, "is resubmitted as job ")
		c.drain()
		last := c.root("master", "qselect -x | tail -n 1")
		contains(t, c.output(last), `ran [x, "y" z] `+c.path("pbs/home/alice"))
		for _, name := range []string{"Account_Name", "Join_Path", "Resource_List.walltime", "Resource_List.select"} {
			equal(t, name+" of the copy", c.attribute(last, name), c.attribute(first, name))
		}
	})
	c.test("qwrap resubmits a program", func(t *testing.T, c cluster) {
		c.simulate("node1", 0, 1, 2, 3)
		contains(t, c.output(c.alice("qsub -f -l host=node1 -- "+qwrap+" --delay 3s printf '[%s]' 'a <b> & c' d")), "is resubmitted")
		c.simulate("node1")
		c.drain()
		contains(t, c.output(c.root("master", "qselect -x | tail -n 1")), "[a <b> & c][d]")
	})
	c.test("qwrap requeues", func(t *testing.T, c cluster) {
		c.simulate("node1", 0, 1, 2, 3)
		id := c.alice("qwrap --busy requeue --delay 5s submit -f -r n -l host=node1 $JOB")
		array := c.alice("qwrap submit -f -J 1-2 -l host=node1 $JOB")
		eventually(t, "the job to be put off", func() bool { return c.attribute(id, "job_state") == "W" })
		eventually(t, "a subjob's second run", func() bool {
			v := c.attribute(subjob(array, 1), "run_version")
			return v != "" && v != "1"
		})
		c.simulate("node1")
		for _, id := range []string{id, subjob(array, 1), subjob(array, 2)} {
			contains(t, c.started(id, 1), "GPU-node1")
		}
		c.script("", "exit 99") // which means nothing without qwrap
	})
	c.test("qwrap waits where it may not submit", func(t *testing.T, c cluster) {
		defer c.root("master", "qmgr -c 'set server flatuid=true'")
		c.root("master", "qmgr -c 'set server flatuid=false'")
		c.simulate("node1", 0, 1, 2, 3)
		id := c.alice("echo " + qwrap + " $JOB | qsub -f -l host=node1")
		eventually(t, "qwrap to stay", func() bool {
			return strings.Contains(read(c.path("pbs/node1/spool/spool", id+".ER")), "stays on this host")
		})
		c.simulate("node1")
		c.started(id, 1)
	})
}
