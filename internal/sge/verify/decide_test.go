package verify

import (
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/place"
	"github.com/gpulease/gpulease/internal/sge/client"
)

const (
	plainHost = "/Tesla_T4:16G:7.5++"
	mixedHost = "/Tesla_T4:16G:7.5++/NVIDIA_A100-SXM4-80GB:80G:8.0+/Tesla_T4:16G:7.5:shared15000+"
)

func reply(parameters string, hosts ...string) string {
	c := Cluster{Names: client.ComplexNames("gpu"), Complexes: client.ParseComplexes([]byte(`
gpu g INT <= YES JOB 0 0
gpu_share gpu_share MEMORY <= YES JOB 0 0
gpu_whole gpu_whole INT <= YES JOB 0 0
gpu_kind_T4 gpu_kind_T4 INT <= YES JOB 0 0
gpu_size_80G gpu_size_80G INT <= YES JOB 0 0
`))}
	for _, host := range hosts {
		c.Hosts = append(c.Hosts, place.ParseStocks(host))
	}
	return c.Decide(readJob(client.ParseSettings([]byte(parameters)), c.Complexes)).reply()
}

func TestReply(t *testing.T) {
	const accept = "RESULT STATE ACCEPT\n"
	for _, c := range []struct{ host, parameters, want, unwanted string }{
		{plainHost, "l_hard h_rt=60", accept, "LOG"},
		{plainHost, "l_hard gpu=2,gpu_type=T4,gpu_mem=16G", accept, "PARAM"},
		{plainHost, "l_hard g=3", "REJECT gpulease: no host has", "PARAM"},
		{plainHost, "l_hard gpu=1,gpu_cc=8.0", "The hosts have: 2 T4 (16G, capability 7.5)", "PARAM"},
		{plainHost, "l_hard gpu_type=T4", "LOG WARNING gpulease: the job asks for a kind", "REJECT"},
		{plainHost, "l_hard gpu_share=4G", accept, "PARAM"}, // the site's own complex
		{mixedHost, "l_hard gpu_share=20G", "REJECT", "PARAM"},
		{mixedHost, "l_hard gpu=1,gpu_share=4G", "leave one of them out", "PARAM"},
		{mixedHost, "l_hard gpu=1,gpu_type=T4,h_rt=60", "gpu=1,gpu_kind_T4=1,gpu_offer=*/Tesla_T4:16G:7.5+*,h_rt=60\n", "gpu_type"},
		{mixedHost, "l_hard gpu=1,gpu_mem=40G", "gpu_size_80G=1", "gpu_kind_T4"},
		{mixedHost, "l_hard gpu=1,gpu_type=T4\nw e", "gpu_kinds=", "gpu_offer"},
		{mixedHost, "l_hard gpu=1,gpu_type=T4\nar 3", "gpu_kinds=", "gpu_kind_T4"},
	} {
		if got := reply(c.parameters, c.host); !strings.Contains(got, c.want) || strings.Contains(got, c.unwanted) {
			t.Errorf("%q on %s: got %q, want %q and no %q", c.parameters, c.host, got, c.want, c.unwanted)
		}
	}
}

// FuzzReply checks that each reply ends with exactly one result, since qsub waits for that.
func FuzzReply(f *testing.F) {
	for _, seed := range []string{"l_hard gpu=1,gpu_type=T4", "l_hard gpu=1e99,gpu_share=-1\nl_soft a", "l_hard gpu=1,gpu_type=(\r"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, parameters string) {
		got := "\n" + reply(parameters, plainHost, mixedHost)
		if _, last, _ := strings.Cut(got, "\nRESULT STATE "); strings.Count(last, "\n") != 1 {
			t.Errorf("%q gives %q", parameters, got)
		}
	})
}
