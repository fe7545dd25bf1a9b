package wrap

import (
	"errors"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/claim"
	"github.com/gpulease/gpulease/internal/ledger"
	"github.com/gpulease/gpulease/internal/place"
)

func TestApplyName(t *testing.T) {
	for _, c := range []struct {
		name  string
		count int
		want  place.Request
	}{
		{"train", 0, place.Request{}},
		{"g1_train", 0, place.Request{Only: []string{"1"}}},
		{"G1+0+1-train", 1, place.Request{Count: 1, Only: []string{"0", "1"}}},
		{"G1-train", 2, place.Request{Count: 2, Prefer: []int{1}}},
	} {
		indices, _ := place.SplitName(c.name)
		if got := applyName(place.Request{Count: c.count}, indices); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s, -n %d: got %+v", c.name, c.count, got)
		}
	}
}

func TestDecide(t *testing.T) {
	depended := Details{Harm: "job 9 depends on it"}
	denied := errors.New("no submit host")
	for name, c := range map[string]struct {
		asked Busy
		circumstances
		want Busy
	}{
		"plain":                 {Auto, circumstances{}, Resubmit},
		"array":                 {Auto, circumstances{Job: Job{Array: true, Whole: true}}, Requeue},
		"array, within script":  {Auto, circumstances{Job: Job{Array: true}}, Wait},
		"array, told to resub":  {Resubmit, circumstances{Job: Job{Array: true, Whole: true}}, Requeue},
		"dependents":            {Auto, circumstances{Job: Job{Whole: true}, Details: depended}, Requeue},
		"dependents, overruled": {Resubmit, circumstances{Details: depended}, Resubmit},
		"interactive":           {Requeue, circumstances{Job: Job{Interactive: true}}, Wait},
		"work has run":          {Auto, circumstances{ran: true}, Wait},
		"rank":                  {Auto, circumstances{rank: true}, Wait},
		"no submit host":        {Resubmit, circumstances{Job: Job{Whole: true}, unasked: denied}, Wait},
		"requeue needs no one":  {Requeue, circumstances{unasked: denied}, Requeue},
	} {
		got, reason := decide(c.asked, c.circumstances)
		if first := got == c.asked || got == Resubmit; got != c.want || first != (reason == "") {
			t.Errorf("%s: got %s because %q, want %s", name, got, reason, c.want)
		}
	}
}

func TestDelayGrowsToALimit(t *testing.T) {
	for _, c := range []struct {
		first  time.Duration
		tries  int
		jitter float64
		want   time.Duration
	}{
		{4 * time.Second, 0, 0, 3 * time.Second},
		{4 * time.Second, 0, 1, 5 * time.Second},
		{4 * time.Second, 2, 0.5, 9 * time.Second},
		{4 * time.Second, 1 << 30, 0.5, longestDelay},
		{time.Hour, 3, 0.5, time.Hour},
	} {
		if got := delay(c.first, c.tries, c.jitter); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestFill(t *testing.T) {
	got := fill([]string{"{gpu}", "-d={gpu}", "{gpus}", "${gpu} ${gpus} ${uuids}", "{GPU} \xff{gpu", "device={uuids}"},
		ledger.Assignment{Visible: ledger.List{"4", "5", "7"}, Runtime: ledger.List{"GPU-a", "GPU-b", "GPU-c"}})
	if want := []string{"{gpu}", "-d=0", "0,1,2", "${gpu} ${gpus} ${uuids}", "{GPU} \xff{gpu", "device=GPU-a,GPU-b,GPU-c"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func FuzzInnerPool(f *testing.F) {
	f.Add("a,b", "0,1", "1")
	f.Add("a", "", "0,GPU-x")
	f.Fuzz(func(t *testing.T, ids, visible, inherited string) {
		p := innerPool(claim.Gates{}, []string{"outer"}, ledger.Assignment{IDs: ledger.ParseList(ids), Visible: ledger.ParseList(visible)}, ledger.ParseList(inherited), "test")
		for _, member := range p.members {
			if !slices.Contains(ledger.ParseList(ids), member) {
				t.Errorf("%q is outside %q", member, ids)
			}
		}
		if p.visible != nil && len(p.visible) != p.size() {
			t.Errorf("members %q have the names %q", p.members, p.visible)
		}
	})
}
