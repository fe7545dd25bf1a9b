package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/internal/confine"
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
			var groups []confine.Group
			t.Cleanup(func() { // only after a failure is anything left
				_, _ = c.Root().Sh("qdel -u '*'; sleep 3")
				for _, group := range groups {
					_ = group.Remove()
				}
			})

			var jobs []string
			for i, test := range []struct{ request, want string }{
				{"gpu=1", "sees [0] opens [0]"}, {"gpu=1,h_vmem=200M", "sees [0] opens [1]"}, {"gpu=0", "sees [] opens []"},
			} {
				jobs = append(jobs, alice.Qsub("-q", "all.q@node1", "-l", test.request, script, "work"))
				c.Started(jobs[i])
				contains(t, alice.Log(jobs[i]), test.want)
				groups = append(groups, confine.Group(c.Ledger("node1").Leases[i].Cgroups[0]))
			}
			equal(t, "cgroups", len(groups), 3)
			contains(t, alice.On("node1").Must("gpulease", "env", jobs[1]), "export CUDA_VISIBLE_DEVICES=GPU-node1-1;")

			parallel := alice.Qsub("-pe", "mpi", "2", "-masterq", "all.q@node1", "-l", "gpu=1", script, "tasks")
			c.AwaitEnd(parallel)
			equal(t, "confined on the first host", strings.Count(alice.Log(parallel), "node1 sees [0] opens [2]"), 2)
			contains(t, alice.Log(parallel), "node2 sees [0] opens [0]")

			c.Root().MustSh("kill -KILL $(cat " + c.Spool("node1", "active_jobs", jobs[0]+".1", "pid") + ")")
			c.Signal("end")
			c.AssertClean()
			for _, group := range groups {
				if _, err := os.Stat(group.Path); err == nil {
					t.Errorf("%s is left behind", group.Path)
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
