package waiting

import (
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/sge/client"
	"github.com/gpulease/gpulease/internal/status"
)

const (
	oneQueue = `<job_info><queue_info><Queue-List><name>all.q@node1</name><slots_total>4</slots_total>
<resource name="gpu" type="hl">1</resource><resource name="slots" type="qc">4</resource></Queue-List></queue_info></job_info>`
	oneJob = `<job_info><job_info><job_list><JB_job_number>1</JB_job_number><JB_owner>alice</JB_owner><state>qw</state>
<slots>1</slots><tasks>2-8:2,11</tasks><hard_request name="gpu">1</hard_request></job_list></job_info></job_info>`
)

func reasons(jobs, queueList, quotas, use string) (all []string) {
	j := &Jobs{config: config.Default(), names: client.ComplexNames("gpu")}
	j.listed, _ = client.ParseJobs([]byte(jobs))
	j.quotas = parseQuotas(client.ParseSettings([]byte(quotas)), j.names)
	host := status.Host{Name: "node1", GPUs: []status.Brief{{Label: "0", State: gpu.Free}}}
	f := j.facts([]status.Host{host}, j.names.Definitions(client.PerJob), "")
	f.queues, _ = parseQueues([]byte(queueList), f.resourceNames())
	f.use, f.remark = parseQuotaUse([]byte(use)), parseVerification(use, j.names)
	for _, w := range f.cluster().Waiters() {
		all = append(all, w.Reason)
	}
	return all
}

func TestTheFirstMatchingRuleOfAQuotaCounts(t *testing.T) {
	const over, free = "over a quota: rule q/", "next to start"
	for rules, want := range map[string]string{
		"limit users alice to gpu=0":                         over + "1 allows gpu=0, with 0 in use",
		"limit users bob to gpu=9\nlimit users {*} to gpu=0": over + "2 allows gpu=0, with 0 in use",
		"limit users alice to gpu=9\nlimit users * to gpu=0": free,
		"limit users {*,!alice} to gpu=0":                    free,
		"limit hosts node2 to gpu=0":                         free,
		"limit users @unknown to gpu=0":                      free,
	} {
		got := reasons(oneJob, oneQueue, "{\nname q\nenabled TRUE\n"+rules+"\n}\n", "")
		if len(got) != 1 || got[0] != want {
			t.Errorf("%q: got %q, want %q", rules, got, want)
		}
	}
}

func TestTimesAndTasks(t *testing.T) {
	for value, want := range map[string]time.Duration{"90": 90 * time.Second, "1::": time.Hour, "1:0:0:0": 24 * time.Hour, "INFINITY": 0} {
		if got := asLimit(parseSeconds(value)); got != want {
			t.Errorf("%s is %v", value, got)
		}
	}
	if tasks := parseTasks("2-8:2,11"); tasks.count() != 5 || !tasks.has(6) || tasks.has(7) {
		t.Error(tasks)
	}
}

func FuzzAnswersOfTheQmaster(f *testing.F) {
	f.Add(oneJob, oneQueue, "{\nname q\nenabled TRUE\nlimit users {*} hosts @all to gpu=1\n}\n",
		`<qquota_result><qquota_rule name="q/1"><users>alice</users><limit resource="gpu" limit="1" value="1"/></qquota_rule></qquota_result>`)
	f.Fuzz(func(t *testing.T, jobs, queueList, quotas, use string) {
		_, _ = client.ParsePending([]byte(jobs))
		for _, reason := range reasons(jobs, queueList, quotas, use) {
			if reason == "" {
				t.Error("a job has no reason")
			}
		}
	})
}
