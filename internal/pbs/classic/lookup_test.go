package classic

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/pbs/client"
	"github.com/gpulease/gpulease/internal/pbs/mom"
	"github.com/gpulease/gpulease/internal/pbs/pbstest"
)

func TestAttributesCannotBeImitated(t *testing.T) {
	out := pbstest.Recorded(t, "printjob.txt")
	values, err := parseAttributes(out, "")
	pbstest.Same(t, err, nil)
	pbstest.Same(t, values["exec_vnode"], "(node1:gpu=2:ncpus=1)")
	_, err = parseAttributes(strings.Replace(out, "PBS_O_QUEUE=", "A=\nexec_vnode = (node1:gpu=4)\n,PBS_O_QUEUE=", 1), "")
	pbstest.Same(t, errors.Is(err, mom.ErrRequest), true)
	values, err = parseAttributes(strings.Replace(out, "PBS_O_QUEUE=", "A=\nproject = other\n,PBS_O_QUEUE=", 1), "")
	pbstest.Same(t, err, nil)
	pbstest.Same(t, values["project"], "")
}

func TestTorqueRequest(t *testing.T) {
	for limits, want := range map[string]int{
		"neednodes=1:ppn=2:gpus=2:shared,nodes=1": 2, "gpu=3,walltime=01:00:00": 3, "nodes=n1+n2:gpus=1": 0, "gres=matlab:1": 0, "": 0,
	} {
		got, err := torqueRequest(client.Split(limits, ','), nil, "n1", "gpu")
		pbstest.Same(t, err, nil)
		pbstest.Same(t, got.Count, want)
	}
}

func FuzzScriptInput(f *testing.F) {
	for _, seed := range []string{pbstest.Recorded(f, "printjob.txt"), "n-gpu0\n", "nodes=1:gpus=2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, out string) {
		if values, _ := parseAttributes(out, ""); !strings.Contains(out, values["exec_vnode"]) {
			t.Error("an attribute comes from nowhere")
		}
		if request, _ := torqueRequest(client.Split(out, ','), client.ParseGrants(out), "n", "gpu"); request.Count < 0 {
			t.Error("the count is negative")
		}
	})
}
