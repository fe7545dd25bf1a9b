package pbs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// release is the commit whose hook file and programs may still run after an upgrade.
const release = "740a154"

// buildRelease builds only the programs that PBS runs, and gpulease for its set-up.
var buildRelease = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(filepath.Dir(built), "release")
	out, err := exec.Command("sh", "-ec", `mkdir -p "$0"; git -C ../.. archive "$1" | tar -x -C "$0"; cd "$0"
		CGO_ENABLED=0 go build -trimpath -buildvcs=false -ldflags '-s -w -checklinkname=0' -o out/ ./gpulease ./prolog ./epilog`,
		dir, release).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, out)
	}
	return filepath.Join(dir, "out"), err
})

// install replaces the programs as make install does.
func (r replay) install(old bool) {
	if exec.Command("git", "cat-file", "-e", release).Run() != nil {
		r.t.Skip("this checkout has no history")
	}
	dir, err := buildRelease()
	must(r.t, err)
	for _, program := range []string{"bin/gpulease", "libexec/gpulease/prolog", "libexec/gpulease/epilog"} {
		source := filepath.Join(built, program)
		if old {
			source = filepath.Join(dir, filepath.Base(program))
		}
		must(r.t, os.Remove(r.path("tree", program)))
		must(r.t, os.Link(source, r.path("tree", program)))
	}
}

// oldRound is a round of the old program, which was under way during the upgrade.
func (r replay) oldRound(round func()) {
	r.install(true)
	round()
	r.install(false)
}

func TestAnUpgradeUnderJobsAndTheOldHookFile(t *testing.T) {
	r := newReplay(t)
	r.install(true)
	contains(t, r.gpulease("setup", "pbs", "--apply"), "Done.")
	oldHook := read(r.path("hook.py"))
	gpusOf := func(id string) string { return r.outcome(launch, id).Env["CUDA_VISIBLE_DEVICES"] }
	r.gpulease("drain", "2", "--reason", "fan")
	r.outcome(begin, "1.master")
	equal(t, "the old job's GPUs", gpusOf("1.master"), "0,1")
	r.outcome(begin, "3[1].master") // it is launched only after the upgrade

	r.install(false)
	equal(t, "the GPU of the job that was starting", gpusOf("3[1].master"), "3")
	equal(t, "the GPUs of the old job's next task", gpusOf("1.master"), "0,1")
	o := r.outcome(begin, "4.master")
	contains(t, o.Rejection, "held by job 1.master", "drained: fan", "held by job 3[1].master")
	equal(t, "the run_count after a refusal", o.RunCount, 0)
	r.outcome(epilogue, "1.master")
	equal(t, "the next job's rejection", r.outcome(begin, "4.master").Rejection, "")
	r.oldRound(func() { equal(t, "the old program's count", r.outcome(periodic, "").Vnodes["node1"]["gpu"], "3") })
	equal(t, "the next job's GPUs", gpusOf("4.master"), "0,1")
	equal(t, "the count", r.outcome(periodic, "").Vnodes["node1"]["gpu"], "3")

	must(t, os.RemoveAll(r.path("home/mom_priv/jobs")))
	r.outcome(periodic, "")
	equal(t, "the leases", len(r.leases(r.host)), 0)
	for _, id := range []string{"1.master", "3[1].master", "4.master"} {
		equal(t, "the usage records of "+id, strings.Count(r.usage(), `"job":"`+id+`"`), 1)
	}
	equal(t, "the hook file", read(r.path("hook.py")), oldHook)
	contains(t, r.gpulease("setup", "pbs", "--undo", "--apply", "--force"), "Done.")
	equal(t, "sched_config", read(r.path("home/sched_priv/sched_config")), "resources: \"ncpus, mem\"\n")
}

func TestAnUpgradeUnderTheScriptsAndTheOldSensor(t *testing.T) {
	r := newReplay(t)
	r.install(true)
	prologue, epilogue := r.scripts()
	start := func(id string) (log string, status, session int) {
		write(t, r.path("home/mom_priv/jobs", id+".JB"), "")
		_, log, status, session = r.run(nil, prologue, id, r.user, "users")
		return log, status, session
	}
	round := func() { r.run(nil, r.path("tree/libexec/gpulease/prolog"), "--pbs-sensor") }
	log, _, session := start("1.master")
	contains(t, log, "has GPU 0", "GPU 1")

	r.install(false)
	log, _, _ = start("2.master")
	contains(t, log, "has GPU 2", "GPU 3")
	r.oldRound(round)
	contains(t, read(r.path("calls")), `resources_available.gpu = "4"`)
	log, status, _ := start("3.master")
	equal(t, "the status on a full host", status, 2)
	contains(t, log, "held by job 1.master", "held by job 2.master")
	r.run(nil, epilogue, "1.master", r.user, "users", "train", fmt.Sprint(session))
	log, _, _ = start("3.master")
	contains(t, log, "has GPU 0", "GPU 1")

	must(t, os.RemoveAll(r.path("home/mom_priv/jobs")))
	round()
	equal(t, "the leases", len(r.leases(r.host)), 0)
	equal(t, "the usage records", strings.Count(r.usage(), "\n"), 3)
}
