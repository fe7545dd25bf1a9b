package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// lab is a Grid Engine with no hooks.
type lab struct {
	*cluster.Cell
	alice, bob cluster.Shell
	// named is Work that first notes its GPUs and what qstat calls its job.
	named string
}

func startLab(t *testing.T, gpus int) lab {
	t.Helper()
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: gpus, Bare: true})
	return lab{c, c.Alice(), c.Root().As("bob"), c.Write("named", fmt.Sprintf(`#!/bin/sh
umask 0
echo "$GPULEASE_GPUS $(qstat -j $JOB_ID | sed -n 's/^job_name: *//p')" >>%s
exec %s "$@"
`, c.Path("out/names"), c.Work()))}
}

// example copies a script of the lab to where its users can read it.
func (l lab) example(name string) string {
	script, err := os.ReadFile(example("name-convention", name))
	l.Check(err)
	return l.Write(name, strings.ReplaceAll(string(script), "node01", "node1"))
}

func (l lab) names() []string {
	return slices.Sorted(strings.SplitSeq(strings.TrimSpace(l.Read("out/names")), "\n"))
}

func (l lab) logs(who cluster.Shell, job, part string) {
	l.T.Helper()
	l.Await(fmt.Sprintf("%q in the log of job %s", part, job), func() bool { return strings.Contains(who.Log(job), part) })
}

// submit runs `qwrap FLAGS submit ARGS` as alice.
func (l lab) submit(flags string, args ...string) string {
	l.T.Helper()
	job, _, _ := strings.Cut(l.alice.Must("qwrap", slices.Concat(strings.Fields(flags), []string{"submit", "-terse"}, args)...), ".")
	return strings.TrimSpace(job)
}

func TestQwrapRunsTwelveJobsOnTwoGPUs(t *testing.T) {
	l := startLab(t, 2)
	// The first two keep both GPUs until the third has met the shortage.
	l.Started(l.submit("", "-N", "work10", l.named, "until", "go"))
	l.Started(l.submit("", "-N", "work11", l.named, "until", "go"))
	l.alice.MustSh(fmt.Sprintf(`for i in $(seq 12 17); do qwrap --delay 1 submit -N work$i %s 0.5; done`, l.named))
	l.bob.MustSh(fmt.Sprintf(`for i in $(seq 18 21); do qsub -N work$i %s %s 0.5; done`, l.example("train.sh"), l.named))
	l.logs(l.alice, "3", "is resubmitted as job")
	l.Signal("go")
	l.AssertClean()
	var works []string
	for _, line := range l.names() {
		index, name, _ := strings.Cut(line, " ")
		work, truthful := strings.CutPrefix(name, "G"+index+"-")
		equal(t, "a true name in "+line, truthful, true)
		works = append(works, work)
	}
	slices.Sort(works)
	equal(t, "the work", strings.ReplaceAll(strings.Join(works, " "), "work", ""), "10 11 12 13 14 15 16 17 18 19 20 21")
	equal(t, "finished", len(l.Finished()), 12)
	contains(t, l.alice.Log("3"), "(try 1 of 1000)")
}

func TestQwrapKeepsIDsThatMatter(t *testing.T) {
	l := startLab(t, 1)
	holder := l.submit("", l.Work(), "until", "go")
	l.Started(holder)
	first := l.submit("--delay 1", "-h", l.Work())
	then := l.alice.Qsub("-hold_jid", first, "-b", "y", "cp", l.Path("out/finished"), "seen")
	array := l.submit("", "-t", "1-2", "-N", "arr", l.named)
	// Its status 99 would be lost, so this one waits.
	within := l.alice.Qsub("-t", "1-1", l.Write("within", "#!/bin/sh\nqwrap "+l.Work()+"\ntrue\n"))
	l.alice.Must("qrls", first)
	l.logs(l.alice, first, "requeued, to start in")
	l.logs(l.alice, first, "since job "+then+" depends on it")
	l.logs(l.alice, array, "requeued, and not resubmitted")
	l.logs(l.alice, within, "in line")
	interactive := make(chan string)
	go func() {
		out, _ := l.alice.Sh("qrsh -now n qwrap --timeout 0 true 2>&1; echo status $?")
		interactive <- out
	}()
	contains(t, <-interactive, "it is interactive", "status 75")

	l.Signal("go")
	l.AssertClean()
	want := []string{holder + ".1", first + ".1", array + ".1", array + ".2", within + ".1"}
	slices.Sort(want)
	equal(t, "finished", fmt.Sprint(l.Finished()), fmt.Sprint(want))
	contains(t, "\n"+l.Read(l.alice.Home(), "seen"), "\n"+first+".1\n")
	equal(t, "the array's name", fmt.Sprint(l.names()), "[0 arr 0 arr]")
}

func TestQwrapLeavesOnceAndGivesUp(t *testing.T) {
	l := startLab(t, 2)
	l.Started(l.submit("--gpu 0", l.Work(), "until", "go"))
	// The second qwrap would find GPU 1 free, but the copy is to do that work.
	careless := l.alice.Qsub("-N", "careless", l.Write("careless", "#!/bin/sh\nqwrap --gpu 0 --tries 1 --delay 1 "+l.Work()+"\n[ $JOB_ID = 2 ] && qwrap "+l.Work()+"\n"))
	l.logs(l.alice, careless, "this command does not run")
	l.logs(l.alice, "3", "gives up, since it has been queued again 1 time")
	equal(t, "runs", len(l.Starts("")), 1)

	// Once a command has run, a copy would run it again.
	half := l.alice.Qsub(l.Write("half", "#!/bin/sh\nqwrap true\nqwrap --gpu 0 "+l.named+"\n"))
	l.logs(l.alice, half, "part of its work has run")
	l.Signal("go")
	l.AssertClean()
	equal(t, "names", fmt.Sprint(l.names()), "[0 G0-half]")
}

func TestQwrapNamesStayTrue(t *testing.T) {
	l := startLab(t, 2)
	// Two that ask for one GPU must not keep each other from it.
	l.alice.MustSh(fmt.Sprintf("for n in g1_a G1-b; do qwrap --busy wait submit -N $n %s; done", l.named))
	l.AwaitEnd()
	equal(t, "names that ask for a GPU", fmt.Sprint(l.names()), "[1 G1-b 1 g1_a]")

	// The name that qwrap gave asks for no GPU in a later run, nor is what -V brings an allocation.
	again := l.Write("again", "#!/bin/sh\n[ $RESTARTED = 0 ] && { qwrap --gpu 1 true; exit 99; }\nqwrap "+l.named+"\n"+l.Work()+" until go\n")
	job := strings.TrimSpace(l.alice.MustSh("CUDA_VISIBLE_DEVICES=1 SGE_GPU=1 qsub -terse -V " + again))
	l.Started(job)
	contains(t, l.Read("out/names"), "0 G0-again\n")
	l.Await("the name to be taken back", func() bool { return strings.Contains(l.alice.Must("qstat"), " again ") })
	l.Signal("go")
	l.AwaitEnd()
}

func TestQwrapOffASubmitHost(t *testing.T) {
	l := startLab(t, 1)
	l.Root().Must("qconf", "-ds", "node1")
	first := l.submit("", l.Work(), "until", "go")
	l.Started(first)
	contains(t, l.alice.Log(first), "is not renamed", "submit host")
	equal(t, "the holder", l.Status("node1").GPUs[0].Job, first+".1")
	second := l.submit("--delay 1", l.Work())
	l.logs(l.alice, second, "cannot be resubmitted")
	l.Signal("go")
	l.AssertClean()
	equal(t, "finished", fmt.Sprint(l.Finished()), fmt.Sprintf("[%s.1 %s.1]", first, second))
}

func TestQwrapUnderASitesRestrictions(t *testing.T) {
	l := startLab(t, 1)
	holder := l.submit("", l.Work(), "until", "go")
	l.Started(holder)
	// Any server JSV brings jsv_allowed_mod into force, which by default leaves out -a.
	jsv := l.Write("jsv", "#!/bin/sh\nwhile read -r word _; do case $word in START) echo STARTED;; BEGIN) echo RESULT STATE ACCEPT;; QUIT) exit;; esac; done\n")
	l.Root().MustSh("qconf -sconf | sed -e 's|^jsv_url.*|jsv_url " + jsv + "|' -e 's/^qmaster_params.*/qmaster_params FORBID_RESCHEDULE=true/' >global; qconf -Mconf $PWD/global")
	l.Await("the execd to take the setting", func() bool {
		_, err := l.alice.Run("qsub", "-sync", "y", "-b", "y", "grep", "forbid_reschedule=1", "$SGE_JOB_SPOOL_DIR/config")
		return err == nil
	})
	task, plain := l.submit("", "-t", "1-1", l.Work()), l.submit("--delay 1", l.Work())
	l.logs(l.alice, task, "FORBID_RESCHEDULE")
	l.logs(l.alice, plain, "is resubmitted")
	contains(t, l.alice.Log(plain), "cannot be delayed", "try 1 of")
	l.Signal("go")
	l.AssertClean()
	equal(t, "finished", len(l.Finished()), 3)
}

func TestQwrapSubmitStartsAScriptAsQsubWould(t *testing.T) {
	l := startLab(t, 2)
	const flags = "--busy wait"
	odd := []string{"a b", "it's!", "$HOME\n#$ -N no", ""}
	script := l.Write("args.sh", "#!/bin/bash -u\n#$ -j y\nprintf '[%s]' $- \"$@\"\n#$ -v LATE=directive\necho $LATE\n")
	held := l.submit(flags, append([]string{"-h", script}, odd...)...)
	l.Write("args.sh", "edited")
	l.alice.Must("qrls", held)
	binary := l.submit(flags, "-b", "y", "echo", "$SGE_GPU", "|", "tr", "01", "xx")
	piped := strings.TrimSpace(l.alice.MustSh("echo 'echo from $JOB_NAME' | qwrap " + flags + " submit -terse"))
	notified := l.submit(flags, "-notify", l.Write("notify", "#!/bin/sh\ntrap 'echo warned; exit' USR2\necho ready\nwhile :; do sleep 0.1; done\n"))
	l.logs(l.alice, notified, "ready")
	l.alice.Must("qdel", notified)
	l.AwaitEnd()
	contains(t, l.Read(l.alice.Home(), "args.sh.o"+held), "[huB][a b][it's!][$HOME\n#$ -N no][]directive")
	equal(t, "the binary's output", l.Read(l.alice.Home(), "echo.o"+binary), "x\n")
	contains(t, l.alice.Log(piped), "from STDIN")
	contains(t, l.alice.Log(notified), "warned")

	l.Root().Must("qconf", "-mattr", "queue", "shell_start_mode", "posix_compliant", "all.q")
	want := map[string]string{
		l.submit(flags, l.Write("bash", "#!/bin/false\n#$ -S /bin/bash\necho ${BASH_VERSION:+bash}\n")): "bash\n",
		l.submit(flags, "-S", "/bin/cat", l.Write("cat", "no shell\n")):                                 "no shell\n",
	}
	if _, err := os.Stat("/bin/tcsh"); err == nil {
		want[l.submit(flags, "-S", "/bin/tcsh", l.Write("csh", "echo $#argv $argv[2]\n"), "a", "b!")] = "2 b!\n"
		line := l.Write("line", "qwrap --inside || exec qwrap --busy wait tcsh \"$0\" $argv:q\necho $#argv $?SGE_GPU\n")
		want[l.alice.Qsub("-S", "/bin/tcsh", line, "a b")] = "1 1\n"
	}
	l.AwaitEnd()
	for job, part := range want {
		contains(t, l.alice.Log(job), part)
	}
	out, _ := l.alice.Sh("qwrap submit missing.sh; qwrap submit /bin/true; echo $?")
	contains(t, out, "missing.sh: No such file", "-b y", "2\n")
}

func TestQwrapInALeasedJob(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 3})
	alice := c.Alice()
	other := alice.Qsub("-l", "gpu=1", c.Work(), "until", "go")
	equal(t, "the first job's GPU", c.Started(other).GPUs, "0")
	whole := strings.TrimSpace(alice.Must("qwrap", "submit", "-terse", "-l", "gpu=2", c.Work()))
	split := alice.Qsub("-l", "gpu=2", c.Write("split", "#!/bin/sh\nfor i in 1 2 3; do "+c.Bin("qwrap")+" "+c.Work()+" 0.3 & done; wait\n"))
	none := alice.Qsub("-b", "y", c.Bin("qwrap"), c.Work())
	c.AwaitEnd(whole, split, none)
	equal(t, "a wrapped job's GPUs", c.Started(whole).Visible, "1,2")
	equal(t, "commands of one job", len(c.Starts(split)), 3)
	equal(t, "runs without a request", len(c.Starts(none)), 0)
	contains(t, alice.Log(none), "-l gpu=1")
	booked := strings.Fields(alice.Must("qwrap", "-n", "2", "submit", "-terse", c.Work()))
	equal(t, "the GPUs of a job that asked only qwrap", c.Started(booked[len(booked)-1]).Visible, "1,2")
	out, _ := alice.Run("qwrap", "--gpu", "1", "submit", c.Work())
	contains(t, out, "add -l gpu=NUMBER")
	c.Signal("go")
	c.AssertClean()
}

func TestNameConventionExample(t *testing.T) {
	l := startLab(t, 2)
	l.Root().MustSh(`{ qconf -sc; echo 'gpu gpu INT <= YES YES 0 0'; } >complexes; qconf -Mc complexes; qconf -mattr exechost complex_values gpu=2 node1`)
	byHand := l.bob.Qsub(l.example("by-hand.sh"))
	l.Await("the job that only has a name", func() bool { return strings.Contains(l.bob.Must("qstat", "-s", "r"), "g0_jobname") })
	out, _ := l.alice.On("node1").Run("qwrap", "-n", "2", "--busy", "fail", "true")
	contains(t, out, "GPU 0: named by job "+byHand+".1")

	cpu := l.alice.Qsub(l.example("preprocess.sh"), "nice")
	l.AwaitEnd(l.alice.Qsub(l.example("train.sh"), l.named), cpu)
	contains(t, l.alice.Log(cpu), "19\n")
	check := l.Write("sanity_check.sh", "#!/bin/sh\necho $GPULEASE_GPUS >>"+l.Path("out/tested")+"\n")
	l.AwaitEnd(l.alice.Qsub("-v", "SANITY_CHECK="+check, l.example("checked.sh"), l.named))
	equal(t, "tests", l.Read("out/tested"), "1\n1\n")

	both := l.submit("-n 2 --delay 1", l.example("unchanged.sh"), l.named)
	l.logs(l.alice, both, "(g0_jobname)")
	l.bob.Must("qdel", byHand)
	l.AssertClean()
	equal(t, "names", fmt.Sprint(l.names()), "[0,1 G0+1-simulate 1 G1-checked 1 G1-train]")
}
