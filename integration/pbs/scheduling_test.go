package pbs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// logged counts the lines about a job, in a daemon's logs, that have a phrase.
func (c cluster) logged(host, logs, id, phrase string) (n int) {
	_, _ = fmt.Sscan(c.root(host, fmt.Sprintf("cat /var/spool/pbs/%s/* | grep -F ';%s;' | grep -c '%s' || true", logs, id, phrase)), &n)
	return n
}

func (c cluster) refusals(host, id string) int {
	return c.logged(host, "mom_logs", id, "gpulease: need")
}

// usage is all hosts' usage records.
func (s site) usage() (records string) {
	paths, _ := filepath.Glob(s.path("data/*/usage*.jsonl"))
	for _, path := range paths {
		records += read(path)
	}
	return records
}

func (c cluster) awaitAttribute(id, name, part string) {
	c.t.Helper()
	eventually(c.t, fmt.Sprintf("%q in the %s of %s", part, name, id), func() bool {
		return strings.Contains(c.attribute(id, name), part)
	})
}

// schedulingTests hold for both ways in.
func schedulingTests(c cluster) {
	c.test("a suspended job", func(t *testing.T, c cluster) {
		id := c.submit("-v HOLD=100 -l gpu=4,gpu_mem=1gb,host=node1")
		c.started(id, 1)
		c.root("master", "qsig -s suspend "+id)
		eventually(t, "status to show it", func() bool { return strings.Contains(c.alice("gpulease status --cluster"), "suspended") })
		other := c.submit("-l gpu=1")
		contains(t, c.started(other, 1), "host=node2")
		equal(t, "the tries of the next job", c.logged("master", "server_logs", other, "Job Run"), 1)
		c.root("master", "qsig -s resume "+id)
		c.awaitAttribute(id, "job_state", "R")
		c.stop(id)
	})
	c.test("nodes and a GPU", func(t *testing.T, c cluster) {
		id := c.submit("-l nodes=1:ppn=2 -l gpu=1")
		contains(t, c.output(id), "PBS books no GPU for -l gpu=1 beside -l nodes=", "-l select=1:ncpus=2:gpu=1")
		equal(t, "what the job saw", read(c.path("marks", id)), "")
		contains(t, c.started(c.submit("-l nodes=1:ppn=2"), 1), "cuda=[]")
	})
	c.test("a model's full name", func(t *testing.T, c cluster) {
		contains(t, c.started(c.submit("-l gpu=1,gpu_type=Tesla*"), 1), "cuda=[0]")
	})
	c.test("waiting time", func(t *testing.T, c cluster) {
		for _, options := range []string{"", "-J 1-2"} {
			id := c.submit("-l gpu=1 " + options)
			c.drain()
			record := c.usage()
			_, record, _ = strings.Cut(record, `"`+subjob(id, 1)+`"`)
			record, _, _ = strings.Cut(record, "\n")
			contains(t, record, `"submitted":"`+c.root("master", "date +%FT%T -d '"+c.attribute(id, "ctime")+"'"))
		}
	})
	c.test("names", func(t *testing.T, c cluster) {
		c.simulate("node1", 0)
		const show = "qstat -f $PBS_JOBID"
		contains(t, c.script("-N G0-train -l gpu=1,host=node1", show), "Job_Name = G1-train")
		contains(t, c.script("-N G2-train -l gpu=1,host=node1", show), "Job_Name = G2-train")
		contains(t, c.script("-N G2-prepare -l host=node1", show), "Job_Name = prepare")
		array := c.submit("-N G0-sweep -J 1-2 -l gpu=1,host=node1")
		c.drain()
		equal(t, "an array's name", c.attribute(array, "Job_Name"), "sweep")
		defer c.configure("")
		c.configure("job.name_after_gpus = true")
		contains(t, c.script("-N train -l gpu=2,host=node1", show), "Job_Name = G1+2-train")
	})
	c.test("a reservation with a drained GPU", func(t *testing.T, c cluster) {
		c.offers("node1", "gpu", "4")
		id := c.alice("pbs_rsub -R $(date +%Y%m%d%H%M.%S -d '+6 sec') -D 600 -l select=1:ncpus=4:gpu=4:host=node1")
		queue, _, _ := strings.Cut(id, ".")
		defer c.alice("pbs_rdel " + queue)
		eventually(t, "the reservation", func() bool { return strings.Contains(c.alice("pbs_rstat -f "+queue), "RESV_RUNNING") })
		contains(t, c.root("master", "gpulease doctor"), "a job that names no GPU gets resources_max.gpu")
		c.root("node1", "gpulease drain 0")
		array := c.submit("-J 1-2 -l gpu=4 -q " + queue)
		tries := func() int { return c.logged("master", "server_logs", subjob(array, 1), "Job Run") }
		eventually(t, "a try after a wait", func() bool { return tries() >= 4 })
		c.root("node1", "gpulease resume 0")
		c.started(subjob(array, 1), 1)
		if tries() > 5 {
			t.Errorf("the subjob was sent %d times", tries())
		}
		c.drain()
	})
}

func classicSchedulingTests(c cluster) {
	c.test("the reason in qstat", func(t *testing.T, c cluster) {
		id := c.submit("-l gpu=2,gpu_mem=20gb,host=node1")
		c.awaitAttribute(id, "comment", "gpulease: not started on node1: need 2 GPUs")
		c.root("master", "qdel -W force "+id) // PBS forgets a plain qdel when the prologue then requeues the job
	})
}

// drainOneOfTwoLargeCards makes a host refuse gpu=2,gpu_mem=20gb for now, though each value that it publishes is enough.
// The submission hook is off meanwhile, since its counters would keep such a job away.
func (c cluster) drainOneOfTwoLargeCards(host string) (undo func()) {
	path := c.path("gpus/" + host + ".json")
	c.root(host, "gpulease drain 0")
	write(c.t, path, strings.Replace(read(path), "15360", "40960", 1))
	c.root("master", "qmgr -c 'set hook gpulease_submit enabled=false' || true") // the classic scripts have none
	c.offers(host, "gpu", "3")
	return func() {
		c.root(host, "gpulease resume 0")
		c.root("master", "qmgr -c 'set hook gpulease_submit enabled=true' || true")
	}
}

func hookSchedulingTests(c cluster) {
	c.test("the reason in qstat", func(t *testing.T, c cluster) {
		defer c.drainOneOfTwoLargeCards("node1")()
		id := c.submit("-l gpu=2,gpu_mem=20gb,host=node1")
		c.awaitAttribute(id, "job_state", "W")
		contains(t, c.alice("qstat -fw "+id), "alt_id = gpulease: not started on node1", "need 2 GPUs (20480 MiB), 1 free")
		c.alice("qalter -l select=1:gpu=1:host=node1 -a $(date +%Y%m%d%H%M.%S) " + id)
		c.output(id)
		equal(t, "the reason after a start", c.attribute(id, "alt_id"), "gpulease: started on node1")
	})
	c.test("a sister refuses a subjob", func(t *testing.T, c cluster) {
		defer c.drainOneOfTwoLargeCards("node2")()
		array := c.submit("-J 1-2 -l select=1:gpu=1:host=node1+1:gpu=2:gpu_mem=20gb:host=node2")
		eventually(t, "25 refusals", func() bool {
			equal(t, "the list of held jobs", c.root("master", "qselect -s H"), "")
			return c.refusals("node2", subjob(array, 1)) > 25
		})
		path := c.path("gpus/node2.json")
		write(t, path, strings.ReplaceAll(read(path), "15360", "40960"))
		c.started(subjob(array, 1), 1)
		c.drain()
		equal(t, "its usage records", strings.Count(c.usage(), `"`+subjob(array, 1)+`"`), 2)
	})
	c.test("the first host refuses after a sister", func(t *testing.T, c cluster) {
		write(t, c.path("check.sh"), "#!/bin/sh\ntest $GPULEASE_UUIDS != GPU-node1-3\n")
		defer c.configure("")
		c.configure(fmt.Sprintf("health.check = %q", c.path("check.sh")))
		id := c.submit("-l select=1:gpu=4:host=node1+1:gpu=1:host=node2")
		c.offers("node1", "gpu", "3")
		c.awaitAttribute(id, "alt_id", "not started on node1")
		eventually(t, "the job to be deleted between two tries", func() bool { _, err := c.try("master", "alice", "qdel "+id); return err == nil })
		c.drain()
		c.root("node1", "gpulease resume 3")
		equal(t, "it has usage records", strings.Contains(c.usage(), `"`+id+`"`), false)
	})
	c.test("one process keeps the mark of the hooks", func(t *testing.T, c cluster) {
		c.root("node1", "grep -q '@.*hooks/' /proc/net/unix")
	})
}

// submitTests give each script to qsub and to qwrap submit.
func submitTests(c cluster) {
	c.test("qwrap submit reads a script as qsub does", func(t *testing.T, c cluster) {
		const body = "echo \"ran in $PBS_O_WORKDIR as $PBS_JOBNAME\"\n#PBS -A too-late\n"
		for _, s := range []struct{ before, options, script string }{
			{"", "", "#!/bin/sh\n#PBS -l walltime=1:00:00 \\\n  -A joined\n"},
			{"", "", ": old style\n\n   #PBS -A indented\n# comment\n#PBS -Nnamed\n"},
			{"", "-C '#X'", "#!/bin/bash\n#X -A other\n#PBS -A ignored\n"},
			{"", "-C ''", "#PBS -A ignored\n"},
			{"PBS_DPREFIX='#Y'", "", "#!/bin/sh\n#Y -A variable\n"},
			{"", "-N first -S /bin/dash", "#!/bin/sh\n#PBS -N second -A 'a -N b'\n"},
			{"", "<", "#!/bin/sh\n#PBS -A input\n"},
			{"", "", "#!/bin/sh\r\n#PBS -A dos\r\n"},
		} {
			write(t, c.path("a+b.sh"), s.script+body)
			var outcomes []string
			for _, command := range []string{"qsub", "qwrap --quiet --cpu submit"} {
				id, err := c.try("master", "alice", fmt.Sprint(s.before, " ", command, " -f -j oe ", s.options, " ", c.path("a+b.sh")))
				outcome, _, _ := strings.Cut(id, "\n")
				if err == nil {
					outcome = c.output(id)
					for _, name := range []string{"Job_Name", "Account_Name", "Resource_List.walltime"} {
						outcome += "\n" + c.attribute(id, name)
					}
				}
				outcomes = append(outcomes, outcome)
			}
			equal(t, "the outcome of "+s.script, outcomes[1], outcomes[0])
		}
	})
}

// TestRealPreemption runs examples/preemption-pbs as it stands.
func TestRealPreemption(t *testing.T) {
	c := startCluster(t)
	must(t, exec.Command("cp", "-r", "../../examples/preemption-pbs", c.path("example")).Run())
	in := "cd " + c.path("example") + " && "
	must(t, os.Chmod(c.path("example"), 0o777))
	c.root("master", in+"./setup.sh")
	c.offers("node1", "gpu", "4")
	c.offers("node2", "gpu", "4")
	contains(t, c.root("master", "gpulease doctor"), "an urgent job can take the GPUs of another")
	low := []string{c.alice(in + "qsub low.sh"), c.alice(in + "qsub low.sh")}
	eventually(t, "both hosts to be full", func() bool { return len(c.leases("node1"))+len(c.leases("node2")) == 2 })
	for _, id := range low {
		c.awaitAttribute(id, "substate", "42")
	}
	urgent := c.alice(in + "qsub urgent.sh")
	c.output(urgent)
	contains(t, c.alice(in+"cat urgent.sh.o*"), "with GPU 0")
	eventually(t, "one job's second run", func() bool {
		return c.logged("master", "server_logs", low[0], "Job Run")+c.logged("master", "server_logs", low[1], "Job Run") >= 3
	})

	c.root("master", "qmgr -c 'set sched preempt_order=SCR'")
	contains(t, c.root("master", "gpulease setup pbs"), "an urgent job waits for a free GPU")
	c.root("master", "qmgr -c 'unset server restrict_res_to_release_on_suspend'")
	contains(t, c.fails("master", "root", "gpulease doctor"), "go round in circles")
}

// TestRealSites tries set-up on sites that are in use, and undoes it under jobs.
func TestRealSites(t *testing.T) {
	c := startCluster(t)
	qmgr := func(directives string) { c.root("master", "qmgr -a <<'END'\n"+directives+"\nEND") }
	refused := func(wants ...string) {
		t.Helper()
		before := c.root("master", snapshot+"; ls /var/spool/pbs/sched_priv")
		contains(t, c.fails("master", "root", "gpulease setup pbs --apply"), append(wants, "nothing is changed")...)
		equal(t, "the server after a refusal", c.root("master", snapshot+"; ls /var/spool/pbs/sched_priv"), before)
	}

	prologue := c.path("pbs/node2/spool/mom_priv/prologue")
	write(t, prologue, "#!/bin/sh\necho CUDA_VISIBLE_DEVICES=$(pick) >/run/$1\n")
	refused("node2: /var/spool/pbs/mom_priv/prologue assigns GPUs too")
	must(t, os.Remove(prologue))
	program := c.path("tree/libexec/gpulease/prolog")
	c.root("node1", "mount --bind /bin/false "+program)
	refused("node1: gpulease fails there")
	c.root("node1", "umount "+program)

	qmgr("create resource ngpus type=long,flag=nh\nset node node1 resources_available.ngpus=3\nset node node2 resources_available.ngpus=8")
	c.root("master", `sed -i '/^resources:/s/"$/, ngpus"/' /var/spool/pbs/sched_priv/sched_config`)
	refused("GPUs are counted as ngpus", `set resource = "ngpus"`)
	c.configure(`resource = "ngpus"`)
	refused("node2: it offers 8 GPUs now, but has 4")
	qmgr("set node node2 resources_available.ngpus=4\nset queue workq resources_max.ngpus=4")
	refused("queue workq: a job that names no GPU gets resources_max.ngpus")
	qmgr("set queue workq resources_default.ngpus=0\ncreate hook pick event=execjob_launch")
	c.root("master", `echo 'import pbs; pbs.event().env["CUDA_VISIBLE_DEVICES"] = "0"' |
		qmgr -c 'import hook pick application/x-python default -'`)
	refused("hook pick: it assigns GPUs too")
	qmgr("delete hook pick")

	before := c.root("master", snapshot)
	c.root("master", "gpulease setup pbs --apply")
	c.offers("node1", "ngpus", "4")
	contains(t, c.started(c.submit("-l select=1:ngpus=2"), 1), "cuda=[0,1]")
	c.drain()
	c.root("master", "gpulease doctor; qselect -x | xargs qdel -x; gpulease setup pbs --undo --apply")
	equal(t, "the server after an undo", c.root("master", snapshot), before)
	c.offers("node1", "ngpus", "3")

	qmgr("unset queue workq resources_max.ngpus,resources_default.ngpus\nunset node node1,node2 resources_available.ngpus")
	c.configure("")
	c.root("master", "gpulease setup pbs --apply")
	c.hurry()
	c.offers("node1", "gpu", "4")
	running, waiting := c.submit("-v HOLD=100 -l gpu=4,host=node1"), c.submit("-l gpu=2,host=node1")
	c.started(running, 1)
	contains(t, c.fails("master", "root", "gpulease setup pbs --undo --apply"), running+": it holds GPUs", waiting+": it waits for gpu")
	contains(t, c.root("master", "gpulease setup pbs --undo --apply --force"), "the resource gpu is kept", "jobs that ask for gpu wait")
	contains(t, c.root("master", "qmgr -c 'list server'"), "scheduler_iteration = 2")
	eventually(t, "the hook to go", func() bool { return c.hookOnNodes("gpulease", false) })
	c.stop(running)
	c.output(running)
	c.awaitAttribute(waiting, "comment", "server resource: gpu")
	c.root("node1", "gpulease setup pbs --undo --apply")
	c.run("node1", "alice", "qwrap -n 4 --busy fail true")

	qmgr("set server flatuid=false")
	contains(t, c.root("master", "gpulease setup pbs"), "flatuid is off")
	c.configure("job.name_after_gpus = true")
	c.root("master", "gpulease setup pbs --apply")
	contains(t, c.started(waiting, 1), "cuda=[0,1]")
	equal(t, "its name", c.attribute(waiting, "Job_Name"), "G0+1-job.sh")
}
