package verify

import (
	"strings"
	"testing"
)

const (
	counters = "whole kind_T4 kind_A100_SXM4_80GB size_16G size_80G cc_75 cc_80"
	hosts    = "/Tesla_T4:16G:7.5++/NVIDIA_A100-SXM4-80GB:80G:8.0+ /Tesla_T4:16G:7.5+/Tesla_T4:16G:7.5:shared15000+"
)

func ask(request ...string) string {
	return Answer(strings.Join(append([]string{"gpu", counters, hosts}, request...), "\x00"))
}

func TestAnswer(t *testing.T) {
	for request, want := range map[string]string{
		"gpu=2 gpu_type=T4":                    "set\tgpu_kind_T4\tlong\t2\n",
		"gpu=4":                                "reject\tno host has",
		"gpu=1 gpu_type=H100":                  "The hosts have: 1 T4 (16G, capability 7.5) and",
		"gpu=1 gpu_mem=40gb":                   "unset\tgpu_mem\n",
		"gpu=1 gpu_cc=8.0":                     "set\tgpu_cc_80\tlong\t1\n",
		"gpu=1 gpu_type=t?":                    "set\tgpu_type\tstring\tT4\n",
		"gpu=1 gpu_type=T4|A100*":              "reject\tPBS cannot choose among models",
		"gpu=1 gpu_share=4gb":                  "leave one of them out",
		"gpu_share=20gb":                       "reject\tno host has",
		"gpu=1 gpu_mem=lots":                   "reject\tgpu_mem:",
		"select=1:ncpus=2+2:gpu=1:gpu_type=T4": "set\tselect\tselect\t1:ncpus=2+2:gpu=1:gpu_type=T4:gpu_kind_T4=1\n",
	} {
		if got := ask(strings.Fields(request)...); !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q in it", request, got, want)
		}
	}
}

func TestRequestsThatStayAsTheyAre(t *testing.T) {
	for _, request := range []string{"gpu=1", "gpu_share=4gb", "gpu_type=T4", "select=2:ncpus=4"} {
		if got := ask(request); got != "" {
			t.Errorf("%s: got %q", request, got)
		}
	}
	if got := Answer("gpu\x00whole\x00\x00gpu=9"); got != "" {
		t.Errorf("with no host known: got %q", got)
	}
}

// FuzzAnswer checks that a request's text cannot add a line or a word of its own to the answer.
func FuzzAnswer(f *testing.F) {
	for _, seed := range []string{"gpu=1\x00gpu_type=T4", "select=1:gpu=1:gpu_type=T4:x=\nreject\tx", "gpu=1\x00gpu_type=\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, request string) {
		for line := range strings.Lines(ask(request)) {
			words := strings.Split(line, "\t")
			if map[string]int{"reject": 2, "unset": 2, "set": 4}[words[0]] != len(words) {
				t.Errorf("%q gives the line %q", request, line)
			}
		}
	})
}
