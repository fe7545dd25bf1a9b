package qwrap

import (
	"reflect"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/wrap"
)

func wrapJobXML(inner string) []byte {
	return []byte("<detailed_job_info><djob_info><element><JB_job_name>G0-a,b</JB_job_name>" + inner +
		"</element></djob_info></detailed_job_info>")
}

func wrapVariablesXML(list string, entries ...string) string {
	var xml strings.Builder
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		xml.WriteString("<element><VA_variable>" + name + "</VA_variable><VA_value>" + value + "</VA_value></element>")
	}
	return "<" + list + ">" + xml.String() + "</" + list + ">"
}

func TestWrapDetails(t *testing.T) {
	const visible = "CUDA_VISIBLE_DEVICES=1"
	for name, c := range map[string]struct {
		xml     string
		spooled []string
		want    wrap.Details
	}{
		"given name": {wrapVariablesXML("JB_context", "qwrap_name=28916d1e", "qwrap_tries=3"), nil,
			wrap.Details{Given: true, Tries: 3}},
		"renamed since":     {wrapVariablesXML("JB_context", "qwrap_name=00000000"), nil, wrap.Details{}},
		"qsub -V":           {wrapVariablesXML("JB_env_list", visible), []string{visible}, wrap.Details{Carried: true}},
		"a prolog agrees":   {wrapVariablesXML("JB_env_list", visible), []string{visible, visible}, wrap.Details{}},
		"any host's grant":  {"", []string{"SGE_HGR_gpu=gpu1 gpu3"}, wrap.Details{}},
		"submitter's grant": {wrapVariablesXML("JB_env_list", "SGE_GPU=0"), []string{"SGE_GPU=0"}, wrap.Details{}},
		"older prolog":      {"", []string{"SGE_GPU=0,2"}, wrap.Details{Granted: []string{"0", "2"}}},
	} {
		c.want.Name = "G0-a,b"
		if got, err := parseDetails(wrapJobXML(c.xml), c.spooled, c.spooled); err != nil || !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %+v, %v (digest %s)", name, got, err, nameDigest(got.Name))
		}
	}
	if _, err := parseDetails([]byte("<unknown_jobs/>"), nil, nil); err == nil {
		t.Error("an unknown job has details")
	}
}

func FuzzWrapDetails(f *testing.F) {
	f.Add(wrapJobXML(wrapVariablesXML("JB_context", "qwrap_tries=-1")))
	f.Fuzz(func(t *testing.T, data []byte) {
		if d, _ := parseDetails(data, nil, nil); d.Tries < 0 || d.Granted != nil {
			t.Errorf("got %+v", d)
		}
	})
}
