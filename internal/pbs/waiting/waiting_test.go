package waiting

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/why"
)

const running = `Job Id: 1.m
    Job_Owner = bob@m
    job_state = R
    exec_host = node1/0
    stime = Fri Dec 25 11:00:00 2026
    Resource_List.walltime = 02:00:00
    Resource_List.select = 1:gpu=1
`

func explain(jobs string) []why.Answer {
	host := why.Host{Host: status.Host{Name: "node1", GPUs: []status.Brief{
		{Label: "0", State: gpu.Leased, Model: "T10", Job: "1.m", User: "bob"}, {Label: "1", State: gpu.Free, Model: "T10"},
	}}}
	return Cluster([]why.Host{host}, client.ParseRecords(jobs), "gpu", time.Date(2026, 12, 25, 12, 0, 0, 0, time.Local)).Explain()
}

func job(attributes string) string {
	return "Job Id: 2.m\n    " + strings.ReplaceAll(attributes+"|job_state = Q|Job_Owner = alice@m|Resource_List.select = 1:gpu=1", "|", "\n    ")
}

func TestReasons(t *testing.T) {
	for attributes, want := range map[string]string{
		"job_state = H|Hold_Types = u":                                      "held by a user hold",
		"job_state = H|Hold_Types = s":                                      "held by the system or a manager",
		"job_state = H|Hold_Types = s|depend = afterok:1.m@m,beforeok:3.m":  "depends on job 1.m (afterok)",
		"job_state = W|Execution_Time = Fri Dec 25 18:00:00 2026":           "not before 18:00:00",
		"job_state = W|alt_id = gpulease: not started on node1 at 1:2: hot": "sent back by node1: hot",
		"queue = R7": "waits for reservation R7",
		"job_state = B|max_run_subjobs = 1|array_state_count = Queued:2 Running:1 ": "at the array's limit of 1 subjob",
		"comment = Not Running: Server per-user limit reached on resource gpu":      "over a quota: Server per-user limit reached on resource gpu",
		"comment = Not Running: Job would interfere with a top job":                 "behind other jobs",
		"comment = Not Running: Queue not started.":                                 "Queue not started.",
		"Resource_List.select = 1:gpu=1:gpu_type=H200":                              "no host has 1 GPU (model H200)",
		"Resource_List.select = 2:gpu=1|Resource_List.place = scatter":              "it needs 2 times 1 fitting GPU, and the hosts have that only 1 times",
		"Resource_List.select = 1:ncpus=4+2:gpu=1":                                  "GPUs taken by bob",
		"comment = Job run at noon":                                                 "next to start",
	} {
		if got := explain(running + job(attributes))[0].Short; got != want {
			t.Errorf("%s: got %q, want %q", attributes, got, want)
		}
	}
}

func TestLatestStartsFollowTheTimeLimits(t *testing.T) {
	pair := job("Resource_List.select = 1:gpu=2|Resource_List.walltime = 00:30:00") + "\n"
	var starts []string
	for _, a := range explain(running + pair + pair + job("Resource_List.select = 1:gpu=2") + "\n" + pair) {
		starts = append(starts, a.LatestStart.Format("15:04"))
	}
	if got := fmt.Sprint(starts); got != "[13:00 13:30 14:00 00:00]" { // the third has no limit, so nothing is known of the fourth
		t.Error(got)
	}
}

func FuzzJobs(f *testing.F) {
	f.Add(running + job("job_state = H|depend = afterok:1.m@m|Resource_List.select = 2:gpu_share=1gb+3:gpu=1:gpu_mem=2gb"))
	f.Fuzz(func(t *testing.T, jobs string) {
		for _, a := range explain(jobs) {
			if a.Short == "" {
				t.Error("a job has no reason")
			}
		}
	})
}
