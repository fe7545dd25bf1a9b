package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/probe/probetest"
)

// openNodes tries each GPU's node. With no driver, one that is allowed gives ENXIO, and one that is denied EPERM.
const openNodes = `#!/bin/bash
saw="$HOSTNAME sees [$CUDA_VISIBLE_DEVICES] opens ["
export CUDA_VISIBLE_DEVICES=0,1,2
for n in 0 1 2; do [[ $( (: </dev/nvidia$n) 2>&1) == *"not permitted"* ]] || saw+=$n; done
echo "$saw]"
[[ $1 != tasks ]] || for host in node1 node2; do qrsh -inherit -nostdin $host %[1]s; done
[[ $1 != work ]] || exec %[2]s until end
`

// leaveCgroup is a job whose shell the test moves out of its cgroup, as pam_systemd does with an ssh session.
// Index 0 is then another job's GPU.
const leaveCgroup = `#!/bin/bash
gpu() { printenv CUDA_VISIBLE_DEVICES; }
report() {
	echo "$1: env $(eval "$(gpulease env)"; gpu), profile $(eval "$(env -i "$(which gpulease)" env --profile)"; gpu)," \
		"qwrap $(qwrap printenv CUDA_VISIBLE_DEVICES), rank $(MPI_LOCALRANKID=0 qwrap --per-rank printenv CUDA_VISIBLE_DEVICES)"
}
report inside
echo $$ >"$1/shell"
until [[ -e $1/moved ]] || ((SECONDS > 240)); do sleep 0.1; done
report outside
eval "$(gpulease env)"
echo "for Apptainer: $APPTAINERENV_CUDA_VISIBLE_DEVICES"
`

// cgroupOf is the directory of the cgroup of a lease on node1.
func cgroupOf(c *cluster.Cell, lease int) string {
	c.T.Helper()
	groups := c.Ledger("node1").Leases[lease].Cgroups
	if len(groups) != 1 {
		c.T.Fatalf("lease %d has the cgroups %v, want one", lease, groups)
	}
	return groups[0].Path
}

func TestAConfinedJobCannotOpenAnotherGPU(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	for version, kind := range map[string]string{"v1": " - cgroup \\S* \\S*devices", "v2": " - cgroup2 "} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			if _, err := cluster.Exec("grep", "-q", kind, "/proc/self/mountinfo"); err != nil {
				t.Skip("this machine has no cgroup " + version)
			}
			c := cluster.StartCell(t, cluster.Options{Hosts: 2, GPUs: 3, Per: "slot", Settings: "[confine]\nenabled = true"})
			// The cell has its own /dev and its own mounts.
			c.Root().MustSh("for n in 0 1 2; do rm -f /dev/nvidia$n; mknod -m 666 /dev/nvidia$n c 195 $n; done")
			if version == "v2" {
				c.Root().MustSh("findmnt -nt cgroup -O devices -o TARGET | xargs -r umount")
			}
			script := c.Write("open.sh", fmt.Sprintf(openNodes, c.Path("open.sh"), c.Work()))
			alice := c.Alice()
			var groups []string
			t.Cleanup(func() { // only after a failure is anything left
				_, _ = c.Root().Sh("qdel -u '*'; sleep 3")
				for _, group := range groups {
					_ = os.Remove(group)
				}
			})

			var jobs []string
			for i, test := range []struct{ request, want string }{
				{"gpu=1", "sees [0] opens [0]"}, {"gpu=1,h_vmem=200M", "sees [0] opens [1]"}, {"gpu=0", "sees [] opens []"},
			} {
				jobs = append(jobs, alice.Qsub("-q", "all.q@node1", "-l", test.request, script, "work"))
				c.Started(jobs[i])
				contains(t, alice.Log(jobs[i]), test.want)
				groups = append(groups, cgroupOf(c, i))
			}
			contains(t, alice.On("node1").Must("gpulease", "env", jobs[1]), "export CUDA_VISIBLE_DEVICES=GPU-node1-1;")

			leaver := alice.Qsub("-q", "all.q@node1", "-l", "gpu=1", c.Write("leave.sh", leaveCgroup), c.Path("out"))
			c.Await("the shell that is to leave", func() bool { return strings.HasSuffix(c.Read("out/shell"), "\n") })
			groups = append(groups, cgroupOf(c, len(jobs)))
			c.Root().MustSh(fmt.Sprintf("cat %s >%s/cgroup.procs", c.Path("out/shell"), filepath.Dir(groups[len(jobs)])))
			c.Signal("moved")
			c.AwaitEnd(leaver)
			contains(t, alice.Log(leaver), "inside: env 0, profile 0, qwrap 0, rank 0\n",
				"outside: env GPU-node1-2, profile GPU-node1-2, qwrap GPU-node1-2, rank GPU-node1-2\n", "for Apptainer: GPU-node1-2\n")

			parallel := alice.Qsub("-pe", "mpi", "2", "-masterq", "all.q@node1", "-l", "gpu=1", script, "tasks")
			c.AwaitEnd(parallel)
			equal(t, "confined on the first host", strings.Count(alice.Log(parallel), "node1 sees [0] opens [2]"), 2)
			contains(t, alice.Log(parallel), "node2 sees [0] opens [0]")

			c.Root().MustSh("kill -KILL $(cat " + c.Spool("node1", "active_jobs", jobs[0]+".1", "pid") + ")")
			c.Signal("end")
			c.AssertClean()
			for _, group := range groups {
				if _, err := os.Stat(group); err == nil {
					t.Errorf("%s is left behind", group)
				}
			}

			c.Root().MustSh("findmnt -nt cgroup,cgroup2 -o TARGET | xargs -r umount --lazy")
			refused := alice.Qsub(c.Work())
			c.Reason(refused, "does not run unconfined")
			equal(t, "unconfined starts", len(c.Starts(refused)), 0)
			alice.Must("qdel", refused)
			c.AssertClean()
		})
	}
}

func TestTheDriverLimitsAConfinedShare(t *testing.T) {
	t.Parallel()
	cluster.NeedRoot(t)
	if _, err := cluster.Exec("grep", "-q", " - cgroup2 ", "/proc/self/mountinfo"); err != nil {
		t.Skip("this machine has no cgroup v2")
	}
	c := cluster.StartCell(t, cluster.Options{Bare: true})
	library, err := probetest.Build(c.Dir)
	c.Check(err)
	const card = "gpu GPU-a\nminor 0\ntotal 8192\n"
	c.Check(library.SetState(card))
	c.Configure(fmt.Sprintf("[probe]\nsource = \"nvml\"\nnvml = %q\nsysfs = %q\n[gpus]\nshared = [0]\n[confine]\nenabled = true",
		library, c.Path("sys")))
	c.Root().MustSh("rm -f /dev/nvidia0; mknod -m 666 /dev/nvidia0 c 195 0; findmnt -nt cgroup -O devices -o TARGET | xargs -r umount")
	c.Setup()
	c.Started(c.Alice().Qsub("-l", "gpu_share=2G", c.Work(), "until", "end"))
	equal(t, "the driver's limit", library.Limit("GPU-a"), "0 2147483648 "+cgroupOf(c, 0))

	// A limit that reads back wrong does not count, and the job still runs.
	c.Check(library.SetState(card + "limit_error 1"))
	c.Started(c.Alice().Qsub("-l", "gpu_share=1G", c.Work(), "until", "end"))
	leases := c.Ledger("node1").Leases
	equal(t, "limited", fmt.Sprint(leases[0].Assignment.Limited, leases[1].Assignment.Limited), "true false")
	c.Signal("end")
	c.AssertClean()
}
