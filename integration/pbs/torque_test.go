package pbs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// The files testdata/torque-* were recorded on TORQUE 6.1.3. What its qmgr prints here is written by hand.

// torque is a host that the server calls node1, whatever its own name is.
type torque struct{ replay }

func newTorque(t *testing.T) torque {
	r := torque{newReplay(t)}
	must(t, os.Remove(r.path("pbs.conf")))
	write(t, r.path("home/server_name"), "master\n")
	write(t, r.path("home/mom_priv/jobs/.keep"), "")
	r.environ = []string{"PATH=" + r.path("exec/bin") + ":/usr/bin:/bin", "PBS_HOME=" + r.path("home")}
	r.answer("pbsnodes", "cat torque-pbsnodes.txt")
	r.answer("qstat", "cat torque-qstat-f.txt")
	r.answer("qmgr", "echo 'set server operators += root@*'")
	r.answer("qsub", `for script; do :; done; cp "$script" ../job.sh`)
	for _, s := range [][2]string{{"prologue", "prolog"}, {"epilogue", "epilog"}} {
		for _, suffix := range []string{"", ".parallel"} {
			must(t, os.Symlink(r.path("tree/libexec/gpulease", s[1]), r.path("home/mom_priv", s[0]+suffix)))
		}
	}
	return r
}

// script replays a recorded call, with its arguments and files. heading is as in "prologue on node1".
func (r torque) script(heading, id string, variables ...string) (log string, status int) {
	r.t.Helper()
	recordings := read("testdata/torque-scripts-one-host.txt") + read("testdata/torque-scripts-sister-gres-array.txt")
	for call := range strings.SplitSeq(recordings, "== ") {
		if !strings.HasPrefix(call, heading) || !strings.Contains(call, "arg1=["+id+"]") {
			continue
		}
		command := append(append([]string{"env", "-u", "PBS_HOME"}, variables...), r.path("home/mom_priv", strings.Fields(heading)[0]))
		for _, arg := range regexp.MustCompile(`arg\d+=\[(.*)\]`).FindAllStringSubmatch(call, -1) {
			command = append(command, strings.ReplaceAll(arg[1], "alice", r.user))
		}
		if grants := strings.Fields(regexp.MustCompile(`aux/IDgpu:(.*)`).FindStringSubmatch(call)[1]); len(grants) > 0 {
			write(r.t, r.path("home/aux", id+"gpu"), strings.Join(grants, "\n")+"\n")
		}
		_, log, status, _ = r.run(nil, command...)
		return log, status
	}
	r.t.Fatalf("the %s of job %s was not recorded", heading, id)
	return "", 0
}

func (r torque) qwrap(args ...string) (output string, status int) {
	stdout, stderr, status, _ := r.run(nil, append([]string{r.path("tree/bin/qwrap")}, args...)...)
	return stdout + stderr, status
}

func (r torque) sweep() {
	_, log, status, _ := r.run(nil, r.path("tree/libexec/gpulease/prolog"), "--pbs-sensor")
	equal(r.t, "the sensor's outcome", fmt.Sprint(log, status), "0")
}

func TestTorqueFollowsTheGrantUnderAnyNodeName(t *testing.T) {
	r := newTorque(t)
	log, _ := r.script("prologue on node2", "31.master", "PBS_MSHOST=node2", "PBS_NODENUM=0")
	contains(t, log, "has GPU 0", "GPU 1")
	write(t, r.path("home/mom_priv/jobs/31.master.JB"), "")
	contains(t, r.gpulease("env"), "export CUDA_VISIBLE_DEVICES=0,1;")

	log, status := r.script("prologue on node1", "0.master", "PBS_MSHOST=node10")
	equal(t, "the status on a node that the grant does not name", status, 1)
	contains(t, log, "its GPUs are on node1")
}

func TestTorqueSweepsDeadLeases(t *testing.T) {
	r := newTorque(t)
	write(t, r.path("home/aux/33[3].master"), "node1\n")
	log, _ := r.script("prologue on node1", "33[3].master")
	contains(t, log, "has GPU 0")
	write(t, r.path("home/mom_priv/jobs/33-3.master.JB"), "")
	r.sweep()
	equal(t, "the leases", strings.Join(r.leases(r.host), " "), "33[3].master")
	must(t, os.Remove(r.path("home/mom_priv/jobs/33-3.master.JB")))
	r.sweep()
	equal(t, "the leases", len(r.leases(r.host)), 0)
	contains(t, r.usage(), `"submitted":"2026-12-26T20:12:28`)
}

func TestTorqueLeasesOnEveryHost(t *testing.T) {
	r := newTorque(t)
	r.answer("qstat", "sed 's,node1-gpu/0,node1-gpu/3+node1-gpu/2,' torque-qstat-f.txt")
	r.configure("confine.enabled = true") // which must not meet the script's parent, the MoM
	write(t, r.path("home/mom_priv/prologue.parallel.site"), "#!/bin/sh\necho the site too >&2\n")
	log, status := r.script("prologue.parallel", "31.master", "PBS_NODENUM=1")
	equal(t, "the status", status, 0)
	contains(t, log, "the site too", "has GPU 2", "GPU 3")
	r.configure("")
	r.sweep()
	out, _ := r.qwrap("--gpu", "3", "--busy", "fail", "true")
	contains(t, out, "held by job 31.master")
	r.script("epilogue.parallel", "31.master", "PBS_NODENUM=1")
	equal(t, "the leases", len(r.leases(r.host)), 0)

	r.answer("qstat", "echo 'qstat: Unauthorized Request' >&2; exit 1")
	log, status = r.script("prologue.parallel", "31.master", "PBS_NODENUM=1")
	equal(t, "the status without a grant", status, 2)
	contains(t, log, "Unauthorized Request", "gpulease doctor")
}

func TestTorqueRefusesGPUsAsAGenericResource(t *testing.T) {
	r := newTorque(t)
	log, status := r.script("prologue on node1", "32.master", "PBS_MSHOST=node1")
	equal(t, "the status", status, 1)
	contains(t, log, "write -l nodes=1:gpus=2")
}

func TestTorqueShowsWhyAJobWaits(t *testing.T) {
	r := newTorque(t)
	r.gpulease("drain", "0", "--reason", "fan")
	contains(t, r.gpulease("doctor"), "FAULT  TORQUE GPUs: it still grants GPU 0", "pbsnodes -o")
	write(t, r.path("home/mom_priv/config"), "$prologalarm 5\n") // too short for a wait
	log, status := r.script("prologue on node1", "0.master", "PBS_MSHOST=node1")
	equal(t, "the status", status, 2)
	contains(t, log, "job 0.master waits on", "drained: fan")
	contains(t, read(r.path("calls")), "qalter -W comment=gpulease: waits on", "comment=gpulease: not started on", "drained: fan", " -a 2")

	write(t, r.path("home/mom_priv/config"), "")
	r.answer("qalter", r.path("tree/bin/gpulease")+" resume 0")
	log, status = r.script("prologue on node1", "0.master", "PBS_MSHOST=node1")
	equal(t, "the status once the GPU is back", status, 0)
	contains(t, log, "waits on", "has GPU 0")
}

// inPrivateEtc runs a command that sees directories of the site's in place of the host's cron table and login profiles.
func (r replay) inPrivateEtc(command string) string {
	if exec.Command("unshare", "-rm", "true").Run() != nil {
		r.t.Skip("no mount namespace can be made")
	}
	for _, dir := range []string{"cron.d", "profile.d", "csh/login.d"} {
		must(r.t, os.MkdirAll(r.path("etc", dir), 0o755))
	}
	stdout, stderr, _, _ := r.run(nil, "unshare", "-rm", "sh", "-c", fmt.Sprintf("mount --bind %s /etc && %s", r.path("etc"), command))
	return stdout + stderr
}

func TestTorqueSetupAndDoctor(t *testing.T) {
	r := newTorque(t)
	gpulease, sister := r.path("tree/bin/gpulease"), r.path("home/mom_priv/prologue.parallel")
	must(t, os.Remove(sister))
	contains(t, r.inPrivateEtc(gpulease+" doctor"), "prologue.parallel does not run gpulease's prolog",
		"without /etc/csh/login.d/gpulease.csh")

	r.answer("qmgr", "echo 'set server scheduling = True'")
	contains(t, r.inPrivateEtc(gpulease+" setup pbs --apply"), "nothing is changed", "set server operators += root@")
	r.answer("qmgr", "echo 'set server operators = root@"+r.host+"'")
	write(t, sister, "#!/bin/sh\necho CUDA_VISIBLE_DEVICES=$(pick) >/run/$1\n")
	contains(t, r.inPrivateEtc(gpulease+" setup pbs --apply"), "nothing is changed", "prologue.parallel assigns GPUs too")

	const site = "#!/bin/sh\nexport CUDA_VISIBLE_DEVICES=$(sed s/.*gpu// $PBS_GPUFILE)\n"
	write(t, sister, site)
	contains(t, r.inPrivateEtc(gpulease+" setup pbs --apply"), "Done. Jobs get GPUs with qsub -l nodes=1:gpus=1")
	report := r.inPrivateEtc(`sed -n 's/^\*.* root //p' /etc/cron.d/gpulease | env -i sh; ` + gpulease + " doctor")
	contains(t, report, "ok     TORQUE scripts", "ok     TORQUE sensor")
	equal(t, "doctor finds a fault", strings.Contains(report, "FAULT"), false)

	contains(t, r.inPrivateEtc(gpulease+" setup pbs --undo --apply"), "Done. TORQUE does not use gpulease")
	equal(t, "the site's script", read(sister), site)
	left, _ := filepath.Glob(r.path("etc/*/*/gpulease*"))
	equal(t, "the links for csh", len(left), 0)
}

func TestTorqueClusterView(t *testing.T) {
	r := newTorque(t)
	r.answer("qstat", "sed 's/job_state = C/job_state = R/' torque-qstat-f.txt;"+
		"sed 's/job_state = C/job_state = Q/;s/11/12/' torque-qstat-f.txt")
	contains(t, strings.Join(strings.Fields(r.gpulease("status", "--cluster", "--json")), ""),
		`"host":"node1"`, `{"label":"0","state":"leased","model":"","job":"11.master","user":"alice"`, `"job":"12.master"`, `"gpus":2`)
}

func TestTorqueQwrap(t *testing.T) {
	r := newTorque(t)
	write(t, r.path("train.sh"), "#!/bin/sh\n#PBS -t 1-2\necho \"[$1] [$2] on $CUDA_VISIBLE_DEVICES\"\n")
	out, status := r.qwrap("submit", "-d", "/", r.path("train.sh"), "it's\ntwo lines")
	equal(t, "the outcome", fmt.Sprint(out, status), "0")
	contains(t, read(r.path("calls")), "qsub -d / ", "/train.sh\n")

	// On a job's second host, with no scripts installed.
	write(t, r.path("home/aux/7.master"), "node2\nnode2\nnode1\n")
	write(t, r.path("home/aux/7.mastergpu"), "node2-gpu0\nnode10-gpu1\nnode1-gpu2\n")
	job := []string{"env", "PBS_JOBID=7.master", "PBS_ENVIRONMENT=PBS_BATCH", "PBS_NODEFILE=" + r.path("home/aux/7.master")}
	stdout, stderr, _, _ := r.run(nil,
		append(job, "PBS_NODENUM=1", "PBS_GPUFILE="+r.path("home/aux/7.mastergpu"), "sh", r.path("job.sh"), "F")...)
	contains(t, stdout+stderr, "[it's\ntwo lines] [F] on 2\n")

	must(t, os.Remove(r.path("home/aux/7.mastergpu")))
	script := fmt.Sprintf("%s 7.master %s users cpu nodes=1 batch '' && %s true", r.path("home/mom_priv/prologue"), r.user,
		r.path("tree/bin/qwrap"))
	_, stderr, _, _ = r.run(nil, append(job, "sh", "-c", script+"; exit")...)
	contains(t, stderr, "submit it with -l nodes=1:gpus=1")
}
