package client

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpulease/gpulease/internal/pbs/pbstest"
	"github.com/gpulease/gpulease/internal/place"
)

func spread() Booking {
	return Booking{
		"(node1[gpu]:ncpus=1:gpu=1)+(node1[gpu]:ncpus=1:gpu=1)+(node1[cpu]:ncpus=6+node1[gpu]:gpu=1)+(node2:ncpus=1:gpu=2)",
		"node1.lab:15002/0+node1.lab:15002/1+node1.lab:15002/2*0+Node2.lab:15002/0",
		`2:gpu=1:gpu_mem=1gb+ncpus=6:gpu=1:gpu_mem=20g:note="a+b:c"+1:gpu=2:gpu_type=A100*:gpu_cc=8`,
	}
}

func TestShare(t *testing.T) {
	for _, c := range []struct {
		Booking
		names     []string
		want      place.Request
		elsewhere int
		err       string
	}{
		{Booking: spread(), want: place.Request{Count: 3, MinMemoryMiB: 20480}, elsewhere: 2},
		{Booking: spread(), names: []string{"node2"}, want: place.Request{Count: 2, Model: "A100*", MinCapability: 8}, elsewhere: 3},
		{Booking: spread(), names: []string{"node3"}, err: "not among its hosts"},
		{Booking: Booking{"(a:ngpus=2:biggpu=1)", "a/0", ""}},
		{Booking: Booking{"(a:gpu=-1)+(a:GPU=1)", "a/0+a/1", ""}, want: place.Request{Count: 1}},
		{Booking: Booking{"(a:gpu=99999999999999999999)", "a/0", ""}, want: place.Request{Count: CountLimit}},
		{Booking: Booking{"(a:gpu=0.5)", "a/0", ""}, err: "type=long"},
		{Booking: Booking{"(a:gpu=1)+(a:gpu=1)", "a/0+a/1", "1:gpu_type=T4+1:gpu_type=A*"}, err: "place=scatter"},
		{Booking: Booking{"(a:gpu=1)+(b:gpu=1)", "a/0", ""}, err: "does not match"},
	} {
		got, elsewhere, err := c.OnHost("gpu", c.names)
		if (err == nil) != (c.err == "") || !strings.Contains(fmt.Sprint(err), c.err) {
			t.Errorf("%v: the error is %v, want %q", c.Booking, err, c.err)
		} else if err == nil {
			pbstest.Same(t, got, c.want)
			pbstest.Same(t, elsewhere, c.elsewhere)
		}
	}
}

func TestParseSize(t *testing.T) {
	sizes := map[string]int64{"20gb": 20480, "20G": 20480, "31457280kb": 30720, "1": 1, "0b": 0, "1mw": 8, "1tb": 1 << 20}
	for value, want := range sizes {
		got, err := ParseSize(value)
		pbstest.Same(t, got, want)
		pbstest.Same(t, err, nil)
	}
	if _, err := ParseSize("gb"); err == nil {
		t.Error("a unit alone is accepted")
	}
}

func FuzzShare(f *testing.F) {
	f.Add(spread().Vnodes, spread().Hosts, spread().Chunks)
	f.Add("(a:gpu=1)", "a/0", "99999999999:gpu_mem=1pw:gpu_cc=inf")
	f.Fuzz(func(t *testing.T, vnodes, hosts, chunks string) {
		r, _, err := Booking{vnodes, hosts, chunks}.OnHost("gpu", nil)
		if err == nil && (r.Count < 0 || r.Count > CountLimit || r.MinMemoryMiB < 0) {
			t.Errorf("the request is %+v", r)
		}
		pbstest.Same(t, strings.Join(Split(chunks, '+'), "+"), chunks)
	})
}
