package status

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

func TestADigestFitsWhateverTheHost(t *testing.T) {
	for _, count := range []int{0, 4, 16, 56} {
		var report Report
		for i := range count {
			report.GPUs = append(report.GPUs, GPU{
				Label: fmt.Sprint(i/7, ":", i%7), Name: "NVIDIA H100 1g.10gb", State: gpu.Leased, Fault: true,
				Reason: strings.Repeat("é,", 300), Holder: Holder{Job: "1234567[12].server", User: "alice"},
			})
		}
		digest := report.Digest()
		host := ParseDigest("h", digest)
		if len(digest) > DigestLimit || host.Problem != "" || len(host.GPUs)+host.Omitted != count || count <= 16 && host.Omitted > 0 {
			t.Errorf("%d devices: got %+v from %s", count, host, digest)
		}
	}
}

func TestUsersTextStaysTextInATable(t *testing.T) {
	name := "a\x1b[2Jb\n" + strings.Repeat("n", 200)
	var table strings.Builder
	Report{Host: "h", GPUs: []GPU{{Label: "0", State: gpu.Leased, Holders: []Share{{Holder: Holder{JobName: name}}}}}}.Print(&table,
		time.Now(), false)
	if got := table.String(); !strings.Contains(got, "a?[2Jb?"+strings.Repeat("n", 200)) || !strings.Contains(got, "?     ?") {
		t.Errorf("got %s", got)
	}
}

func FuzzDigest(f *testing.F) {
	f.Add("drained: a/b~c, 100% \"hot\"\n")
	f.Add("v1/0~leased~T10~12.1~alice/more~3")
	f.Fuzz(func(t *testing.T, s string) {
		ParseDigest("h", s)
		for _, digest := range []string{ProblemDigest(s), Report{GPUs: []GPU{{Label: "0", State: gpu.Busy, Reason: s, Name: s}}}.Digest()} {
			if len(digest) > DigestLimit || strings.ContainsAny(digest, " \n,\"'<>&:=") {
				t.Errorf("a scheduler cannot carry %q", digest)
			}
		}
		if got := ParseDigest("h", ProblemDigest(s)).Problem; len(s) < 100 && got != s {
			t.Errorf("got %q", got)
		}
	})
}
