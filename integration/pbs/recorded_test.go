package pbs

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// The files in testdata were recorded on OpenPBS 23.06.06.

// The types of event.
const (
	begin    = 64
	epilogue = 256
	launch   = 2048
	periodic = 4096
	attach   = 16384
)

type event struct {
	Type    int                `json:"type"`
	Node    string             `json:"local_nodename"`
	Vnodes  []string           `json:"vnode_list"`
	Primary bool               `json:"in_ms_mom"`
	Stdout  string             `json:"stdout_file"`
	Stderr  string             `json:"stderr_file"`
	PID     int                `json:"pid"`
	Job     map[string]*string `json:"job"`
	Env     map[string]string  `json:"env"`   // the job's variables, at launch
	Files   []string           `json:"files"` // in mom_priv/jobs
}

// outcome is what a hook has changed.
type outcome struct {
	Rejection string
	Reason    string
	Calls     []string
	Used      []string
	Env       map[string]string
	Vnodes    map[string]map[string]string
	RunCount  int
	Delayed   bool
}

// replay is a host on which PBS's clients answer from the recordings, and log their calls.
type replay struct {
	site
	host, user string
	environ    []string
}

func newReplay(t *testing.T) replay {
	t.Parallel()
	hostname, err := os.Hostname()
	must(t, err)
	me, err := user.Current()
	must(t, err)
	r := replay{newSite(t), strings.ToLower(strings.Split(hostname, ".")[0]), me.Username, nil}
	r.configure("")
	r.simulate(r.host)
	must(t, exec.Command("cp", "-r", "testdata", r.path("recorded")).Run())
	write(t, r.path("pbs.conf"), fmt.Sprintf("PBS_EXEC=%s\nPBS_HOME=%s\n", r.path("exec"), r.path("home")))
	write(t, r.path("home/sched_priv/sched_config"), "resources: \"ncpus, mem\"\n")
	write(t, r.path("home/mom_priv/config"), "")
	write(t, r.path("home/spool/.keep"), "")
	for name, answer := range map[string]string{
		"qmgr": `case "$2" in "list server") cat server.txt;; "list hook") cat hooks.txt;; import*) cat >../hook.py;;
			"") cat >>../calls;; esac`,
		"pbsnodes": "cat pbsnodes.txt", "qselect": "echo 5.master", "qstat": "cat qstat-f.txt",
		"printjob.bin": "cat printjob.txt", "qalter": "",
	} {
		r.answer(name, answer)
	}
	return r
}

// answer makes a client log its call, and run a command among the recordings.
func (r replay) answer(client, command string) {
	write(r.t, r.path("exec/bin", client),
		fmt.Sprintf("#!/bin/sh\ncd %s\necho %s \"$@\" >>../calls\n%s\n", r.path("recorded"), client, command))
}

// run starts a command as the MoM does: from a parent with a session of its own, whose id it returns.
func (r replay) run(stdin []byte, command ...string) (stdout, stderr string, status, session int) {
	r.t.Helper()
	cmd := exec.Command("/bin/sh", append([]string{"-c", `"$@"; exit $?`, "sh"}, command...)...)
	var out, log bytes.Buffer
	cmd.Env = append([]string{"PBS_CONF_FILE=" + r.path("pbs.conf"), "PATH=/usr/bin:/bin"}, r.environ...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = bytes.NewReader(stdin), &out, &log, &syscall.SysProcAttr{Setsid: true}
	must(r.t, cmd.Start())
	_ = cmd.Wait()
	return out.String(), log.String(), cmd.ProcessState.ExitCode(), cmd.Process.Pid
}

func (r replay) gpulease(args ...string) string {
	stdout, stderr, _, _ := r.run(nil, append([]string{r.path("tree/bin/gpulease")}, args...)...)
	return stdout + stderr
}

// withHook has set-up hand the hook file to the server.
func withHook(t *testing.T) replay {
	r := newReplay(t)
	contains(t, r.gpulease("setup", "pbs", "--apply"), "Done.")
	return r
}

// event finds a recording, and makes it this user's. changes are pairs of a job attribute and its value.
func (r replay) event(kind int, id, node string, changes ...string) event {
	for line := range strings.Lines(strings.ReplaceAll(read("testdata/events.jsonl"), "/var/spool/pbs", r.path("home"))) {
		var e event
		must(r.t, json.Unmarshal([]byte(line), &e))
		if e.Type == kind && e.Node == node && (e.Job == nil || *e.Job["id"] == id) {
			for pair := range slices.Chunk(append(changes, "euser", r.user), 2) {
				if e.Job != nil {
					e.Job[pair[0]] = &pair[1]
				}
			}
			return e
		}
	}
	r.t.Fatalf("event %d of job %s on %s was not recorded", kind, id, node)
	return event{}
}

// send runs the hook, and returns also what that wrote to the job's standard error.
func (r replay) send(e event) (o outcome, log string) {
	r.t.Helper()
	for _, name := range e.Files {
		write(r.t, r.path("home/mom_priv/jobs", name), "")
	}
	data, err := json.Marshal(e)
	must(r.t, err)
	python, err := exec.LookPath("python3")
	if err != nil {
		r.t.Skip("python3 is not installed")
	}
	stdout, log, _, _ := r.run(data, python, "-B", r.path("recorded/pbs.py"), r.path("hook.py"))
	if err := json.Unmarshal([]byte(stdout), &o); err != nil {
		r.t.Fatalf("%v: %s%s", err, stdout, log)
	}
	return o, log
}

func (r replay) outcome(kind int, id string, changes ...string) outcome {
	r.t.Helper()
	o, _ := r.send(r.event(kind, id, "node1", changes...))
	return o
}

func TestSetupDefinesWhatTheHookNeeds(t *testing.T) {
	r := withHook(t)
	contains(t, read(r.path("calls")), "create resource gpu type=long,flag=nh", `order="900"`, `enabled="true"`, "scheduler_iteration=30")
	equal(t, "sched_config", read(r.path("home/sched_priv/sched_config")),
		"resources: \"ncpus, mem, gpu, gpu_mem, gpu_type, gpu_cc, gpu_share, gpu_whole\"\n")
	contains(t, r.gpulease("setup", "pbs", "--undo", "--apply"), "Done.")
	equal(t, "sched_config", read(r.path("home/sched_priv/sched_config")), "resources: \"ncpus, mem\"\n")
}

func TestSetupBeforeRelease13(t *testing.T) {
	r := newReplay(t)
	qmgr := r.path("exec/bin/qmgr")
	write(t, qmgr, read(qmgr)+`test "$2" != "list resource" || { echo "qmgr: Illegal object type: resource." >&2; exit 1; }`+"\n")
	write(t, r.path("home/server_priv/resourcedef"), "licence type=long")
	contains(t, r.gpulease("setup", "pbs", "--apply"), "restart it")
	contains(t, read(r.path("home/server_priv/resourcedef")), "licence type=long\ngpu type=long flag=nh\n")
	contains(t, r.gpulease("setup", "pbs"), `"resources:" line`)
}

func TestHookServesAJob(t *testing.T) {
	r := withHook(t)
	equal(t, "the rejection", r.outcome(begin, "1.master").Rejection, "")
	o, log := r.send(r.event(launch, "1.master", "node1"))
	equal(t, "the job's GPUs", o.Env["CUDA_VISIBLE_DEVICES"], "0,1")
	contains(t, log, "job 1.master on "+r.host+" has GPU 0")

	task := exec.Command("sleep", "600")
	task.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	must(t, task.Start())
	attached := r.event(attach, "1.master", "node1")
	attached.PID = task.Process.Pid
	o, log = r.send(attached)
	must(t, task.Process.Kill())
	_ = task.Wait()
	equal(t, "what a second task is told", o.Rejection+log, "")
	contains(t, read(r.path("state", r.host, "ledger.json")), fmt.Sprint(",", attached.PID, "]"))

	o = r.outcome(periodic, "")
	equal(t, "the count, held GPUs included", o.Vnodes["node1"]["gpu"], "4")
	equal(t, "the largest free card's size, as it is sold", o.Vnodes["node1"]["gpu_mem"], "40960mb")
	contains(t, o.Vnodes["node1"]["gpu_state"], "0~leased~T4~1.master")

	write(t, r.path("home/spool/1.master.ER"), "the job's own\n")
	equal(t, "the calls", len(r.outcome(epilogue, "1.master").Calls), 0)
	equal(t, "the leases", len(r.leases(r.host)), 0)
	contains(t, r.usage(), `"submitted":"2026-12-25T14:20:41`)
	contains(t, read(r.path("home/spool/1.master.ER")), "the job's own\ngpulease: GPU 0")
}

func TestHookGivesEachKindOfJobItsShare(t *testing.T) {
	for _, c := range []struct{ id, node, want string }{
		{"2.master", "node1", ""}, {"3[1].master", "node1", "3"}, {"4.master", "node1", "0,1"}, {"4.master", "node2", "0"},
	} {
		t.Run(c.id+" on "+c.node, func(t *testing.T) {
			r := withHook(t)
			r.send(r.event(begin, c.id, c.node))
			r.outcome(periodic, "") // a sister has no job files yet, and must keep its lease
			equal(t, "the leases", strings.Join(r.leases(r.host), " "), c.id)
			o, _ := r.send(r.event(launch, c.id, c.node))
			visible, set := o.Env["CUDA_VISIBLE_DEVICES"]
			equal(t, "the job's GPUs", fmt.Sprint(set, visible), fmt.Sprint(true, c.want))
		})
	}
}

func TestHookReplacesTheSubmittersContainerVariables(t *testing.T) {
	for _, c := range []struct{ id, runtime, apptainer string }{
		{"1.master", "GPU-HOST-0,GPU-HOST-1", "removed"}, {"3[1].master", "GPU-HOST-3", "3"}, {"2.master", "void", ""},
	} {
		t.Run(c.id, func(t *testing.T) {
			r := withHook(t)
			r.outcome(begin, c.id)
			e := r.event(launch, c.id, "node1")
			e.Env = map[string]string{"NVIDIA_VISIBLE_DEVICES": "all", "APPTAINERENV_CUDA_VISIBLE_DEVICES": "7", "MINE": "kept"}
			o, _ := r.send(e)
			apptainer, set := o.Env["APPTAINERENV_CUDA_VISIBLE_DEVICES"]
			if !set {
				apptainer = "removed"
			}
			equal(t, "Apptainer's GPUs", apptainer, c.apptainer)
			equal(t, "the container runtime's GPUs", o.Env["NVIDIA_VISIBLE_DEVICES"], strings.ReplaceAll(c.runtime, "HOST", r.host))
			equal(t, "the job's own variable", o.Env["MINE"], "kept")
		})
	}
}

func TestHookRefusesWithoutAHold(t *testing.T) {
	r := withHook(t)
	r.simulate(r.host, 0, 1, 3)
	o := r.outcome(begin, "1.master")
	contains(t, o.Rejection, "need 2 GPUs, 1 free", "used from outside")
	equal(t, "the first refusal", fmt.Sprint(o.Vnodes["node1"]["gpu"], " ", o.RunCount, o.Delayed), "1 0 false")
	o = r.outcome(begin, "1.master", "run_version", "3")
	equal(t, "a repeated refusal", fmt.Sprint(o.Vnodes["node1"]["gpu"], " ", o.RunCount, o.Delayed), "1 0 true")
	o = r.outcome(begin, "3[1].master", "run_version", "3")
	equal(t, "a subjob's repeated refusal", fmt.Sprint(o.Vnodes["node1"]["gpu"], " ", o.RunCount, o.Delayed), "0 0 false")
	contains(t, strings.Join(r.outcome(launch, "1.master").Calls, " "), "rerun")
}

func TestHookKeepsRoomForItsLaunch(t *testing.T) {
	r := withHook(t)
	o := r.outcome(begin, "2.master", "Resource_List", "file=1kb,ncpus=1,pvmem=20mb")
	equal(t, "the calls", fmt.Sprint(o.Calls), "[limit pvmem=256mb limit file=64mb]")
	equal(t, "the calls", len(r.outcome(begin, "2.master", "Resource_List", "file=1gb,pvmem=0b").Calls), 0)
}

func TestHookSweepsAndTellsRunsApart(t *testing.T) {
	r := withHook(t)
	r.outcome(begin, "1.master")
	r.outcome(begin, "1.master", "run_version", "2")
	r.outcome(epilogue, "1.master")
	equal(t, "the leases after the first run's late epilogue", strings.Join(r.leases(r.host), " "), "1.master")
	must(t, os.RemoveAll(r.path("home/mom_priv/jobs")))
	r.outcome(periodic, "")
	equal(t, "the leases", len(r.leases(r.host)), 0)
}

func TestHookTestsGPUsAtLaunch(t *testing.T) {
	r := withHook(t)
	write(t, r.path("check.sh"), "#!/bin/sh\ntouch "+r.path("checked")+"\ntest $GPULEASE_GPUS != 0\n")
	r.configure(fmt.Sprintf("health.check = %q", r.path("check.sh")))
	r.outcome(begin, "1.master")
	if _, err := os.Stat(r.path("checked")); err == nil {
		t.Fatal("the check has run while the MoM was blocked")
	}
	o, log := r.send(r.event(launch, "1.master", "node1"))
	equal(t, "the job's GPUs", o.Env["CUDA_VISIBLE_DEVICES"], "1,2")
	contains(t, log, "GPU 0 is quarantined")
}

func TestHookRequeuesOnlyForQwrap(t *testing.T) {
	r := withHook(t)
	marker := r.outcome(launch, "1.master").Env["GPULEASE_PBS_REQUEUE"]
	equal(t, "the calls", len(r.outcome(epilogue, "1.master", "Exit_status", "99").Calls), 0)
	write(t, marker, "")
	must(t, os.Chtimes(marker, time.Time{}, time.Now().Add(time.Hour)))
	o := r.outcome(epilogue, "1.master", "Exit_status", "99")
	equal(t, "the calls", fmt.Sprint(o.Calls, o.Delayed), "[rerun] true")
}

func TestHookFollowsCgroups(t *testing.T) {
	r := newReplay(t)
	r.configure(`resource = "ngpus"`)
	r.answer("pbsnodes", "sed 's/[.]gpu/.ngpus/; /ngpus =/d' pbsnodes.txt")
	contains(t, r.gpulease("setup", "pbs", "--apply"), "Done.")
	write(t, r.path("home/mom_priv/hooks/pbs_cgroups.HK"), "event=execjob_begin\n")
	write(t, r.path("home/mom_priv/hooks/pbs_cgroups.CF"), `{"cgroup": {"devices": {"enabled": true}}}`)
	request := []string{"exec_vnode", "(node1:ngpus=2:ncpus=1)"}
	contains(t, r.outcome(begin, "1.master", request...).Rejection, "has granted the job no GPU")
	granted := fmt.Sprintf("GPU-%s-0,GPU-%[1]s-3", r.host)
	write(t, r.path("home/aux/1.master.env"), "CUDA_VISIBLE_DEVICES="+granted+"\nCUDA_DEVICE_ORDER=PCI_BUS_ID\n")
	equal(t, "the job's GPUs", r.outcome(launch, "1.master", request...).Env["CUDA_VISIBLE_DEVICES"], granted)
}

func TestHookOnAHostWithoutGpulease(t *testing.T) {
	r := withHook(t)
	must(t, os.RemoveAll(r.path("tree")))
	equal(t, "a CPU job's rejection", r.outcome(begin, "2.master").Rejection, "")
	o := r.outcome(begin, "1.master")
	contains(t, o.Rejection, "gpulease: ")
	equal(t, "the count", o.Vnodes["node1"]["gpu"], "0")
}

// scripts links the prologue and the epilogue as set-up does, and returns their paths.
func (r replay) scripts() (prologue, epilogue string) {
	prologue, epilogue = r.path("home/mom_priv/prologue"), r.path("home/mom_priv/epilogue")
	must(r.t, os.Symlink(r.path("tree/libexec/gpulease/prolog"), prologue))
	must(r.t, os.Symlink(r.path("tree/libexec/gpulease/epilog"), epilogue))
	write(r.t, r.path("home/mom_priv/jobs/1.master.JB"), "")
	return prologue, epilogue
}

func TestScriptsServeAJob(t *testing.T) {
	r := newReplay(t)
	prologue, epilogue := r.scripts()
	write(t, prologue+".site", "#!/bin/sh\necho site $1\n")
	stdout, log, status, session := r.run(nil, prologue, "1.master", r.user, "users")
	equal(t, "the outcome", fmt.Sprint(stdout, status), "site 1.master\n0")
	contains(t, log, "has GPU 0", "GPU 1")
	contains(t, r.gpulease("env"), "export CUDA_VISIBLE_DEVICES=0,1;")
	equal(t, "the calls", read(r.path("calls")), "printjob.bin "+r.path("home/mom_priv/jobs/1.master.JB")+"\nqstat -f 1.master\n")

	for _, want := range []string{"gpulease: GPU 0", ""} {
		_, log, status, _ = r.run(nil, epilogue, "1.master", r.user, "users", "train", fmt.Sprint(session), "ncpus=1", "cput=0", "workq",
			"null", "0")
		contains(t, log, want)
		equal(t, "the status, and the leases", status+len(r.leases(r.host)), 0)
	}

	write(t, prologue+".site", "#!/bin/sh\nexit 1\n")
	_, _, status, _ = r.run(nil, prologue, "1.master", r.user, "users")
	equal(t, "the status of the site's prologue", status, 1)
	equal(t, "the leases", len(r.leases(r.host)), 0)
}

func TestPrologueRefusesWithoutAHold(t *testing.T) {
	r := newReplay(t)
	prologue, _ := r.scripts()
	r.simulate(r.host, 0, 1, 2)
	_, log, status, _ := r.run(nil, prologue, "1.master", r.user, "users")
	equal(t, "the status", status, 2)
	contains(t, log, "need 2 GPUs, 1 free")
	contains(t, read(r.path("calls")), `resources_available.gpu = "1"`, "qalter -W run_count=0 1.master", "comment=gpulease: not started")

	r.simulate(r.host)
	r.run(nil, r.path("tree/libexec/gpulease/prolog"), "--pbs-sensor")
	contains(t, read(r.path("calls")), `resources_available.gpu = "4"`)
}

func TestClusterView(t *testing.T) {
	r := newReplay(t)
	contains(t, r.gpulease("status", "--cluster"), "node1", "node2", "alice", "5.master", "waiting")
}
