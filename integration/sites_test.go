package integration

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
)

var (
	siteCount = flag.Int("sites.count", 6, "how many generated sites to set up")
	siteSeed  = flag.Uint64("sites.seed", 1, "the seed of the first one")
)

// siteJob says what it finds. Its argument is the number of GPUs that its owner expects.
const siteJob = `#!/bin/bash
[[ -z $SHOW_QUEUE ]] || echo "in $QUEUE"
echo "on $HOSTNAME"
IFS=, read -r -a gpus <<<"${CUDA_VISIBLE_DEVICES-0,1}"
((${#gpus[@]} >= $1)) || echo "too few GPUs"
[[ ${GPULEASE_GPUS-$CUDA_VISIBLE_DEVICES} == "$CUDA_VISIBLE_DEVICES" ]] || echo "GPUs that are not leased"
`

// generatedSite is a configuration of node1, with two GPUs, and node2, with none.
type generatedSite struct {
	commands []string // that configure it
	queues   string
	jobs     []string // options of qsub
}

func generateSite(c *cluster.Cell, seed uint64) (s generatedSite) {
	random := rand.New(rand.NewPCG(seed, 0))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	rarely := func(rare, usual string) string { return pick(rare, usual, usual, usual, usual, usual, usual, usual) }
	run := func(format string, args ...string) {
		for _, arg := range args {
			format = strings.Replace(format, "%s", arg, 1)
		}
		s.commands = append(s.commands, format)
	}
	job, hook := c.Write("job", siteJob), c.Write("hook", "#!/bin/sh\necho \"site hook $1\"\n")
	starter := c.Write("starter", "#!/bin/sh\necho site starter\nexec \"$@\"\n")
	rival := c.Write("rival", "#!/bin/sh\necho CUDA_VISIBLE_DEVICES=1,0 >>$SGE_JOB_SPOOL_DIR/environment\n")

	run(`printf 'group_name @gpus\nhostlist node1\n' >group; qconf -Ahgrp group`)
	for _, name := range []string{"prolog", "epilog"} {
		switch scope := pick("", "global", "node2", "all.q", "all.q@node1", "all.q@@gpus"); scope {
		case "":
		case "global", "node2":
			run("(qconf -sconf %s | grep -v ^%s; echo %s %s %s) >%s; qconf -Mconf %s", scope, name, name, hook, scope, scope, scope)
		default:
			run("qconf -mattr queue %s '%s %s' %s", name, hook, scope, scope)
		}
	}
	if scope := pick("", "", "all.q", "all.q@node1", "all.q@@gpus"); scope != "" {
		run("qconf -mattr queue starter_method %s %s", starter, scope)
	}
	run("qconf -mattr pe control_slaves %s smp mpi", pick("TRUE", "FALSE"))
	run("qconf -mattr pe start_proc_args %s smp", rarely("root@"+rival, "/bin/true"))
	run("qconf -mattr queue shell_start_mode %s all.q", pick("unix_behavior", "posix_compliant"))

	s.queues = "all.q"
	s.jobs = []string{"-q all.q@node1 " + job + " 0", "-q all.q@node2 " + job + " 0", "-q all.q@node2 -pe smp 2 " + job + " 0",
		"-q all.q@node2 " + c.Write("dos", "#!/bin/sh\r\necho hello\r\n"), "-q all.q@node2 -b y -shell n /missing"}
	if rarely("uncounted", "counted") == "uncounted" {
		return s
	}
	name, shortcut, _ := strings.Cut(rarely(pick("gpus gpus", "ngpus gpu", "gpu_card gc"), pick("gpu gpu", "gpu g")), " ")
	consumable := pick("JOB", "YES", "JOB", "YES", "NO")
	byDefault := rarely("1", "0")
	requestable := pick("YES", "YES", "FORCED")
	if consumable == "NO" || requestable == "FORCED" { // Grid Engine allows these no default
		byDefault = "0"
	}
	run("(qconf -sc; echo '%s %s INT <= %s %s %s 0'; echo 'gpu_type gt RESTRING == YES NO NONE 0') >c; qconf -Mc c", name, shortcut, requestable, consumable, byDefault)
	capacity, ask := rarely("4", "2"), "-l "+shortcut
	if pick("queue", "host", "host") == "queue" {
		s.queues, ask = "all.q,gpu.q", "-v SHOW_QUEUE=1 "+ask
		run("qconf -sq all.q | sed 's/^qname.*/qname gpu.q/; s/^hostlist.*/hostlist node1/; s/^seq_no.*/seq_no 9/' >q; qconf -Aq q")
		run("qconf -mattr queue complex_values %s=%s gpu.q", name, capacity)
		if pick("closed", "closed", "open") == "closed" {
			run("qconf -mattr queue complex_values %s=0 all.q@node1", name)
		}
	} else {
		run("qconf -mattr exechost complex_values %s=%s node1", name, capacity)
	}
	s.jobs = append(s.jobs, ask+"=1 "+job+" 1", ask+"="+capacity+" "+job+" 2", "-pe smp 2 "+ask+"=1 "+job+" "+map[bool]string{true: "2", false: "1"}[consumable == "YES"])
	if rarely("label", "") != "" {
		run("qconf -mattr exechost complex_values gpu_type=turing node1")
		s.jobs = append(s.jobs, ask+"=1,gpu_type=turing "+job+" 1")
	}
	return s
}

// outcomes runs the jobs that the site accepts, and returns by their options how they ended.
func outcomes(c *cluster.Cell, jobs []string) map[string]string {
	alice, ids, ends := c.Alice(), map[string]string{}, map[string]string{}
	for _, options := range jobs {
		out, err := alice.Sh("qsub -terse -w e -j y -S /bin/bash " + options)
		if err == nil {
			ids[options] = strings.TrimSpace(out)
		}
	}
	states := map[string]string{}
	c.Await("the jobs to end or fail", func() bool {
		clear(states)
		for line := range strings.Lines(alice.Must("qstat")) {
			if f := strings.Fields(line); len(f) > 4 && f[0] != "job-ID" {
				states[f[0]] = f[4]
				if f[4] != "Eqw" {
					return false
				}
			}
		}
		return true
	})
	for options, id := range ids {
		ends[options] = states[id]
		if states[id] == "" {
			ends[options] = strings.ReplaceAll(alice.Log(id), "job_scripts/"+id, "script")
		} else {
			alice.Must("qdel", id)
		}
	}
	return ends
}

// Each job that ran before set-up has the same outcome after it, or set-up refused and left nothing behind.
func TestSetupTakesNothingAway(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	var all sync.WaitGroup
	turns := make(chan struct{}, 6) // a cell mostly waits
	for i := range uint64(*siteCount) {
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			t.Run(fmt.Sprint("seed", *siteSeed+i), func(t *testing.T) { checkSite(t, *siteSeed+i) })
		})
	}
	all.Wait()
}

func checkSite(t *testing.T, seed uint64) {
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 2, Bare: true, Settings: "[job]\nannounce = false\nsummary = false"})
	c.SetGPUs("node2", cluster.GPUs("node2", 0))
	s := generateSite(c, seed)
	commands := strings.Join(s.commands, "\n")
	defer func() {
		if t.Failed() {
			t.Log(commands)
		}
	}()
	c.Root().MustSh(commands)
	// An execd takes up a new configuration with its next reports.
	sensor := c.Write("sensor", "#!/bin/sh\nwhile read -r line && [ \"$line\" != quit ]; do printf 'begin\\n%s:site:1\\nend\\n' $HOST; done\n")
	c.Root().MustSh("(qconf -sconf global | grep -v ^load_sensor; echo load_sensor " + sensor + ") >global; qconf -Mconf global")
	for _, host := range c.Hosts {
		c.AwaitLoad(host, "site=1")
	}
	settings := c.Root().MustSh(configuration)
	before := outcomes(c, s.jobs)
	if len(before) == 0 {
		t.Fatal("the site runs no job")
	}

	out, err := c.Root().Run("gpulease", "setup", "sge", "--queue", s.queues, "--apply")
	if err != nil {
		_, reason, _ := strings.Cut(out, "as they do now:")
		t.Log("refused:", reason)
		contains(t, reason, "fix: ")
	} else {
		t.Logf("adopted, with %d jobs", len(before))
		after := outcomes(c, slices.Sorted(maps.Keys(before)))
		for options, want := range before {
			equal(t, "qsub "+options, after[options], want)
		}
		c.AssertClean()
		c.Root().Must("gpulease", "doctor")
		c.Setup("--queue", s.queues, "--undo")
	}
	equal(t, "the configuration in the end", c.Root().MustSh(configuration), settings)
}
