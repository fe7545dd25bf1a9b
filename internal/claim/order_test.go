package claim

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
)

func cards(count int) (units []gpu.Device) {
	for i := range count {
		units = append(units, gpu.Device{Index: i, UUID: fmt.Sprint("GPU-", i)})
	}
	return units
}

// lineOf makes a waiter for one GPU and one hour from each letter, which is its user.
func lineOf(users string, units []gpu.Device) (line []Waiter) {
	for i, user := range users {
		line = append(line, Waiter{Ticket: Ticket(fmt.Sprintf("%04d", i)), UID: int(user), Limit: time.Hour}.Wanting(1, units))
	}
	return line
}

func usersOf(line []Waiter) (users string) {
	for _, w := range line {
		users += string(rune(w.UID))
	}
	return users
}

func TestExpectedOrder(t *testing.T) {
	line := lineOf("aaabbc", cards(2))
	for want, o := range map[string]Order{
		"aaabbc": newOrder(line, nil, map[int]int{'a': Whole}, false),
		"bcabaa": newOrder(line, nil, map[int]int{'a': Whole}, true),
		// c has waited longest. What a says is out of date, so it has only just begun to wait.
		"cbabaa": newOrder(line, map[Ticket]turn{"0000": {held: Whole, since: 1}, "0003": {since: 9}, "0005": {since: 5}}, nil, true),
		"abcbaa": newOrder(line, map[Ticket]turn{"0000": {gathering: true}}, map[int]int{'a': 2 * Whole}, true),
	} {
		if got := usersOf(o.Expected()); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

// If two waiters each took the other for the earlier one, a free GPU would stay idle.
func TestExactlyOneWaiterIsFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var users string
		for range 1 + random.IntN(8) {
			users += string(rune('a' + random.IntN(3)))
		}
		line, turns, held := lineOf(users, cards(2)), map[Ticket]turn{}, map[int]int{}
		for _, w := range line {
			held[w.UID] = random.IntN(3) * Whole
			if random.IntN(2) == 0 {
				turns[w.Ticket] = turn{random.IntN(3) * Whole, time.Duration(random.IntN(3)), noLimit, random.IntN(6) == 0}
			}
		}
		o := newOrder(line, turns, held, true)
		first := slices.DeleteFunc(slices.Clone(line), func(w Waiter) bool { return len(o.before(w)) > 0 })
		if len(first) != 1 || line[strings.IndexRune(users, rune(first[0].UID))] != first[0] {
			t.Fatalf("%s with %v and %v: the first are %v", users, turns, held, first)
		}
	}
}

func TestLatestStart(t *testing.T) {
	now, units := time.Unix(1e9, 0), cards(2)
	slots := []Slot{{units[0], now.Add(time.Hour), 'a'}, {units[1], now.Add(90 * time.Minute), 'a'}}
	line, held := lineOf("aaabb", units), map[int]int{'a': 2 * Whole}
	for fair, want := range map[bool]string{true: "2h0m0s 2h30m0s 3h0m0s 1h0m0s 3h0m0s ", false: "1h0m0s 1h30m0s 2h0m0s 2h30m0s 3h0m0s "} {
		got := ""
		for _, w := range line {
			got += newOrder(line, nil, held, fair).LatestStart(w, slots, now).Sub(now).String() + " "
		}
		if got != want {
			t.Errorf("fair %t: got %s, want %s", fair, got, want)
		}
	}
	limited := newOrder(line[:1], map[Ticket]turn{"0000": {most: 0}}, held, true)
	if got := limited.LatestStart(line[0], slots, now); !got.Equal(slots[1].Free) {
		t.Errorf("with a limit of one GPU: got %v", got.Sub(now))
	}
	slots[0].Free, slots[1].Free = time.Time{}, time.Time{}
	if got := limited.LatestStart(line[0], slots, now); !got.IsZero() {
		t.Errorf("behind holders without a time: got %v", got)
	}
}
