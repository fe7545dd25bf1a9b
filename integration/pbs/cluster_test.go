package pbs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// cluster is a private OpenPBS with the hosts master, node1 and node2.
type cluster struct{ site }

func nodes() []string { return []string{"node1", "node2"} }

// jobScript holds its GPUs for $HOLD seconds, or until its stop file appears.
// It notices a double assignment by itself: each GPU has a lock that dies with its holder.
const jobScript = `#!/bin/bash
umask 0
for id in ${GPULEASE_UUIDS//,/ }; do
	exec {fd}>>"@DIR@/marks/$id.lock"
	flock -n $fd || echo "$PBS_JOBID $id" >>"@DIR@/marks/double"
done
echo "host=$(hostname) cuda=[${CUDA_VISIBLE_DEVICES-unset}] ids=[$GPULEASE_UUIDS] nice=$(nice)" >>"@DIR@/marks/$PBS_JOBID"
for ((i = 0; i < ${HOLD:-0} * 5; i++)); do
	[[ -e @DIR@/marks/$PBS_JOBID.stop ]] && break
	sleep 0.2
done
`

func startCluster(t testing.TB) cluster { return startClusterOf(t, len(nodes())) }

func startClusterOf(t testing.TB, hosts int) cluster {
	if _, err := os.Stat(filepath.Join(*pbsExec, "sbin/pbs_server")); *pbsExec == "" || err != nil {
		t.Skipf("no PBS is installed in %q; run: make test-pbs PBS_EXEC=/path/to/pbs", *pbsExec)
	}
	if os.Geteuid() != 0 {
		t.Skip("a private PBS cluster takes root")
	}
	if test, ok := t.(*testing.T); ok {
		test.Parallel()
	}
	c := cluster{newSite(t)}
	c.configure("")
	write(t, c.path("job.sh"), strings.ReplaceAll(jobScript, "@DIR@", c.dir))
	must(t, os.Mkdir(c.path("marks"), 0o777))
	must(t, os.Chmod(c.path("marks"), 0o777))
	for _, host := range nodes() {
		c.simulate(host)
	}
	lifeline, held, err := os.Pipe()
	must(t, err)
	defer lifeline.Close()
	t.Cleanup(func() {
		defer held.Close()
		if t.Failed() {
			out, _ := c.try("master", "root",
				"qstat -xtsw | tail -n 60; pbsnodes -av | grep -E '^[a-z]|gpu|state'; tail -n 25 node?/spool/mom_logs/*")
			t.Log(out)
		}
		c.stopCluster()
	})
	start := exec.Command("./cluster.sh", "start", *pbsExec, c.path("pbs"))
	start.Stdin, start.Env = lifeline, append(os.Environ(), fmt.Sprint("NODES=", hosts))
	if out, err := start.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	t.Log(c.root("master", "qstat --version"))
	return c
}

func (c cluster) stopCluster() { must(c.t, exec.Command("./cluster.sh", "stop", c.path("pbs")).Run()) }

// test runs a part, after which no job may be held, and no GPU given twice or kept.
func (c cluster) test(name string, part func(t *testing.T, c cluster)) {
	c.t.(*testing.T).Run(name, func(t *testing.T) {
		c := cluster{site{t, c.dir}}
		defer func() {
			if t.Failed() {
				out, _ := c.try("master", "root",
					"qstat -tsw; pbs_rstat -f; tail -n 20 node?/spool/mom_logs/*; qselect | xargs -r qdel -W force")
				t.Log(out)
			}
			for _, host := range nodes() {
				c.simulate(host)
			}
		}()
		part(t, c)
		c.drain()
	})
}

func (c cluster) drain() {
	c.t.Helper()
	eventually(c.t, "the jobs to end", func() bool {
		equal(c.t, "the list of held jobs", c.root("master", "qselect -s H"), "")
		return c.root("master", "qselect") == ""
	})
	equal(c.t, "the list of double assignments", read(c.path("marks/double")), "")
	eventually(c.t, "empty ledgers", func() bool { return len(c.leases("node1"))+len(c.leases("node2")) == 0 })
}

func (c cluster) try(host, user, script string) (string, error) {
	script = fmt.Sprintf("PATH=$PATH:%s JOB=%s; %s", c.path("tree/bin"), c.path("job.sh"), script)
	out, err := exec.Command("./cluster.sh", "run", c.path("pbs"), host, user, "bash", "-c", script).CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

func (c cluster) run(host, user, script string) string {
	c.t.Helper()
	out, err := c.try(host, user, script)
	if err != nil {
		c.t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return out
}

func (c cluster) root(host, script string) string { c.t.Helper(); return c.run(host, "root", script) }

func (c cluster) alice(script string) string { c.t.Helper(); return c.run("master", "alice", script) }

// fails runs a command that must fail, and returns what it said.
func (c cluster) fails(host, user, script string) string {
	c.t.Helper()
	out, err := c.try(host, user, script)
	if err == nil {
		c.t.Fatalf("%s did not fail:\n%s", script, out)
	}
	return out
}

// submit queues the job script.
func (c cluster) submit(options string) string {
	c.t.Helper()
	return c.alice("qsub -f " + options + " $JOB")
}

// started returns what the job script saw, once it has started that many times.
func (c cluster) started(id string, runs int) string {
	c.t.Helper()
	eventually(c.t, "job "+id+" to start", func() bool { return strings.Count(read(c.path("marks", id)), "\n") >= runs })
	return read(c.path("marks", id))
}

func (c cluster) stop(ids ...string) {
	for _, id := range ids {
		write(c.t, c.path("marks", id+".stop"), "")
	}
}

func (c cluster) attribute(id, name string) string {
	c.t.Helper()
	return c.root("master", fmt.Sprintf("qstat -xfw '%s' | sed -n 's/^ *%s = //p'", id, name))
}

// output waits for a job's end, and returns its standard output and error.
func (c cluster) output(id string) string {
	c.t.Helper()
	eventually(c.t, "job "+id+" to end", func() bool { return c.attribute(id, "job_state") == "F" })
	sequence, _, _ := strings.Cut(id, ".")
	return c.alice("shopt -s nullglob; cat /dev/null *.[oe]" + sequence)
}

// script runs commands as a job.
func (c cluster) script(options, commands string) string {
	c.t.Helper()
	return c.output(c.alice(fmt.Sprintf("qsub -f %s <<'END'\n%s\nEND", options, commands)))
}

func (c cluster) offers(vnode, resource, value string) {
	c.t.Helper()
	eventually(c.t, fmt.Sprintf("%s to offer %s=%s", vnode, resource, value), func() bool {
		out, _ := c.try("master", "root", "pbsnodes -v '"+vnode+"'")
		return strings.Contains(out, fmt.Sprintf("resources_available.%s = %s\n", resource, value))
	})
}

// killMoM ends the MoM that this cluster has started on a host.
func (c cluster) killMoM(host, signal string) {
	c.root(host, `pid=$(cat /var/spool/pbs/mom_priv/mom.lock); kill -`+signal+` $pid; while test -e /proc/$pid/ns/net; do sleep 0.1; done`)
}

func (c cluster) startMoM(host string) {
	c.root(host, "pbs_mom </dev/null >/dev/null 2>&1")
	eventually(c.t, host+" to be up", func() bool {
		out := c.root("master", "pbsnodes -v "+host+" | grep ' state ='")
		return !strings.Contains(out, "down") && !strings.Contains(out, "unknown")
	})
}

// hurry spares the tests the wait for the scheduler's next cycle.
func (c cluster) hurry() { c.root("master", "qmgr -c 'set server scheduler_iteration=2'") }

// cron stands in for the daemon: it runs each host's line every two seconds.
func (c cluster) cron() {
	for _, host := range nodes() {
		c.root(host, `setsid sh -c 'while sleep 2; do test -e ../cron-off || sed -n "s/^\*.* root //p" /etc/cron.d/gpulease | sh
			done' </dev/null >/dev/null 2>&1 &`)
	}
}

// setup runs the command on the server and then on each node.
func (c cluster) setup(options string) {
	for _, host := range append([]string{"master"}, nodes()...) {
		c.root(host, "gpulease setup pbs --apply "+options)
		contains(c.t, c.root(host, "gpulease setup pbs --apply "+options), "Nothing to change")
	}
}

// hookOnNodes reports whether each MoM has, or lacks, the enabled hook.
func (c cluster) hookOnNodes(name string, enabled bool) bool {
	for _, host := range nodes() {
		path := c.path("pbs", host, "spool/mom_priv/hooks", name)
		settings := read(path + ".HK")
		if (strings.Contains(settings, "event=") && !strings.Contains(settings, "enabled=false") && read(path+".PY") != "") != enabled {
			return false
		}
	}
	return true
}

// enable switches a hook on or off, and waits until the MoMs know.
func (c cluster) enable(name string, on bool) {
	c.root("master", fmt.Sprintf("qmgr -c 'set hook %s enabled=%v'", name, on))
	eventually(c.t, "the MoMs to learn of "+name, func() bool { return c.hookOnNodes(name, on) })
}
