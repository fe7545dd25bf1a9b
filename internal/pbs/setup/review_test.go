package setup

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/doctor"
	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/pbstest"
)

// records reads objects that are written as "name: a=1 b=2; name: ...".
func records(list string) (all client.Records) {
	for object := range strings.SplitSeq(list, ";") {
		if name, values, ok := strings.Cut(object, ":"); ok {
			values = strings.ReplaceAll(strings.ReplaceAll(values, " ", "\n"), "has.", "resources_available.")
			all = append(all, client.Record{Name: strings.TrimSpace(name), Values: client.ParseSettings(values)})
		}
	}
	return all
}

func summary(findings doctor.Findings) (lines string) {
	for _, f := range findings {
		lines += fmt.Sprintf("%s %s: %s\n", f.Level, f.Topic, f.Text)
	}
	return lines
}

func TestReview(t *testing.T) {
	const counted, queue = "n: state=free has.gpu=4", "q: queue_type=Execution "
	for _, c := range []struct {
		server, vnodes, queues, defined, hook, order string
		choice
		want string
	}{
		{vnodes: counted, queues: "gpuq: queue_type=Execution", defined: "gpu: type=long flag=hn"},
		{vnodes: "n: has.v100=2", defined: "v100: type=long flag=nh", want: "FAULT n: GPUs are counted as v100"},
		{server: "has.gpus=8", defined: "gpus: type=long flag=q", want: "FAULT s: GPUs are counted as gpus"},
		{vnodes: "n: has.ngpus=0 has.gpu_ram=4gb has.cuda=False"},
		{vnodes: "n: has.ngpus=4 has.gpu_state=v1", want: "warn n: GPUs are counted as ngpus"},
		{vnodes: "n: has.cuda=True", defined: "cuda: type=boolean flag=h", want: "FAULT n: jobs find GPUs by cuda"},
		{vnodes: counted + " has.cuda=True", defined: "cuda: type=boolean flag=h"},
		{defined: "gpu: type=boolean flag=h", want: "FAULT resources: the resource gpu exists"},
		{vnodes: counted + " has.gpu_type=volta", want: "FAULT n: gpu_type is set by hand"},
		{vnodes: counted + " has.gpu_type=T4 has.gpu_state=v1"},
		{queues: queue + "resources_max.gpu=4", want: "FAULT queue q: a job that names no GPU gets resources_max.gpu"},
		{server: "resources_max.gpu=4", queues: queue, want: "FAULT queue q: a job that names no GPU"},
		{server: "resources_default.gpu=0", queues: queue + "resources_max.gpu=4"},
		{queues: "R7: queue_type=Execution resources_max.gpu=4", want: "warn queue R7: a job that names no GPU"},
		{queues: queue + "resources_default.gpu=1", want: "FAULT queue q: its default of gpu=1"},
		{queues: queue + "resources_default.gpu=1 default_chunk.gpu=1"},
		{queues: "gpuq: queue_type=Execution", want: "FAULT queue gpuq: its name suggests"},
		{hook: `e.job.Variable_List["CUDA_VISIBLE_DEVICES"] = pick()`, want: "FAULT hook site: it assigns GPUs too"},
		{hook: "# env['CUDA_VISIBLE_DEVICES'] = 0\nlog(env.get('CUDA_VISIBLE_DEVICES'))"},
		{vnodes: "n: pbs_version=PBSPro_12.2", want: "FAULT n: its PBS is older than release 13"},
		{vnodes: "n: pbs_version=PBSPro_12.2", choice: choice{classic: true}},
		{queues: queue + "Priority=150", want: "warn queue q: an urgent job waits"},
		{queues: queue + "Priority=150", order: "R", want: "ok queue q: an urgent job can take"},
		{queues: queue + "Priority=150", order: "R 80 SR", want: "warn queue q: an urgent job waits"},
		{server: "pbs_version=14.1", queues: queue + "Priority=150", want: "FAULT queue q: an urgent job and the one that"},
		{vnodes: "n: pcpus=32 has.ncpus=16", choice: choice{split: true}, want: "FAULT n: ncpus was set with qmgr"},
		{queues: queue + "enabled=True", choice: choice{split: true}, want: "warn queue q: its jobs can take the cores"},
	} {
		got := summary(review(site{
			names: "gpu", isWhole: true, server: records("s: pbs_version=23.06 " + c.server)[0], vnodes: records(c.vnodes),
			queues: records(c.queues), defined: records(c.defined), sources: map[string]string{"site": c.hook},
			policy: map[string]string{"preempt_order": c.order},
		}, c.choice))
		if !strings.HasPrefix(got, c.want) || strings.Count(got, "\n") != min(len(c.want), 1) {
			t.Errorf("%+v:\ngot %s", c, got)
		}
	}
}

func TestReviewTrial(t *testing.T) {
	at := site{names: "gpu", vnodes: records("a: has.gpu=1; b: has.gpu=1; cpu1:; cpu2:; mute:; off: state=down; over: has.gpu=2")}
	answers := records("a: has.gpu_state=v1/0~free; b: has.gpu_state=absent; cpu1: has.gpu_state=absent; cpu2: has.gpu_state=absent;" +
		"over: has.gpu_state=v1/0~free")
	got := summary(reviewTrial(at, factsByHost(answers, "gpu"), "/usr"))
	pbstest.Same(t, got, `FAULT b: gpulease is not installed there, so it takes no GPU job
warn cpu1, cpu2: gpulease is not installed there, so it takes no GPU job
FAULT mute: it did not run the hook, so it might start no job
warn off: it is down, so it was not tried
FAULT over: it offers 2 GPUs now, but has 1, and each job will get whole ones
`)
}

func TestASuspendedJobGivesBackAllButItsGPUs(t *testing.T) {
	at := site{
		names: "gpu", scheduled: client.Items("ncpus, mem, host, gpu, gpu_mem, matlab"),
		defined: records("gpu: flag=nh; gpu_mem: flag=h; matlab: flag=q"),
	}
	for before, want := range map[string]string{"": "ncpus,mem,matlab", "mem,gpu": "mem", "ncpus": "ncpus"} {
		pbstest.Same(t, strings.Join(at.wantedReleased(before), ","), want)
	}
}

func TestUndoLeavesWhatTheSiteHasChanged(t *testing.T) {
	p := planner{names: "gpu", conf: client.Conf{Home: t.TempDir()}, undo: undoRecord{
		Resources: []string{"gpu_cc", "gpu_mem"}, Queues: []string{"cpuq", "gpuq"}, Cycle: "600", DefaultQueue: new("workq"),
		Released: &change{"", "ncpus,mem"}, Limits: map[string]map[string]string{"cpuq": {"max_run": "1"}, "gpuq": {"max_run": "1"}},
	}, site: site{
		server:  records("s: scheduler_iteration=10 default_queue=submit " + releasedAttribute + "=ncpus")[0],
		queues:  records("cpuq: max_run=1 total_jobs=0; gpuq: max_run=2; own: resources_max.gpu_mem=1gb"),
		defined: records("gpu_cc: type=float; gpu_mem: type=size"),
	}}
	p.undoServer()
	var steps []string
	for _, s := range p.steps {
		steps = append(steps, s.What)
	}
	pbstest.Same(t, steps, []string{"put default_queue back", "delete the queue cpuq", "delete the resource gpu_cc"})
	pbstest.Same(t, len(p.notes), 2)
}
