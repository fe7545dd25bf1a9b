package pbs

import (
	"encoding/json"
	"strings"
	"testing"

	harness "github.com/gpulease/gpulease/integration/cluster"
	"github.com/gpulease/gpulease/integration/mix"
	"github.com/gpulease/gpulease/internal/status"
)

func TestRealKindsAndShares(t *testing.T) {
	c := startClusterOf(t, len(mix.Hosts))
	in := &harness.Installation{T: t, Dir: c.dir}
	in.WriteWork()
	c.configure(mix.Settings)
	for _, host := range mix.Hosts {
		in.SetGPUs(host, mix.Cards(host))
	}
	c.root("master", "gpulease setup pbs --apply")
	contains(t, c.root("master", "gpulease setup pbs --apply"), "Nothing to change")
	c.root("master", "gpulease doctor")
	sentBack := func() string {
		out, _ := c.try("master", "root", "grep -h 'gpulease: need' "+c.path("pbs")+"/node?/spool/mom_logs/* | grep -v ';Hook;'")
		return strings.TrimPrefix(out+"\n", "\n")
	}

	checkRequests(t, c)
	before := strings.Count(sentBack(), "\n")
	equal(t, "refusals of the job that was held", before, 2)
	c.hurry()
	const jobs = 300
	refusals := mix.Run(t, mix.Cluster{
		Installation: in,
		Submit: func(requests []string) []string {
			list := strings.NewReplacer("G ", "gb ").Replace(strings.Join(requests, " ") + " ")
			return strings.Fields(c.alice("set -f; i=0; for request in " + list + "; do " +
				"qsub -f -l $request -- " + in.Work() + " until end$((i++)) | cut -d. -f1; done"))
		},
		Status: func() (hosts []status.Report) {
			for _, host := range mix.Hosts {
				var report status.Report
				must(t, json.Unmarshal([]byte(c.root(host, "gpulease status --json")), &report))
				hosts = append(hosts, report)
			}
			return hosts
		},
		SentBack: sentBack,
	}, jobs) - before
	if refusals*100 >= 2*jobs {
		t.Errorf("%d of %d jobs were sent back", refusals, jobs)
	}
	c.drain()
	c.root("master", "gpulease setup pbs --undo --apply")
	equal(t, "hooks after an undo", c.root("master", "qmgr -c 'list hook' | grep gpulease || true"), "")
}

func checkRequests(t *testing.T, c cluster) {
	for request, part := range map[string]string{
		"gpu=1,gpu_type=H100": "no host has 1 GPU (model H100)", "select=1:gpu=7": "no host has 7 GPUs", "gpu_share=81gb": "a share of 81G",
		"gpu=1,gpu_type='T4|V100*'": "set gpu_type to one of T4, V100-PCIE-32GB", "gpu=1,gpu_share=1gb": "leave one of them out",
	} {
		contains(t, c.fails("master", "alice", "qsub -l \""+request+"\" $JOB"), part)
	}
	const show = "echo $(hostname) $GPULEASE_GPUS $XLA_PYTHON_CLIENT_PREALLOCATE $TF_FORCE_GPU_ALLOW_GROWTH"
	contains(t, c.script("-l gpu=2,gpu_type=rtx_a6000", show), "node1 2,3")
	contains(t, c.script("-l select=1:gpu=1:gpu_type=3g.40gb:gpu_cc=8.0", show), "node2 4:0")
	contains(t, c.script("-l gpu_share=20gb -v XLA_PYTHON_CLIENT_PREALLOCATE=own", show), "node4 3 own true", "held a share of 20480 MiB")
	contains(t, c.script("-l gpu_type=T4", show), "so it gets none")

	// qalter passes by the check at submission.
	id := c.submit("-h -l select=1:gpu=3:host=node1")
	c.alice("qalter -l select=1:gpu=3:host=node1:gpu_type=RTX_3090 " + id + " && qrls " + id)
	eventually(t, "the job to be held", func() bool { return c.attribute(id, "job_state") == "H" })
	contains(t, c.attribute(id, "alt_id"), "only 2 that could serve", "the job is held")
	c.alice("qdel " + id)
}
