package node

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestANewOrderComesAfterAllOthers(t *testing.T) {
	slowClock := time.UnixMilli(5)
	kept := Orders{{ID: 10, GPUs: "0"}, {ID: 20, GPUs: "1"}, {ID: 30, GPUs: "2"}}
	got := kept.With(Order{Resume: true, GPUs: "2"}, 10, slowClock)
	if want := (Orders{{ID: 20, GPUs: "1"}, {ID: 31, Resume: true, GPUs: "2"}}); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
	if got := Orders(nil).With(Order{}, 40, slowClock); got[0].ID != 41 {
		t.Errorf("got %+v", got)
	}
}

func FuzzOrders(f *testing.F) {
	f.Add("v1/12~drain~0%2C1~fan/13~resume~1")
	f.Add("a/b~c, 100% \"hot\"\n")
	f.Fuzz(func(t *testing.T, s string) {
		ParseOrders(s)
		orders := Orders{{ID: 1, GPUs: s, Reason: s}, {ID: 2, Resume: true, GPUs: "0"}}
		word := orders.String()
		if strings.ContainsAny(word, " \n,\"'<>&:=") || len(word) <= OrdersLimit && !slices.Equal(ParseOrders(word), orders) {
			t.Errorf("%q gives %+v", word, ParseOrders(word))
		}
	})
}
