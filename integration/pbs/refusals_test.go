package pbs

import (
	"fmt"
	"strings"
	"testing"
)

const abort = 262144

func TestHookForgivesASistersRefusal(t *testing.T) {
	r := withHook(t)
	r.simulate(r.host, 0, 1, 2, 3)
	o, _ := r.send(r.event(begin, "4.master", "node2"))
	equal(t, "the sister's calls", fmt.Sprint(o.Calls), "[rerun]")
	contains(t, o.Reason, "gpulease: not started on node2", "used from outside")

	r.simulate(r.host)
	first := r.event(begin, "4.master", "node1", "run_count", "5", "run_version", "9", "Exit_status", "-16")
	r.send(first)
	first.Type = epilogue
	o, _ = r.send(first)
	equal(t, "the first host's answer", fmt.Sprint(o.RunCount, o.Delayed), "4 true")

	third := r.event(begin, "4.master", "node2")
	r.send(third)
	third.Type = abort
	r.send(third)
	equal(t, "the leases, and the usage records", fmt.Sprint(r.leases(r.host), r.usage()), "[]")
}

func TestHookLetsAReservationsSubjobWait(t *testing.T) {
	r := withHook(t)
	r.gpulease("drain", "3")
	again := []string{"queue", "R7", "run_version", "3"}
	o := r.outcome(begin, "3[1].master", again...)
	equal(t, "the rejection", o.Rejection, "")
	contains(t, o.Reason, "drained")
	r.gpulease("resume", "3")
	equal(t, "the job's GPU", r.outcome(launch, "3[1].master", again...).Env["CUDA_VISIBLE_DEVICES"], "3")
}

func TestHookEndsAJobWhoseGPUIsNotBooked(t *testing.T) {
	r := withHook(t)
	scatter := []string{"Resource_List", "ncpus=2,place=scatter"}
	r.answer("qstat", "sed 's/Resource_List.nodect = 1/Resource_List.nodes = 1:ppn=2/' qstat-f.txt")
	r.outcome(begin, "2.master", scatter...)
	o := r.outcome(launch, "2.master", scatter...)
	contains(t, o.Rejection, "-l select=1:ncpus=2:gpu=9")
	equal(t, "the calls", len(o.Calls), 0)
	r.answer("qstat", "cat qstat-f.txt") // as after a queue's default
	equal(t, "the rejection", r.outcome(launch, "2.master", scatter...).Rejection, "")
}

func TestHookKeepsNamesTrue(t *testing.T) {
	for _, c := range []struct{ id, name, setting, want string }{
		{"1.master", "G3-train", "", "qalter -N G0+1-train 1.master"},
		{"1.master", "g16_water", "", ""},
		{"1.master", "train", "job.name_after_gpus = true", "qalter -N G0+1-train 1.master"},
		{"2.master", "G0-prepare", "", "qalter -N prepare 2.master"},
		{"3[1].master", "G0-sweep", "", "qalter -N sweep 3[].master"},
		{"3[1].master", "sweep", "job.name_after_gpus = true", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := withHook(t)
			r.configure(c.setting)
			r.outcome(periodic, "")
			r.gpulease("drain", map[bool]string{true: "3", false: "2"}[c.id == "1.master"])
			r.outcome(begin, c.id, "Job_Name", c.name)
			r.outcome(launch, c.id, "Job_Name", c.name)
			r.outcome(launch, c.id, "Job_Name", c.name) // a task
			calls := read(r.path("calls"))
			equal(t, "the renaming", strings.Count(calls, "qalter"), min(len(c.want), 1))
			contains(t, calls, c.want)
		})
	}
}

func TestSetupRefusesBeforeAnyChange(t *testing.T) {
	r := newReplay(t)
	r.answer("pbsnodes", "sed '/gpu_/d; s/[.]gpu /.ngpus /' pbsnodes.txt")
	contains(t, r.gpulease("setup", "pbs", "--apply"), "nothing is changed", "node1, node2: GPUs are counted as ngpus",
		`resource = "ngpus"`)
	equal(t, "something was created", strings.Contains(read(r.path("calls")), "create"), false)
	contains(t, r.gpulease("doctor"), "FAULT  node1, node2: GPUs are counted as ngpus")
	contains(t, r.gpulease("setup", "pbs", "--force"), "note: node1, node2: GPUs are counted as ngpus", "Add --apply")
}

func TestUndoMindsJobs(t *testing.T) {
	r := withHook(t)
	r.answer("qmgr", `case "$2" in "list server") cat server.txt;; "list resource") printf 'Resource gpu\n    type = long\n';;
		"delete resource gpu") echo "Resource busy on job" >&2; exit 1;; esac`)
	r.outcome(launch, "1.master")
	contains(t, r.gpulease("setup", "pbs", "--undo", "--apply"), "job 1.master: it holds GPUs", "job 5.master: it waits for gpu")
	contains(t, r.gpulease("setup", "pbs", "--undo", "--apply", "--force"), "Done.")
	contains(t, read(r.path("calls")), "set server resources_available.gpu=0")
	equal(t, "sched_config", read(r.path("home/sched_priv/sched_config")), "resources: \"ncpus, mem, gpu\"\n")
}
