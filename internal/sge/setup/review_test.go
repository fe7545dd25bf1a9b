package setup

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/rival"
	"github.com/gpulease/gpulease/internal/sge/client"
)

func TestReview(t *testing.T) {
	const (
		counted  = "complex gpu gpu INT <= YES JOB 0 0; "
		forced   = "complex gpu gpu INT <= FORCED JOB 0 0; "
		mapped   = "product OCS 9.1.4; complex gpu gpu RSMAP <= YES YES 0 0; "
		picks    = "script /pick export CUDA_VISIBLE_DEVICES=$n; "
		byQueue  = counted + "all.q complex_values NONE,[node1=gpu=2]; low.q complex_values gpu=2; "
		requeues = "low.q ckpt_list ckpt; ckpt when xsr; all.q prolog /wait; "
		bySlot   = "node1 slot_queues *; all.q slots 2; "
		healthy  = severity(-1)
	)
	for _, test := range []struct {
		site string
		want severity
		says string
	}{
		{"", healthy, ""},
		{counted + "node1 complex_values gpu=2", healthy, ""},
		{counted + "node1 complex_values gpu=1", healthy, ""},
		{counted + "node1 complex_values gpu=8", obstacle, "gpu=2 node1"},
		{"complex gpu gpu DOUBLE <= YES YES 0 0; node1 complex_values gpu=2.000000", warning, "rounded up"},
		{"complex gpu gpu BOOL == YES NO 0 0", obstacle, "type BOOL"},
		{"complex gpu gpu INT <= NO JOB 0 0", fault, "not requestable"},

		{"complex ngpus gpu INT <= YES JOB 0 0", obstacle, `resource = "ngpus"`},
		{"complex model gpu_type STRING == YES NO NONE 0", obstacle, "shortcut of model"},
		{"complex gpus g INT <= YES YES 0 0; node1 complex_values gpus=2", obstacle, `resource = "gpus"`},
		{"complex cards ngpu INT <= YES YES 0 0; all.q complex_values NONE,[@gpus=cards=2]", obstacle, "counted as cards"},
		{counted + "complex V100 V100 INT <= YES JOB 0 0; node1 complex_values gpu=2,V100=2", obstacle, "ask for gpu as well"},
		{"complex gpus g INT <= YES YES 0 0", healthy, ""},
		{"complex gpu_ram gr INT <= YES YES 0 0; node1 complex_values gpu_ram=32", healthy, ""},
		{"complex boards b INT <= YES YES 0 0; node1 complex_values boards=2", warning, "boards"},
		{"complex cuda cuda BOOL == YES NO 0 0; node1 complex_values cuda=TRUE", obstacle, "find GPUs by cuda"},
		{counted + "complex cuda cuda BOOL == YES NO 0 0; node1 complex_values cuda=TRUE,gpu=2", healthy, ""},

		{forced + "node1 complex_values gpu=2", healthy, ""},
		{forced, obstacle, "FORCED"},
		{forced + "node1 complex_values gpu=2; node2 complex_values gpu=0", warning, "-dattr exechost complex_values gpu=0 node2"},
		{forced + "gpu.q complex_values gpu=2", obstacle, "YES instead of FORCED"},
		{"complex gpu gpu INT <= YES JOB 1 0; node1 complex_values gpu=2", healthy, ""},
		{counted + "gpu.q complex_values gpu=2", obstacle, "gpu=0 all.q@node1"},
		{counted + "gpu.q complex_values gpu=4; all.q complex_values gpu=0", obstacle, "gpu=2 gpu.q@node1"},
		{counted + "gpu.q complex_values gpu=2; all.q complex_values gpu=0", healthy, ""},

		{"node1 complex_values gpu_type=turing", obstacle, "gpu_type=turing node1"},
		{"node1 complex_values gpu_type=t10", healthy, ""},
		{"all.q complex_values NONE,[node1=gpu_mem=16G]", obstacle, "-dattr queue complex_values gpu_mem=16G all.q"},

		{picks + "all.q prolog NONE,[@gpus=/pick]", obstacle, "the prolog of all.q runs /pick"},
		{picks + "node1 epilog /pick", obstacle, "the epilog of all.q"},
		{picks + "global prolog /pick; all.q prolog /own", healthy, ""},
		{picks + "global prolog /pick; all.q prolog /own; other.q slots 1", obstacle, "the prolog of other.q"},
		{picks + "all.q starter_method /pick", obstacle, "starter_method"},
		{picks + "all.q pe_list pe; pe start_proc_args /pick", obstacle, "qconf -mp pe"},
		{picks + "pe start_proc_args /pick", healthy, ""},
		{picks + "global shepherd_cmd /pick", obstacle, "shepherd_cmd"},
		{"script /s echo $HOST:gpu:2; global load_sensor /s", obstacle, "load sensor /s"},
		{"node1 load_sensor /s; node1 load_values gpu_free=2", obstacle, "load sensor /s"},
		{"node1 load_sensor /s; node1 load_values scratch=2", healthy, ""},

		{"other.q slots 1", fault, "other.q has no hooks"},
		{"complex gpu gpu INT <= YES YES 0 0; all.q pe_list pe; pe allocation_rule $fill_up", warning, "control_slaves"},
		{counted + "node1 complex_values gpu=2; all.q pe_list pe; pe control_slaves TRUE", warning, "--per slot"},
		{"private /root", healthy, ""},
		{"private /root; node1 cpu_nice 19", obstacle, "chmod o+rx /root"},
		{"node2 barred", healthy, ""},
		{"product OCS 9.1.4; node2 barred", healthy, ""},
		{"product GE 6.2u5; node2 barred", obstacle, "in node2; do qconf -as"},
		{"product OCS 9.1.4; node1 confined", warning, "ENABLE_SYSTEMD=false"},
		{"product OCS 9.1.4; systemd; node1 confined", obstacle, "ENABLE_SYSTEMD=false"},
		{"product OCS 9.1.4; systemd; node1 confined; global execd_params KEEP_ACTIVE=ERROR,ENABLE_SYSTEMD=FALSE", healthy, ""},
		{"product OCS 9.0.13; systemd; node1 confined", healthy, ""},

		{bySlot, healthy, ""},
		{bySlot + "all.q slots 16", obstacle, "slots 2 all.q@node1"},
		{bySlot + "all.q slots 16; node1 complex_values slots=2", healthy, ""},
		{bySlot + "node2 slot_queues *", obstacle, "slots 0 all.q@node2"},
		{bySlot + "all.q slots 1", warning, "only 1 slots"},
		{bySlot + "b.q slots 2", warning, "together"},
		{"gpu.q slots 2", obstacle, `slot_queues = ["gpu.q"]`},
		{"gpu.q slots 8", warning, "choosing this queue"},

		{bySlot + "low.q slots 2; all.q subordinate_list low.q=1", fault, "circles"},
		{bySlot + "low.q slots 2; all.q subordinate_list slots=2(low.q:0:sr)", fault, "circles"},
		{bySlot + requeues + "low.q slots 2; all.q subordinate_list slots=2(low.q:0:sr)", fault, "slot by slot"},
		{bySlot + "low.q slots 2; all.q subordinate_list low.q=1; node1 complex_values slots=2", warning, "waits until one is free"},
		{bySlot + "low.q slots 2; all.q subordinate_list low.q=1; low.q suspend_method /r; script /r qmod -rj $1", warning,
			"a prolog that waits"},
		{byQueue + requeues + "all.q subordinate_list low.q=1", healthy, ""},
		{byQueue + requeues + "all.q subordinate_list low.q", fault, "low.q=1 all.q"},
		{byQueue + requeues + "all.q subordinate_list low.q=1; all.q complex_values gpu=4", obstacle, "gpu=2 all.q@node1"},
		{byQueue + "all.q subordinate_list low.q=1", warning, "waits until one is free"},
		{byQueue + "all.q subordinate_list low.q=1; low.q complex_values gpu=0", healthy, ""},

		{mapped + "node1 complex_values gpu=2(gpu0 gpu1)", healthy, ""},
		{mapped + "node1 complex_values gpu=2(0-1)", healthy, ""},
		{mapped + "node1 complex_values gpu=1(GPU-5d1f0c9e-0000-4000-8000-000000000001)", healthy, ""},
		{mapped, fault, "'gpu=2(0 1)' node1"},
		{mapped + "node1 complex_values gpu=2(gpu1 gpu2)", obstacle, "id gpu2"},
		{mapped + "node1 complex_values gpu=2(1-2)", obstacle, "id 2"},
		{mapped + "node1 complex_values gpu=2(left right)", obstacle, "id left"},
		{mapped + "node1 complex_values gpu=2(0 0)", obstacle, "more than once"},
		{mapped + "node1 complex_values gpu=2(0-1); complex lic lic INT <= YES YES 0 0; all.q complex_values lic=9", healthy, ""},
		{mapped + "node1 complex_values gpu=1(1); node1 barred", obstacle, "leaves out a GPU"},
	} {
		worst, said := healthy, ""
		for _, f := range review(parseSite(test.site), false) {
			worst, said = max(worst, f.severity), said+f.topic()+": "+f.text+"; "+f.fullFix()+"\n"
		}
		if worst != test.want || !strings.Contains(said, test.says) {
			t.Errorf("%s\ngot severity %d, want %d and %q in:\n%s", test.site, worst, test.want, test.says, said)
		}
	}
}

func parseSite(lines string) site {
	return testSite(slices.DeleteFunc(strings.Split(lines, "; "), func(line string) bool { return line == "" })...)
}

func TestScriptsThatChooseGPUs(t *testing.T) {
	for code, want := range map[string]bool{
		`echo "CUDA_VISIBLE_DEVICES=$n" >>$SGE_JOB_SPOOL_DIR/environment`: true,
		`export SGE_GPU="$(pick)"`:                                        true,
		`setenv CUDA_VISIBLE_DEVICES $n`:                                  true,
		`os.environ["CUDA_VISIBLE_DEVICES"] = str(n)`:                     true,
		`f.write("ROCR_VISIBLE_DEVICES=" + ids)`:                          true,
		`$ENV{CUDA_VISIBLE_DEVICES} = $n;`:                                true,
		`mkdir /tmp/lock-gpu$i`:                                           true,
		`chgrp $gid /dev/nvidia$i`:                                        true,
		`export CUDA_VISIBLE_DEVICES=""`:                                  false,
		`echo CUDA_VISIBLE_DEVICES=-1 >>environment`:                      false,
		`echo "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"`:               false,
		`[ "$CUDA_VISIBLE_DEVICES" = 0 ] && nvidia-smi`:                   false,
		`grep ^CUDA_VISIBLE_DEVICES= environment`:                         false,
		`SINGULARITYENV_CUDA_VISIBLE_DEVICES=$x`:                          false,
		`chmod 666 /dev/nvidiactl`:                                        false,
	} {
		if got := rival.ChoosesGPUs(code); got != want {
			t.Errorf("%s: got %v", code, got)
		}
	}
}

func TestScriptsAreFollowed(t *testing.T) {
	dir := t.TempDir()
	for name, code := range map[string]string{
		"outer.sh": ". $(dirname $0)/inner.sh", "inner.sh": "CUDA_VISIBLE_DEVICES=$n",
		"logs.sh": "# CUDA_VISIBLE_DEVICES=0\ndate >>" + dir + "/log", "log": "CUDA_VISIBLE_DEVICES=0",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(code), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	for command, want := range map[string]script{
		"root@" + dir + "/outer.sh $job_id": {chooser: dir + "/inner.sh"},
		"/bin/sh " + dir + "/outer.sh":      {chooser: dir + "/inner.sh"},
		dir + "/logs.sh":                    {},
		dir + "/missing":                    {unreadable: true},
	} {
		if got := judgeScript(rival.ReadSources(command), client.ComplexNames("gpu")); got != want {
			t.Errorf("%s: got %+v", command, got)
		}
	}
}
