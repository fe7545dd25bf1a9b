package pbs

import (
	"fmt"
	"slices"
	"testing"

	"github.com/gpulease/gpulease/internal/gpu"
)

// timeJob prints the nanoseconds from qrun to the job's first command, and from its last
// command until the MoM has removed its files. It runs on the job's host.
const timeJob = `id=$(setpriv --reuid alice --regid alice --init-groups qsub -f -o /dev/null -e /dev/null -l ngpus=1 -- %[1]s/stamp)
	rm -f %[1]s/marks/stamp; sleep 0.3
	before=$(date +%%s%%N); qrun -H '(node1:ncpus=1:ngpus=1)' $id
	sleep 0.9; until test -s %[1]s/marks/stamp && ! test -e /var/spool/pbs/mom_priv/jobs/$id.JB; do sleep 0.01; done
	stamp=$(cat %[1]s/marks/stamp); echo $((stamp - before)) $(($(date +%%s%%N) - stamp))`

// timeCall prints the mean nanoseconds of a call from a host to the server. It avoids qstat, which sleeps if it is run twice in a second.
const timeCall = `before=$(date +%s%N); for n in {1..20}; do qmgr -c 'list node node1' >/dev/null; done
	echo $((($(date +%s%N) - before) / 20))`

// BenchmarkJob runs on a host with one model of GPU, and on one with two, where the hook has more to ask the server.
func BenchmarkJob(b *testing.B) {
	b.Run("one model", func(b *testing.B) {
		c := startCluster(b)
		for _, host := range nodes() {
			c.changeCards(host, func(cards []gpu.Device) []gpu.Device {
				cards[3].Name, cards[3].MemoryTotalMiB, cards[3].Capability = cards[0].Name, cards[0].MemoryTotalMiB, cards[0].Capability
				return cards
			})
		}
		timeJobs(b, c)
	})
	b.Run("two models", func(b *testing.B) { timeJobs(b, startCluster(b)) })
}

// timeJobs reports the medians of each way in. The ways take turns, so that load hits all alike.
func timeJobs(b *testing.B, c cluster) {
	const rounds, jobsPerTurn = 5, 3
	c.prepareCgroups()
	c.configure(`resource = "ngpus"`)
	write(b, c.path("stamp"), "#!/bin/sh\ndate +%s%N >"+c.path("marks/stamp")+"\n")
	c.root("master", `gpulease setup pbs --apply && qmgr -c 'set hook gpulease freq=3000' &&
		qmgr -c 'set server scheduling=false,operators+=root@node1' &&
		qmgr -c 'create hook empty event=execjob_begin' && echo pass | qmgr -c 'import hook empty application/x-python default -'`)
	c.configureCgroups(true, true)
	c.startCgroups()

	ways := []string{"nothing", "classic", "empty", "gpulease", "pbs_cgroups"}
	starts, ends := map[string][]float64{}, map[string][]float64{}
	for range rounds {
		for _, way := range ways {
			for _, hook := range ways[2:] {
				c.enable(hook, hook == way)
			}
			c.root("node1", "cd /var/spool/pbs/mom_priv; rm -f prologue epilogue")
			if way == "classic" {
				c.root("node1", fmt.Sprintf("cd /var/spool/pbs/mom_priv; ln -s %s/prolog prologue; ln -s %[1]s/epilog epilogue",
					c.path("tree/libexec/gpulease")))
			}
			c.root("master", "sleep 1") // enabling a hook starts its periodic event
			for range jobsPerTurn {
				var start, end float64
				_, err := fmt.Sscan(c.root("node1", "timeout 60 bash <<'END'\n"+fmt.Sprintf(timeJob, c.dir)+"\nEND"), &start, &end)
				must(b, err)
				starts[way], ends[way] = append(starts[way], start/1e6), append(ends[way], end/1e6)
			}
		}
	}
	median := func(all []float64) float64 { return slices.Sorted(slices.Values(all))[len(all)/2] }
	for _, way := range ways {
		b.Logf("%-12s start %5.0f ms (least %.0f)   end %5.0f ms", way, median(starts[way]), slices.Min(starts[way]), median(ends[way]))
	}
	var call float64
	_, err := fmt.Sscan(c.root("node1", timeCall), &call)
	must(b, err)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(call/1e6, "ms/server-call")
	b.ReportMetric(median(starts["gpulease"])/median(starts["pbs_cgroups"]), "hook/pbs_cgroups")
	b.ReportMetric(median(starts["classic"])-median(starts["nothing"]), "ms-added-by-classic")
	b.ReportMetric(median(ends["gpulease"])-median(ends["nothing"]), "ms-added-to-end")
}
