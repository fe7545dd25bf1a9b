package claim

import (
	"slices"
	"strings"
	"testing"
	"time"
)

// Running qwraps of an older release go on holding these names.
func TestNoticeFormat(t *testing.T) {
	held := map[string]bool{
		"line/000000000000000b000007/4/f":    true,
		"line/000000000000000a000009/1/2":    true,
		"claim/000000000000000a000009/12.1":  true,
		"line/000000000000000c000001/many/f": true,
		"GPU-1":                              true,
	}
	if got, want := Line(held), []Waiter{{"000000000000000a000009", 1, Card(1)}, {"000000000000000b000007", 4, 15}}; !slices.Equal(got, want) {
		t.Errorf("the line is %v", got)
	}
	if got, want := Claims(held), []Claim{{"000000000000000a000009", "12.1"}}; !slices.Equal(got, want) {
		t.Errorf("the claims are %v", got)
	}
}

func TestLongestNoticesFit(t *testing.T) {
	gates := ForHost(t.TempDir())
	claim := NewClaim(strings.Repeat("long.", 50))
	held, _, err := gates.BindAll([]string{claim.Gate(), Waiter{claim.Ticket, 1 << 30, ^Cards(0)}.Gate(), KeeperGate()})
	if err != nil {
		t.Fatal(err)
	}
	defer CloseAll(held)
	if names, err := gates.Settle(); err != nil || len(names) != 3 || !slices.Equal(Claims(names), []Claim{claim}) {
		t.Errorf("got %v, %v", names, err)
	}
	if names, _ := gates.Within("job").List(); len(names) > 0 {
		t.Errorf("an allocation sees the host's gates: %v", names)
	}
	if age := time.Since(claim.Ticket.Time()); age < -time.Second || age > time.Hour {
		t.Errorf("a new ticket is %v old", age)
	}
}

func FuzzNotices(f *testing.F) {
	f.Add("line/000000000000000b000007/4/f")
	f.Add("claim//")
	f.Fuzz(func(t *testing.T, name string) {
		held := map[string]bool{name: true}
		for _, waiter := range Line(held) {
			if waiter.Ticket.Time(); waiter.Gate() != name {
				t.Errorf("%q is read as %v", name, waiter)
			}
		}
		for _, claim := range Claims(held) {
			if claim.Ticket.Time(); claim.Gate() != name {
				t.Errorf("%q is read as %v", name, claim)
			}
		}
	})
}
