package status

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/ledger"
)

func busyHost(units, holders int, reason string) (report Report) {
	since := time.Unix(1_800_000_000, 0)
	for i := range units {
		g := GPU{
			Label: fmt.Sprint(i/7, ":", i%7), Name: "NVIDIA H100 1g.10gb", State: gpu.Leased, Reason: reason, Utilization: new(100),
			MemoryTotalMiB: new(int64(10240)), MemoryUsedMiB: new(int64(9000 + i)), IdleSeconds: new(int64(86400)),
		}
		for k := range holders {
			g.Holders = append(g.Holders, Share{Holder: Holder{Job: fmt.Sprint(1234567+i, ".", 100+k), User: "alice.smith", Since: since}})
		}
		g.Holder = g.Holders[0].Holder
		report.GPUs = append(report.GPUs, g)
	}
	return report
}

func TestADigestHasEveryUnitAndHolderOfALargeHost(t *testing.T) {
	now, order := time.Unix(1_800_000_100, 0), ledger.OrderResult{ID: 1_800_000_000_123, Problem: "no GPU 9"}
	for _, room := range []Room{InLoadValues(5), InOneResource()} {
		for _, size := range []struct{ units, holders int }{{0, 1}, {4, 1}, {56, 1}, {64, 1}, {2, 50}} {
			report := busyHost(size.units, size.holders, strings.Repeat("é,", 300))
			pages := report.Digest(room, order, now)
			host := ParseDigest("h", append(pages, "v1/9~free")...) // a page of an earlier report
			if len(pages) > room.Pages || slices.ContainsFunc(pages, func(p string) bool { return len(p) > room.PageBytes }) ||
				len(host.GPUs) != size.units || host.Omitted > 0 || host.LastOrder != order || !host.Reported.Equal(now) {
				t.Fatalf("%+v in %+v: got %+v from %s", size, room, host, pages)
			}
			for i, g := range host.GPUs {
				want := report.GPUs[i]
				last := g.Holders[len(g.Holders)-1]
				if *g.MemoryUsedMiB != *want.MemoryUsedMiB || *g.MemoryTotalMiB != 10240 || *g.Utilization != 100 || *g.IdleSeconds != 86400 ||
					len(g.Holders) != size.holders || last.Job != want.Holders[size.holders-1].Job || !last.Since.Equal(want.Since) {
					t.Errorf("%+v in %+v: unit %d is %+v", size, room, i, g)
				}
			}
		}
	}
}

func TestADigestCountsWhatDoesNotFit(t *testing.T) {
	pages := busyHost(500, 1, "").Digest(InLoadValues(5), ledger.OrderResult{}, time.Now())
	for _, known := range [][]string{pages, pages[:1], {pages[0], ""}} { // an earlier set-up has defined one page
		if host := ParseDigest("h", known...); host.Omitted == 0 || len(host.GPUs)+host.Omitted != 500 {
			t.Errorf("%d pages: %d units and %d more", len(known), len(host.GPUs), host.Omitted)
		}
	}
}

func TestTheClusterViewGivesAdviceThatWorksThere(t *testing.T) {
	const advice = "; gpulease resume 0 ends that"
	report := Report{GPUs: []GPU{
		{Label: "0", State: gpu.Unavailable, Fault: true, Reason: "drained: fan" + advice, advice: advice, resumable: true},
		{Label: "1", State: gpu.Unavailable, Fault: true, Reason: "stuck; nvidia-smi -r", advice: "; nvidia-smi -r"},
	}}
	host := ParseDigest("node7", report.Digest(InOneResource(), ledger.OrderResult{}, time.Now())...)
	for i, want := range []string{
		"drained: fan; gpulease resume --host node7 0 ends that", "stuck; gpulease status on node7 says what to do",
	} {
		if g := host.GPUs[i]; g.Reason != want || !g.Fault || g.MemoryTotalMiB != nil {
			t.Errorf("got %+v", g)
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
		report := Report{GPUs: []GPU{{Label: "0", State: gpu.Busy, Reason: s, Name: s}}}
		for _, digest := range append(report.Digest(InLoadValues(2), ledger.OrderResult{Problem: s}, time.Now()), ProblemDigest(s, time.Now())) {
			if len(digest) > smallestPage || strings.ContainsAny(digest, " \n,\"'<>&:=") {
				t.Errorf("a scheduler cannot carry %q", digest)
			}
		}
		if got := ParseDigest("h", ProblemDigest(s, time.Now())).Problem; len(s) < 100 && got != s {
			t.Errorf("got %q", got)
		}
	})
}
