package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/gpu"
)

// tasksScript waits to be told, then starts a task on each host. -V carries the first host's values along.
const tasksScript = `#!/bin/bash
%s until go
for host in $(cut -d' ' -f1 $PE_HOSTFILE); do
	qrsh -inherit -nostdin -V $host 'echo "task on $(hostname) sees [$CUDA_VISIBLE_DEVICES]"' || echo "task on $host failed"
done
`

func TestEachHostLeasesItsOwnShare(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 3, GPUs: 4, Per: "slot"})
	alice, script := c.Alice(), c.Write("tasks.sh", fmt.Sprintf(tasksScript, c.Work()))
	c.Started(alice.Qsub("-q", "all.q@node2", "-l", "gpu=1", c.Work(), "until", "end"))
	c.Started(alice.Qsub("-q", "all.q@node3", "-l", "gpu=2", c.Work(), "until", "end"))
	want := []string{"task on node1 sees [0,1]", "task on node2 sees [1,2]", "task on node3 sees [2,3]"}

	job := alice.Qsub("-pe", "mpi", "6", "-l", "gpu=1", script)
	c.Started(job)
	equal(t, "a share is held before any task starts", c.AwaitState("node3", 3, gpu.Leased).Job, job+".1")
	c.AwaitState("node2", 2, gpu.Leased)
	c.Root().MustSh("kill -KILL " + c.SensorPID("node2")) // its successor finds the lease
	c.Signal("go")
	c.AwaitEnd(job)
	contains(t, alice.Log(job), want...)
	c.AwaitState("node2", 1, gpu.Free)
	c.AwaitState("node3", 3, gpu.Free)

	// On a host whose job file is not understood, the sensor asks qstat.
	c.Check(os.Remove(c.Path("out/go")))
	c.AwaitLoad("node3", "gpu_free=2")
	resume := c.FreezeSensor("node3")
	job = alice.Qsub("-pe", "mpi", "6", "-masterq", "all.q@node1", "-l", "gpu=1", script)
	c.Started(job)
	c.Root().MustSh(fmt.Sprintf("echo >>%s/%04s.1", c.Spool("node3", "jobs/00/0000"), job))
	resume()
	c.Signal("go")
	c.AwaitEnd(job)
	contains(t, alice.Log(job), want...)

	// Booked per job, the GPUs are on the first host, and the others see none.
	c.Setup("--per", "job")
	job = alice.Qsub("-pe", "mpi", "3", "-masterq", "all.q@node1", "-l", "gpu=1", script)
	c.AwaitEnd(job)
	contains(t, alice.Log(job), "task on node1 sees [0]", "task on node2 sees []", "task on node3 sees []")
	c.Signal("end")
	c.AssertClean()
}

// This guards the cell itself: with a shared TMPDIR, the tests of parallel jobs fail by chance.
func TestAHostCleansUpOnlyItsOwnTemporaryDirectory(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, Bare: true})
	job := c.Alice().Qsub("-pe", "mpi", "2", "-masterq", "all.q@node1", c.Write("job.sh", `#!/bin/bash
theirs=$(qrsh -inherit -nostdin node2 printenv TMPDIR)
while [[ -d $theirs ]]; do sleep 0.2; done
[[ $theirs && -d $TMPDIR ]] && echo kept
`))
	c.AwaitEnd(job)
	contains(t, c.Alice().Log(job), "kept")
}

func TestATaskNeverStartsWithoutItsShare(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 1, Per: "slot"})
	resume := c.FreezeSensor("node2")
	cards := cluster.GPUs("node2", 1)
	cards[0].Processes = []gpu.Process{{PID: 4242, Type: gpu.Compute}}
	c.SetGPUs("node2", cards)
	job := c.Alice().Qsub("-pe", "mpi", "2", "-masterq", "all.q@node1", "-l", "gpu=1", c.Write("tasks.sh", fmt.Sprintf(tasksScript, c.Work())))
	c.Started(job)
	resume()
	c.Signal("go")
	c.AssertClean()
	contains(t, c.Alice().Log(job), "task on node1 sees [0]", "not started on node2", "process 4242", "task on node2 failed")
}

func TestTheCentreExample(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{Hosts: 3, GPUs: 2, Bare: true})
	if out, _ := c.Root().Run("ompi_info"); !strings.Contains(out, "gridengine") {
		cluster.Missing(t, "this test needs an Open MPI that supports Grid Engine: install openmpi-bin")
	}
	read := func(name string) string {
		data, err := os.ReadFile(example("parallel-queues", name))
		c.Check(err)
		return strings.ReplaceAll(string(data), "/shared", c.Dir)
	}
	c.Write("prefix/etc/gpulease.toml", read("gpulease.toml")+strings.Replace(c.Read("prefix/etc/gpulease.toml"), "data_dir", "#", 1))
	c.Root().Must("qconf", "-dq", "all.q")
	c.Root().Must(c.Write("setup.sh", read("setup.sh")), c.Hosts...)
	for _, host := range c.Hosts { // the example's /tmp would be one directory for all hosts
		c.Root().Must("qconf", "-mattr", "queue", "tmpdir", c.Path("cell/tmp", host), "test.q@"+host, "serial.q@"+host, "parallel.q@"+host)
	}

	alice := c.Alice()
	// The cell's hosts share their cores, which Open MPI does not expect.
	mpi := alice.Qsub("-v", "OMPI_MCA_hwloc_base_binding_policy=none,OMPI_MCA_rtc=^hwloc",
		c.Write("mpi.sh", read("mpi.sh")))
	c.AwaitEnd(mpi)
	for _, host := range c.Hosts {
		contains(t, alice.Log(mpi), "rank on "+host+" has GPU 0\n", "rank on "+host+" has GPU 1\n")
	}
	serial := alice.Qsub("-q", "serial.q", "-t", "1-8", "-l", "gpu=1", c.Work(), "0.1")
	contains(t, alice.MustSh(cluster.Qrsh()+" -q test.q -l gpu=2 printenv CUDA_VISIBLE_DEVICES"), "0,1")
	c.AssertClean()
	equal(t, "serial tasks", len(c.Starts(serial)), 8)
	contains(t, c.Root().Must("gpulease", "usage", "--by", "host"), c.Hosts...)
}

// showStart prints how it was started: arguments, shell, login or not, input, and what it inherited.
const showStart = `printf '[%s]' "$@"; echo
tr '\0' '\n' </proc/$$/cmdline | head -n 1 | sed 's|.*/job_scripts/.*|script|'
echo "profile=$FROM_PROFILE rc=$(cat rc.$JOB_ID 2>/dev/null) starter=$(env | grep -c ^SGE_STARTER) function=$(bash -c 'type -t f')"
grep -E '^Sig(Ign|Blk)' /proc/self/status; umask
exit 7
`

func TestOrdinaryJobsStartAsBefore(t *testing.T) {
	t.Parallel()
	c := cluster.StartCell(t, cluster.Options{GPUs: 1, Bare: true, Settings: "[job]\nannounce = false"})
	alice := c.Alice()
	c.Write(alice.Home()+"/.profile", "export FROM_PROFILE=yes\n")
	rc := c.Write("rc", "echo -n x >>rc.$JOB_ID\n")
	plain, withLine := c.Write("plain", showStart), c.Write("shebang", "#!/bin/bash\n"+showStart)
	c.Root().MustSh(`for mode in posix_compliant script_from_stdin; do
		qconf -sq all.q | sed "s/^qname.*/qname $mode/; s/^shell_start_mode.*/shell_start_mode $mode/" >q; qconf -Aq q; done`)
	submissions := []string{
		"-q all.q " + withLine + " a 'b c' '$HOME'", "-q all.q " + plain + " a", "-q all.q -V -v BASH_ENV=" + rc + " " + withLine,
		"-q posix_compliant " + plain + " a 'b c'", "-q posix_compliant -S /bin/bash " + withLine, "-q script_from_stdin " + plain + " a 'b c'",
		"-q all.q -b y " + withLine + " a 'b c' '$USER' '' z", "-q all.q -b y -shell n " + withLine + " 'b c' '$USER'",
		"-q posix_compliant -b y -S /bin/bash 'echo $0 $FROM_PROFILE; exit 7'",
	}
	observe := func() (seen []string) {
		var jobs []string
		for _, options := range submissions {
			jobs = append(jobs, strings.TrimSpace(alice.MustSh("f() { :; }; export -f f; qsub -terse -N job "+options)))
		}
		for _, command := range []string{withLine + " a 'b c' '$USER'", "-noshell " + withLine + " 'b c' '$USER'", "'echo $0; exit 7'"} {
			out, _ := alice.Sh(cluster.Qrsh() + " -N job -q all.q " + command + "; echo status $?")
			seen = append(seen, out)
		}
		c.AwaitEnd()
		for _, job := range jobs {
			c.Await("accounting", func() bool { _, err := alice.Run("qacct", "-j", job); return err == nil })
			seen = append(seen, alice.Log(job)+alice.MustSh("qacct -j "+job+" | grep -E '^(failed|exit_status)'"))
		}
		return seen
	}
	before := observe()
	c.Setup("--queue", "posix_compliant,script_from_stdin")
	for i, after := range observe() {
		contains(t, after, " 7")
		equal(t, fmt.Sprint("start ", i), after, before[i])
	}
}
