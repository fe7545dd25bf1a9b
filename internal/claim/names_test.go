package claim

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

func list(names ...string) List {
	l := List{}
	for _, name := range names {
		l[name] = "1"
	}
	return l
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Running qwraps of an earlier release go on holding and reading these names.
func TestReleasedNames(t *testing.T) {
	held := list("line/000000000000000b000007/4/f", "line/000000000000000a000009/1/2", "claim/000000000000000a000009/12.1",
		"line/000000000000000c000001/many/f", "GPU-1", "GPU-1+1", "keeper/7/0", "job/12.1", "name/12.1")
	want := []Waiter{{Ticket: "000000000000000a000009", Count: 1, cards: 2, UID: -1, old: true, gate: "line/000000000000000a000009/1/2"},
		{Ticket: "000000000000000b000007", Count: 4, cards: 15, UID: -1, old: true, gate: "line/000000000000000b000007/4/f"}}
	if got := held.Waiters(); !slices.Equal(got, want) {
		t.Errorf("the line is %v", got)
	}
	if got, want := held.Claims(), []Claim{{"000000000000000a000009", "12.1"}}; !slices.Equal(got, want) {
		t.Errorf("the claims are %v", got)
	}
	if got, want := held.Holds(), []Hold{{Gate: "GPU-1", Unit: "GPU-1"}, {Gate: "GPU-1+1", Unit: "GPU-1"}}; !slices.Equal(got, want) {
		t.Errorf("the holds are %v", got)
	}
	if got := ForHost("/run/gpulease").Within("12.1/1").prefix; ForHost("/run/gpulease").prefix != "@gpulease/04265e7091fe2fc4/" || got != "@gpulease/66c37e9f4053cbb0/" {
		t.Errorf("the prefixes are %s and %s", ForHost("/run/gpulease").prefix, got)
	}
}

func TestLongestNamesFit(t *testing.T) {
	gates := ForHost(t.TempDir())
	slice := gpu.Device{UUID: "MIG-GPU-" + strings.Repeat("a", 36) + "/13/0", Card: "GPU-a", Slice: new(0)}
	bound, _, err := gates.Hold([]gpu.Device{slice}, Grant, gpu.Share{})
	must(t, err)
	defer bound.Close()
	own := NewClaim(strings.Repeat("long.", 50))
	waiter := Waiter{Ticket: own.Ticket, UID: math.MaxInt32, Limit: 100 * 365 * 24 * time.Hour}.
		Wanting(9999, []gpu.Device{{Index: 63, Slice: new(7)}})
	longest := turn{held: 1 << 20, since: math.MaxInt64, most: noLimit}
	for _, name := range []string{own.Gate(), waiter.Gate(), longest.gate(own.Ticket), KeeperGate()} {
		must(t, bound.Add(gates, name))
	}
	if names, err := gates.ListAfterKeepers(); err != nil || len(names) != 7 || !slices.Equal(names.Claims(), []Claim{own}) {
		t.Errorf("got %v, %v", names, err)
	}
	if names, _ := gates.List(); !slices.Equal(names.Waiters(), []Waiter{waiter}) || names.turns()[own.Ticket] != longest {
		t.Errorf("the line is %v, with %v", names.Waiters(), names.turns())
	}
	if names, _ := gates.Within("job").List(); len(names) > 0 {
		t.Errorf("an allocation sees the host's gates: %v", names)
	}
	if age := time.Since(own.Ticket.Time()); age < -time.Second || age > time.Hour {
		t.Errorf("a new ticket is %v old", age)
	}
}

func FuzzNames(f *testing.F) {
	for _, seed := range []string{"line/000000000000000b000007/4/f", "claim//", "line/0b.1z.0.a/1/3", "turn/0b/1000/5/0/true", "card/0/MIG-a+1", "0: 00000002 00000000 00010000 0001 01 5 @x/GPU-a\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		held := list(name)
		for _, waiter := range held.Waiters() {
			if waiter.Gate() != name {
				t.Errorf("%q is read as %v, of %v", name, waiter, waiter.Ticket.Time())
			}
		}
		for _, own := range held.Claims() {
			if own.Gate() != name || len(held.Holds()) > 0 {
				t.Errorf("%q is read as %v, of %v", name, own, own.Ticket.Time())
			}
		}
		NewOrder(held, nil, true).Expected()
		parseDetails([]byte(name), Peer{})
		_, _ = Gates{prefix: "@x/"}.parseTable(strings.NewReader(name))
	})
}
