package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

// launch runs the launcher after a line of bash, and returns its output and its status.
func launch(in *cluster.Installation, before, args string) string {
	out, _ := cluster.Exec("bash", "-c", fmt.Sprintf(`(%s; exec "$0" %s); echo "status $?"`, before, args), in.Libexec("launch"))
	return out
}

func TestNoVariableActsOnTheLauncherOrReachesAHook(t *testing.T) {
	t.Parallel()
	in := cluster.Install(t, 0, "")
	in.Write("prefix/libexec/gpulease/prolog", "#!/bin/sh\ntr -d '\\0' </proc/$$/environ; tr -d '\\0' </proc/$PPID/environ; echo \" $*\"\n")
	equal(t, "the output", launch(in, "export LD_SHOW_AUXV=1 LD_DEBUG=all LD_PRELOAD=/none GOMEMLIMIT=4GB GODEBUG=inittrace=1 BASH_ENV=/none",
		"prolog --then 'a b'"), "GOMAXPROCS=1 --then a b\nstatus 0\n")
}

func TestTheLauncherSurvivesLimitsAndSignals(t *testing.T) {
	t.Parallel()
	in := cluster.Install(t, 0, "")
	hook := func(code string) {
		for _, name := range []string{"prolog", "prolog32", "epilog", "epilog32"} {
			in.Write("prefix/libexec/gpulease/"+name, "#!/bin/sh\n"+code+"\n")
		}
	}
	hook("echo $(ulimit -v) $(ulimit -d) $(ulimit -t) $(ulimit -f) $(ulimit -s) $(ulimit -c)")
	equal(t, "lifted limits", launch(in, "ulimit -S -v 8000 -d 1000 -t 1 -f 1 -s 64 -c hard", "prolog"), "unlimited unlimited unlimited unlimited 8192 0\nstatus 0\n")

	hook("for s in HUP INT QUIT PIPE ALRM TERM USR1 USR2 XCPU XFSZ; do kill -$s $PPID; done; exit 100")
	equal(t, "the status after signals", launch(in, "trap '' CHLD", "prolog"), "status 100\n")
	hook("kill -TERM $$")
	contains(t, launch(in, ":", "prolog"), "the prolog died with status 143", "status 99")

	for ended, want := range map[int]string{0: "0 0", 99: "99 99", 100: "100 100", 101: "101 101", 1: "99 0", 2: "99 0", 255: "99 0"} {
		hook(fmt.Sprint("exit ", ended))
		got := launch(in, "exec 2>&-", "prolog") + launch(in, "exec 2>&-", "epilog")
		equal(t, fmt.Sprint("after a hook that ends with ", ended), strings.Join(strings.Fields(strings.ReplaceAll(got, "status", "")), " "), want)
	}
	in.Write("prefix/libexec/gpulease/prolog", "\x7fELF, cut short")
	contains(t, launch(in, ":", "prolog"), "the prolog died with status 127", "status 99")
	contains(t, launch(in, ":", "../../bin/gpulease"), "neither prolog nor epilog", "status 99")
}

func TestEarlierHookLinesWorkUntilSetupReplacesThem(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 2})
	site := c.Write("site-hook", "#!/bin/sh\necho \"site [$MINE] [$NODE_OPTIONS$OPENSSL_CONF$LD_AUDIT$PERL5OPT] $(id -un) for $USER in ${TMPDIR##*/}\"\n")
	for _, hook := range []string{"prolog", "epilog"} {
		c.Root().Must("qconf", "-mattr", "queue", hook, fmt.Sprintf("root@/usr/bin/env -i %s %s --then root@%s", c.Libexec("launch"), hook, site), "all.q")
	}
	c.Write("users-bin/id", "#!/bin/sh\necho the submitter\n")
	runs := func() {
		job := c.Alice().Qsub("-l", "gpu=1", "-v", "MINE=a,NODE_OPTIONS=b,OPENSSL_CONF=c,LD_AUDIT=d,PERL5OPT=e,TMPDIR=/etc,PATH="+c.Path("users-bin")+":/usr/bin:/bin", c.Work())
		equal(t, "the job's GPU", c.Started(job).Visible, "0")
		c.AssertClean()
		equal(t, "runs of the site's hooks with clean variables", strings.Count(c.Alice().Log(job), "site [a] [] root for alice in "+job+".1.all.q"), 2)
	}
	runs()
	out, err := c.Root().Run("gpulease", "doctor")
	equal(t, "doctor fails", err != nil, true)
	contains(t, out, "FAULT  hooks: the prolog of all.q does not start with root@ and the launcher", "FAULT  hooks: the epilog of all.q")

	c.Setup()
	contains(t, c.Root().MustSh("SGE_SINGLE_LINE=1 qconf -sq all.q"), " root@"+c.Libexec("launch")+" prolog --then root@"+site)
	c.Root().Must("gpulease", "doctor")
	runs()
}

func TestAKilledLauncherLeavesTheQueueOpen(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	c := cluster.StartCell(t, cluster.Options{GPUs: 1})
	// The first time that it runs for each hook, it kills the launcher above it, and stays.
	site := c.Write("site-hook", fmt.Sprintf(`#!/bin/bash
		mkdir %[1]s/$1 2>/dev/null || exit 0
		echo $PPID >%[1]s/$1/pid
		read -r _ _ _ launcher _ </proc/$PPID/stat
		[[ $(</proc/$launcher/comm) == launch ]] && kill -KILL $launcher && exec sleep 600`, c.Path("out")))
	for _, hook := range []string{"prolog", "epilog"} {
		c.Root().Must("qconf", "-mattr", "queue", hook, fmt.Sprintf("root@%s %s --then root@%s %[2]s", c.Libexec("launch"), hook, site), "all.q")
	}
	job := c.Alice().Qsub("-l", "gpu=1", c.Work())
	c.Await("the job to end, or the queue to close", func() bool {
		_, open := c.Root().Run("qselect", "-qs", "E")
		return open == nil || c.Root().Must("qstat", "-u", "*") == ""
	})
	if out, err := c.Root().Run("qselect", "-qs", "E"); err == nil {
		t.Fatal("a queue is in error:", out)
	}
	c.AssertClean()
	equal(t, "runs of the job", len(c.Starts(job)), 1)
	equal(t, "its usage records", strings.Count(c.Read("data/usage-node1.jsonl"), "\n"), 1)
	contains(t, c.Read("out/epilog/pid"), "\n")
	// A prolog that lived on could give its GPUs to the job's next run.
	if out, err := c.Root().Run("ps", strings.TrimSpace(c.Read("out/prolog/pid"))); err == nil {
		t.Error("the prolog has outlived its launcher:", out)
	}
}
